"""The env's side of the trace, one entry for each decision in each env.

Each env, and each of a vector env's copies, has an `env_index`. Each step is paired with the row of
the forward pass that chose its action: the last ones before it, in the order in which envs step.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from heapq import merge
from itertools import takewhile
from typing import Any, NamedTuple

import numpy as np

from upslope.doctor.analysis.trace import (
    Array,
    EnvStep,
    RecordedObservation,
    Reset,
    Site,
    Trace,
    unpacked,
)
from upslope.doctor.recorder.recording import fingerprints


class Observation(NamedTuple):
    state: int
    values: Array | None


class Decision(NamedTuple):
    """A forward pass of the policy."""

    time: int
    rows: Array
    sampled: bool
    thread: int


@dataclass(slots=True, eq=False)
class Step:
    time: int
    site: Site | None
    env_index: int
    action: Array | None
    reward: float
    terminated: bool
    truncated: bool
    before: Observation | None
    after: Observation | None
    """At the end of an episode, its final observation."""
    episode: int = 0
    age: int = 0
    row: int = -1
    following: int = -1
    """The env's next step, in whichever episode."""
    reset: Site | None = None
    """Where the script reset the env after this step, if it did."""
    discarded: tuple[Observation | None, ...] = ()
    """What earlier resets returned, where the script reset more than once before this step."""
    start: Site | None = None
    """The reset before this step, if there was one."""
    thread: int = 0
    place: int = 0
    """A number for the calls that led to it, which tells evaluation from training."""
    is_taped: bool = True
    """Whether the choice of its action was recorded."""
    raw: Array | None = None
    """`before`, as it was before any wrapper."""
    filler: bool = False
    """A vector env spent this step on a reset."""
    overrun: bool = False
    """The episode had ended, and nothing reset it."""
    past_limit: bool = False
    """The script played on after the env's time limit, so the episode did not end there."""

    @property
    def done(self) -> bool:
        return self.terminated or self.truncated


class Steps(list[Step]):
    def column(self, name: str, dtype: type = int) -> Array:
        return np.array([getattr(step, name) for step in self], dtype)

    def states(self, of_rows: Array) -> Array:
        """What the policy read, or the observation itself where torch did not act."""
        observed = [step.before.state if step.before else -1 for step in self]
        return np.where(self.rows >= 0, np.append(of_rows, -1)[self.rows], observed).astype(int)

    @cached_property
    def times(self) -> Array:
        return self.column("time")

    @cached_property
    def rows(self) -> Array:
        return self.column("row")

    @cached_property
    def env_indices(self) -> Array:
        return self.column("env_index")

    @cached_property
    def episodes(self) -> Array:
        return self.column("episode")


def read_steps(trace: Trace, decisions: list[Decision], states: Array, holds: bool = True) -> Steps:
    """`states` are those of the rows. With `holds`, an action that is repeated with no new decision
    is one long step. Without it, as under ε-greedy, each action is a step."""
    threads, inverted = [], _with_inverted_flag(trace)
    for thread in sorted({step.thread for step in trace.env_steps}):
        reader = _Reader(inverted, holds)
        kinds: list[list[Any]] = [trace.env_steps, trace.resets, decisions]
        own = ([event for event in kind if event.thread == thread] for kind in kinds)
        for event in merge(*own, key=lambda each: each.time):
            if isinstance(event, Decision):
                reader.decide(event)
            elif isinstance(event, Reset):
                reader.reset(event)
            else:
                reader.step(event)
        reader.pair()
        threads.append(reader.steps)
    if not trace.has_actors:
        return threads[0] if threads else Steps()
    steps = _joined(threads)
    _pair_by_observation(steps, decisions, states)
    return steps


def _with_inverted_flag(trace: Trace) -> set[tuple[int, int]]:
    """The envs whose third value is a discount or "alive", to judge by when they are reset."""
    steps: dict[tuple[int, int], list[list[bool]]] = defaultdict(list)
    events: Iterator[EnvStep | Reset] = merge(
        trace.env_steps, trace.resets, key=lambda each: each.time
    )
    for event in events:
        seen = steps[event.thread, event.env]
        if isinstance(event, Reset):
            for last in seen[-1:]:
                last[1] = True
        elif not event.is_vector:
            seen.append([bool(unpacked(event.ends)[0, 0]), False])
    found = set()
    for env, seen in steps.items():
        going_on = [flag for flag, reset in seen[:-1] if not reset]
        if going_on and all(going_on) and any(reset for _, reset in seen):
            found.add(env)
    return found


def _joined(threads: list[Steps]) -> Steps:
    steps = Steps(merge(*threads, key=lambda step: step.time))
    position = {step: index for index, step in enumerate(steps)}
    envs = episodes = 0
    for own in threads:
        for step in own:
            step.following = position[own[step.following]] if step.following >= 0 else -1
            step.env_index, step.episode = step.env_index + envs, step.episode + episodes
        envs, episodes = max(s.env_index for s in own) + 1, max(s.episode for s in own)
    return steps


def _pair_by_observation(steps: Steps, decisions: list[Decision], states: Array) -> None:
    """For workers that only step an env: the latest forward pass that read its observation."""
    deciding = {decision.thread for decision in decisions}
    unused: dict[int, list[int]] = {}
    events: Iterator[Any] = merge(steps, decisions, key=lambda each: each.time)
    for event in events:
        if isinstance(event, Decision):
            rows = defaultdict(list)
            for row in event.rows.tolist():
                rows[int(states[row])].append(row)
            unused |= rows
        elif event.thread not in deciding and event.before and unused.get(event.before.state):
            event.row = unused[event.before.state].pop(0)


