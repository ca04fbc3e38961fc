"""Make flows from arguments, from model files and from other flows.

``config.py`` checks a flow's arguments, and writes them as JSON. ``building.py`` builds a flow from
them, or a wider one from a trained flow. ``leading.py`` copies the state of leading columns between
two flows, and ``consistency.py`` checks one that was loaded.
"""
