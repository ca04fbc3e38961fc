"""The kernel that plays the stage games. It builds on the networks and laws of ``triflow.kernels``.

Importing its modules imports Numba, so ``training/fused.py`` does that only when it needs them.
"""
