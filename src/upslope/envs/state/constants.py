"""Tells whether the values that training never changes are the same when a run is resumed.

They are not stored, but left to the env's constructor. That may draw its levels with no seed, or
read a file or an environment variable that has changed. So a checksum of each is kept.
"""

import argparse
import hashlib
import os
import time
from collections.abc import Iterable
from datetime import datetime
from types import SimpleNamespace
from typing import Any

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from upslope.arrays import Array
from upslope.envs.state.checksums import is_code
from upslope.envs.state.objects import SHARED, Objects, Slot
from upslope.envs.state.reachable_code import operands
from upslope.envs.state.secret_text import is_secret

_CLOCKS = time.time, time.monotonic, time.perf_counter
_START_UP_SECONDS = 120
"""A time that a fresh env holds is taken for a reading of the clock if it is this recent."""


class Constants:
    """For envs that are fresh from their first reset."""

    def __init__(self, objects: Objects) -> None:
        self._objects = objects
        self._rows: dict[Slot, tuple[int, int] | None] = {}
        self._first_environment = self._environment()

    def save(self, unchanged: Iterable[Slot], at_start: bool) -> Array:
        """Return `[value, 2]`: a number that names each value, and its checksum."""
        rows = []
        for slot in unchanged:
            if slot not in self._rows:
                self._rows[slot] = self._row(slot)
            if (row := self._rows[slot]) is not None:
                rows.append(row)
        environment = self._first_environment if at_start else self._environment()
        rows.extend(environment.values())
        return np.array(rows, np.int64).reshape(-1, 2)

    def differing(self, saved: Array) -> list[str]:
        """Name the values that are not as they were saved. Call it before anything is restored."""
        objects = self._objects
        checksums = dict(saved.tolist())
        read = set()
        for function in objects.code.functions:
            read.update(operands(function.__code__, "LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST"))

        labels = []
        for name, keys in objects.first_marks.items():
            for key in keys:
                slot = name, key
                if _number(slot) not in checksums:
                    continue
                row = self._row(slot)
                if row and row[1] != checksums[row[0]] and self._may_matter(slot, read):
                    labels.append(objects.label(slot))
        for variable, (number, checksum) in self._environment().items():
            if checksums.get(number, checksum) != checksum:
                labels.append(f"os.environ[{variable!r}]")
        return [f"{label} (which starts with another value this time)" for label in labels]

    def _row(self, slot: Slot) -> tuple[int, int] | None:
        checksum = self._objects.constant_checksum(slot)
        if checksum is None:
            return None
        return _number(slot), checksum

    def _may_matter(self, slot: Slot, read: set[str]) -> bool:
        """Leave out what differs in every process, and settings that the env's code never reads."""
        objects = self._objects
        name, key = slot
        if _tells_of_the_process(objects.value(slot)):
            return False
        kind = type(objects.by_name[name])
        if issubclass(kind, gymnasium.Space) and str(key).endswith("_repr"):
            return False  # A Box fills these in when it is first printed.
        if kind is EnvSpec or (kind.__name__, key) == ("CompiledEnv", "key"):
            return False
        holder, _, attribute = name.rpartition(".")
        is_of_a_space = issubclass(type(objects.by_name.get(holder)), gymnasium.Space)
        if is_of_a_space and attribute == "_np_random":
            return False  # A vector env gives its spaces unseeded generators, and never draws.
        if name == SHARED:  # The fingerprint tells of edits to the code.
            return not is_code(objects.value(slot))
        if not key or issubclass(kind, gymnasium.Env | VectorEnv):
            return True
        if kind in (argparse.Namespace, SimpleNamespace) or kind in objects.code.classes:
            return key in read
        return True

    def _environment(self) -> dict[str, tuple[int, int]]:
        """Return a row for each environment variable that the env's code may read, by its name."""
        code = self._objects.code
        names: list[Any] = []
        for function in code.functions:
            used = operands(function.__code__, "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
            if "environ" in used or "getenv" in used:
                names += operands(function.__code__, "LOAD_CONST")
                names += [function.__globals__.get(name) for name in used]
        rows = {}
        for name in names:
            if type(name) is str and name.isidentifier():
                value = os.environ.get(name)
                if value is None or not is_secret(name, value):
                    rows[name] = _number(name), _number(value)
        return rows


def _number(value: Any) -> int:
    digest = hashlib.blake2b(ascii(value).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def _tells_of_the_process(value: Any) -> bool:
    """Return whether a value is this process's id, or the time at which its env was made."""
    if type(value) is datetime and value.microsecond:
        value = value.timestamp()
    if type(value) is float:
        return any(0 <= clock() - value < _START_UP_SECONDS < value for clock in _CLOCKS)
    return type(value) is int and value == os.getpid()
