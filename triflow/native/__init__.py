"""Fused CPU kernels, which are built with the package if there is a C compiler.

Torch's operations define every result, and the tests hold the kernels to them.
"""

from triflow.native.calls import Record, applies, record, run
from triflow.native.library import describe_path, mention_slow_path

__all__ = ["Record", "applies", "describe_path", "mention_slow_path", "record", "run"]
