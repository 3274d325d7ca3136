"""Defines the events of a trace, which the recorder writes and the analysis reads.

A *trace* is the list of one thread's events. The *tape* is the part of the recorder that follows
torch's calls. It *rests* for much of a long run, while env steps are recorded throughout.

A *node* names a tensor: it is the position in the trace of the `OpEvent` that made the tensor. A
parameter is known by its node, and a *layer* by the node of its weight. A *fingerprint* is a
checksum of one row of numbers, by which an observation is recognized wherever it turns up.
"""

from __future__ import annotations

from dataclasses import dataclass, fields
from typing import NamedTuple, Tuple

Site = Tuple[str, int]
"""A file of the user's own code, and a line in it."""
Span = Tuple[int, int, int, int]
"""The first line and column of an expression, and its last line and column."""


class Packed(NamedTuple):
    """An array as plain values, so that the reader need not have the writer's NumPy."""

    dtype: str
    """NumPy's code for the type, such as `<f4`."""
    shape: tuple[int, ...]
    data: bytes

    @property
    def kind(self) -> str:
        """NumPy's letter for the kind of number: `f`, `i`, `u` or `b`."""
        return self.dtype[1]


class Event:
    """Something that happened in one thread. The reader fills in `time` and `thread`."""

    time: int = 0
    """The event's position among all the events that were read together."""
    thread: int = 0
    """The position of the event's file among the files that were read together."""


# What torch computes.


class NetworkInput(NamedTuple):
    """The data that the first layer of a network read."""

    states: list[int]
    """The fingerprint of each row."""
    is_indices: bool
    """Whether the rows are indices into a table, as for an embedding."""
    values: Packed | None
    """The rows. Of wide inputs only the first row is kept, and none once they fill their quota."""


class Recurrence(NamedTuple):
    """What a call of a recurrent layer adds to a `LayerCall`."""

    output: int = 0
    """Which of the call's outputs the op is. Those after the first are its final memory."""
    batch_first: bool = False
    memory_before: tuple[int, ...] = ()
    """The fingerprint of each hidden state that the call took. Empty if they were not kept."""
    memory_after: tuple[int, ...] = ()
    """The fingerprint of each hidden state that it left."""


class LayerCall(NamedTuple):
    """A call that applied weights to data."""

    layer: int
    """The node of the weight. If that is no parameter, a hash of where the module was built."""
    checksum: int
    """A checksum of some of the weights. It is the same for a copy of the layer, in any process."""
    weights: Packed | None = None
    """Those weights themselves, which are kept only now and then."""
    network_input: NetworkInput | None = None
    """None if the layer read the output of another layer."""
    recurrence: Recurrence | None = None
    """None unless the layer is recurrent."""


class ParameterOrigin(NamedTuple):
    """Where a parameter came from."""

    stack: tuple[Site, ...] = ()
    """The user's lines that were running when it was built, innermost first."""
    is_shared: bool = False
    """Whether it is in memory that processes share."""
    address: int = 0
    """Its `id`, which is the same in every thread and in a forked process."""


class DistributionCall(NamedTuple):
    """A call of `sample`, `rsample`, `log_prob` or `entropy` on a torch distribution."""

    family: str
    """The class of the innermost distribution, such as `Normal`."""
    transforms: list[str]
    """The classes of the transforms around it, such as `TanhTransform`."""
    parameters: dict[str, int]
    """The node of each tensor that it holds, such as `loc` and `scale`."""


class Arguments(NamedTuple):
    """The arguments of a call, apart from tensors, that the analysis needs."""

    bounds: tuple[float | None, float | None] = (None, None)
    """The lower and upper bounds of a `clamp`."""
    dim: float | None = None
    """The axis of a `softmax` or `log_softmax`."""
    dropout_share: float | None = None
    """The share of units that a dropout drops."""
    uses_batch_statistics: bool = False
    """Whether a `batch_norm` is in training mode."""
    array_index: Packed | None = None
    """The index of a `getitem`, if it is a list or a NumPy array."""


@dataclass(eq=False)
class OpEvent(Event):
    """One tensor, and the call that made it.

    Most are named after the torch function, such as `mul`. A `parameter` is a tensor that learns, a
    `source` came from outside torch, a `buffer` was filled piece by piece, and an `exit` is no
    tensor but a value that leaves torch, as through `item()`.
    """

    name: str
    site: Site | None
    parents: tuple[int, ...] = ()
    """The nodes of the call's inputs."""
    span: Span | None = None
    shape: tuple[int, ...] = ()
    requires_grad: bool = False
    packed: Packed | None = None
    """The tensor's values. None for a large tensor, a parameter or a hidden activation."""
    module_site: Site | None = None
    """Where the torch module that made the call was built."""
    arguments: Arguments | None = None
    layer_call: LayerCall | None = None
    distribution: DistributionCall | None = None
    parameter: ParameterOrigin | None = None
    taken: Packed | None = None
    """For a call that only rearranges: each element's position in the flattened, joined inputs."""
    rows_taken: Packed | None = None
    """Like `taken`, but for whole rows of activations in a recurrent network. Padding is -1."""
    alive_units: Packed | None = None
    """For a `relu`: whether each unit, or channel, is above zero for some row."""


