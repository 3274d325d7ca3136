"""How far a value-based script's training actions are from those that its network prefers."""

from itertools import pairwise
from typing import NamedTuple

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import by_row
from upslope.doctor.analysis.play import Play
from upslope.doctor.analysis.steps import Step
from upslope.doctor.analysis.trace import Array, Op


class Choices(NamedTuple):
    """Taped steps of a script with discrete actions. The arrays are by step."""

    times: Array
    random: Array
    """Its mean over any steps estimates their ε."""
    worst: float
    """Of the actions that the network was asked about, the share that it valued least."""


class Noise(NamedTuple):
    steps: int
    deviation: float
    """Of the action from the actor's output, in units of the actions' range."""


def choices(facts: Facts, steps: list[Step] | None = None) -> Choices | None:
    """Of the training, unless other steps are given."""
    replay = facts.replay
    if replay is None or replay.actions == 1 or facts.trace.has_actors:
        return None
    tables = {
        row: values
        for output in facts.outputs.values()
        if output.rows[0] in facts.play.calls and output.values.shape[1] == replay.actions
        for row, values in zip(output.rows.tolist(), output.values, strict=True)
    }
    steps = [
        step for step in steps or facts.play.training if step.is_taped and step.action is not None
    ]
    asked = [step for step in steps if step.row in tables]
    if len(steps) < thresholds.MIN_STEPS or _holds_actions(steps, tables):
        return None
    if not replay.takes_indices and len(asked) > thresholds.NEARLY_ALL * len(steps):
        return None

    def is_extreme(step: Step, extreme: float) -> bool:
        return bool(tables[step.row][int(np.ravel(step.action)[0])] == extreme)  # type: ignore[arg-type]

    def randomness(step: Step) -> float:
        if step.row not in tables:
            return 1
        if not replay.takes_indices or is_extreme(step, tables[step.row].max()):
            return 0
        return replay.actions / (replay.actions - 1)  # As many draws hit the best action by chance.

    telling = [step for step in asked if replay.takes_indices and np.ptp(tables[step.row])]
    worst = [is_extreme(step, tables[step.row].min()) for step in telling]
    return Choices(
        np.array([step.time for step in steps]),
        np.array([randomness(step) for step in steps], float),
        float(np.mean(worst)) if len(worst) >= 2 * thresholds.MIN_STEPS else np.nan,
    )


def _holds_actions(steps: list[Step], tables: dict[int, Array]) -> bool:
    """Whether the steps with no forward pass mostly repeat an action, as under a frame skip."""
    unasked = [(a, b) for a, b in pairwise(steps) if b.row not in tables]
    repeats = sum(np.array_equal(a.action, b.action) for a, b in unasked)  # type: ignore[arg-type]
    return len(unasked) >= 2 * thresholds.MIN_STEPS and repeats > thresholds.HELD_ACTIONS * len(
        unasked
    )


def noise(facts: Facts) -> Noise | None:
    """What no scaling or squashing of the trained actor's output explains of its actions."""
    play, pairs = facts.play, []
    for step in play.training:
        calls = [c for c in play.calls.get(step.row, ()) if c.layer in facts.learning]
        if (
            calls
            and step.action is not None
            and (values := _row_of(play, calls[0], step)) is not None
        ):
            pairs.append((values, step.action))
    if len(pairs) < thresholds.MIN_STEPS or not facts.run.asides.continuous_actions:
        return None
    outputs, actions = (np.array(each, float) for each in zip(*pairs, strict=True))
    bounds = action_bounds(facts)
    width = np.ptp(actions, axis=0) if bounds is None else bounds[1] - bounds[0]
    deviations = [_unexplained(*pair) for pair in zip(outputs.T, actions.T, strict=True)]
    return Noise(len(pairs), float(np.max(deviations / width)))


def action_bounds(facts: Facts) -> Array | None:
    """`[2, dimension]`, if the actions are a Box with finite bounds."""
    size, bounds = facts.run.asides.continuous_actions or (0, None)
    return (
        np.array(bounds)
        if bounds and len(bounds[0]) == size and np.isfinite(bounds).all()
        else None
    )


def squashed_range(facts: Facts) -> tuple[Op, Array] | None:
    """The tanh or sigmoid on the policy's way to the env, and the most that its range can be there,
    for each dimension."""
    play, graph = facts.play, facts.play.graph
    squashes: dict[int, Op] = {}
    for op in graph.on(facts.learning, "tanh", "sigmoid"):
        if (rows := graph.rows(op)) is not None and rows.flat[0] in play.calls:
            squashes |= dict.fromkeys(rows.ravel().tolist(), op)
    steps = [step for step in play.training if step.row in squashes]
    found = ((_row_of(play, squashes[step.row], step), step.action) for step in steps)
    pairs = [pair for pair in found if pair[0] is not None]
    if len(pairs) < thresholds.MIN_CHOICES:
        return None
    values, actions = (np.array(each, float) for each in zip(*pairs, strict=True))
    values, actions = values - values.mean(axis=0), actions - actions.mean(axis=0)
    slopes = (values * actions).sum(axis=0) / (values**2).sum(axis=0)
    errors = (actions - slopes * values).std(axis=0) / np.sqrt((values**2).sum(axis=0))
    op = squashes[steps[0].row]
    return op, (np.abs(slopes) + thresholds.TREND_SIGMAS * errors) * (2 if op.name == "tanh" else 1)


def _row_of(play: Play, op: Op, step: Step) -> Array | None:
    """The part of a tensor that became this step's action."""
    grouped = None if op.value is None else by_row(play.graph.rows(op), op.value)
    if grouped is None or step.action is None or grouped[1].shape[1] != step.action.size:
        return None
    return np.asarray(grouped[1][step.row - grouped[0][0]])


def _unexplained(outputs: Array, actions: Array) -> float:
    """NaN if nearly all the actions are clipped."""
    free = (actions > actions.min()) & (actions < actions.max())
    if free.sum() < thresholds.MIN_ROWS:
        return np.nan
    misses = []
    for squashed in outputs, np.tanh(outputs), np.tanh(outputs / 2):  # The last is a sigmoid.
        columns = np.stack([squashed[free], np.ones(free.sum())], axis=1)
        fitted = columns @ np.linalg.lstsq(columns, actions[free], rcond=None)[0]
        misses.append(float(np.std(actions[free] - fitted)))
    return min(misses)
