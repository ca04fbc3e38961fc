"""Counts, choices, seeds and other options."""

import math
import numbers
from collections.abc import Collection, Sequence
from typing import Any

import torch


def check_count(value: Any, name: str, minimum: int = 0, maximum: float = math.inf) -> int:
    """``value`` as an int within the limits."""
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    if value < minimum:
        raise ValueError(f"{name} must be at least {minimum}, not {value}")
    if value > maximum:
        raise ValueError(f"{name} must be at most {maximum}, not {value}")
    return int(value)


def check_between(value: Any, name: str, low: float, high: float) -> float:
    """``value`` as a float strictly between the limits."""
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not low < float(value) < high:
        raise ValueError(f"{name} must lie strictly between {low} and {high}, not {value}")
    return float(value)


def check_choice(value: Any, name: str, choices: Collection[str]) -> str:
    """``value``, if it is one of the choices."""
    if not isinstance(value, str) or value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}, not {value!r}")
    return value


def check_smoothness(k: int, alpha: float) -> None:
    """Refuse what is not the order and exponent of a Hölder space of generators."""
    check_count(k, "k", minimum=1)
    if check_between(alpha, "alpha", 0, math.inf) > 1:
        raise ValueError(f"alpha must be at most 1, not {alpha}")


def check_widths(widths: Sequence[int]) -> tuple[int, ...]:
    """The widths of one or more hidden layers."""
    if not isinstance(widths, Sequence) or not widths:
        raise TypeError(f"hidden_features must list widths, such as (64, 64), not {widths!r}")
    return tuple(check_count(width, "each of hidden_features", minimum=1) for width in widths)


def check_sample_shape(n: int | Sequence[int]) -> tuple[int, ...]:
    """The shape that a count or a shape ``n`` stands for."""
    sizes = n if isinstance(n, Sequence) else [n]
    return tuple(check_count(size, "n") for size in sizes)


def draw_seed(generator: torch.Generator) -> int:
    """A seed for another source of random numbers."""
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))


def as_generator(seed: int | torch.Generator | None) -> torch.Generator:
    """A private CPU generator. For None, its seed is drawn from torch's global generator."""
    if seed is None:
        seed = torch.default_generator
    if isinstance(seed, torch.Generator):
        seed = draw_seed(seed)
    return torch.Generator("cpu").manual_seed(check_count(seed, "seed", maximum=2**64 - 1))
