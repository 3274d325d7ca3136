"""What should a value-based script's targets be? This lays its replayed rows out for the audit.

A Q target is a return that is cut after one step, or after n:

    y[t] = r[t] + γ r[t + 1] + … + γⁿ⁻¹ r[t + n − 1] + γⁿ b[t + n − 1]

and y − Q(s, a) is then an advantage. So each *row*, one replayed step in a loss, becomes a rollout
of n steps or fewer, and the audit of policy gradients serves here too. Each way to make the
*bootstrap* b from the next state's values becomes one set of values. n is called the *span*, and
the steps that one row's target sums over are its *run*.
"""

from collections import Counter

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.bootstraps import MISTAKEN_VALUES, Bootstraps
from upslope.doctor.analysis.fields import concatenated
from upslope.doctor.analysis.replay import Replay, Replayed
from upslope.doctor.analysis.rollouts import (
    CUT,
    GOES_ON,
    LIMIT,
    MAX_STEPS,
    TERMINAL,
    Rollouts,
    StepValues,
    reward_candidates,
    stored_series,
)
from upslope.doctor.analysis.steps import UNKNOWN, ObservedStep, Steps
from upslope.doctor.analysis.trace import Array

_MAX_SPAN = 20
# About this many batches, and this many rows of each, vote on the span.
_VOTING_BATCHES = 10
_VOTING_ROWS = 32
_NO_BOOTSTRAP = "nothing"


