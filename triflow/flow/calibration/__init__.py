"""What is set from the data without gradients.

Before training, ``start.py`` fits the margins, the linear start (``regression.py`` and
``effects.py``) and each layer's starting law. After training, ``matching.py`` stretches the tails.
"""
