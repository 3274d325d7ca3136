"""Which env steps did each update of a policy gradient learn from, and how did each of them end?

An *update* is the backward passes between two env steps. Its *rollout* is the steps that it trained
on, and the later steps of their episodes, whose rewards count too. A sample of the rollouts is laid
end to end for the audit, with the critic's values and the weights that were measured.
"""

from typing import NamedTuple

import numpy as np

from upslope.doctor.analysis.fields import concatenated, times_of
from upslope.doctor.analysis.graph import Graph
from upslope.doctor.analysis.rollouts import (
    CUT,
    GOES_ON,
    LIMIT,
    MAX_STEPS,
    TERMINAL,
    Measured,
    Rollouts,
    StepValues,
    first_of_group,
    reward_candidates,
    stored_series,
)
from upslope.doctor.analysis.steps import Steps
from upslope.doctor.analysis.trace import Array, Trace
from upslope.doctor.analysis.updates import LearnerUpdate
from upslope.doctor.analysis.values import Critic

_MAX_UPDATES = 450
"""Bounds the audit of a script that updates after every step or two."""


class _Rollout(NamedTuple):
    """One update, with the steps that it learns from."""

    update: LearnerUpdate
    steps: Array
    """Their indices, env by env."""
    ends: Array
    """How each of them ends."""
    measurements: list[Measured]
    """The weights that its losses gave them, in order."""


class _Placement(NamedTuple):
    """One loss's part of the `[row]` arrays of `Rollouts` that have the same names."""

    positions: Array
    batches: Array
    versions: Array
    sizes: Array
    is_first_batch: Array
    current_values: Array


