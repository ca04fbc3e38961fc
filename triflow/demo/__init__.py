"""A first run on a small real table that ships with the package."""

from triflow.demo.penguins import run_demo

__all__ = ["run_demo"]
