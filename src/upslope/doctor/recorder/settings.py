"""The recorder's settings, which the supervisor hands over as JSON in an environment variable."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field

SETTINGS_VARIABLE = "UPSLOPE_DOCTOR"


@dataclass
class Settings:
    """All that the recorder is told. In a process that is not being recorded, the defaults hold."""

    # Where things are.
    folder: str = ""
    """The user's real folder."""
    copy: str = ""
    """The copy of that folder, in which the script runs."""
    scratch: str = ""
    """The doctor's temporary folder, which holds the copy, the traces and the recorder itself."""
    tmp: str = ""
    """The script's own temporary folder."""
    traces: str = ""
    """The folder that the recorder writes to."""

    # What the doctor has read from the script's source.
    imports_gym: bool = False
    four_values: bool = False
    """Whether the script expects the four values of `gym`'s old `step`."""
    differentiates: bool = False
    """Whether it calls `backward` or `grad` anywhere."""
    gates: list[tuple[str, int, bool]] = field(default_factory=list)
    """Each `if` that decides whether it learns: its file, its line and the outcome that lets it."""
    plays: list[tuple[str, int, int, str, int]] = field(default_factory=list)
    """Each call that leads to an env step: its file, its first and last lines, its function, and
    the last line of that function from which it can still be reached."""

    # What to do.
    experiment_seconds: float = 0
    """The time for the env rules on a copy of the script's env. With 0, they are not run."""
    seed: int | None = None
    """If set, only episodes' returns are recorded, and torch's seeds are shifted by this number."""
    crash_mark: str = ""
    """The line to write to stderr when an exception is not caught."""

    # When to stop.
    updates: int = 0
    """The fewest updates to record, if the recorder does not go on watching after them."""
    enough_events: int = 0
    """How many events show enough of the first updates."""
    enough_seconds: float | None = None
    """How long the first updates are taped at most. With None, the recording ends after them."""
    deadline: float = 0
    """When the script will be stopped, by `time.time()`."""
    longest_lag: int = 0
    """How many gradient steps to wait for a target network to change."""
    long_search: int = 0
    """How many env steps to wait for a first reward."""
    max_events: int = 0
    max_bytes: int = 0
    """A thread's recording ends when its trace reaches either of these."""

    def as_json(self) -> str:
        return json.dumps(asdict(self))


SETTINGS = Settings(**json.loads(os.environ.get(SETTINGS_VARIABLE, "{}")))
