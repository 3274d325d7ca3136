"""What envs commonly use and Numba lacks. The generator's methods draw NumPy's own numbers."""

from typing import Any

import numpy as np
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, overload, overload_method, register_model
from numba.np.random.generator_core import NumPyRandomGeneratorTypeModel

NUMBERS = types.Integer, types.Float, types.Boolean


class GeneratorType(types.NumPyRandomGeneratorType):  # type: ignore[misc]
    """Numba's generator, with the methods below in place of its own."""

    def __init__(self) -> None:
        super().__init__("Generator")
        self.name = "Generator"


_PLAIN, _GENERATOR = types.NumPyRandomGeneratorType("Generator"), GeneratorType()
register_model(GeneratorType)(NumPyRandomGeneratorTypeModel)


@intrinsic
def generator_at(_: Any, address: Any) -> Any:
    """A NumPy generator, from its `bitgen_t`: a state and three functions."""

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        words = builder.bitcast(values[0], cgutils.intp_t.as_pointer())
        bits = cgutils.create_struct_proxy(types.npy_bitgen)(context, builder)
        names = "state", "fnptr_next_uint64", "fnptr_next_uint32", "fnptr_next_double"
        for index, name in enumerate(names):
            setattr(bits, name, builder.load(builder.gep(words, [cgutils.intp_t(index)])))
        generator = cgutils.create_struct_proxy(_GENERATOR)(context, builder)
        generator.bit_generator = bits._getvalue()
        return generator._getvalue()

    return _GENERATOR(address), emit


@intrinsic
def _plain(_: Any, rng: Any) -> Any:
    return _PLAIN(rng), lambda context, builder, signature, values: values[0]


def _is_absent(argument: Any) -> bool:
    return argument is None or isinstance(argument, types.NoneType | types.Omitted)


# Numba wants each overload's signature to equal its implementation's, so they have no annotations.
# mypy: disable-error-code="no-untyped-def, no-untyped-call"


@overload_method(GeneratorType, "integers")
def _integers(rng, low, high=None, size=None, dtype=np.int64, endpoint=False):
    """Numba's needs both bounds, and returns any number for an empty range."""

    def integers(rng, low, high=None, size=None, dtype=np.int64, endpoint=False):
        if high is None:
            first, last = 0, low
        else:
            first, last = low, high
        if last + endpoint <= first:
            raise ValueError
        return _plain(rng).integers(np.int64(first), np.int64(last), size, dtype, endpoint)

    return (
        integers if isinstance(low, types.Integer) and not isinstance(high, types.Float) else None
    )


@overload_method(GeneratorType, "choice")
def _choice(rng, a, p=None):
    if isinstance(a, types.Integer):
        return lambda rng, a, p=None: _index(rng, a, p)
    return lambda rng, a, p=None: a[_index(rng, len(a), p)]


def _index(rng, count, p):
    raise NotImplementedError


@overload(_index)
def _compiled_index(rng, count, p):
    def weighted(rng, count, p):
        total = 0.0
        for share in p:
            total += share if share >= 0 else np.inf
        if len(p) != count or not abs(total - 1) < 1e-4:
            raise ValueError
        drawn, cumulative = rng.random(), 0.0
        for index in range(count - 1):
            cumulative += p[index]
            if drawn < cumulative / total:
                return index
        return count - 1

    return (lambda rng, count, p: rng.integers(count)) if _is_absent(p) else weighted


@overload(np.clip)
def _clip(a, a_min, a_max):
    def clip(a, a_min, a_max):
        raised = a_min if a < a_min else a
        return a_max if raised > a_max else raised

    return clip if all(isinstance(each, NUMBERS) for each in (a, a_min, a_max)) else None


@overload(float)
def _float(x):
    return (lambda x: 1.0 if x else 0.0) if isinstance(x, types.Boolean) else None


@overload(any)
def _any(items):
    return lambda items: len([item for item in items if item]) > 0


@overload(all)
def _all(items):
    return lambda items: len([item for item in items if not item]) == 0