class RolloutBuilder:
    """Lays out the evidence for audits of one learner."""

    def __init__(self, trace: Trace, graph: Graph, steps: Steps, critic: Critic) -> None:
        self._steps = steps
        self._critic = critic
        self._has_actors = trace.has_actors
        self._move_times = times_of(trace.moves)
        self._step_states = steps.states(graph.states)
        self._series = stored_series(trace, steps)

    def build(self, measured: dict[LearnerUpdate, list[Measured]]) -> Rollouts | None:
        """Lay out a sample of the updates for an audit, or return None if none has a measurement.

        `measured` holds, for each update, the weights that each of its losses gave to env steps.
        The result puts those weights beside the steps' rewards and the critic's values.
        """
        rollouts = []
        weights_probabilities = False
        for update, measurements in measured.items():
            if measurements:
                steps = self._steps_of(update, measurements)
                rollouts.append(_Rollout(update, steps, self._ends(steps), measurements))
                for batch in update.batches:
                    weights_probabilities |= batch.surrogate.weights_probabilities
        if not rollouts:
            return None
        return self._join(self._sample(rollouts), weights_probabilities)

    def _steps_of(self, update: LearnerUpdate, measurements: list[Measured]) -> Array:
        """Return the indices of the steps whose rewards may be in an update's returns, env by env.

        Those are the steps that the update trained on, and the later steps of their episodes that
        had been played by then. A step that no loss holds still adds its reward to earlier returns.
        """
        steps = self._steps
        trained = concatenated([*measurements, *update.batches], "steps")
        trained = trained[trained >= 0]  # A row that matches no step has -1.

        rollout = np.arange(trained.min(), max(update.end, trained.max() + 1))
        rollout = rollout[np.isin(steps.episodes[rollout], steps.episodes[trained])]
        # Leave out each env's steps before the first that was trained on.
        first_by_env = np.full(steps.env_indices.max() + 1, len(steps))
        np.minimum.at(first_by_env, steps.env_indices[trained], trained)
        rollout = rollout[rollout >= first_by_env[steps.env_indices[rollout]]]
        if self._has_actors:
            # Other threads play on while the learner works, so leave out the later steps too.
            last_by_env = np.zeros_like(first_by_env)
            np.maximum.at(last_by_env, steps.env_indices[trained], trained)
            rollout = rollout[rollout <= last_by_env[steps.env_indices[rollout]]]
        return np.asarray(rollout[np.argsort(steps.env_indices[rollout], kind="stable")])

    def _sample(self, rollouts: list[_Rollout]) -> list[_Rollout]:
        """Choose the rollouts to audit, and return them in order.

        A third of the budget goes to the earliest, a third to those with a time limit, and what
        remains to the latest, in which the critic says more.
        """
        # The end of the recording may have cut the last update short, so avoid it if possible.
        rollouts = [rollout for rollout in rollouts if rollout.update.complete] or rollouts
        with_limits = []
        for rollout in rollouts:
            if self._steps.truncated[rollout.steps].any():
                with_limits.append(rollout)
        chosen: dict[LearnerUpdate, _Rollout] = {}
        step_count = 0
        latest_first = rollouts[::-1]
        for thirds, candidates in enumerate([rollouts, with_limits, latest_first], start=1):
            step_budget = MAX_STEPS * thirds / 3
            update_budget = _MAX_UPDATES * thirds / 3
            for position, rollout in enumerate(candidates):
                has_room = step_count < step_budget and len(chosen) < update_budget
                # The earliest rollout, and the earliest with a time limit, are always taken.
                is_essential = position == 0 and candidates is not latest_first
                if not has_room and not is_essential:
                    break
                if rollout.update not in chosen:
                    chosen[rollout.update] = rollout
                    step_count += len(rollout.steps)
        return sorted(chosen.values(), key=lambda rollout: rollout.update.time)

    def _join(self, rollouts: list[_Rollout], weights_probabilities: bool) -> Rollouts:
        """Join several rollouts into the one set of flat arrays that an audit reads.

        The rollouts' steps go end to end into the `[step]` arrays. The weights that their losses
        gave go end to end into the `[row]` arrays, where `positions` links each row to its step.
        """
        measurements: list[Measured] = []
        placements: list[_Placement] = []
        env_starts = []
        offset = 0
        for rollout in rollouts:
            env_starts.append(offset + self._env_starts(rollout.steps))
            for measured in rollout.measurements:
                measurements.append(measured)
                placements.append(self._place(measured, rollout, offset, batch=len(placements)))
            offset += len(rollout.steps)

        steps = concatenated(rollouts, "steps")
        ends = concatenated(rollouts, "ends")
        step_counts = [len(rollout.steps) for rollout in rollouts]
        return Rollouts(
            steps=steps,
            rewards=self._steps.column("reward", float)[steps],
            ends=ends,
            ages=self._steps.column("age")[steps],
            updates=np.arange(len(rollouts)).repeat(step_counts),
            env_indices=np.concatenate(env_starts),
            values=self._values(rollouts),
            positions=concatenated(placements, "positions"),
            advantages=concatenated(measurements, "advantages"),
            log_probs=concatenated(measurements, "log_probs"),
            batches=concatenated(placements, "batches"),
            versions=concatenated(placements, "versions"),
            sizes=concatenated(placements, "sizes"),
            is_first_batch=concatenated(placements, "is_first_batch"),
            current_values=concatenated(placements, "current_values"),
            stored=reward_candidates(self._series, steps, ends),
            weights_probabilities=weights_probabilities,
        )

    def _place(self, measured: Measured, rollout: _Rollout, offset: int, batch: int) -> _Placement:
        """Describe each row of one loss: where its step is, and what held at the time of the loss.

        `measured` holds the loss's rows. `offset` is the position of the rollout's first step in
        the joined `[step]` arrays, and `batch` is the number that this loss is given.
        """
        count = len(measured.steps)
        time = measured.backward.time
        # Find each measured step among the rollout's, which are ordered by env and not by index.
        by_index = np.argsort(rollout.steps)
        ranks = np.searchsorted(rollout.steps, measured.steps, sorter=by_index)
        positions_in_rollout = by_index[ranks]
        return _Placement(
            positions=offset + positions_in_rollout,
            batches=np.full(count, batch),
            versions=np.full(count, np.searchsorted(self._move_times, time)),
            sizes=np.full(count, measured.batch_size),
            is_first_batch=np.full(count, measured is rollout.measurements[0]),
            current_values=self._critic.newest_values(self._step_states[measured.steps], time),
        )

    def _env_starts(self, steps: Array) -> Array:
        """Return where each step's env begins in a rollout. Envs played in turn count as one."""
        is_serial = (np.diff(self._steps.times[steps]) > 0).all()
        if is_serial:
            return np.zeros(len(steps), int)
        return first_of_group(self._steps.env_indices[steps])

    def _ends(self, steps: Array) -> Array:
        """Return how each step of a rollout ends."""
        ends = np.full(len(steps), GOES_ON)
        for position, step in enumerate(self._steps.at(steps)):
            # A filler is a step that a vector env spent on a reset. No future belongs to it.
            if step.terminated or step.filler:
                ends[position] = TERMINAL
            elif step.is_stopped:
                ends[position] = LIMIT
            elif position == len(steps) - 1 or step.following != steps[position + 1]:
                ends[position] = CUT
        return ends

    def _values(self, rollouts: list[_Rollout]) -> dict[str, StepValues]:
        """Return each set of the critic's values that the script may have used, over all rollouts.

        The keys name the moment at which the values were taken, such as "acting" for a script that
        stores `critic(state)` as it plays. `Critic.values_around` lists them all.
        """
        parts: dict[str, list[StepValues]] = {}
        for rollout in rollouts:
            choices = self._critic.values_around(
                rollout.steps,
                self._step_states[rollout.steps],
                goes_on=rollout.ends == GOES_ON,
                update_time=rollout.update.time,
                first_loss_time=rollout.measurements[0].backward.time,
                last_loss_time=rollout.measurements[-1].backward.time,
            )
            for name, values in choices.items():
                parts.setdefault(name, []).append(values)
        joined = {}
        for name, values_by_rollout in parts.items():
            left, reached = np.concatenate(values_by_rollout, axis=1)
            joined[name] = StepValues(left, reached)
        return joined
