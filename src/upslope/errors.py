"""The log, and the errors that a user can cause. Each names the cause and the repair."""

import difflib
import logging
import sysconfig
import traceback
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import cast

from upslope.credentials import scrubbed
from upslope.text import counted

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
    advice = "Lower lr, or leave normalize_observations and normalize_rewards on."
    if has_own_network:
        advice = (
            "Lower lr, or look for a NaN in your network. It gets a Box of real numbers beyond ±1 "
            "standardized, so if it reads flags or indices from one, give those a space of their "
            "own, or turn normalize_observations off."
        )
    return RunError(f"After {counted(step, 'step')} of {label}, {what} no longer finite. {advice}")


def did_you_mean(word: str, choices: Iterable[str], cutoff: float = 0.6) -> str:
    """A sentence, with a leading space, that offers the nearest choice; empty if none is near."""
    by_folded = {choice.casefold(): choice for choice in choices}
    nearest = difflib.get_close_matches(word.casefold(), by_folded, n=1, cutoff=cutoff)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def describe(error: BaseException) -> str:
    """Someone else's exception, with the last line of the user's own code that it came through."""
    if isinstance(error, Error):
        return scrubbed(str(error))
    text = scrubbed(f"{type(error).__name__}: {error}").removesuffix(": ")
    frames = traceback.extract_tb(error.__traceback__)
    if isinstance(error, AssertionError) and not str(error) and frames and frames[-1].line:
        text += f" at `{frames[-1].line:.200}`"
    libraries = ("<", str(Path(__file__).parent), *map(sysconfig.get_path, ("stdlib", "purelib")))
    for frame in reversed(frames):
        if not frame.filename.startswith(libraries) and not frame.filename.endswith(".pyx"):
            return f"{text} ({frame.filename}, line {frame.lineno})"
    return text


def ending(status: int) -> str:
    """How a process ended, by its exit code."""
    return f"was killed by signal {-status}" if status < 0 else f"exited with status {status}"


@contextmanager
def sparing_our_warnings() -> Iterator[None]:
    """Limit to other modules any filter for all warnings that a user's code sets within this block.

    Some env packages ignore every warning, which would hide that a resume is not exact. Others turn
    every warning into an error, which would end the run.
    """
    before = list(warnings.filters)
    try:
        yield
    finally:
        for entry in reversed(list(warnings.filters)):
            action, message, category, module, _ = entry
            if entry not in before and message is None and module is None:
                cast(list[object], warnings.filters).remove(entry)
                warnings.filterwarnings(action, "", category, r"(?!upslope\.)")  # type: ignore[arg-type]


@contextmanager
def refusing(what_failed: str) -> Iterator[None]:
    """Turn an exception in a user's code, before any work has started, into a refusal."""
    try:
        yield
    except InputError:
        raise
    except (Exception, SystemExit) as error:  # A script that parses its arguments exits.
        raise InputError(f"{what_failed}: {describe(error)}") from error
