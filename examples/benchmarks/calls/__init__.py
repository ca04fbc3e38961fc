"""The cases of ``interfaces.py``: each public call, its inputs, its peers and its target."""
