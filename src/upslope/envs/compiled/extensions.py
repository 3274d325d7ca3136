"""Adds to Numba some functions that envs commonly use, and that it lacks.

The methods that are added to the random generator draw the same numbers as NumPy's do.

Numba calls a function under `@overload` while it compiles, with the *types* of the arguments. The
function returns the implementation for those types, or None if it has none. A function under
`@intrinsic` returns a signature, and a function that emits the LLVM instructions.
"""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload, overload_method, register_model
from numba.np.random.generator_core import NumPyRandomGeneratorTypeModel

NUMBERS = (types.Integer, types.Float, types.Boolean)

_BIT_GENERATOR_FIELDS = ("state", "fnptr_next_uint64", "fnptr_next_uint32", "fnptr_next_double")
"""Numba's names for the first four words of NumPy's C structure `bitgen_t`."""
_PROBABILITY_SUM_TOLERANCE = 1e-4


class GeneratorType(types.NumPyRandomGeneratorType):  # type: ignore[misc]
    """Numba's type for a generator, with the `integers` and `choice` below in place of its own."""

    def __init__(self) -> None:
        super().__init__("Generator")
        self.name = "Generator"


register_model(GeneratorType)(NumPyRandomGeneratorTypeModel)
_EXTENDED_GENERATOR = GeneratorType()
_NUMBAS_GENERATOR = types.NumPyRandomGeneratorType("Generator")


@intrinsic
def pointer_at(_typing_context: Any, address: Any, index: Any, number_type: Any) -> Any:
    """Return `(number_type *) address + index`, as C would write it."""
    pointer_type = types.CPointer(number_type.instance_type)

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        address_value = arguments[0]
        index_value = arguments[1]
        first_number = builder.bitcast(address_value, context.get_value_type(pointer_type))
        return builder.gep(first_number, [index_value])  # `gep` is LLVM's pointer arithmetic.

    return pointer_type(address, types.intp, number_type), emit


@intrinsic
def generator_at(_typing_context: Any, address: Any) -> Any:
    """Return a generator that draws from the NumPy bit generator at this address.

    The address is that of NumPy's C structure `bitgen_t`. Its first four words, which point to the
    state and to three functions that draw from it, are copied into Numba's own structure.
    """

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        words = builder.bitcast(arguments[0], cgutils.intp_t.as_pointer())
        bit_generator = cgutils.create_struct_proxy(types.npy_bitgen)(context, builder)
        for index, field in enumerate(_BIT_GENERATOR_FIELDS):
            word = builder.load(builder.gep(words, [cgutils.intp_t(index)]))
            setattr(bit_generator, field, word)
        generator = cgutils.create_struct_proxy(_EXTENDED_GENERATOR)(context, builder)
        generator.bit_generator = bit_generator._getvalue()
        return generator._getvalue()

    return _EXTENDED_GENERATOR(address), emit


@intrinsic
def _with_numbas_methods(_typing_context: Any, rng: Any) -> Any:
    """Return the same generator under Numba's own type, so that its methods are Numba's."""

    def emit(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return arguments[0]

    return _NUMBAS_GENERATOR(rng), emit


# Numba wants each overload's signature to equal its implementation's, so they have no annotations.
# mypy: disable-error-code="no-untyped-def, no-untyped-call"
# Numba's errors name `_integers` and `_choice`, and `messages.py` looks for those names.


@overload_method(GeneratorType, "integers")
def _integers(rng, low, high=None, size=None, dtype=np.int64, endpoint=False):
    """Provide `rng.integers`. Numba's needs both bounds, and draws even from an empty range."""
    if not isinstance(low, types.Integer) or isinstance(high, types.Float):
        return None

    def integers(rng, low, high=None, size=None, dtype=np.int64, endpoint=False):
        if high is None:
            start = 0
            stop = low
        else:
            start = low
            stop = high
        if stop + endpoint <= start:  # The range is empty. With `endpoint`, it includes `stop`.
            raise ValueError
        numbas_rng = _with_numbas_methods(rng)
        return numbas_rng.integers(np.int64(start), np.int64(stop), size, dtype, endpoint)

    return integers


@overload_method(GeneratorType, "choice")
def _choice(rng, a, p=None):
    """Provide `rng.choice` for one item: of a sequence `a`, or of the numbers below an integer."""
    if isinstance(a, types.Integer):
        return lambda rng, a, p=None: _draw_index(rng, a, p)
    return lambda rng, a, p=None: a[_draw_index(rng, len(a), p)]


def _draw_index(rng, count, p):
    """Draw an index below `count`, with the probabilities `p`. Only compiled code can call this."""
    raise NotImplementedError


@overload(_draw_index)
def _overload_draw_index(rng, count, p):
    """Provide `_draw_index`, with the draws and the checks that NumPy's `choice` makes."""
    if p is None or isinstance(p, types.NoneType | types.Omitted):
        return lambda rng, count, p: rng.integers(count)

    def draw_weighted(rng, count, p):
        total = 0.0
        for probability in p:
            if not probability >= 0:  # Written so, it refuses NaN too.
                raise ValueError
            total += probability
        if len(p) != count or abs(total - 1) >= _PROBABILITY_SUM_TOLERANCE:
            raise ValueError
        drawn = rng.random()
        cumulative = 0.0
        for index in range(count - 1):
            cumulative += p[index]
            if drawn < cumulative / total:
                return index
        return count - 1

    return draw_weighted


@overload(np.clip)
def _overload_clip(a, a_min, a_max):
    """Provide `np.clip` for single numbers. Numba's takes only arrays."""
    for argument_type in a, a_min, a_max:
        if not isinstance(argument_type, NUMBERS):
            return None

    def clip(a, a_min, a_max):
        at_least_min = a_min if a < a_min else a
        return a_max if at_least_min > a_max else at_least_min

    return clip


@overload(float)
def _overload_float(x):
    """Provide `float` for a truth value."""
    if not isinstance(x, types.Boolean):
        return None
    return lambda x: 1.0 if x else 0.0


@overload(any)
def _overload_any(items):
    """Provide `any`, by counting the true items."""

    def is_any_true(items):
        true_items = 0
        for item in items:
            if item:
                true_items += 1
        return true_items > 0

    return is_any_true


@overload(all)
def _overload_all(items):
    """Provide `all`, by counting the false items."""

    def are_all_true(items):
        false_items = 0
        for item in items:
            if not item:
                false_items += 1
        return false_items == 0

    return are_all_true
