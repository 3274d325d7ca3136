"""Turns Numba's errors, which run to pages, into one sentence at the user's line."""

import linecache
import re
from collections.abc import Collection
from pathlib import Path
from types import CodeType

from upslope.errors import InputError
from upslope.extras import how_to_install

_PLACE = re.compile(r'File "(.+)", line (\d+)|Raised from (.+) \((\d+)')
_NOISE = re.compile(r"\x1b\[\d*m|Failed in nopython mode pipeline.*")

_REASONS = {
    r"scipy \S+ is required": (
        f"Numba's matrix products and np.linalg need the linalg extra. {how_to_install('linalg')}"
    ),
    r"setitem\((readonly|\w*Tuple)|Cannot modify readonly|STORE_GLOBAL"
    r"|attribute '(append|pop|extend)' of type \w*Tuple": (
        "Globals, options and tuples are constants. Keep all that changes in state."
    ),
    r">>> [gs]etitem\(.*, (\w*Tuple\(.*)?float64\b": (
        "An index must be an integer, and state holds floats. Write int(...) around it."
    ),
    r"yield in a closure": "Numba has no generator expressions. Put [...] around it.",
    r">>> (\w*concatenate|\w*stack)\(list": r"Numba's \1 takes a tuple: write (a, b), not [a, b].",
    r"astype.*<class '(int|float)'>": r"Write astype(np.\g<1>64).",
    r"imprecise type: DictType": (
        "Numba has no empty dict. step returns (observation, reward, terminated), with no info, "
        "and reset only the observation."
    ),
    r"Unknown attribute '(\w+)' of type Generator": r"Numba has no rng.\1.",
    r">>> _?integers\(": "rng.integers takes integers, and state holds floats. Write int(...).",
    r">>> .*_choice\(": "rng.choice draws one item here. For more, use rng.permutation.",
    r"(?:Untyped global name|Unknown attribute) '(\w+)'": (
        r"Numba cannot use \1. It takes numbers, arrays, tuples and plain functions, and most of "
        "math and NumPy."
    ),
    r"Can't unify return type|Cannot unify": (
        "A result or a variable has different types on different paths, such as a tuple and an "
        "array, or two dtypes. Give it one type on all of them."
    ),
    r">>> (.{1,200})": r"Numba has no \1.",
    r"(.{1,300})": r"\1",
}


def refusal(file: str, line: int, reason: str) -> InputError:
    return InputError(at_line("The env cannot be compiled", file, line, reason))


def at_line(verdict: str, file: str, line: int, reason: str) -> str:
    """Write a message that names a line of the user's, and shows it."""
    source = linecache.getline(file, line).strip()
    shown = f"\n    {source:.200}" if source else ""
    return f"{verdict} ({file}, line {line}): {reason}{shown}"


def explained(error: Exception, function: CodeType, own_files: Collection[str]) -> InputError:
    """The first place that Numba names in the user's own files is the deepest."""
    text = _NOISE.sub("", str(error)).strip() or type(error).__name__
    matches = ((re.search(pattern, text), reason) for pattern, reason in _REASONS.items())
    reason = next(match.expand(reason) for match, reason in matches if match)
    for match in _PLACE.finditer(text):
        shown, line = filter(None, match.groups())
        for file in own_files:
            if Path(file).resolve() == Path(shown).resolve():
                return refusal(file, int(line), reason)
    return refusal(function.co_filename, function.co_firstlineno, reason)
