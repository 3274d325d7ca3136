"""The recorder's settings, which the supervisor hands over as JSON in an environment variable."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass, field
from typing import List, NamedTuple

SETTINGS_VARIABLE = "UPSLOPE_DOCTOR"
Position = List[int]
"""The line and the column at which a statement starts."""


class Candidate(NamedTuple):
    """A function of the user's that may be the env's step."""

    file: str
    """Its path within the user's folder."""
    line: int
    name: str
    is_method: bool
    is_named: bool
    """Whether the user has named it with `--reward`."""
    reward_at: int | None
    done_at: int | None
    """These two are the positions in its result that the source names like that, if it does."""
    is_cost: bool
    """Whether the source calls its result a cost, a length or the like."""


class Store(NamedTuple):
    """A statement that stores a step's reward. Each of the step's parts is given as source code."""

    position: Position
    reward: str
    action: str | None
    observation: str | None
    ending: str | None


class ActingLoop(NamedTuple):
    """A loop of the user's that chooses an action, and works out and stores a reward."""

    file: str
    position: Position
    stores: list[Store]
    plays_one_episode: bool
    """Whether an episode begins whenever the loop does."""
    choice: Position | None
    """The statement after which the action is settled, and not yet played."""
    env_checksum: int
    """A checksum of the source that decides its rewards."""


@dataclass(frozen=True)
class RerunPlan:
    """What to do in a rerun, which is a further, seeded run of the script for an experiment."""

    seed: int = 0
    """With 0, the script keeps its own seeds. `reruns/seeding.py` says what any other changes."""
    stays_inside: bool = True
    """Whether to give up if the script uses the network, or its env holds a file or a process."""
    outlines_env: bool = False
    lends_env: bool = False
    plays_at_random: bool = False

    # The flow test.
    logs_actions: bool = False
    falsified: str = ""
    """The signal to falsify: "reward", "observation" or none."""
    reward_factor: float = 1
    """A falsified reward is also multiplied by this."""
    closes_side_channels: bool = False
    """Whether to also falsify all else from which the script could work that signal out."""

    # The impulse test.
    is_frozen: bool = False
    """Whether the weights stay as they are. Only such a rerun has its torch calls recorded."""
    bump: float = 0
    bumped_step: int | None = None
    """The call of `step`, counted from 0, to whose reward the bump is added."""
    bumped_env: int = 0
    """The index of that reward, in a vector env."""
    bumped_value: float | None = None
    """The critic's value of the state whose value gets the bump."""


@dataclass
class Settings:
    """All that the recorder is told. In a process that is not being recorded, the defaults hold."""

    # Where things are.
    folder: str = ""
    """The user's real folder."""
    copy: str = ""
    """The copy of that folder, in which the script runs."""
    twin_folder: str = ""
    """The folder of the version that this one is compared with, if there is one."""
    scratch: str = ""
    """The doctor's temporary folder, which holds the copy, the traces and the recorder itself."""
    tmp: str = ""
    """The script's own temporary folder."""
    traces: str = ""
    """The folder that the recorder writes to."""

    # What the doctor has read from the script's source.
    imports_gym: bool = False
    imports_torch: bool = False
    assumes_gpu: bool = False
    """Whether some file uses CUDA without asking if it is there."""
    four_values: bool = False
    """Whether the script expects the four values of `gym`'s old `step`."""
    differentiates: bool = False
    """Whether it calls `backward` or `grad` anywhere."""
    gates: list[tuple[str, int, bool]] = field(default_factory=list)
    """Each `if` that decides whether it learns: its file, its line and the outcome that lets it."""
    plays: list[tuple[str, int, int, str, int, str]] = field(default_factory=list)
    """Each call that leads to an env step: its file, its first and last lines, its function, the
    last line of that function from which it can still be reached, and the name that it calls."""

    training_loops: list[tuple[str, int, int]] = field(default_factory=list)
    """Each loop that may lead to a backward pass: its file, and its first and last lines."""
    candidates: list[Candidate] = field(default_factory=list)
    acting_loops: list[ActingLoop] = field(default_factory=list)
    late_ending: tuple[int, int] | None = None
    """For an env whose `step` returns other values between the reward and `done`: how many values
    it returns, and the position of `done`."""

    # What to do.
    watches_envs: bool = True
    """False for a run that only shows whether the script crashes without the recorder."""
    experiment_seconds: float = 0
    """The time for the env rules on a copy of the script's env. With 0, they are not run."""
    is_recorded: bool = True
    """Whether to write a trace of the torch calls and the env steps."""
    plan: RerunPlan | None = None
    """It is set in a rerun."""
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

    @property
    def has_named_reward(self) -> bool:
        return bool(self.candidates) and self.candidates[0].is_named

    @property
    def instrumented_files(self) -> set[str]:
        """The files that have a candidate or an acting loop, by their paths within the folder."""
        files = {candidate.file for candidate in self.candidates}
        return files | {loop.file for loop in self.acting_loops}

    def as_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str) -> Settings:
        fields = json.loads(text)
        if fields.get("plan"):
            fields["plan"] = RerunPlan(**fields["plan"])
        fields["candidates"] = [Candidate(*values) for values in fields.get("candidates", ())]
        loops = []
        for file, position, stores, *others in fields.get("acting_loops", ()):
            loops.append(ActingLoop(file, position, [Store(*values) for values in stores], *others))
        fields["acting_loops"] = loops
        return cls(**fields)


@dataclass
class RerunJob:
    """All that a fork needs to know to become one rerun."""

    settings: str
    """The recorder's `Settings`, as JSON."""
    cwd: str
    script: str | None
    module: str | None
    """The name to run as `python -m` would. If it is None, `script` runs."""
    arguments: list[str]


SETTINGS = Settings.from_json(os.environ.get(SETTINGS_VARIABLE, "{}"))
