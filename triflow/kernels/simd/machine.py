"""What the kernels need to know of the CPU that Numba compiles for."""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.core.registry import cpu_target
from numba.extending import intrinsic

_TRIPLE, _, _FEATURE_LIST = cpu_target.target_context.codegen().magic_tuple()
_FEATURES = _FEATURE_LIST.split(",")
_IS_X86 = _TRIPLE.startswith("x86_64")

# These are the float32 numbers in one of the CPU's vector registers, and the count of registers.
REGISTER_LANES = 16 if "+avx512f" in _FEATURES else 8 if "+avx" in _FEATURES else 4
REGISTERS = 16 if _IS_X86 and REGISTER_LANES < 16 else 32
# A vector fills two registers, so that the CPU always has two independent operations to overlap.
LANES = 2 * REGISTER_LANES

_FLUSH_BITS = 0x8040  # In x86's control register, these read and write subnormal numbers as zero.


@intrinsic
def flush_subnormals(typing_context: Any) -> Any:
    """Treat subnormal numbers, which many x86 CPUs are slow at, as zero. Give the earlier mode."""

    def emit(context: Any, builder: ir.IRBuilder, *_: Any) -> ir.Value:
        mode = _control_register(builder, "stmxcsr", cgutils.int32_t(0))
        _control_register(builder, "ldmxcsr", builder.or_(mode, cgutils.int32_t(_FLUSH_BITS)))
        return mode

    return types.int32(), emit


@intrinsic
def restore_subnormals(typing_context: Any, mode: Any) -> Any:
    """Go back to the mode that ``flush_subnormals`` gave."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        _control_register(builder, "ldmxcsr", *arguments)

    return types.none(types.int32), emit


def _control_register(builder: ir.IRBuilder, instruction: str, mode: ir.Value) -> ir.Value:
    """Store the control register to a slot that holds ``mode``, or load it from there."""
    slot = cgutils.alloca_once_value(builder, mode)
    if _IS_X86:
        signature = ir.FunctionType(ir.VoidType(), [cgutils.voidptr_t])
        name = f"llvm.x86.sse.{instruction}"
        function = cgutils.get_or_insert_function(builder.module, signature, name)
        builder.call(function, [builder.bitcast(slot, cgutils.voidptr_t)])
    return builder.load(slot)
