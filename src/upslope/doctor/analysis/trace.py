"""Reads what the recorder wrote, for one thread or for several in the order of their clocks.

An event's `time` is its position in that order.
"""

import heapq
import math
import pickle
from bisect import bisect_left
from collections.abc import Iterator
from dataclasses import dataclass, field, replace
from itertools import repeat
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]
Site = tuple[str, int]
Packed = tuple[str, tuple[int, ...], bytes]


def unpacked(packed: Packed) -> Array:
    dtype, shape, data = packed
    return np.frombuffer(data, dtype).reshape(shape)


@dataclass(slots=True, eq=False)
class Op:
    """One tensor, and the call that made it. An `exit` is a value leaving torch."""

    time: int
    name: str
    parents: list["Op"] = field(repr=False)
    site: Site | None
    shape: tuple[int, ...]
    live: bool
    """Whether it requires a gradient."""
    packed: Packed | None = field(repr=False)
    details: dict[str, Any] = field(repr=False)
    thread: int = 0
    layers: frozenset[int] = frozenset()
    """The nearest layers that it comes from."""
    live_layers: frozenset[int] = frozenset()
    """Those of them that its gradient would reach."""
    span: tuple[int, int, int, int] | None = None
    """The call's first line and column, and its last line and column."""

    @property
    def value(self) -> Array | None:
        return None if self.packed is None else unpacked(self.packed)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def origin(self) -> Site | None:
        """Where its torch module was built, or else where it was called."""
        made: Site | None = self.details.get("made")
        return made or self.site


@dataclass(frozen=True, eq=False)
class Backward:
    time: int
    site: Site | None
    losses: list[Op]
    reached: dict[Op, Packed | None]
    """The ops after the last layers that got a gradient, in the order of their making."""
    fresh: dict[int, float]
    """The size of the gradient that each parameter got."""
    held: dict[int, float]
    """The size of each parameter's `.grad` beforehand."""

    def gradient(self, op: Op) -> Array | None:
        packed = self.reached.get(op)
        return None if packed is None else unpacked(packed)

    def pulls(self, op: Op) -> bool:
        gradient = self.gradient(op)
        return op in self.reached if gradient is None else bool(gradient.any())


class OptimizerStep(NamedTuple):
    time: int
    site: Site | None
    made: Site | None
    cleared: Site | None
    """The latest call of `zero_grad` before it."""
    name: str
    rate: float
    held: dict[int, float]


class Move(NamedTuple):
    time: int
    along: dict[int, float]
    """Each parameter that changed, with the product of its change and its last gradient."""
    sizes: dict[int, tuple[float, float]]
    """The sums of the squares of its change, and of its values."""


class EnvStep(NamedTuple):
    time: int
    thread: int
    site: Site | None
    env: int
    action: Packed | None
    outcome: dict[str, Any]


class Reset(NamedTuple):
    time: int
    thread: int
    site: Site | None
    env: int
    observation: Any


class Overshoot(NamedTuple):
    time: int
    thread: int
    site: Site | None
    value: float
    low: float
    high: float
    matters: bool


class Line(NamedTuple):
    time: int
    thread: int
    site: Site
    factors: list[float]
    arguments: list[float]


class Stored(NamedTuple):
    time: int
    thread: int
    site: Site
    values: list[float | Packed | None]


class NumpyError(NamedTuple):
    time: int
    thread: int
    site: Site | None
    kind: str


class Milestone(NamedTuple):
    """How far the run has come. The counts include what was not taped."""

    time: int
    thread: int
    backwards: int
    gradient_steps: int
    loop: tuple[float, float, Site] | None
    """The rounds of the outermost loop that are done, all its rounds, and its line."""
    weights: dict[int, Packed]
    """Some of each trained layer's."""
    idle: list[int]
    """The copies of trained weights that are in use, and have never changed."""


class Gate(NamedTuple):
    """An `if` before the first backward pass, and its comparisons that have held learning back."""

    time: int
    thread: int
    site: Site
    closed: list[dict[str, Any]]


class Rest(NamedTuple):
    """The tape stops here for a while."""

    time: int
    thread: int


