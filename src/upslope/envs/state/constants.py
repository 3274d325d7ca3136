"""Tells whether the values that training never changes are the same when a run is resumed.

They are not stored, but left to the env's constructor. That may draw its levels with no seed, or
read a file or an environment variable that has changed. So a checksum of each is kept.

A *slot* is an attribute of a named object, or the contents of a named container (`objects.py`).
"""

import argparse
import hashlib
import os
import time
from collections.abc import Iterable
from datetime import datetime
from types import SimpleNamespace
from typing import Any, NamedTuple

import gymnasium
import numpy as np
from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv

from upslope.arrays import Array
from upslope.envs.state.checksums import is_code, is_fixture, read_contents
from upslope.envs.state.objects import SHARED, EnvObjects, Slot
from upslope.envs.state.secret_text import is_secret
from upslope.portable.reachable_code import operands

_CLOCKS = (time.time, time.monotonic, time.perf_counter)
_START_UP_SECONDS = 120
"""A time that a fresh env holds is taken for a reading of the clock if it is this recent."""


class _Row(NamedTuple):
    """What a checkpoint holds of one constant."""

    name_hash: int
    checksum: int


class ConstantWatch:
    """Checksums the constants of envs that are fresh from their first reset, and compares them."""

    def __init__(self, objects: EnvObjects) -> None:
        self._objects = objects
        self._rows: dict[Slot, _Row | None] = {}
        """A constant is only read once."""
        self._first_environment_rows = self._environment_rows()

    def save(self, unchanged: Iterable[Slot], at_start: bool) -> Array:
        """Return `[constant, 2]`: the hash of each one's name, and the checksum of its value.

        The constants are these slots, and the environment variables that the env's code may read.
        With `at_start`, the latter count as they were when the envs were fresh.
        """
        rows = []
        for slot in unchanged:
            if slot not in self._rows:
                self._rows[slot] = self._row(slot)
            if row := self._rows[slot]:
                rows.append(row)
        if at_start:
            rows.extend(self._first_environment_rows.values())
        else:
            rows.extend(self._environment_rows().values())
        return np.array(rows, np.int64).reshape(-1, 2)

    def find_differences(self, saved: Array) -> list[str]:
        """Name the constants that differ from those saved. Call it before anything is restored."""
        objects = self._objects
        saved_checksums = dict(saved.tolist())
        # Strings count too, since they may be given to `getattr`.
        names_read = objects.code.names_used("LOAD_ATTR", "LOAD_METHOD", "LOAD_CONST")
        labels = []
        for owner in objects.first_marks:
            for slot in objects.first_slots(owner):
                saved_checksum = saved_checksums.get(_hash_of(tuple(slot)))
                if saved_checksum is None:
                    continue
                row = self._row(slot)
                if row and row.checksum != saved_checksum and self._may_matter(slot, names_read):
                    labels.append(objects.label(slot))
        for variable, row in self._environment_rows().items():
            if row.name_hash in saved_checksums and saved_checksums[row.name_hash] != row.checksum:
                labels.append(f"os.environ[{variable!r}]")
        return [f"{label} (which starts with another value this time)" for label in labels]

    def _row(self, slot: Slot) -> _Row | None:
        """Checksum a slot in a way that does not depend on the process. Code counts by its name.

        Returns None in three cases: the slot only refers to a named object, which has slots of its
        own; it holds a secret, which its checksum might give away; or it cannot be read.
        """
        name_by_id = self._objects.name_by_id
        value = self._objects.value(slot)
        refers_to_named_object = not slot.is_contents and id(value) in name_by_id
        if refers_to_named_object or self._objects.holds_a_secret(slot):
            return None

        def stand_in(part: Any) -> str | None:
            """Return the name to checksum in a part's place, or None to checksum the part."""
            if is_fixture(part):  # Code, a lock or a log.
                return str(getattr(part, "__qualname__", ""))
            if part is value:
                return None
            return name_by_id.get(id(part))

        reading = read_contents(value, stand_in)
        if reading.handles or reading.checksum is None:
            return None
        return _Row(_hash_of(tuple(slot)), reading.checksum)

    def _may_matter(self, slot: Slot, names_read: set[str]) -> bool:
        """Return False for what differs in every process, and for settings that are never read."""
        objects = self._objects
        value = objects.value(slot)
        if _is_pid_or_clock_reading(value) or self._is_bookkeeping(slot):
            return False
        if slot.owner == SHARED:
            return not is_code(value)  # The fingerprint tells of edits to the code.
        owner_class = type(objects.by_name[slot.owner])
        if slot.is_contents or issubclass(owner_class, gymnasium.Env | VectorEnv):
            return True
        is_namespace = owner_class in (argparse.Namespace, SimpleNamespace)
        is_of_users_class = owner_class in objects.code.classes
        if is_namespace or is_of_users_class:  # It may hold the settings of the whole script.
            return slot.attribute in names_read
        return True

    def _is_bookkeeping(self, slot: Slot) -> bool:
        """Return whether Gymnasium or Upslope keeps this slot for a purpose other than stepping."""
        by_name = self._objects.by_name
        owner_class = type(by_name[slot.owner])
        if issubclass(owner_class, gymnasium.Space) and str(slot.attribute).endswith("_repr"):
            return True  # A Box fills these in when it is first printed.
        if owner_class is EnvSpec:
            return True
        if owner_class.__name__ == "CompiledEnv" and slot.attribute == "key":
            return True  # It only names the env's machine code.
        # A vector env gives its spaces unseeded generators, and never draws from them.
        holder, _, held_as = slot.owner.rpartition(".")
        return held_as == "_np_random" and issubclass(type(by_name.get(holder)), gymnasium.Space)

    def _environment_rows(self) -> dict[str, _Row]:
        """Return a row for each environment variable that the env's code may read, by its name.

        If a function mentions `environ` or `getenv`, each string in it may name such a variable.
        So may each string in a global that it reads.
        """
        candidates: list[Any] = []
        for function in self._objects.code.functions:
            names = operands(function.__code__, "LOAD_GLOBAL", "LOAD_ATTR", "LOAD_METHOD")
            if "environ" in names or "getenv" in names:
                candidates += operands(function.__code__, "LOAD_CONST")
                for name in names:
                    candidates.append(function.__globals__.get(name))
        rows = {}
        for variable in candidates:
            if type(variable) is not str or not variable.isidentifier():
                continue
            value = os.environ.get(variable)
            if value is None or not is_secret(variable, value):
                rows[variable] = _Row(_hash_of(variable), _hash_of(value))
        return rows


def _hash_of(value: object) -> int:
    """Hash a value's `ascii` text to a signed 64-bit number, the same in every process."""
    digest = hashlib.blake2b(ascii(value).encode(), digest_size=8).digest()
    return int.from_bytes(digest, signed=True)


def _is_pid_or_clock_reading(value: Any) -> bool:
    """Return whether a value is this process's id, or the time at which its env was made."""
    if type(value) is int:
        return value == os.getpid()
    if type(value) is datetime and value.microsecond:
        value = value.timestamp()
    if type(value) is not float or value <= _START_UP_SECONDS:
        return False  # Just after a boot, any small number is near a clock that starts at zero.
    return any(0 <= clock() - value < _START_UP_SECONDS for clock in _CLOCKS)
