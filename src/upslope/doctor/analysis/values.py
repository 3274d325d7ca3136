"""Which values did a policy gradient's critic give to the states around each env step?

The critic changes as it learns, and a script may take its values while acting, before an update or
during one. So every value is kept with its time, and each such moment gives one set of values for
the audit to try.

A *row* is one input in one forward pass, and a *state* is that input's fingerprint. A *head* is a
network's last layer. A *rollout* is the steps that one update learns from.
"""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from functools import cache

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.fields import by_time
from upslope.doctor.analysis.graph import Graph
from upslope.doctor.analysis.rollouts import StepValues
from upslope.doctor.analysis.steps import UNKNOWN, ObservedStep, Steps
from upslope.doctor.analysis.trace import Array

_LEAD_TIME = 50
"""In events: how long before a rollout's first step the critic may be asked about it."""
_STEPS_TO_FIT = 64
"""A normalizer drifts, so the script's encoding is fitted to this many nearby steps."""
_MAX_CANDIDATES = 1024


class _History:
    """Every value that some heads gave, by state and by time.

    In each method, a value counts only if it was given before the time `cutoff`.
    """

    def __init__(self, graph: Graph, heads: set[int]) -> None:
        self._times: dict[int, list[int]] = defaultdict(list)
        self._values: dict[int, list[float]] = defaultdict(list)
        self.by_row = np.full(len(graph.states) + 1, np.nan)
        """`[row + 1]`: the value of each row, or NaN. The last place is for the row -1."""
        is_valued = np.zeros(len(graph.states), bool)
        for call in graph.calls_of(heads):
            rows = graph.rows(call)
            if rows is None or call.value is None:
                continue
            rows = rows.ravel()
            values = call.value.ravel()
            is_valued[rows] = True
            self.by_row[rows] = values
            for state, value in zip(graph.states[rows].tolist(), values.tolist(), strict=True):
                self._times[state].append(call.time)
                self._values[state].append(value)
        self.rows = np.flatnonzero(is_valued)
        """The rows that have a value, in order."""

    def latest(self, states: Array, before: int, cutoff: int) -> Array:
        """Return each state's last value before a time, or else its first after it, or NaN."""
        values = np.full(len(states), np.nan)
        for position, state in enumerate(states.tolist()):
            times = self._times.get(state, [])
            index = max(0, bisect_left(times, before) - 1)
            if times and times[index] < cutoff:
                values[position] = self._values[state][index]
        return values

    def earliest(self, states: Array, since: Array, cutoff: int) -> Array:
        """Return each state's first value from its own time in `since` on, or NaN."""
        values = np.empty(len(states))
        for position, state in enumerate(states.tolist()):
            values[position] = self.first_value(state, int(since[position]), cutoff)
        return values

    def first_value(self, state: int, since: int, cutoff: int) -> float:
        """Return one state's first value from a time on, or NaN."""
        times = self._times.get(state, [])
        index = bisect_left(times, since)
        if index < len(times) and times[index] < cutoff:
            return self._values[state][index]
        return np.nan


