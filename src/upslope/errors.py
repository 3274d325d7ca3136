"""The log, and the errors that a user can cause. Each names the cause and the repair."""

import difflib
import logging
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, cast

from upslope.credentials import scrubbed
from upslope.portable.ownership import is_users_file
from upslope.portable.wording import counted

log = logging.getLogger("upslope")


class Error(Exception):
    """The base of every error that a user can cause."""

    status = 2
    """The command's exit status."""


class InputError(Error):
    """A setting, env, file or argument was refused. Nothing was written."""


class RunError(Error):
    """Training or evaluation failed after it had started."""

    status = 1


class TrainingWarning(UserWarning):
    """The run goes on, but shows a sign that it will not learn."""


def diverged(what: str, label: str, step: int, has_own_network: bool = False) -> RunError:
    """Make the error for a run in which some numbers have become NaN or infinite.

    `what` names those numbers and includes the verb, as in "the weights are". `label` names the
    env, and `step` is the number of env steps taken so far.
    """
    if has_own_network:
        advice = (
            "Lower lr, or look for a NaN in your network. It gets a Box of real numbers beyond ±1 "
            "standardized, so if it reads flags or indices from one, give those a space of their "
            "own, or turn normalize_observations off."
        )
    else:
        advice = "Lower lr, or leave normalize_observations and normalize_rewards on."
    return RunError(f"After {counted(step, 'step')} of {label}, {what} no longer finite. {advice}")


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """Return a sentence that offers the choice nearest to a word, or nothing if none is near.

    The sentence starts with a space, so that it can be added to any message. Case is ignored.
    """
    by_folded_case = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), by_folded_case, n=1, cutoff=cutoff)
    if not nearest:
        return ""
    return f" Did you mean {by_folded_case[nearest[0]]!r}?"


def describe(error: BaseException) -> str:
    """Describe an exception in one line, without secrets.

    Unless it is one of Upslope's, this adds its type, and the last line of the user's own code that
    it came through: "KeyError: 'goal' (maze.py, line 12)".
    """
    if isinstance(error, Error):
        return scrubbed(str(error))
    text = scrubbed(f"{type(error).__name__}: {error}").removesuffix(": ")
    frames = traceback.extract_tb(error.__traceback__)
    is_bare_assertion = isinstance(error, AssertionError) and not str(error)
    # An `assert` with no message says nothing by itself, so its line of code is quoted.
    if is_bare_assertion and frames and frames[-1].line:
        text += f" at `{frames[-1].line:.200}`"
    for frame in reversed(frames):
        if _can_be_opened(frame.filename) and is_users_file(frame.filename):
            return f"{text} ({frame.filename}, line {frame.lineno})"
    return text


def _can_be_opened(filename: str) -> bool:
    """Return False for `<string>` and the like, and for the source of a compiled Cython module."""
    return not filename.startswith("<") and not filename.endswith(".pyx")


def ending(status: int) -> str:
    """Say how a process ended, given its exit code: "exited with status 1"."""
    if status < 0:
        return f"was killed by signal {-status}"
    return f"exited with status {status}"


@contextmanager
def sparing_our_warnings() -> Iterator[None]:
    """Keep Upslope's warnings out of any filter for all warnings that is set within this block.

    Some env packages ignore every warning, which would hide that a resume is not exact. Others turn
    every warning into an error, which would end the run. So when the block ends, each such new
    filter is replaced by one that applies to every module except those of Upslope.
    """
    filters_before = list(warnings.filters)
    try:
        yield
    finally:
        filters = cast(list[Any], warnings.filters)
        for entry in reversed(filters.copy()):
            action, message, category, module, _ = entry
            is_for_all_warnings = message is None and module is None
            if is_for_all_warnings and entry not in filters_before:
                filters.remove(entry)
                warnings.filterwarnings(action, "", category, module=r"(?!upslope\.)")


@contextmanager
def refusing(what_failed: str) -> Iterator[None]:
    """Turn an exception in a user's code, before any work has started, into an `InputError`."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:  # A script that parses its arguments exits.
        raise InputError(f"{what_failed}: {describe(error)}") from error