# How the script learns. The size of a gradient is its largest absolute value.


@dataclass(eq=False)
class BackwardEvent(Event):
    """A backward pass, or a call of `torch.autograd.grad`."""

    site: Site | None
    losses: list[int]
    """The nodes that the pass started from."""
    gradients: dict[int, Packed | None]
    """The gradient of each node after the last layers that got one. None if it is too large."""
    gradient_sizes: dict[int, float]
    """The size of the gradient that the pass sent to each parameter."""
    prior_gradient_sizes: dict[int, float]
    """The size of each parameter's `.grad` before the pass."""


@dataclass(eq=False)
class OptimizerStep(Event):
    """A call of an optimizer's `step`."""

    site: Site | None
    built_at: Site | None
    """Where the optimizer was built."""
    cleared_at: Site | None
    """The latest call of `zero_grad` before the step."""
    name: str
    """The optimizer's class, such as `Adam`."""
    rate: float
    """The largest learning rate among its groups of parameters."""
    gradient_sizes: dict[int, float]
    """The size of the `.grad` of each parameter that the optimizer holds, or 0 if it has none."""


class MoveSize(NamedTuple):
    """How far a parameter moved, and how large it was before, as sums of squares."""

    squared_change: float
    squared_values: float


@dataclass(eq=False)
class Move(Event):
    """A change of the weights, whether an optimizer made it or the script's own code."""

    along_gradient: dict[int, float]
    """For each parameter that changed, the dot product of its change and its last gradient."""
    sizes: dict[int, MoveSize]


# What the env does.


class RecordedObservation(NamedTuple):
    """An observation, with one row for each env of a vector env."""

    states: list[int]
    """The fingerprint of each row."""
    values: Packed | None
    """`[env, number]`, or None if the rows are too wide to keep."""


@dataclass(eq=False)
class EnvStep(Event):
    """A call of `step` on the outermost env, which may be a vector env."""

    site: Site | None
    env: int
    """A number for the env object, in the order in which this thread first called them."""
    action: Packed | None
    """`[1, number]`: the actions of all the envs. None if they are not numbers."""
    observation: RecordedObservation | None
    """The observation that the step returned. None if it is not numbers."""
    rewards: Packed
    """`[env]`."""
    ends: Packed
    """`[2, env]`: whether each episode was terminated, and whether it was truncated."""
    final_observations: dict[int, RecordedObservation | None]
    """The last observation of each env whose episode ended, if the info holds it."""
    raw_observation: Packed | None
    """`[1, number]`: the first env's observation before this step, as no wrapper has changed it."""
    is_reward_rescaled: bool
    """Whether a wrapper has changed the first env's reward."""
    is_gym: bool
    """Whether the env has the interface of Gym or Gymnasium."""
    is_vector: bool
    resets_on_next_step: bool
    """Whether it is a vector env that spends the step after an episode's end on the reset."""
    place: int
    """A number for the chain of calls that led here. An evaluation has another than training."""
    backward_passes: int
    """How many the thread had made by then, taped or not."""
    is_taped: bool
    """Whether the tape was running."""
    copies: list[int] | None = None
    """The copies of a vector env that the call was for, if it named them."""

    @property
    def num_envs(self) -> int:
        return self.rewards.shape[0]


@dataclass(eq=False)
class Reset(Event):
    """A call of `reset` on the outermost env."""

    site: Site | None
    env: int
    """The same number as in `EnvStep`."""
    observation: RecordedObservation | None
    """As one row, since a reset does not tell how many envs it covers."""
    copies: list[int] | None = None
    """As in `EnvStep`."""


@dataclass(eq=False)
class Overshoot(Event):
    """An action outside the env's space, by its worst number and that number's bounds."""

    site: Site | None
    value: float
    low: float
    high: float
    changes_outcome: bool
    """Whether a copy of the env answered it otherwise than it answered the clipped action."""


# What the script's own lines do.


@dataclass(eq=False)
class Line(Event):
    """The floats that a statement read, the first time that it was seen to run."""

    site: Site
    factors: list[float]
    """The operands of its products and powers. The discount is among them."""
    arguments: list[float]
    """The arguments of its calls."""


@dataclass(eq=False)
class Stored(Event):
    """The numbers that a statement assigned or appended, or the indices of a shuffle."""

    site: Site
    values: list[float | Packed | None]
    """One for each thing that was stored, and None where that was not worth keeping."""


