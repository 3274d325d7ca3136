"""Copies a user's functions, with all that they read, and computes a digest of it all.

Numba bakes the values of globals into machine code. To *freeze* a function is to copy it together
with those values, and with the user's other functions that it calls. Machine code is reused only
where the digest says that every function and constant is the same, and none is kept on disk.
"""

import hashlib
import marshal
from collections.abc import Callable
from functools import cache
from types import CellType, CodeType, FunctionType, ModuleType
from typing import Any, Literal, cast

import numba
import numpy as np
from numba.extending import is_jitted

from upslope.arrays import Array
from upslope.envs.compiled.definition import Definition
from upslope.envs.compiled.hazards import refuse_hazards, refuse_undefined_globals
from upslope.envs.compiled.operations import REPORT, reporting
from upslope.policy.observation_layout import leaves_of
from upslope.portable.reachable_code import UserCode, operands

Target = Literal["numba", "python", "digest"]
"""What the copied functions are for.

- "numba": they will be compiled.
- "python": they will run as plain Python, and so will the user's `@njit` helpers.
- "digest": only the digest is wanted. No array is copied, which makes this quick enough to do each
  time a copy of the env is made.
"""

Report = Callable[[float, bool, Any], Any]
"""Takes the line of an operation, whether it is a comparison, and its value. Returns the value."""

_SCALAR_TYPES = (bool, int, float, complex, str, bytes, np.generic, type(None))
_SPACE_ATTRIBUTES = ("shape", "dtype", "n", "nvec")
"""All that the machine code knows of a space. Its bounds do not matter."""

_marshalled = cache(marshal.dumps)


def digest_of(definition: Definition) -> str:
    """Return a hash of all that would go into the env's machine code."""
    freezer = Freezer(definition, "digest")
    freezer.freeze_env()
    return freezer.digest.hexdigest()


def in_plain_python(definition: Definition, report: Report | None = None) -> Definition:
    """Copy the env's functions and all that they read, with nothing left that Numba runs."""
    return Freezer(definition, "python", report).freeze_env()


def inner_jit(function: FunctionType) -> Any:
    """Hand a function to Numba, with its indices checked, for only compiled code to call."""
    return numba.njit(boundscheck=True, no_cfunc_wrapper=True, no_cpython_wrapper=True)(function)


