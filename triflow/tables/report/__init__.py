"""Compare a table model with real rows, on one page."""