@dataclass
class Trace:
    files: tuple[Path, ...] = ()
    ops: dict[int, Op] = field(default_factory=dict)
    backwards: list[Backward] = field(default_factory=list)
    optimizer_steps: list[OptimizerStep] = field(default_factory=list)
    moves: list[Move] = field(default_factory=list)
    env_steps: list[EnvStep] = field(default_factory=list)
    resets: list[Reset] = field(default_factory=list)
    overshoots: list[Overshoot] = field(default_factory=list)
    lines: list[Line] = field(default_factory=list)
    stored: list[Stored] = field(default_factory=list)
    numpy_errors: list[NumpyError] = field(default_factory=list)
    milestones: list[Milestone] = field(default_factory=list)
    gates: list[Gate] = field(default_factory=list)
    rests: list[Rest] = field(default_factory=list)
    troubles: list[str] = field(default_factory=list)
    asides: dict[str, Any] = field(default_factory=dict)
    """What the recorder changed for the script, such as the stand-in for `gym`."""

    @property
    def process(self) -> str:
        return self.files[0].stem.partition("-")[2]

    @property
    def has_actors(self) -> bool:
        """Whether it joins a learner with the threads that play for it."""
        return len(self.files) > 1

    def before(self, time: int) -> "Trace":
        kinds = {name: each for name, each in vars(self).items() if isinstance(each, list)}
        del kinds["troubles"]
        events: dict[str, Any] = {
            name: each[: bisect_left(each, time, key=lambda event: event.time)]
            for name, each in kinds.items()
        }
        return replace(self, ops={at: op for at, op in self.ops.items() if at < time}, **events)


class _PlainUnpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> NoReturn:
        raise pickle.UnpicklingError("A trace holds only plain values.")


def _events(path: Path) -> Iterator[tuple[Any, ...]]:
    with path.open("rb") as file:
        while True:
            try:
                yield from _PlainUnpickler(file).load()
            except (EOFError, pickle.UnpicklingError):  # The writer may be killed at any byte.
                return


def read(*files: Path) -> Trace:
    trace = Trace(files)
    lists: dict[str, tuple[Any, list[Any]]] = {
        "step": (EnvStep, trace.env_steps),
        "reset": (Reset, trace.resets),
        "overshoot": (Overshoot, trace.overshoots),
        "line": (Line, trace.lines),
        "stored": (Stored, trace.stored),
        "numpy": (NumpyError, trace.numpy_errors),
        "gate": (Gate, trace.gates),
        "rest": (Rest, trace.rests),
    }
    threads = (zip(_events(file), repeat(thread)) for thread, file in enumerate(files))
    merged = heapq.merge(*threads, key=lambda pair: pair[0][0])
    # An event names others by their positions in its own thread.
    times_by_thread: list[list[int]] = [[] for _ in files]
    ops = trace.ops
    for time, ((_, kind, *rest), thread) in enumerate(merged):
        times = times_by_thread[thread]
        times.append(time)
        if kind == "op":
            name, parents, site, shape, live, value, details, *span = rest
            inputs = [ops[times[parent]] for parent in parents]
            details = _renumbered(details, times) if trace.has_actors else details
            ops[time] = Op(time, name, inputs, site, shape or (), live, value, details, thread)
            ops[time].span = span[0] if span else None
        elif kind == "backward":
            site, losses, gradients, fresh, held = rest
            reached = {ops[times[node]]: gradients[node] for node in sorted(gradients)}
            losses = [ops[times[loss]] for loss in losses]
            sizes = _by_time(fresh, times), _by_time(held, times)
            trace.backwards.append(Backward(time, site, losses, reached, *sizes))
        elif kind == "optimizer":
            rest[-1] = _by_time(rest[-1], times)
            trace.optimizer_steps.append(OptimizerStep(time, *rest))
        elif kind == "moved":
            trace.moves.append(Move(time, *(_by_time(each, times) for each in rest)))
        elif kind == "milestone":
            rest[-2:] = _by_time(rest[-2], times), [times[node] for node in rest[-1]]
            trace.milestones.append(Milestone(time, thread, *rest))
        elif kind == "trouble":
            trace.troubles += rest
        elif kind == "aside":
            trace.asides[rest[0]] = rest[1]
        else:
            event, events = lists[kind]
            events.append(event(time, thread, *rest))
    return trace


def _by_time(sizes: dict[int, Any], times: list[int]) -> dict[int, Any]:
    return {times[node]: size for node, size in sizes.items()}


def _renumbered(details: dict[str, Any], times: list[int]) -> dict[str, Any]:
    if 0 <= details.get("layer", -1) < len(times):  # Other layers are known by a hash.
        return details | {"layer": times[details["layer"]]}
    if "parameters" in details:
        nodes = {name: times[node] for name, node in details["parameters"].items()}
        return details | {"parameters": nodes}
    return details
