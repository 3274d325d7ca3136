"""Compiles an env's functions, and writes the one C function through which they are called.

That function unpacks the action, and packs whatever the user's functions return. `definition.py`
has its signature.
"""

import math
import warnings
from collections.abc import Iterator
from types import FunctionType
from typing import Any, cast

import numba
import numpy as np
from gymnasium.spaces import Dict, Space, Tuple
from numba import types
from numba.core.errors import NumbaError, NumbaWarning
from numba.extending import intrinsic

from upslope.arrays import Array
from upslope.envs.compiled.definition import (
    MASK,
    RESET,
    RESULTS,
    Definition,
    generator_address,
    holds_floats,
)
from upslope.envs.compiled.extensions import NUMBERS, generator_at
from upslope.envs.compiled.freezing import Freezer, Report, Target, inner_jit
from upslope.envs.compiled.messages import explained, refusal
from upslope.errors import InputError
from upslope.policy.action_layout import ActionLayout
from upslope.policy.masks import Choices
from upslope.policy.observation_layout import Layout, at, children_of, leaves_of, nest, record_dtype

_PARAMETERS = "operation, state, action, generator, address"
_SIGNATURE = types.int64(types.int64, *[types.voidptr] * 4)


def digest_of(definition: Definition) -> str:
    """Name all that would go into the env's machine code."""
    return _freeze(definition, "digest")[0].digest.hexdigest()


def in_plain_python(definition: Definition, report: Report | None = None) -> Definition:
    """Copy the env's functions and all that they read, with nothing left that Numba runs."""
    functions = {}
    options = {}
    for role, (function, *values) in _freeze(definition, "python", report)[1].items():
        functions[role] = function
        options[role] = dict(zip(definition.options[role], values, strict=True))
    return definition._replace(functions=functions, options=options)


def _freeze(
    definition: Definition, target: Target, report: Report | None = None
) -> tuple[Freezer, dict[str, Any]]:
    """Freeze the env. Returns the freezer, and each role's function followed by its options."""
    freezer = Freezer(definition.functions["step"].__module__, target, report)
    frozen = {}
    freezer.note(definition.state_size)
    for space in definition.observation_space, definition.action_space:
        for path, leaf in leaves_of(space, "observation or action"):
            facts = (getattr(leaf, name, 0) for name in ("shape", "dtype", "n", "nvec"))
            freezer.note(path, type(leaf), *(np.ravel(fact).tolist() for fact in facts))
    for role, function in definition.functions.items():
        if role != "render":
            values = definition.options[role].values()
            options = [freezer.freeze(value, function.__code__) for value in values]
            frozen[role] = freezer.function(cast(FunctionType, function)), *options
    return freezer, frozen


