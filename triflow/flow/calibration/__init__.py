"""What is set in a flow from the data without gradients.

Before training, ``start.py`` fits the margins, each layer's starting law, and the *linear start*: a
linear prediction of each column (``regression.py`` and ``effects.py``) that its network corrects.
After training, ``matching.py`` stretches the tails.
"""
