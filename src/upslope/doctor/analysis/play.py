"""The whole run as the env saw it: which network chose each action, and what the episodes paid.

This needs no policy gradient, and it covers the glimpses after the first updates too.
"""

from collections import Counter, defaultdict
from functools import cached_property
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.graph import Graph
from upslope.doctor.analysis.steps import Decision, Step, Steps, read_steps
from upslope.doctor.analysis.trace import Array, Op, Trace


class Trend(NamedTuple):
    """The mean returns of the first and of the last third of the training episodes."""

    episodes: int
    first: float
    last: float
    sign: int
    """0 unless the change is clearly more than chance."""


class Play:
    def __init__(self, trace: Trace, graph: Graph) -> None:
        self.trace, self.graph = trace, graph
        self.calls: dict[int, list[Op]] = defaultdict(list)
        """The calls of last layers that came just before an env step, by each of their rows."""
        self.steps: Steps = read_steps(trace, self._decisions(), graph.states, holds=False)

    def _decisions(self) -> list[Decision]:
        graph, trace = self.graph, self.trace
        critics = {head for head in graph.heads if graph.reads_an_actor(head)}
        layers = (graph.heads - critics) | graph.actors
        calls = sorted((c for layer in layers for c in graph.calls[layer]), key=lambda c: c.time)
        times = [call.time for call in calls]

        def following(events: list[int]) -> Array:
            return np.append(events, np.inf)[np.searchsorted(events, times)]

        steps, backwards = (
            [each.time for each in kind] for kind in (trace.env_steps, trace.backwards)
        )
        acts = (following(steps) < following(backwards)) | trace.has_actors
        decisions = {}
        for call, chooses in zip(calls, acts, strict=True):
            if chooses and (rows := graph.rows(call)) is not None:
                rows = np.arange(rows.flat[0], rows.flat[-1] + 1)
                decisions[rows[0]] = Decision(call.time, rows, False, call.thread)
                for row in rows.tolist():
                    self.calls[row].append(call)
        return sorted(decisions.values(), key=lambda each: each.time)

    @cached_property
    def _training_episodes(self) -> Array:
        """Those with a step from the place that most often comes just before a backward pass."""
        steps = self.steps
        before = np.searchsorted(steps.times, [each.time for each in self.trace.backwards]) - 1
        places = steps.column("place")
        usual = Counter(places[np.unique(before[before >= 0])].tolist()).most_common(1)
        return np.unique(steps.episodes[places == usual[0][0]] if usual else steps.episodes)

    @cached_property
    def is_training(self) -> Array:
        return np.isin(self.steps.episodes, self._training_episodes)

    @cached_property
    def training(self) -> list[Step]:
        steps = (self.steps[index] for index in np.flatnonzero(self.is_training))
        return [step for step in steps if not step.filler]

    @cached_property
    def evaluations(self) -> dict[int, list[Step]]:
        """By place, the steps that a network chose after learning began, outside of training."""
        # A place that learns between two of its steps is a second training, as of another agent.
        learning = {
            a.place
            for a, b in pairwise(self.trace.env_steps)
            if a.place == b.place and a.backward_passes < b.backward_passes
        }
        found, began = defaultdict(list), min((m.time for m in self.trace.moves), default=np.inf)
        for index in np.flatnonzero(~self.is_training & (self.steps.rows >= 0)):
            step = self.steps[index]
            if step.time > began and step.place not in learning:
                found[step.place].append(step)
        return {place: each for place, each in found.items() if len(each) >= thresholds.MIN_STATES}

    @cached_property
    def trend(self) -> Trend | None:
        returns = episode_returns(self.training)
        count = len(returns) // 3
        if count < 2 or not np.isfinite(returns).all():
            return None
        first, last = np.array(returns[:count]), np.array(returns[-count:])
        change = float(last.mean() - first.mean())
        error = np.sqrt((first.var(ddof=1) + last.var(ddof=1)) / count)
        is_clear = count >= thresholds.MIN_REPEATS and abs(change) > thresholds.TREND_SIGMAS * error
        sign = int(np.sign(change)) * bool(is_clear)
        return Trend(len(returns), float(first.mean()), float(last.mean()), sign)

    @property
    def improves(self) -> bool:
        return self.trend is not None and self.trend.sign > 0

    @cached_property
    def ended(self) -> bool:
        """Whether the script was seen to run to its end."""
        return self.trace.asides.has_ended and not self.trace.asides.has_crashed

    def share_of_run(self, times: Array) -> Array | None:
        """How much of the whole run had passed by then, if its length is known."""
        taken = np.searchsorted(self.steps.times, times)
        if self.ended:
            return np.asarray(taken / max(1, len(self.steps)))
        marks = [(each.time, each.loop) for each in self.trace.milestones if each.loop]
        marks = [(time, loop) for time, loop in marks if loop[1:] == marks[-1][1][1:]]
        if not marks or not marks[-1][1].rounds_done:
            return None
        at = np.searchsorted(self.steps.times, [time for time, _ in marks])
        shares = np.maximum.accumulate([loop.rounds_done / loop.rounds for _, loop in marks])
        return np.asarray(np.interp(taken, at, shares))

    @cached_property
    def gradient_steps(self) -> int:
        """So far, of the busiest optimizer."""
        counts = (each.gradient_steps for each in self.trace.milestones)
        taped = Counter(node for move in self.trace.moves for node in move.along_gradient)
        return max([0, *counts, *taped.values()])

    @cached_property
    def planned_gradient_steps(self) -> float | None:
        """Those of the whole run, at the present rate."""
        if self.ended:
            return self.gradient_steps
        if not self.trace.moves or not self.steps:
            return None
        shares = self.share_of_run(np.array([self.trace.moves[0].time, self.steps.times[-1]]))
        if shares is None or shares[1] <= shares[0]:
            return None
        return float(self.gradient_steps * (1 - shares[0]) / (shares[1] - shares[0]))


def episode_returns(steps: list[Step]) -> list[float]:
    """Of the episodes that end among these steps."""
    totals: dict[int, float] = defaultdict(float)
    returns = []
    for step in steps:
        totals[step.episode] += step.reward
        returns += [totals[step.episode]] if step.done or step.reset else []
    return returns