class Critic:
    """The values that a learner's critic gave, and those of any copy of it."""

    def __init__(
        self,
        graph: Graph,
        steps: Steps,
        *,
        trained: set[int],
        copies: set[int],
        has_actors: bool,
        weights_race: bool,
    ) -> None:
        """Collect the values of the `trained` heads, and of `copies`. Both may be empty.

        `has_actors` says that other threads play for this learner, and `weights_race` that other
        learners may change the weights at any moment, as in A3C.
        """
        self._steps = steps
        self._exists = bool(trained or copies)
        self._weights_race = weights_race
        self._row_times = np.append(graph.row_times, 0)  # The last place is for the row -1.
        self._main = _History(graph, trained or copies)
        self._copy = None
        all_heads = self._main
        if trained and copies:
            self._copy = _History(graph, copies)
            all_heads = _History(graph, trained | copies)
        # Threads that only play may do so with copies of their own.
        self._acting = all_heads if has_actors else self._main
        self._arrivals = _Arrivals(graph, steps, all_heads)

    def newest_values(self, states: Array, time: int) -> Array:
        """Return each state's last value before a time, or NaN."""
        return self._main.latest(states, before=time, cutoff=time)

    def values_around(
        self,
        rollout: Array,
        states: Array,
        *,
        goes_on: Array,
        update_time: int,
        first_loss_time: int,
        last_loss_time: int,
    ) -> dict[str, StepValues]:
        """Return the values of one rollout's steps, for each moment when they may have been taken.

        `rollout` holds the steps' indices, `states` the states acted in, and `goes_on` whether each
        step leads to the next. The loss times are those of the losses that are audited.

        - "opening": just before the update.
        - "refitted": just before the first of those losses, so after any training of the critic.
        - "acting": while the steps were taken.
        - "first pass": just after the last step, where other workers may move the weights.
        - "copied": as "refitted", but with the states reached valued by the copy.
        """
        if not self._exists:
            return {"opening": StepValues(np.zeros(len(rollout)), np.zeros(len(rollout)))}
        cutoff = last_loss_time  # No value that was given later can be in these losses.
        reached = self._states_reached(rollout, states, goes_on, cutoff)

        def latest_before(time: int) -> StepValues:
            return StepValues(
                self._main.latest(states, time, cutoff), self._main.latest(reached, time, cutoff)
            )

        choices = {
            "opening": latest_before(update_time),
            "refitted": latest_before(first_loss_time),
            "acting": self._acting_values(rollout, states, reached, goes_on, cutoff),
        }
        if self._weights_race:
            ended = np.full(len(rollout), self._steps.times[rollout].max())
            choices["first pass"] = StepValues(
                self._main.earliest(states, ended, cutoff),
                self._main.earliest(reached, ended, cutoff),
            )
        if self._copy:
            lagging = self._copy.latest(reached, first_loss_time, cutoff)
            choices["copied"] = StepValues(choices["refitted"].left, lagging)
        return choices

    def _states_reached(self, rollout: Array, states: Array, goes_on: Array, cutoff: int) -> Array:
        """Return the state that each step of a rollout led to, as the critic would read it."""
        by_step_time = sorted(self._steps.at(rollout), key=by_time)
        reached = np.roll(states, -1)  # This is right wherever a step leads to the next.
        for position in np.flatnonzero(~goes_on):
            step = self._steps[rollout[position]]
            reached[position] = self._arrivals.state_after(step, by_step_time, cutoff)
        return reached

    def _acting_values(
        self, rollout: Array, states: Array, reached: Array, goes_on: Array, cutoff: int
    ) -> StepValues:
        """Return the values that a script has, if it stores `critic(state)` while it plays.

        Each is the first value that the critic gave to a state, once the env had shown that state.
        `rollout` holds the steps' indices, `states` and `reached` the states before and after each
        step, and `goes_on` whether each step leads to the next. Values from `cutoff` on are
        ignored.
        """
        steps = self._steps
        rows = steps.rows[rollout]
        # The critic may be asked about a state just before the policy is. So the search begins at
        # the last env step before the policy's forward pass.
        previous = np.searchsorted(steps.times, self._row_times[rows]) - 1
        previous_times = np.where(previous < 0, 0, steps.times[previous])
        first_left = self._acting.earliest(states, previous_times, cutoff)
        first_reached = self._acting.earliest(reached, steps.times[rollout], cutoff)

        # A recurrent critic gives one state many values. So if the forward pass that chose the
        # action gave a value too, that one is preferred.
        in_pass = self._acting.by_row[rows]
        in_next_pass = np.where(goes_on, np.roll(in_pass, -1), np.nan)
        return StepValues(
            left=np.where(np.isnan(in_pass), first_left, in_pass),
            reached=np.where(np.isnan(in_next_pass), first_reached, in_next_pass),
        )


