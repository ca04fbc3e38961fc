"""Frames as evidence, and the answers as frames."""
