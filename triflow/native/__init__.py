"""Fused CPU kernels, which are built with the package if there is a C compiler.

Torch's operations define every result, and the tests hold the kernels to them. ``library.py`` finds
the compiled code, and ``calls.py`` passes it records of tensors. ``flow/fused.py`` and the training
code fill those records. The C is in ``c/``, and ``c/records.h`` declares all that it is passed.
"""

from triflow.native.calls import Record, applies, record, run, update
from triflow.native.library import describe_path, mention_slow_path

__all__ = ["Record", "applies", "describe_path", "mention_slow_path", "record", "run", "update"]