def replayed_rollouts(replay: Replay) -> Rollouts | None:
    """Lay out a sample of the replayed rows of a value-based script, for the audit of targets.

    Each row becomes a small rollout of its own, which holds the steps whose rewards its target
    should sum: one step in plain DQN, and up to n with n-step targets. The row's measured
    "advantage" is its target less Q(s, a). Returns None if no row is matched to an env step.
    """
    steps = replay.play.steps
    batches = [batch for batch in replay.batches if (batch.steps >= 0).any()]
    span = _find_span(replay, batches)
    runs, bootstraps = _runs_and_bootstraps(replay, batches, span)
    if not any(runs):
        return None
    regressions = [batch.estimates for batch in batches]
    errors = concatenated(regressions, "errors")
    batch_numbers = np.arange(len(batches)).repeat([len(batch.steps) for batch in batches])
    run_ends = _ends_of_runs(runs, steps)
    rows = _sample_rows(run_ends, np.isfinite(errors), MAX_STEPS // span)
    if not len(rows):
        return None

    laid_out, lengths = _end_to_end(runs, rows)
    last_positions = lengths.cumsum() - 1
    first_positions = last_positions - lengths + 1
    ends = np.full(len(laid_out), GOES_ON)
    ends[last_positions] = run_ends[rows]
    values, mistaken_values = _lay_out_values(bootstraps, rows, last_positions, ends)
    return Rollouts(
        steps=laid_out,
        rewards=steps.column("reward", float)[laid_out],
        ends=ends,
        ages=steps.column("age")[laid_out],
        updates=batch_numbers[rows].repeat(lengths),
        env_indices=np.arange(len(rows)).repeat(lengths),
        values=values,
        positions=first_positions,
        advantages=errors[rows],
        log_probs=np.zeros(len(rows)),
        batches=batch_numbers[rows],
        versions=batch_numbers[rows],
        sizes=np.ones(len(rows)),
        is_first_batch=np.ones(len(rows), bool),
        current_values=concatenated(regressions, "values")[rows],
        stored=reward_candidates(stored_series(replay.play.trace, steps), laid_out, ends),
        span=span,
        mistaken_rewards=_mistaken_rewards(steps, laid_out),
        mistaken_values=tuple(mistaken_values),
    )


def _find_span(replay: Replay, batches: list[Replayed]) -> int:
    """Find the n of n-step targets, or return 1 if there is too little evidence.

    In `rewards + gamma**n * target_network(later_states).max(1).values`, the target network reads
    the state that was reached n steps after each row's own. So each row follows its env forward,
    and votes for every n at which it meets the state that another forward pass read for that row.
    """
    steps = replay.play.steps
    votes: Counter[int] = Counter()
    stride = len(batches) // _VOTING_BATCHES + 1
    for batch in batches[::stride]:
        for states_read in replay.aligned_states(batch.estimates, batch.other_passes):
            for row in np.flatnonzero(batch.is_unique)[:_VOTING_ROWS]:
                index = batch.steps[row]
                for span in range(1, _MAX_SPAN + 1):
                    if index < 0:  # The env took no further step.
                        break
                    votes[span] += int(steps[index].state_reached == states_read[row])
                    index = steps[index].following
    if max(votes.values(), default=0) < thresholds.MIN_ROWS:
        return 1
    winning_span, _ = votes.most_common(1)[0]
    return winning_span


def _runs_and_bootstraps(
    replay: Replay, batches: list[Replayed], span: int
) -> tuple[list[list[int]], dict[str, Array]]:
    """Return the steps that each row's target sums over, and the values that it may end with.

    The rows are those of all the batches, end to end. The first result lists each row's steps. The
    second has an entry for each way in which a script may compute the bootstrap, such as the
    greatest of the target network's values. Each entry is `[2, row]`: the values of the states
    left, and then those of the states reached. It is NaN in the batches where it is not known.
    """
    steps = replay.play.steps
    total_rows = sum(len(batch.steps) for batch in batches)
    runs: list[list[int]] = []
    bootstraps = {}
    for batch in batches:
        start = len(runs)
        states_reached = np.full(len(batch.steps), UNKNOWN)
        for row, first in enumerate(batch.steps.tolist()):
            run = _run_from(first, steps, span, batch.end)
            runs.append(run)
            if run:
                states_reached[row] = steps[run[-1]].state_reached
        for name, values in Bootstraps(replay, batch, states_reached).choices().items():
            if name not in bootstraps:
                bootstraps[name] = np.full((2, total_rows), np.nan)
            bootstraps[name][:, start : len(runs)] = values
    return runs, bootstraps


def _run_from(first: int, steps: Steps, span: int, steps_taken: int) -> list[int]:
    """Return the indices of the step `first` and of its episode's next steps, `span` at most.

    `steps_taken` is the number of env steps before the loss. The list is empty if it would need a
    later step than those, if `first` is -1, or if that step is outside of any real episode.
    """
    if first < 0 or steps[first].is_idle:
        return []
    run = [first]
    while len(run) < span and _end_of(steps[run[-1]]) == CUT:  # The episode goes on.
        following = steps[run[-1]].following
        if not 0 <= following < steps_taken:
            return []
        run.append(following)
    return run


def _end_of(step: ObservedStep) -> int:
    """Return how a run ends, if this step is its last."""
    if step.terminated:
        return TERMINAL
    if step.is_stopped:
        return LIMIT
    return CUT


def _ends_of_runs(runs: list[list[int]], steps: Steps) -> Array:
    """Return how each run ends. An empty run gets `GOES_ON`, which no other has."""
    ends = np.full(len(runs), GOES_ON)
    for row, run in enumerate(runs):
        if run:
            ends[row] = _end_of(steps[run[-1]])
    return ends


def _sample_rows(run_ends: Array, is_usable: Array, most: int) -> Array:
    """Choose rows evenly. The ends of episodes are few and tell the most, so they may fill half."""
    chosen = []
    for end, quota in [(TERMINAL, most // 4), (LIMIT, most // 4), (CUT, most // 2)]:
        rows = np.flatnonzero(is_usable & (run_ends == end))
        stride = len(rows) // quota + 1
        chosen.append(rows[::stride])
    return np.sort(np.concatenate(chosen))


def _end_to_end(runs: list[list[int]], rows: Array) -> tuple[Array, Array]:
    """Return the steps of these rows' runs in one array, and the length of each run."""
    steps = []
    lengths = []
    for row in rows:
        steps += runs[row]
        lengths.append(len(runs[row]))
    return np.array(steps), np.array(lengths)


def _lay_out_values(
    bootstraps: dict[str, Array], rows: Array, last_positions: Array, ends: Array
) -> tuple[dict[str, StepValues], list[str]]:
    """Turn the bootstraps of the chosen `rows` into the `[step]` values that the audit reads.

    `bootstraps` has a `[2, row]` array for each way in which the script may compute them. A target
    bootstraps only after the last step that it sums, so a row's values go to its entry of
    `last_positions`, and the other steps get NaN. `ends` says how each step ends.

    Returns, by name, the sets of values that are known for most rows. It also returns the names of
    those among them that a correct script would not use.
    """
    values = {}
    mistaken = []
    for name, by_row in bootstraps.items():
        # It is enough to know the values of the states left, or those of the states reached.
        known_shares = np.isfinite(by_row[:, rows]).mean(axis=1)
        if known_shares.max() > thresholds.FEW_ROWS:
            by_step = np.full((2, len(ends)), np.nan)
            by_step[:, last_positions] = by_row[:, rows]
            values[name] = StepValues(left=by_step[0], reached=by_step[1])
            if name in MISTAKEN_VALUES:
                mistaken.append(name)
    has_sound_bootstrap = len(mistaken) < len(values)
    if has_sound_bootstrap:
        return values, mistaken

    # The targets may be the rewards alone. That is right in a bandit, whose episodes all end at
    # once, and a mistake where most runs stop in the middle of an episode.
    zeros = StepValues(left=np.full(len(ends), np.nan), reached=np.zeros(len(ends)))
    if np.mean(ends == CUT) > thresholds.FEW_ROWS:
        mistaken.append(_NO_BOOTSTRAP)
    return {_NO_BOOTSTRAP: zeros} | values, mistaken


def _mistaken_rewards(steps: Steps, laid_out: Array) -> dict[str, Array]:
    """Return what a script may store by mistake, as the reward of each of the steps `laid_out`.

    That is the reward of the episode's previous step, that of its next, or its total so far.
    """
    rewards = steps.column("reward", float)
    previous_rewards = np.zeros(len(steps))
    next_rewards = np.zeros(len(steps))
    totals = rewards.copy()
    for index, step in enumerate(steps):
        episode_goes_on = step.following >= 0 and steps[step.following].age > 0
        if episode_goes_on:
            previous_rewards[step.following] = rewards[index]
            next_rewards[index] = rewards[step.following]
            totals[step.following] += totals[index]
    return {
        "previous": previous_rewards[laid_out],
        "next": next_rewards[laid_out],
        "total so far": totals[laid_out],
    }
