"""Compiles an env's functions into the one C function through which they are called.

That function unpacks the action, calls `reset`, `step` or `mask`, and packs what it returns.
`definition.py` has its signature, and `glue.py` writes its source. A *leaf* is an innermost space
of a Dict or a Tuple, or a plain space itself.
"""

import math
import warnings
from typing import Any

import numba
import numpy as np
from numba import types
from numba.core.errors import NumbaError, NumbaWarning

from upslope.arrays import Array
from upslope.envs.compiled import glue
from upslope.envs.compiled.definition import (
    RESULTS,
    Definition,
    generator_address,
    holds_floats,
    packed_dtype,
)
from upslope.envs.compiled.extensions import generator_at, pointer_at
from upslope.envs.compiled.freezing import Freezer, Report, inner_jit
from upslope.envs.compiled.messages import refusal, refusal_for_numba_error
from upslope.errors import InputError
from upslope.policy.action_layout import ActionLayout
from upslope.policy.masks import Choices
from upslope.policy.observation_layout import Layout, nest, value_at

_ADDRESS = types.voidptr
_SIGNATURE = types.int64(types.int64, _ADDRESS, _ADDRESS, _ADDRESS, _ADDRESS)


class MachineCode:
    """An env's compiled C function, and the layout of what goes in and out of it.

    Making one raises `InputError` if the env cannot be compiled. With `report`, the compiled
    functions pass it the value of each of their operations.
    """

    def __init__(self, definition: Definition, report: Report | None = None) -> None:
        self._definition = definition
        self.observation_leaves = Layout(definition.observation_space).leaves
        self._action_leaves = ActionLayout(definition.action_space).leaves
        self.choices = Choices(definition.action_space)
        self.has_mask = "mask" in definition.functions
        self._require_supported_spaces()

        self._action_dtype = packed_dtype(self._action_leaves.values())
        self.observation_size = 0
        for leaf in self.observation_leaves.values():
            self.observation_size += math.prod(leaf.shape or ())
        self.results = max(RESULTS + self.observation_size, self.choices.size)
        """The length of the array to which a call writes. It has room for either a step's reward,
        `terminated` and observation, or a mask with one number for each choice."""

        self._freezer = Freezer(definition, "numba", report)
        self._namespace = _Namespace()
        self._function = self._compile(self._freezer.freeze_env())
        self.address = self._function.address

    def run(
        self, operation: int, state: Array, action: Array | None, rng: np.random.Generator
    ) -> Array | None:
        """Call the machine code, which changes `state`. Returns the results, or None on failure."""
        results = np.empty(self.results)
        action_address = 0 if action is None else action.ctypes.data
        has_failed = self._function.ctypes(
            operation,
            state.ctypes.data,
            action_address,
            generator_address(rng),
            results.ctypes.data,
        )
        if has_failed:
            return None
        return results

    def pack_action(self, action: Any) -> Array:
        """Copy an action into the record that the machine code reads, with one field for each leaf.

        Raises `InputError` if a part has the wrong size, or has a fraction where an integer is due.
        """
        packed = np.zeros((), self._action_dtype)
        for name, (path, leaf) in zip(packed.dtype.names, self._action_leaves.items(), strict=True):
            value = np.asarray(value_at(action, path))
            field = packed[name]
            if value.size != field.size:
                raise self._misfit_error(action)
            field[...] = value.reshape(field.shape)
            is_kept_whole = holds_floats(leaf) or (field == value).all()  # 1.5 would become 1.
            if not is_kept_whole:
                raise self._misfit_error(action)
        return packed

    def unpack_action(self, packed: Array) -> Any:
        """Return a packed action as the user's `step` gets it, with scalars as Python's numbers."""
        values = []
        for name in packed.dtype.names or ():
            field = packed[name]
            if field.ndim == 0:
                values.append(field.item())
            else:
                values.append(field)
        return nest(self._definition.action_space, iter(values))

    def _misfit_error(self, action: Any) -> InputError:
        space = self._definition.action_space
        return InputError(f"The action {action!r:.80} does not fit {space!s:.200}.")

    def _require_supported_spaces(self) -> None:
        leaves: list[Any] = [*self.observation_leaves.values(), *self._action_leaves.values()]
        for leaf in leaves:
            if leaf.dtype == np.float16:
                raise InputError("Numba has no float16. Make the env's spaces float32.")
        if self.has_mask and not self.choices.size:
            raise InputError("A Box action has no choices to mask. Leave mask out.")

    def _compile(self, frozen: Definition) -> Any:
        """Compile the C function around the user's functions.

        `frozen` has copies of those functions, in which the values of their globals are fixed. The
        C function catches any error from the dispatch function. That one picks `reset`, `step` or
        `mask`, calls it through its *caller*, and stores what it returns.
        """
        with warnings.catch_warnings(action="ignore", category=NumbaWarning):
            lines_by_role = {}
            for role, function in frozen.functions.items():
                caller = self._compile_caller(role, function, frozen.options[role])
                lines_by_role[role] = self._call_and_store(role, caller)
            dispatch_lines = glue.dispatch_function(frozen.state_size, lines_by_role)
            dispatch = inner_jit(self._namespace.define(dispatch_lines))
            dispatch_name = self._namespace.add(dispatch)
            dispatch_catching_errors = self._namespace.define(glue.guard_function(dispatch_name))
            return numba.cfunc(_SIGNATURE)(dispatch_catching_errors)

    def _compile_caller(self, role: str, function: Any, options: dict[str, Any]) -> Any:
        """Compile the caller of the user's `reset`, `step` or `mask`, as `role` says.

        The caller takes the addresses of the state, the action and the generator. It turns them
        into the arguments that the user's function expects, adds the `options`, and calls it.
        This is where Numba first meets the user's code, and infers the type that it returns.
        """
        definition = self._definition
        arguments = [glue.state_argument(definition.state_size)]
        if role == "step":
            leaves = self._action_leaves.values()
            arguments.append(glue.action_argument(definition.action_space, leaves))
        if role != "mask":
            arguments.append("generator_at(generator)")
        for name, value in options.items():
            _require_usable_option(name, value)
            arguments.append(self._namespace.add(value))

        lines = [
            "def call(state, action, generator):",
            f"    return {self._namespace.add(function)}({', '.join(arguments)})",
        ]
        caller = inner_jit(self._namespace.define(lines))
        try:
            caller.compile((_ADDRESS, _ADDRESS, _ADDRESS))
        except Exception as error:
            user_files = {original.__code__.co_filename for original in self._freezer.copies}
            code = definition.functions[role].__code__
            raise refusal_for_numba_error(error, code, user_files) from None
        return caller

    def _call_and_store(self, role: str, caller: Any) -> list[str]:
        """Write the lines that call a compiled caller, and store what it returns in the results."""
        return_type = caller.nopython_signatures[0].return_type
        # In the source, the returned value is kept in a variable that is named after the role.
        returned = glue.Expression(role, return_type)
        try:
            if role == "reset":
                store = glue.store_observation(returned, self._definition.observation_space)
            elif role == "step":
                store = glue.store_step(returned, self._definition.observation_space)
            else:
                store = glue.store_mask(returned, self.choices.size)
        except TypeError as error:  # The user's function returns a type that can never fit.
            code = self._definition.functions[role].__code__
            raise refusal(code.co_filename, code.co_firstlineno, f"{role} {error}") from None
        call = f"{returned.source} = {self._namespace.add(caller)}(state, action, generator)"
        return [call, *store]


def _require_usable_option(name: str, value: Any) -> None:
    """Refuse an option for which Numba has no type."""
    try:
        numba.typeof(value)
    except (ValueError, NumbaError):
        raise InputError(
            f"Numba cannot use the env option {name!r}, {value!r:.80}. Give numbers, text, "
            "arrays, tuples or lists of up to 1,000 items."
        ) from None


class _Namespace:
    """The globals of the source that is written for one env."""

    def __init__(self) -> None:
        self._globals: dict[str, Any] = {
            "__name__": __name__,
            "np": np,
            "carray": numba.carray,
            "generator_at": generator_at,
            "pointer_at": pointer_at,
        }

    def add(self, value: object) -> str:
        """Make a value a global, and return the name by which source can refer to it."""
        name = f"_constant_{len(self._globals)}"
        self._globals[name] = value
        return name

    def define(self, lines: list[str]) -> Any:
        """Run source that defines a function named `call`, and return that function."""
        scope = dict(self._globals)
        exec("\n".join(lines), scope)
        return scope["call"]
