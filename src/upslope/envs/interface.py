"""The interface through which the trainer steps a batch of envs, whatever their kind."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Protocol

from gymnasium.spaces import Space

from upslope.arrays import Array
from upslope.envs.calls import MethodCall


class Step(NamedTuple):
    """The result of one step of every env. Each array has `[env]` as its first axis.

    The next step may overwrite `observations` and `rewards`.
    """

    observations: Array
    """What to act on next, packed into one array by `Layout.pack`."""
    rewards: Array
    terminated: Array
    truncated: Array
    valid: Array
    """False where the env ignored its action, and spent the step on a reset."""
    final_observations: Sequence[Array]
    """The last observation of each truncated episode, in the order of the envs."""
    infos: Sequence[Mapping[str, Any]]
    """Each env's `info` from this step, and not from a reset after it. Worker processes pass on
    only the numbers and truth values."""


class EnvState(NamedTuple):
    """The saved state of a batch of envs."""

    data: Any
    """What `Envs.restore` takes. It consists of JSON values and arrays."""
    replayable: bool
    """Whether the episodes in progress can be continued from this state. If not, `data` holds only
    some of the envs' attributes."""


class Envs(Protocol):
    """A batch of copies of one env, which step together and start new episodes by themselves."""

    label: str
    """The env's name in messages."""
    class_name: str
    """The id with which the env inside any wrappers was made, or else its class."""
    count: int
    observation_space: Space[Any]
    """The space of a single env, as is `action_space`."""
    action_space: Space[Any]
    has_time_limit: bool

    @property
    def masks(self) -> Array:
        """Which actions are legal now, `[env, choice]`.

        A later step replaces the array, and never writes to it.
        """

    def reset(self, seed: int) -> Array:
        """Start every env afresh, and return the observations."""

    def step(self, actions: Array) -> Step:
        """Give each env its action, and return what came of it."""

    def call(self, call: MethodCall) -> list[Any]:
        """Call a method on each env, with its own copy of the arguments. Returns the results."""

    def follow(self) -> None:
        """Start to track the envs' state, which `save` and `restore` need.

        Call this after the first reset, and before any step.
        """

    def save(self, at_start: bool = False) -> EnvState:
        """Return the envs' state now, or with `at_start`, their state when `follow` was called."""

    def restore(self, data: Any) -> list[str]:
        """Load saved state into new envs, and name the parts of it that could not be restored.

        Call `follow` first. `masks` is stale until the next step. Restoring can also go wrong
        without raising, so check the observations afterwards.
        """


def class_name_of(env: Any) -> str:
    """Return the id with which an env was made, or else the name of its class."""
    return str(getattr(getattr(env, "spec", None), "id", type(env).__name__))
