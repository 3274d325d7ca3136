"""Describes an env by its code and its constants, so that two versions can be told apart.

Comments, docstrings, line numbers and the code that only draws the env make no difference. Nor does
a value that changes as the env plays, or a setting in a shared config that the env never names.
"""

from __future__ import annotations

import dis
import json
import zlib
from pathlib import Path
from types import CodeType
from typing import Any, Collection, Iterable, Mapping

import numpy as np

from ....portable.attributes import attributes_of
from ....portable.reachable_code import UserCode
from ..found_env import FoundEnv
from ..settings import SETTINGS

OUTLINE = "env.json"
"""Each line of this file has a checksum for each part of the env, or null for one that varies."""
_DRAWING_NAMES = ("render", "close", "metadata", "render_mode")
_STEPS_TO_LOOK_AT = (1, 10, 100, 1000)
_MAX_DEPTH = 10
_MAX_VALUES = 50_000
"""Only so many values are read of one attribute, apart from an array's numbers."""


class Outliner:
    """Writes the outline of the first innermost env that a process steps."""

    def __init__(self) -> None:
        self._env_class: type | None = None
        self._steps = 0
        self._checksums: dict[str, int | None] = {}

    def note_step(self, env: Any) -> None:
        """Look at the env now and then, and strike out the parts that have changed."""
        self._env_class = self._env_class or type(env)
        if type(env) is not self._env_class:
            return
        self._steps += 1
        if self._steps not in _STEPS_TO_LOOK_AT:
            return
        for name, checksum in _checksums_of(env).items():
            if self._steps == 1:
                self._checksums[name] = checksum
            elif self._checksums.get(name) != checksum:
                self._checksums[name] = None
        with Path(SETTINGS.traces, OUTLINE).open("a") as file:
            file.write(json.dumps(self._checksums) + "\n")


def _checksums_of(env: Any) -> dict[str, int]:
    """Return a checksum for each function, variable and attribute of an env."""
    code = UserCode()
    if isinstance(env, FoundEnv):
        if env.loop is not None:
            return {"reward": env.loop.env_checksum}
        code.add(env.function)
        env = env.game
    code.add(type(env))
    parts: dict[str, Any] = {"class": type(env).__name__}
    for function in code.functions:
        parts[function.__qualname__] = _instructions(function.__code__)
    names_in_code = code.names_used("LOAD_ATTR", "LOAD_CONST")
    for name, value in {**code.variables, **attributes_of(env)}.items():
        data = _DataReader(names_in_code).read(value)
        if data is not None:
            parts[name] = data

    checksums = {}
    for name, part in parts.items():
        if name.rpartition(".")[2] not in _DRAWING_NAMES:
            checksums[name] = zlib.crc32(repr(part).encode())
    return checksums


def _instructions(code: CodeType) -> list[Any]:
    """List what a function does, with the values of its constants and without its line numbers."""
    instructions = []
    for instruction in dis.get_instructions(code):
        argument = instruction.argval
        if isinstance(argument, CodeType):
            argument = _instructions(argument)
        elif isinstance(argument, frozenset):  # Its order changes from one process to another.
            argument = sorted(repr(item) for item in argument)
        instructions.append((instruction.opname, argument))
    return instructions


class _DataReader:
    """Reads one value as numbers and text, which are written alike in every process.

    Of an object, only the fields that the env's code names count. The same goes for a dict, if the
    code names any of its keys.
    """

    def __init__(self, names_in_code: Collection[str]) -> None:
        self._names_in_code = names_in_code
        self._values_left = _MAX_VALUES

    def read(self, value: Any, depth: int = 0) -> Any:
        """Return the value's data, or None if it has none that can be read."""
        self._values_left -= 1
        if isinstance(value, (int, float, str, np.generic)):
            return value
        if depth == _MAX_DEPTH:
            return None
        if hasattr(type(value), "__array__"):
            return self._read_array(value, depth)
        if isinstance(value, (list, tuple)):
            return self._read_all(value, depth)
        if isinstance(value, (set, frozenset)):
            return self._read_all(sorted(value, key=repr), depth)
        if isinstance(value, dict):
            return self._read_all(self._named_fields(value) or value.items(), depth)
        return self._read_all(self._named_fields(attributes_of(value)), depth) or None

    def _read_array(self, value: Any, depth: int) -> Any:
        try:
            array = np.asarray(value)
        except Exception:  # A tensor may be on a GPU, or have a gradient.
            return None
        if array.dtype.hasobject:
            return self._read_all(array.flat, depth)
        return array.shape, zlib.crc32(array.tobytes())

    def _read_all(self, items: Iterable[Any], depth: int) -> list[Any]:
        data = []
        for item in items:
            if self._values_left <= 0:
                break
            data.append(self.read(item, depth + 1))
        return data

    def _named_fields(self, fields: Mapping[Any, Any]) -> list[tuple[Any, Any]]:
        return [(key, value) for key, value in fields.items() if key in self._names_in_code]
