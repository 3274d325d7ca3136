"""What `check` asks of its worker process, and what the worker sends back.

The worker sends each thing that it learns at once, so that a hang or a crash loses little.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

from upslope.config.run import Wrapper
from upslope.env_experiments.results import Result
from upslope.envs.lookup import EnvLike


@dataclass(frozen=True)
class Request:
    """The arguments of `check`, once they have been validated."""

    env: EnvLike
    options: dict[str, Any]
    wrappers: Sequence[Wrapper]
    seconds: float
    train: bool


@dataclass(frozen=True)
class RuleResult:
    """A rule's result. If the rule runs again after the training, its new result replaces this."""

    rule: str
    result: Result


@dataclass(frozen=True)
class Note:
    """A sentence for the report's notes."""

    text: str


@dataclass(frozen=True)
class StepCounts:
    """How many steps the experiments have played so far, and how many the training took."""

    played: int = 0
    trained: int | None = None
    """None unless a training has finished."""
    algorithm: str = ""
    """The name of the algorithm that trained."""


@dataclass(frozen=True)
class CheckScores:
    """The returns of random play and of the trained policy, on the same seeds."""

    random: list[float] = field(default_factory=list)
    trained: list[float] = field(default_factory=list)
    are_cut: bool = False
    """Whether any episode was stopped before its end."""


@dataclass(frozen=True)
class Crash:
    """The env raised an error or hung.

    The text is a traceback if the error came through the env's own code, and otherwise a message.
    """

    text: str


@dataclass(frozen=True)
class Failure:
    """The worker could not finish."""

    why: str


@dataclass(frozen=True)
class AllowsOneCopy:
    """The env could be trained only as a single copy."""


Message = RuleResult | Note | StepCounts | CheckScores | Crash | Failure | AllowsOneCopy
Send = Callable[[Message], None]


@dataclass
class Received:
    """All that the worker has sent so far."""

    results: dict[str, Result] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    steps: StepCounts = field(default_factory=StepCounts)
    scores: CheckScores = field(default_factory=CheckScores)
    crash: str | None = None
    failure: str | None = None
    """Why the worker did not finish."""
    allows_one_copy: bool = False

    def add(self, message: Message) -> None:
        """Take in a message. Notes add up, and anything else replaces what came before."""
        match message:
            case RuleResult(rule, result):
                self.results[rule] = result
            case Note(text):
                self.notes.append(text)
            case StepCounts():
                self.steps = message
            case CheckScores():
                self.scores = message
            case Crash(text):
                self.crash = text
            case Failure(why):
                self.failure = why
            case AllowsOneCopy():
                self.allows_one_copy = True
