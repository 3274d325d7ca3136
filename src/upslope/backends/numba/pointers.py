"""C's pointers, for use inside Numba kernels. No index is checked.

Each function here is a Numba *intrinsic*. Numba calls it while it compiles a kernel, with the types
of the arguments. It returns its signature, and a function `emit` that writes its code in LLVM's
instructions. The docstrings say what that code does when the kernel runs.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.extending import intrinsic

Pointer = Any
"""An address inside a kernel. `pointer[i]` reads or writes the i-th number from there."""


@intrinsic
def at(typing_context: Any, numbers: Any, index: Any) -> Any:
    """Return a pointer to the number at `index` of a contiguous array, or of another pointer.

    This is C's `numbers + index`, so an array with several axes counts as flat. Indexing a pointer
    has no test for a negative index, which lets LLVM vectorize the loop around it.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        start, offset = arguments
        if isinstance(numbers, types.Array):
            start = context.make_array(numbers)(context, builder, start).data
        return builder.gep(start, [offset])

    stored_type = numbers.dtype
    if stored_type == types.boolean:
        stored_type = types.uint8
    return types.CPointer(stored_type)(numbers, types.intp), emit


@intrinsic
def as_floats(typing_context: Any, pointer: Any) -> Any:
    """Return the same address as a pointer to float32 numbers."""
    return types.CPointer(types.float32)(pointer), _emit_cast


@intrinsic
def as_integers(typing_context: Any, pointer: Any) -> Any:
    """Return the same address as a pointer to int64 numbers."""
    return types.CPointer(types.int64)(pointer), _emit_cast


def _emit_cast(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    """Emit a cast of the only argument to the pointer type that the signature returns."""
    return builder.bitcast(arguments[0], context.get_value_type(signature.return_type))


@intrinsic
def call_env(
    typing_context: Any,
    address: Any,
    operation: Any,
    state: Any,
    action: Any,
    generator: Any,
    results: Any,
) -> Any:
    """Call a compiled env's machine code with the other arguments, and return 0 if it succeeds.

    The env is called by its address, so that one cached kernel serves every compiled env.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        env_address, *env_arguments = arguments
        argument_types = [argument.type for argument in env_arguments]
        function_type = ir.FunctionType(ir.IntType(64), argument_types)
        function = builder.inttoptr(env_address, function_type.as_pointer())
        return builder.call(function, env_arguments)

    return types.int64(types.intp, types.int64, state, action, types.intp, results), emit