class Code:
    def __init__(self, definition: Definition, report: Report | None = None) -> None:
        self._definition = definition
        self.observations = Layout(definition.observation_space).leaves
        self.actions = ActionLayout(definition.action_space).leaves
        self.choices = Choices(definition.action_space)
        self.has_mask = "mask" in definition.functions
        leaves: list[Any] = [*self.observations.values(), *self.actions.values()]
        if any(leaf.dtype == np.float16 for leaf in leaves):
            raise InputError("Numba has no float16. Make the env's spaces float32.")
        if self.has_mask and not self.choices.size:
            raise InputError("A Box action has no choices to mask. Leave mask out.")
        self.action_dtype = record_dtype(
            [np.dtype((_slot(leaf), leaf.shape)) for leaf in self.actions.values()]
        )
        self.observation_size = 0
        for leaf in self.observations.values():
            self.observation_size += math.prod(leaf.shape or ())
        self.results = max(RESULTS + self.observation_size, self.choices.size)

        self._freezer, frozen = _freeze(definition, "numba", report)
        self._names = {"np": np, "carray": numba.carray, "_generator": generator_at, "_at": _at}
        with warnings.catch_warnings(action="ignore", category=NumbaWarning):
            calls = {role: self._compile(role, *each) for role, each in frozen.items()}
            self._function = numba.cfunc(_SIGNATURE)(self._define(self._dispatch(calls)))
        self.address = self._function.address

    def run(
        self, operation: int, state: Array, action: Array | None, rng: np.random.Generator
    ) -> Array | None:
        """Call the machine code, which changes `state`. Returns the results, or None on failure."""
        results = np.empty(self.results)
        action_address = 0 if action is None else action.ctypes.data
        addresses = state.ctypes.data, action_address, generator_address(rng), results.ctypes.data
        if self._function.ctypes(operation, *addresses):
            return None
        return results

    def packed(self, action: Any) -> Array:
        """Lay an action out as the machine code reads it."""
        packed = np.zeros((), self.action_dtype)
        for name, (path, leaf) in zip(packed.dtype.names, self.actions.items(), strict=True):
            value = np.asarray(at(action, path))
            place = packed[name]
            if value.size == place.size:
                place[...] = value.reshape(place.shape)
            if value.size != place.size or not (holds_floats(leaf) or (place == value).all()):
                space = self._definition.action_space
                raise InputError(f"The action {action!r:.80} does not fit {space!s:.200}.")
        return packed

    def unpacked(self, packed: Array) -> Any:
        """Return a packed action as the user's `step` gets it."""
        leaves = []
        for name in packed.dtype.names or ():
            leaf = packed[name]
            leaves.append(leaf if leaf.ndim else leaf.item())
        return nest(self._definition.action_space, iter(leaves))

    def _compile(self, role: str, function: Any, *options: Any) -> list[str]:
        """The lines that call one of the user's functions, and write its results."""
        definition = self._definition
        arguments = [f"carray(_at(state, 0, np.float64), {definition.state_size})"]
        for name, value in zip(definition.options[role], options, strict=True):
            try:
                numba.typeof(value)
            except (ValueError, NumbaError):
                raise InputError(
                    f"Numba cannot use the env option {name!r}, {value!r:.80}. Give numbers, text, "
                    "arrays, tuples or lists of up to 1,000 items."
                ) from None
        if role == "step":
            arguments.append(self._action(definition.action_space, iter(self._action_leaves())))
        arguments += ["_generator(generator)"] * (role != "mask") + [*map(self._name, options)]
        line = f"return {self._name(function)}({', '.join(arguments)})"
        caller = inner_jit(self._define(["def call(state, action, generator):", f"    {line}"]))
        code = function.py_func.__code__
        try:
            caller.compile((types.voidptr,) * 3)
        except Exception as error:
            files = {each.__code__.co_filename for each in self._freezer.functions}
            raise explained(error, code, files) from None

        kind = caller.nopython_signatures[0].return_type
        lines = [f"{role} = {self._name(caller)}(state, action, generator)"]
        try:
            return [*lines, *self._results(role, kind)]
        except TypeError as error:
            raise refusal(code.co_filename, code.co_firstlineno, f"{role} {error}") from None

    def _results(self, role: str, kind: Any) -> Iterator[str]:
        if role == "mask":
            yield from _numbers(role, kind, (self.choices.size,), np.dtype(float), "0")
            return
        value = role
        if role == "step":
            if not isinstance(kind, types.BaseTuple) or len(kind) != 3:
                given = f"{len(kind)} values" if isinstance(kind, types.BaseTuple) else _named(kind)
                raise TypeError(
                    f"should return (observation, reward, terminated) on every path, but "
                    f"returns {given}. A time limit is max_steps."
                )
            for index, name in (1, "reward"), (2, "terminated"):
                if not isinstance(kind[index], NUMBERS):
                    raise TypeError(f"returns {_named(kind[index])} as {name}, and not one number.")
                yield f"results[{index - 1}] = step[{index}]"
            if isinstance(kind[2], types.Float) or (
                isinstance(kind[1], types.Boolean) and not isinstance(kind[2], types.Boolean)
            ):
                raise TypeError(
                    "should return the reward second, and third True or False for terminated."
                )
            value, kind = "step[0]", kind[0]
        start = RESULTS
        for part, own, leaf in _parts(value, kind, self._definition.observation_space):
            yield from _numbers(part, own, leaf.shape, leaf.dtype, str(start))
            start += math.prod(leaf.shape)

    def _action_leaves(self) -> Iterator[str]:
        start = 0
        for leaf in self.actions.values():
            pointer = f"_at(action, {start}, np.{_slot(leaf).__name__})"
            shape = tuple(map(int, leaf.shape))
            yield f"carray({pointer}, {shape})" if shape else f"{pointer}[0]"
            start += math.prod(shape)

    def _action(self, space: Space[Any], leaves: Iterator[str]) -> str:
        parts = {key: self._action(child, leaves) for key, child in children_of(space).items()}
        if isinstance(space, Dict):
            # With values of unlike types, Numba resolves the keys as it compiles.
            return (
                "{'': None, " + ", ".join(f"{key!r}: {part}" for key, part in parts.items()) + "}"
            )
        return f"({', '.join(parts.values())},)" if isinstance(space, Tuple) else next(leaves)

    def _dispatch(self, calls: dict[str, list[str]]) -> list[str]:
        clear = f"for i in range({self._definition.state_size}): _at(state, 0, np.float64)[i] = 0"
        branches = {
            f"if operation == {RESET}:": [clear, *calls["reset"]],
            f"elif operation == {MASK}:": calls.get("mask", ["pass"]),
            "else:": calls["step"],
        }
        head = f"def call({_PARAMETERS}):"
        lines = [head, "    results = _at(address, 0, np.float64)"]
        for test, body in branches.items():
            lines += [f"    {test}", *(f"        {line}" for line in body)]
        # Numba takes seconds over a long `try`, so that gets a function of its own.
        unguarded = self._name(inner_jit(self._define([*lines, "    return 0"])))
        attempt = f"    try: return {unguarded}({_PARAMETERS})"
        return [head, attempt, "    except Exception: return 1"]

    def _name(self, value: Any) -> str:
        self._names[name := f"_constant_{len(self._names)}"] = value
        return name

    def _define(self, lines: list[str]) -> Any:
        namespace = self._names | {"__name__": __name__}
        exec("\n".join(lines), namespace)
        return namespace["call"]


