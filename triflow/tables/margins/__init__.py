"""Fit the margin of each column that the flow learns."""
