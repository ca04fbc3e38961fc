"""What later stages see of a column, for one block: the twin of ``conditioners/features.py``."""

import math

from triflow.columns.mixed import same
from triflow.conditioners.features import bound
from triflow.kernels.margins import Column
from triflow.kernels.simd import Doubles, Floats, Pointer, compiled, doubles, floats, formula

formula(bound)
formula(same)
PLAIN_FEATURES = 2  # A number's bounded level and its bounded residual come before its waves.
_ROOT_2 = math.sqrt(2)


@compiled
def describe_number(x: Pointer[Floats], column: Column, bounded: Floats, residual: Floats) -> None:
    x[0], x[1] = bounded, bound(residual)
    if column.frequencies:
        _describe_waves(x, column, bounded)


@compiled
def describe_angle(x: Pointer[Floats], column: Column, angle: Floats) -> None:
    sine, cosine = _describe_waves(x, column, angle)
    x[0], x[1] = _ROOT_2 * cosine, _ROOT_2 * sine


@compiled
def _describe_waves(x: Pointer[Floats], column: Column, level: Floats) -> tuple[Floats, Floats]:
    """Set the waves, each from the one an octave below, and give the first sine and cosine."""
    sines = x + PLAIN_FEATURES
    cosines = sines + column.frequencies
    first = sine, cosine = level.sin(), level.cos()
    amplitude = 1.0
    for octave in range(column.frequencies):
        sines[octave], cosines[octave] = amplitude * sine, amplitude * cosine
        # Squaring the point on the unit circle would square its radius's error too, so that is
        # mended.
        shrink = 2 - sine * sine - cosine * cosine
        sine, cosine = 2 * sine * cosine * shrink, (cosine - sine) * (cosine + sine) * shrink
        amplitude /= _ROOT_2
    return first


@compiled
def describe_flags(x: Pointer[Floats], column: Column, values: Doubles) -> None:
    for flag in range(column.flags):
        x[flag] = floats(column.flag_sizes[flag]).where(
            same(values, doubles(column.flagged[flag])), 0
        )