def _named(kind: Any) -> str:
    return "None" if isinstance(kind, types.NoneType | types.Optional) else f"{kind!s:.80}"


def _slot(leaf: Any) -> type[Any]:
    return np.float64 if holds_floats(leaf) else np.int64


def _parts(value: str, kind: Any, space: Any) -> Iterator[tuple[str, Any, Any]]:
    """Each leaf of an observation: its expression, its type and its space."""
    children = children_of(space)
    if not children:
        yield value, kind, space
        return
    if isinstance(space, Tuple) and isinstance(kind, types.BaseTuple):
        kinds = dict(enumerate(kind))
    elif isinstance(space, Dict) and isinstance(kind, types.LiteralStrKeyDict):
        kinds = dict(zip(kind.fields, kind.types, strict=True))
    elif isinstance(space, Dict) and isinstance(kind, types.DictType):
        kinds = dict.fromkeys(children, kind.value_type)
    else:
        kinds = {}
    if kinds.keys() != children.keys():
        form = "a dict with the keys" if isinstance(space, Dict) else "a tuple with the parts"
        raise TypeError(f"should return {form} of {space!s:.200}, but returns {_named(kind)}.")
    for key, child in children.items():
        yield from _parts(f"{value}[{key!r}]", kinds[key], child)


def _numbers(
    value: str, kind: Any, shape: tuple[int, ...], dtype: Any, start: str
) -> Iterator[str]:
    """The lines that write a number, or nested sequences of them, to `results` from `start` on."""
    size, stride = math.prod(shape), math.prod(shape[1:])
    if isinstance(kind, NUMBERS) and size == 1:
        yield f"results[{start}] = np.{dtype.name.replace('bool', 'bool_')}({value})"
        if dtype.kind != "f":
            yield f"if results[{start}] != {value}: return 1"
    elif isinstance(kind, types.BaseTuple | types.LiteralList) and shape[:1] == (len(kind.types),):
        for index, item in enumerate(kind.types):
            place = f"{start} + {index * stride}"
            yield from _numbers(f"{value}[{index}]", item, shape[1:], dtype, place)
    elif isinstance(kind, types.Array) and kind.ndim == 0:
        yield from _numbers(f"{value}[()]", kind.dtype, shape, dtype, start)
    elif isinstance(kind, types.Array | types.List) and shape:
        is_deep = isinstance(kind, types.Array) and kind.ndim > 1
        item, counter = kind.copy(ndim=kind.ndim - 1) if is_deep else kind.dtype, f"i{len(shape)}"
        yield f"if len({value}) != {shape[0]}: return 1"
        yield f"for {counter} in range({shape[0]}):"
        place = f"{start} + {counter} * {stride}"
        yield from (
            f"    {line}" for line in _numbers(f"{value}[{counter}]", item, shape[1:], dtype, place)
        )
    else:
        raise TypeError(
            f"returns {_named(kind)}, where its space asks for numbers of shape {shape}."
        )


@intrinsic
def _at(_: Any, address: Any, index: Any, number: Any) -> Any:
    """A pointer to the number with this index, of this NumPy type."""
    pointer = types.CPointer(number.instance_type)

    def emit(context: Any, builder: Any, signature: Any, values: Any) -> Any:
        return builder.gep(builder.bitcast(values[0], context.get_value_type(pointer)), [values[1]])

    return pointer(address, types.intp, number), emit