class Freezer:
    """Copies one env for a target, and adds all that it meets to `digest`.

    With `report`, the copied functions pass it the value of each of their operations.
    """

    def __init__(
        self, definition: Definition, target: Target, report: Report | None = None
    ) -> None:
        self._definition = definition
        self._target = target
        self._report = report
        self._env_module = str(definition.functions["step"].__module__)
        self._user_code = UserCode()
        self._user_code.adopt(self._env_module)
        self.digest = hashlib.sha256()
        self.copies: dict[FunctionType, Any] = {}
        """The copy of each of the user's functions that has been met."""
        self._uncopied: list[object] = []
        """The digest knows these values by their addresses, so they have to be kept alive."""

    def freeze_env(self) -> Definition:
        """Return the env with frozen functions and options, and without `render`."""
        definition = self._definition
        self._note(definition.state_size)
        for space in definition.observation_space, definition.action_space:
            for path, leaf in leaves_of(space, "observation or action"):
                self._note(path, type(leaf))
                for attribute in _SPACE_ATTRIBUTES:
                    self._note(np.ravel(getattr(leaf, attribute, 0)).tolist())

        functions = {}
        options = {}
        for role, function in definition.functions.items():
            if role != "render":
                options[role] = self._freeze_values(definition.options[role], function.__code__)
                functions[role] = self._freeze_function(cast(FunctionType, function))
        return definition._replace(functions=functions, options=options)

    def _freeze(self, value: Any, reader: CodeType) -> Any:
        """Add a value to the digest, and return what the copied functions get in its place.

        The value is a global, a closure's variable, a default or an option. `reader` is the code of
        the function that uses it. The user's functions and modules, arrays, lists and tuples are
        copied, and anything else is returned as it is.
        """
        if is_jitted(value) and self._is_users(value.__module__):
            value = value.py_func
        if isinstance(value, FunctionType) and self._is_users(value.__module__):
            return self._freeze_function(value)
        if self._is_users_module(value):
            return self._freeze_module(value, reader, enclosing={value})
        if isinstance(value, np.ndarray):
            return self._freeze_array(value)
        if isinstance(value, list | tuple):
            return self._freeze_sequence(value, reader)

        identity = value if isinstance(value, _SCALAR_TYPES) else id(value)
        self._note(identity, type(value))
        self._uncopied.append(value)
        return value

    def _freeze_values(self, values: dict[str, Any], reader: CodeType) -> dict[str, Any]:
        return {name: self._freeze(value, reader) for name, value in values.items()}

    def _freeze_function(self, function: FunctionType) -> Any:
        """Copy a function, with frozen defaults, globals and closure. Each is copied only once."""
        if function in self.copies:
            # The digest has its code already, so it only needs to know which function this is.
            self._note(list(self.copies).index(function))
            return self.copies[function]
        code = function.__code__
        copy = self._copy_without_variables(function)
        # It is listed before its variables are frozen, since they may lead back to it.
        self.copies[function] = inner_jit(copy) if self._target == "numba" else copy
        self.digest.update(_marshalled(code))

        global_names = operands(code, "LOAD_GLOBAL")
        global_values = {}
        for name in global_names:
            if name in function.__globals__:
                global_values[name] = function.__globals__[name]
        closure_values = {}
        for name, cell in _closure_cells(function).items():
            closure_values[name] = cell.cell_contents
        refuse_hazards(code, global_values | closure_values)
        refuse_undefined_globals(function, global_names)

        copy.__globals__.update(self._freeze_values(global_values, code))
        for name, cell in _closure_cells(copy).items():
            cell.cell_contents = self._freeze(closure_values[name], code)
        return self.copies[function]

    def _copy_without_variables(self, function: FunctionType) -> FunctionType:
        """Copy a function's code and defaults, with globals and a closure that are still empty."""
        code = function.__code__
        new_globals = {
            "__name__": str(function.__module__),
            "__builtins__": function.__globals__["__builtins__"],
        }
        empty_cells = tuple(CellType() for _ in code.co_freevars)
        copy = FunctionType(code, new_globals, function.__name__, closure=empty_cells)
        if self._report is not None:
            copy.__code__ = reporting(code)
            new_globals[REPORT] = self._report
        if function.__defaults__:
            copy.__defaults__ = self._freeze_sequence(function.__defaults__, code)
        copy.__kwdefaults__ = dict(function.__kwdefaults__ or {})
        self._freeze_values(copy.__kwdefaults__, code)  # Only so that they count in the digest.
        return copy

    def _freeze_module(
        self, module: ModuleType, reader: CodeType, enclosing: set[ModuleType]
    ) -> ModuleType:
        """Copy one of the user's modules, with only the attributes that the `reader` may use.

        `enclosing` has this module and those through which it was reached. They are not entered
        again, so that modules which import each other cause no endless recursion.
        """
        copy = ModuleType(module.__name__)
        for name in operands(reader, "LOAD_ATTR", "LOAD_METHOD"):
            if name not in vars(module):
                continue
            value = vars(module)[name]
            if not self._is_users_module(value):
                setattr(copy, name, self._freeze(value, reader))
            elif value not in enclosing:
                setattr(copy, name, self._freeze_module(value, reader, enclosing | {value}))
        return copy

    def _freeze_array(self, array: Array) -> Array:
        """Return a copy that cannot be changed."""
        self._note(array.dtype, array.shape)
        self.digest.update(array.tobytes())
        if self._target == "digest":
            return array
        copy = array.copy()
        copy.flags.writeable = False
        return copy

    def _freeze_sequence(self, sequence: list[Any] | tuple[Any, ...], reader: CodeType) -> Any:
        """Freeze each item. Numba takes no list as a constant, so it is given a tuple instead."""
        self._note(type(sequence), getattr(sequence, "_fields", None), len(sequence))
        items = [self._freeze(item, reader) for item in sequence]
        if isinstance(sequence, tuple):
            make_tuple = getattr(sequence, "_make", tuple)  # A named tuple keeps its type.
            return make_tuple(items)
        if self._target == "python":
            return items
        # Numba can index a tuple by a variable only if its items have one type.
        item_types = {type(item) for item in items}
        if item_types == {int, float}:
            return tuple(float(item) for item in items)
        return tuple(items)

    def _note(self, *facts: object) -> None:
        """Add facts to the digest."""
        self.digest.update(repr(facts).encode())

    def _is_users(self, module_name: str | None) -> bool:
        """Say whether the module of this name is the user's own, and not a library's."""
        return str(module_name) == self._env_module or self._user_code.owns(module_name)

    def _is_users_module(self, value: object) -> bool:
        return isinstance(value, ModuleType) and self._is_users(value.__name__)


def _closure_cells(function: FunctionType) -> dict[str, CellType]:
    """Return the cells of a function's closure, by the names of their variables."""
    return dict(zip(function.__code__.co_freevars, function.__closure__ or (), strict=True))
