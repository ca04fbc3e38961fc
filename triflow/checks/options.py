"""Check counts, choices, seeds and other options that are single values.

A check gives its value back in a plain Python type, so that it can be stored in a model file.
"""

import difflib
import math
import numbers
from collections.abc import Collection, Iterable, Sequence
from typing import Any

import torch

Seed = int | torch.Generator | None


def check_keywords(function: str, keywords: Iterable[str], known: Collection[str]) -> None:
    """Refuse a keyword that the function of this name lacks, and suggest the nearest known one."""
    for name in keywords:
        if name not in known:
            nearest = difflib.get_close_matches(name, known, 1)
            hint = f"did you mean {nearest[0]!r}?" if nearest else f"it has {sorted(known)}"
            raise TypeError(f"{function}() has no option {name!r}; {hint}")


def check_finished(history: Any) -> None:
    """Pass on the Ctrl-C that ended a training run, if the run's ``History`` records one.

    A fit returns its best state so far when it is interrupted. A caller that would go on with that
    state, as a search over many fits would, must stop instead.
    """
    if history and history.interrupted:
        raise KeyboardInterrupt


def check_device(device: torch.device | str, purpose: str = "training") -> torch.device:
    """The device, if it has float64. ``purpose`` names what needs that."""
    device = torch.device(device)
    if device.type == "mps":
        raise ValueError(
            f"{purpose} needs float64, which Apple's GPUs (mps) lack; move the flow with "
            "flow.cpu(), or pass device='cpu' to fit"
        )
    return device


def check_count(value: Any, name: str, minimum: int = 0, maximum: float = math.inf) -> int:
    """``value`` as an int from ``minimum`` to ``maximum``. A float or a bool is refused."""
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
    number = float(value)
    if not low < number < high:
        raise ValueError(f"{name} must lie strictly between {low} and {high}, not {value}")
    return number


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
    """The widths of one or more hidden layers, from the option ``hidden_features``."""
    if not isinstance(widths, Sequence) or not widths:
        raise TypeError(f"hidden_features must list widths, such as (64, 64), not {widths!r}")
    return tuple(check_count(width, "each of hidden_features", minimum=1) for width in widths)


def check_sample_shape(n: int | Sequence[int]) -> tuple[int, ...]:
    """The shape that a count or a shape ``n`` stands for."""
    sizes = n if isinstance(n, Sequence) else [n]
    return tuple(check_count(size, "n") for size in sizes)


def draw_seed(generator: torch.Generator) -> int:
    """Draw a seed for another source of random numbers."""
    return int(torch.randint(2**62, (), generator=generator, device=generator.device))


def as_generator(seed: Seed) -> torch.Generator:
    """A private CPU generator. Its seed is an int, or one draw from the given generator.

    None stands for torch's global generator.
    """
    if seed is None:
        seed = torch.default_generator
    if isinstance(seed, torch.Generator):
        seed = draw_seed(seed)
    return torch.Generator("cpu").manual_seed(check_count(seed, "seed", maximum=2**64 - 1))