class _Reader:
    """Reads one thread."""

    def __init__(self, inverted: set[tuple[int, int]], holds: bool) -> None:
        self.steps = Steps()
        self._inverted, self._holds = inverted, holds
        self._env_indices: dict[tuple[int, int], int] = {}
        self._last: dict[int, int] = {}
        self._seen: dict[int, Observation | None] = {}
        self._resets: dict[int, list[Reset]] = defaultdict(list)
        self._decisions: list[Decision] = []
        self._paired = self._episodes = 0

    def decide(self, decision: Decision) -> None:
        if len(self.steps) > self._paired:
            self.pair()
        self._decisions.append(decision)

    def reset(self, event: Reset) -> None:
        self._resets[event.env].append(event)

    def pair(self) -> None:
        run, decisions = self.steps[self._paired :], self._decisions
        self._paired, self._decisions = len(self.steps), []
        if not self._holds:  # Later steps took random actions, or were not taped.
            rounds = enumerate(takewhile(lambda step: step.place == run[0].place, run))
            run = [step for at, step in rounds if step.is_taped and at < len(self._env_indices)]
        run = list({step.env_index: step for step in reversed(run)}.values())[::-1]
        fitting = [each for each in decisions if len(each.rows) <= len(run)]
        chosen = [each for each in decisions if each.sampled] or fitting or decisions
        if not chosen or not run:
            return
        rows = np.concatenate([each.rows for each in chosen[-len(run) :]])
        if len(chosen[-1].rows) > len(self._env_indices) and not chosen[-1].sampled:
            return  # A pass for learning. The script acts without torch.
        if len(chosen[-1].rows) > len(run):  # Some envs have finished, and wait for the others.
            rows = chosen[-1].rows
            rows = rows[[step.env_index % len(rows) for step in run]]
        for step, row in zip(reversed(run), reversed(rows.tolist()), strict=False):
            step.row = row

    def step(self, event: EnvStep) -> None:
        rewards, ends = unpacked(event.rewards).tolist(), unpacked(event.ends).tolist()
        count = len(rewards)
        actions = None if event.action is None else unpacked(event.action)
        actions = None if actions is None or actions.size % count else actions.reshape(count, -1)
        if (event.thread, event.env) in self._inverted:
            ends[0] = [not flag for flag in ends[0]]
        resets = self._resets.pop(event.env, [])
        reset = resets[-1] if resets else None
        discarded = [_observations(each.observation, count) for each in resets[-3:-1]]
        starts = _observations(reset.observation if reset else None, count)
        for index, seen in enumerate(_observations(event.observation, count)):
            env_index = self._env_indices.setdefault((event.env, index), len(self._env_indices))
            action = None if actions is None else actions[index]
            before, start = self._seen.get(env_index), starts[index]
            # A vector env can be told to reset only some of its copies.
            kept = count > 1 and before and start and before.state == start.state
            restart = None if kept and not self.steps[self._last[env_index]].done else reset
            before = start if restart else before
            flags = ends[0][index], ends[1][index]
            step = Step(
                event.time, event.site, env_index, action, rewards[index], *flags, before, seen
            )
            step.thread, step.start = event.thread, restart.site if restart else None
            step.place, step.is_taped = event.place, event.is_taped
            step.raw = (
                unpacked(event.raw_observation)[0] if event.raw_observation and not index else None
            )
            step.discarded = tuple(each[index] for each in discarded)
            if step.done and event.is_vector and not event.resets_on_next_step:
                step.after = _observations(event.final_observations.get(index), 1)[0]
            self._append(step, restart, event)
            self._seen[env_index] = seen

    def _append(self, step: Step, reset: Reset | None, event: EnvStep) -> None:
        index = self._last.get(step.env_index)
        last = None if index is None else self.steps[index]
        if index is not None and last is not None:
            decided = self._decisions and len(self._decisions[-1].rows) <= len(self._env_indices)
            held = index >= self._paired and decided and not (reset or last.done)
            if held and self._holds and np.array_equal(last.action, step.action):  # type: ignore[arg-type]
                last.reward += step.reward  # The script holds an action for several steps.
                last.terminated, last.truncated = step.terminated, step.truncated
                last.after = step.after
                return
            last.following = len(self.steps)
            if reset:
                last.reset, last.after = (
                    reset.site or step.site,
                    last.after or self._seen[step.env_index],
                )
            elif _plays_past_limit(last, step) and not event.is_vector:
                last.truncated, step.past_limit = False, True
            else:
                step.filler = last.done and event.resets_on_next_step
                step.overrun = (last.done or last.overrun) and not event.is_vector
        if last is None or reset or last.filler or (last.done and not step.filler):
            self._episodes += 1
            step.episode = self._episodes
        else:
            step.episode, step.age = last.episode, last.age + 1
        self._last[step.env_index] = len(self.steps)
        self.steps.append(step)


def _plays_past_limit(last: Step, step: Step) -> bool:
    """An env that has reset itself would not say `truncated` again."""
    return last.truncated and step.truncated and not (last.terminated or last.overrun)


def _observations(recorded: RecordedObservation | None, count: int) -> list[Observation | None]:
    if not recorded:
        return [None] * count
    states, packed = recorded
    if packed is None:
        return (
            [Observation(state, None) for state in states]
            if len(states) == count
            else [None] * count
        )
    values = unpacked(packed)
    if values.size % count:
        return [None] * count
    values = values.reshape(count, -1)
    if len(states) != count:  # A reset does not know how many envs it covers.
        states = fingerprints(values)
    return [Observation(state, row) for state, row in zip(states, values, strict=True)]
