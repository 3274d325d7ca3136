"""Writes the part of a script or a notebook that enters an env's fingerprint, as texts to hash.

A script also holds the training's own settings, so its file cannot count whole. Only the functions
that the env can reach count, with the values that they read. Variables that the code assigns are
state, and a seed belongs to the run, so neither counts.

There are two sets of texts. The *outline* must never change for the same code, since stored runs
are compared by its digest. So what it reads only in part, or leaves out, goes into the *details*.
"""

import hashlib
import re
from datetime import date, timedelta
from decimal import Decimal
from enum import Enum
from fractions import Fraction
from functools import partial
from itertools import islice
from pathlib import PurePath
from types import CodeType
from typing import Any, NamedTuple

import numpy as np

from upslope.arrays import Array
from upslope.envs.state.serialization import SCALARS
from upslope.portable.attributes import is_plain_object
from upslope.portable.reachable_code import UserCode
from upslope.portable.shared_variables import as_written

_MAX_OUTLINE_ITEMS = 10_000
"""The outline reads a container or an array only this far."""
_MAX_DETAIL_ITEMS = 1_000_000
"""The details read a container this far, and an array whole, in pieces of this size."""
_MAX_DEPTH = 4

_TOLD_BY_REPR = (bytes, complex, range, Decimal, Fraction, Enum, PurePath, date, timedelta)
_ENDS_IN_SEED = re.compile(r"(^|[_ ])seeds?$")
_NOT_THE_RUNS_SEED = re.compile(r"(^|[_ ])(n|num|max|per|map|maze|level|graph|world|layout)_seed$")
"""Matches names that are part of the task, such as `map_seed`, or `price_per_seed` on a farm."""


class ScriptTexts(NamedTuple):
    """The texts to hash for the two halves of a fingerprint."""

    outline: list[str]
    details: list[str]

    def add(self, outline_text: str | None, detailed_text: str | None) -> None:
        """Add the descriptions of one thing. The detailed one counts only if it says more."""
        if outline_text is not None:
            self.outline.append(outline_text)
        if detailed_text is not None and detailed_text != outline_text:
            self.details.append(detailed_text)


class _FirstDescription(NamedTuple):
    """A value's text. Holding the value keeps its `id` from being used again."""

    value: Any
    text: str


_first_descriptions: dict[tuple[int, str, bool], _FirstDescription] = {}
"""By a value's `id`, its variable, and whether in detail. Training may change a container."""


def script_texts(code: UserCode, scripts: set[str], creator: Any) -> ScriptTexts:
    """Describe the part of `code` that is in the modules named `scripts`, and the values it reads.

    `creator` is what makes the env. If it is a `partial`, its arguments count too.
    """
    texts = ScriptTexts(outline=[], details=[])
    functions = []
    for function in code.functions:
        if str(function.__globals__.get("__name__")) in scripts:
            functions.append(function)
    if not functions and not any(cls.__module__ in scripts for cls in code.classes):
        return texts

    # These are the attributes that the code reads, and its strings, which may be keys of a dict.
    names_read = code.names_used("LOAD_ATTR", "LOAD_CONST")
    names_read_but_seeds = {name for name in names_read if not _ends_in_seed(name)}
    outliner = _Describer(names_read_but_seeds, is_detailed=False)
    detailer = _Describer(names_read, is_detailed=True)
    for function in functions:
        definition = (function.__code__, function.__defaults__, function.__kwdefaults__)
        texts.add(outliner.describe(definition), detailer.describe(definition))

    assigned = code.names_used("STORE_GLOBAL", "STORE_ATTR", "STORE_DEREF")
    # `self.size = size` puts "size" among the assigned names, although the global `size` is a
    # constant. The outline leaves such a global out, so the details take it in.
    globals_read = code.names_used("LOAD_GLOBAL", "LOAD_DEREF")
    constant_globals = globals_read - code.names_used("STORE_GLOBAL", "STORE_DEREF")
    for key, value in _variables_and_arguments(code, creator).items():
        # The key of an attribute is like `Maze.walls`. That of a global has no owner.
        owner, _, name = as_written(key).rpartition(".")
        is_method = hasattr(type(value), "__get__")
        if owner and (is_method or name not in names_read):
            continue

        outline_text = None
        if name not in assigned and not _ends_in_seed(name):
            outline_text = outliner.describe_variable(key, value)

        detailed_text = None
        is_constant = name not in assigned or (not owner and name in constant_globals)
        if is_constant and not _is_runs_seed(name, value):
            detailed_text = detailer.describe_variable(key, value)
        texts.add(outline_text, detailed_text)
    return texts