class _Arrivals:
    """Finds, among the critic's inputs, the state that the last step of a run led to.

    If the episode goes on, that is the next state acted in. But a final observation is never acted
    in, and the script may have transformed it in any way. An *orphan* is a row that the critic
    valued and whose state was never acted in, and so may be such an observation.
    """

    def __init__(self, graph: Graph, steps: Steps, history: _History) -> None:
        self._graph = graph
        self._steps = steps
        self._history = history
        self._input = cache(graph.input)
        self._encoded_states = {}
        """For each observation that was acted on, the state that the policy read for it."""
        for step in steps:
            if step.before and step.row >= 0:
                self._encoded_states[step.before.state] = int(graph.states[step.row])
        acted_states = graph.states[steps.rows[steps.rows >= 0]]
        self._orphans = history.rows[~np.isin(graph.states[history.rows], acted_states)]
        self._orphan_times = graph.row_times[self._orphans]

    def state_after(self, step: ObservedStep, rollout: list[ObservedStep], cutoff: int) -> int:
        """Return the fingerprint of the input with which the critic valued the result of a step.

        This finds the input of a call such as `critic(normalize(final_observation))`, or returns
        `UNKNOWN`. `rollout` holds the steps of the same update in the order of time, and only the
        critic's calls before the time `cutoff` count.
        """
        for state in self._plain_candidates(step):
            value = self._history.first_value(state, rollout[0].time - _LEAD_TIME, cutoff)
            if not np.isnan(value):
                return state
        # The critic valued none of those, so look among the orphans that it valued after the step.
        start, stop = np.searchsorted(self._orphan_times, [step.time, cutoff])
        orphans = self._orphans[start:stop]
        row = self._nearest_orphan(step, rollout, orphans)
        if row is None:
            row = self._only_orphan(step, rollout, orphans)
        if row is None:
            return UNKNOWN
        return int(self._graph.states[row])

    def _plain_candidates(self, step: ObservedStep) -> list[int]:
        """List the states that may follow a step, the likeliest first.

        They are the state that the episode's next action was chosen in, the state that the policy
        read when it met the same observation at another time, and the unchanged observation.
        """
        states = []
        if step.following >= 0:
            following = self._steps[step.following]
            if following.episode == step.episode and following.row >= 0:
                states.append(int(self._graph.states[following.row]))
        if step.after:
            states.append(self._encoded_states.get(step.after.state, UNKNOWN))
            states.append(step.after.state)
        return states

    def _only_orphan(
        self, step: ObservedStep, rollout: list[ObservedStep], orphans: Array
    ) -> int | None:
        """Guess the critic's row for a step's final observation, from the time of the call alone.

        `orphans` are the rows since the step whose input the policy never acted on. If the critic
        valued just one such input before the env's next step, that is taken for the final
        observation. Returns None otherwise, or if several envs play, since it might be another
        env's.
        """
        if step.following < 0 or any(other.env_index != step.env_index for other in rollout):
            return None
        next_step_time = self._steps[step.following].time
        before_next_step = orphans[self._graph.row_times[orphans] < next_step_time]
        if len(set(self._graph.states[before_next_step])) != 1:
            return None
        return int(before_next_step[0])

    def _nearest_orphan(
        self, step: ObservedStep, rollout: list[ObservedStep], orphans: Array
    ) -> int | None:
        """Find the critic's row for a step's final observation, from the values of its input.

        `orphans` are the rows since the step whose input the policy never acted on. The script may
        transform an observation first, as in `(state - mean) / std`. So a linear map from
        observations to inputs is fitted on nearby steps of `rollout`, and applied to the final
        observation. Returns the orphan whose input is nearest to the result, or None if none is
        near.
        """
        if not len(orphans) or step.after is None or step.after.values is None:
            return None
        if all(self._input(row) is None for row in orphans[:_MAX_CANDIDATES].tolist()):
            return None  # The recorder kept none of their inputs.
        # Fit to the steps that lead up to this one, or to the rollout's first if those are too few.
        stop = max(_STEPS_TO_FIT, bisect_right(rollout, step.time, key=by_time))
        observations, inputs = self._observations_and_inputs(rollout[stop - _STEPS_TO_FIT : stop])
        final_observation = np.append(step.after.values, 1)  # The 1 gives the fit an offset.
        num_unknowns = len(final_observation)
        if len(observations) <= num_unknowns:
            return None
        if not np.isfinite(observations).all() or not np.isfinite(inputs).all():
            return None
        encoding = np.linalg.lstsq(observations, inputs, rcond=None)[0]
        expected_input = final_observation @ encoding
        tolerance = thresholds.NEAR_INPUT * np.std(inputs, axis=0).max()
        return self._orphan_near(expected_input, tolerance, orphans)

    def _orphan_near(self, expected: Array, tolerance: float, orphans: Array) -> int | None:
        """Return the orphan whose input is nearest to the expected one, if within the tolerance."""
        rows = []
        orphan_inputs = []
        for row in orphans[:_MAX_CANDIDATES].tolist():
            network_input = self._input(row)
            if network_input is not None and network_input.size == len(expected):
                rows.append(row)
                orphan_inputs.append(network_input.ravel())
        if not rows:
            return None
        gaps = np.abs(np.array(orphan_inputs) - expected).max(axis=1)
        if gaps.min() < tolerance:
            return int(rows[gaps.argmin()])
        return None

    def _observations_and_inputs(
        self, steps: list[ObservedStep]
    ) -> tuple[list[Array], list[Array]]:
        """Return the steps' observations, each with a 1 appended, and what the policy read."""
        observations = []
        inputs = []
        for step in steps:
            if step.before is None or step.before.values is None or step.row < 0:
                continue
            network_input = self._input(step.row)
            if network_input is not None:
                observations.append(np.append(step.before.values, 1))
                inputs.append(network_input.ravel())
        return observations, inputs
