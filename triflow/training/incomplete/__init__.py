"""Learn the law of the true values from rows with holes, censored values or measurement errors.

The games need complete rows. So the unknown cells are drawn from the flow itself, given what is
known of their rows, and drawn anew as it learns. That is stochastic EM (Celeux and Diebolt 1985).
``first_guess.py`` completes the rows before there is a flow, and ``completions.py`` from then on. A
range that no later column depends on needs no draws: ``ranges.py`` scores it by its probability.
"""