def _variables_and_arguments(code: UserCode, creator: Any) -> dict[str, Any]:
    """Return the code's shared variables, and the arguments of a `partial`, by name."""
    values = dict(code.variables)
    if isinstance(creator, partial):
        for position, argument in enumerate(creator.args):
            values[f"argument {position}"] = argument
        for keyword, argument in creator.keywords.items():
            values[f"argument {keyword}"] = argument
    return values


def _ends_in_seed(name: object) -> bool:
    """Return whether the last word of a name is "seed" or "seeds". The outline leaves those out."""
    return isinstance(name, str) and bool(_ENDS_IN_SEED.search(name.lower()))


def _is_runs_seed(name: object, value: Any) -> bool:
    """Return whether this is a seed that differs between the runs of one experiment."""
    if not _ends_in_seed(name) or type(value) in (bool, float):
        return False
    lower_case = str(name).lower()
    return not (lower_case.endswith("seeds") or _NOT_THE_RUNS_SEED.search(lower_case))


class _Describer:
    """Writes values as text that is the same in every process, for the outline or the details.

    Of an object, it takes only the attributes in `names_read`. It does the same with a dict that
    holds a seed, which is taken for a run's settings.
    """

    def __init__(self, names_read: set[str], is_detailed: bool) -> None:
        self._names_read = names_read
        self._is_detailed = is_detailed

    def describe_variable(self, key: str, value: Any) -> str:
        """Write `key = value`, with the value as it was when this process first described it."""
        if type(value) in SCALARS:
            return f"{key} = {value!r}"
        identity = (id(value), key, self._is_detailed)
        if identity not in _first_descriptions:
            _first_descriptions[identity] = _FirstDescription(value, self.describe(value))
        return f"{key} = {_first_descriptions[identity].text}"

    def describe(self, value: Any, depth: int = 0) -> str:
        """Write any value. One that is too deep, or of an unknown kind, gives its class's name."""
        kind = type(value)
        if kind in SCALARS or issubclass(kind, np.generic):
            return repr(value)
        if kind is CodeType:
            constants = [self.describe(constant) for constant in value.co_consts]
            return repr((value.co_code, value.co_names, constants))
        if kind is np.ndarray and value.dtype.kind != "O":  # "O" is an array of Python objects.
            return self._describe_array(value)
        if self._is_detailed and (text := self._describe_beyond_outline(value, depth)):
            return text
        if is_plain_object(value):
            value = self._entries_read(vars(value))
        elif kind is dict and self._holds_a_seed(value):
            value = self._entries_read(value)
        if depth >= _MAX_DEPTH or not isinstance(value, tuple | list | set | frozenset | dict):
            return kind.__name__
        return self._describe_container(value, depth)

    def _describe_beyond_outline(self, value: Any, depth: int) -> str | None:
        """Write a value of a kind that only the details read. Return None for any other."""
        kind = type(value)
        # A time with microseconds is left out: it was read from the clock, and differs in each run.
        if issubclass(kind, _TOLD_BY_REPR) and not getattr(value, "microsecond", 0):
            return repr(value)
        if kind.__module__.startswith("pandas") and hasattr(kind, "to_numpy"):
            return self.describe(np.asarray(value.to_numpy()), depth)
        if issubclass(kind, np.ndarray) and value.dtype.kind == "O":
            return self.describe(value.flat[:_MAX_DETAIL_ITEMS].tolist(), depth)
        return None

    def _describe_array(self, array: Array) -> str:
        if not self._is_detailed:
            return hashlib.sha256(array.flat[:_MAX_OUTLINE_ITEMS].tobytes()).hexdigest()
        digest = hashlib.sha256()
        for start in range(0, array.size, _MAX_DETAIL_ITEMS):
            digest.update(array.flat[start : start + _MAX_DETAIL_ITEMS].tobytes())
        return digest.hexdigest()

    def _describe_container(self, container: Any, depth: int) -> str:
        """Write a container as a list: a dict as that of its pairs, and a set in sorted order."""
        items = container
        item_depth = depth + 1
        if isinstance(container, dict):
            items = container.items()
            item_depth = depth  # Each pair is a tuple, and so a level itself.
        max_items = _MAX_DETAIL_ITEMS if self._is_detailed else _MAX_OUTLINE_ITEMS
        texts = [self.describe(item, item_depth) for item in islice(items, max_items)]
        if isinstance(container, set | frozenset):
            texts.sort()
        return f"[{', '.join(texts)}]"

    def _holds_a_seed(self, entries: dict[Any, Any]) -> bool:
        for key, item in entries.items():
            is_seed = _is_runs_seed(key, item) if self._is_detailed else _ends_in_seed(key)
            if is_seed:
                return True
        return False

    def _entries_read(self, entries: dict[Any, Any]) -> dict[Any, Any]:
        """Return the entries whose keys the code reads, without the run's seed."""
        kept = {}
        for key, item in entries.items():
            if key in self._names_read and not _is_runs_seed(key, item):
                kept[key] = item
        return kept
