"""Turns Numba's errors, which run to pages, into one sentence at the user's line."""

import linecache
import re
from collections.abc import Collection
from pathlib import Path
from types import CodeType

from upslope.errors import InputError
from upslope.extras import how_to_install

_PLACE = re.compile(
    r'File "(?P<file>.+)", line (?P<line>\d+)'
    r"|Raised from (?P<raised_file>.+) \((?P<raised_line>\d+)"
)
"""Numba names a file and a line in one of two ways. Each has its own pair of groups."""
_COLOURS_AND_HEADING = re.compile(r"\x1b\[\d*m|Failed in nopython mode pipeline.*")
_LONGEST_QUOTE = 300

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
}
"""Patterns in Numba's message, each with the reason to give. The first that matches is used."""


def refusal(file: str, line: int, reason: str) -> InputError:
    """Return the error that says that the env cannot be compiled, because of this line."""
    return InputError(at_line("The env cannot be compiled", file, line, reason))


def at_line(verdict: str, file: str, line: int, reason: str) -> str:
    """Write a message that names a line of the user's code, and shows that line."""
    message = f"{verdict} ({file}, line {line}): {reason}"
    source = linecache.getline(file, line).strip()
    if source:
        message += f"\n    {source:.200}"
    return message


def refusal_for_numba_error(
    error: Exception, function: CodeType, user_files: Collection[str]
) -> InputError:
    """Return the refusal that explains why Numba could not compile a function.

    It points at the first line that Numba names in the user's own files, which is the innermost.
    If Numba names none, it points at the function.
    """
    text = _COLOURS_AND_HEADING.sub("", str(error)).strip() or type(error).__name__
    reason = _reason_for(text)
    for match in _PLACE.finditer(text):
        named_file = Path(match["file"] or match["raised_file"]).resolve()
        line = int(match["line"] or match["raised_line"])
        for file in user_files:
            if Path(file).resolve() == named_file:
                return refusal(file, line, reason)
    return refusal(function.co_filename, function.co_firstlineno, reason)


def _reason_for(numba_message: str) -> str:
    """Put Numba's message into plain words, or return its first line if it is not a known one."""
    for pattern, reason in _REASONS.items():
        match = re.search(pattern, numba_message)
        if match:
            return match.expand(reason)
    first_line = numba_message.partition("\n")[0]
    return first_line[:_LONGEST_QUOTE]