@dataclass(eq=False)
class StoredArrays(Event):
    """The arrays that a statement assigned or appended, any of which may be a network's input."""

    site: Site
    arrays: list[RecordedObservation | None]
    """One for each thing that was stored, as a single row, and None where that was no array."""


@dataclass(eq=False)
class NumpyError(Event):
    """A floating-point error in NumPy."""

    site: Site | None
    kind: str
    """In NumPy's words, such as `divide by zero`."""


class ClosedComparison(NamedTuple):
    """A comparison of a count with a limit, such as `len(memory) > 1000`, that has never passed."""

    first_step: int
    """The env step at which it was first tested."""
    first_count: float
    nearest_step: int
    """The env step at which the count came nearest to the limit."""
    nearest_count: float
    limit: float
    times_tested: int
    is_stalled: bool
    """Whether the count has stopped coming nearer."""

    @property
    def gap(self) -> float:
        return self.limit - self.nearest_count


@dataclass(eq=False)
class Gate(Event):
    """An `if` that holds learning back, as it stood at some time before the first backward pass."""

    site: Site
    closed: list[ClosedComparison]


# How the run and its recording go.


class Loop(NamedTuple):
    """How far the loop that runs the training has come."""

    rounds_done: float
    rounds: float
    site: Site
    """The loop's line or, if a library runs it, the line of the user's call."""


@dataclass(eq=False)
class Milestone(Event):
    """How far the run has come. The counts include what was not taped."""

    backward_passes: int
    gradient_steps: int
    """The steps of the busiest optimizer."""
    loop: Loop | None
    """None if the bounds of the outermost loop cannot be read."""
    weights: dict[int, Packed]
    """Some of the weights of each layer that an optimizer steps."""
    idle_copies: list[int]
    """The copies of trained weights that are in use, and have never changed."""


@dataclass(eq=False)
class Rest(Event):
    """The tape stops here for a while."""


@dataclass(eq=False)
class PlayAhead(Event):
    """The result of a search for a line that may yet step an env, as a final evaluation does."""

    site: Site | None
    """None if there is no such line."""


@dataclass(eq=False)
class Trouble(Event):
    """A failure of the recorder itself, which was kept from the script."""

    traceback: str


class ContinuousActions(NamedTuple):
    """The form of an env's continuous actions."""

    size: int
    """How many numbers one action has."""
    bounds: list[list[float]] | None
    """The low and the high of each number, if the env declares them."""


class EnvDescription(NamedTuple):
    """The script's innermost env, in the terms in which `upslope check` could be given it."""

    id: str | None
    """Its name in Gymnasium's registry."""
    file: str | None
    """The user's file that defines it, or None for a library's env."""
    class_name: str
    arguments: list[str]
    """The names of its constructor's arguments."""
    has_spaces: bool


class FoundStep(NamedTuple):
    """The function or the loop that was taken for the env, in a script with no usual env."""

    name: str
    """What a note calls it."""
    tells_of_episodes: bool
    """False if its steps do not say when an episode ends."""
    is_named: bool = False
    """Whether the user named it."""
    is_cost: bool = False
    """Whether its numbers were negated."""


@dataclass(eq=False)
class Asides(Event):
    """Side notes to the trace: facts about the run as a whole, and not about one moment of it.

    The recorder adds an event with one field set whenever it learns such a fact, as in
    `Asides(has_crashed=True)`. The analysis merges all of these events into one `Asides`.
    """

    old_torch: str | None = None
    """The version of torch, if it is too old to be recorded."""
    stand_in_values: int | None = None
    """If Gymnasium stood in for `gym`: how many values its `step` returned, 4 or 5."""
    uses_jit: bool = False
    """Whether the script asked for TorchScript, which the recorder turns off."""
    uses_mixed_precision: bool = False
    """Whether it asked for that, which the recorder also turns off."""
    lacked_gpu: bool = False
    """Whether the CPU stood in for a GPU."""
    found_step: FoundStep | None = None
    has_lost_copies: bool = False
    """Whether a call covered only some copies of a vector env, and did not say which."""
    stopped_before_learning: bool = False
    """Whether the recorder gave up waiting for a first backward pass."""
    env: EnvDescription | None = None
    continuous_actions: ContinuousActions | None = None
    optimizer_stack: tuple[Site, ...] | None = None
    """The user's lines that were running when the latest optimizer was built, innermost first."""
    has_ended: bool = False
    """Whether the process ended by itself while it was being recorded."""
    has_crashed: bool = False

    @property
    def knows_episodes(self) -> bool:
        """Whether the episodes can be told apart. A function that only scores has none."""
        only_scores = self.found_step is not None and not self.found_step.tells_of_episodes
        return not only_scores and not self.has_lost_copies

    def merge(self, later: Asides) -> None:
        """Take over the facts that `later` sets."""
        for field in fields(later):
            value = getattr(later, field.name)
            if value != field.default:
                setattr(self, field.name, value)
