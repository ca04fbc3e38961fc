"""Whose each row is, and what must not be learned of them."""
