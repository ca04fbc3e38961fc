"""A vector autoregression with normal errors, fitted by least squares."""

import numpy as np


class VectorAutoregression:
    def __init__(self, x: np.ndarray, lags: int) -> None:
        self.lags = lags
        windows = np.lib.stride_tricks.sliding_window_view(x[:-1], lags, axis=0).swapaxes(1, 2)
        inputs = np.c_[np.ones(len(windows)), windows.reshape(len(windows), -1)]
        self.weights = np.linalg.solve(inputs.T @ inputs, inputs.T @ x[lags:])
        errors = x[lags:] - inputs @ self.weights
        self.root = np.linalg.cholesky(np.atleast_2d(np.cov(errors.T)))
        self.rng = np.random.default_rng(0)

    def paths(self, history: np.ndarray, steps: int, n: int) -> np.ndarray:
        """Draw paths ``(n, steps, d)``."""
        errors = self.rng.standard_normal((n, steps, len(self.root))) @ self.root.T
        rows = np.concatenate([np.tile(history[-self.lags :], (n, 1, 1)), errors], 1)
        for step in range(steps):
            window = rows[:, step : step + self.lags].reshape(n, -1)
            rows[:, step + self.lags] += self.weights[0] + window @ self.weights[1:]
        return rows[:, self.lags :]
