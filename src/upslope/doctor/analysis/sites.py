"""At which of the user's lines were the things made that the rules find fault with?

A *site* is a file and a line. Each function returns sites with the likeliest first, and None for
one that is not in the user's code. An *op* is a tensor with the call that made it. A *running sum*
is a loop such as `total = reward + gamma * total`. A *series* is the numbers that one line stored,
one for each env step.
"""

from collections import Counter
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from upslope.doctor.analysis.audit import Audit
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.fields import by_time
from upslope.doctor.analysis.graph import SUMS, ancestors
from upslope.doctor.analysis.rollouts import stored_series
from upslope.doctor.analysis.trace import (
    Array,
    Backward,
    EnvStep,
    Op,
    OptimizerStep,
    Packed,
    Reset,
    Site,
    unpacked,
)
from upslope.doctor.recorder.recording import fingerprints
from upslope.doctor.syntax import RunningSum, running_sum

_Range = tuple[float, float]

_USUAL_DISCOUNTS = (0.85, 1.0)
_NO_DISCOUNT = 0.999
"""With a γ above this, the script need not multiply by anything."""
# How far a number in a line may be from the fitted γ or γ λ, after an exact fit and any other.
_EXACT_TOLERANCE = 5e-4
_ROUGH_TOLERANCE = 0.02
_LEAVES_TORCH = "exit"
"""The name of the op that is recorded where a value leaves torch, as through `item()`."""
_CHOOSERS = ("argmax", "max", _LEAVES_TORCH, "sample", "multinomial")
"""The ops that turn a network's output into an action."""
_PERFECT_CORRELATION = 1 - 1e-6

# These bound the searches, and the lists.
_ADVANTAGE_OPS = 8
_LOSS_OPS = 12
_EARLY_STEPS = 40
_EARLY_STORES = 400


def sites_of(calls: Iterable[Op | Backward | EnvStep | Reset]) -> list[Site | None]:
    """Return the line at which each of these calls was made."""
    return [call.site for call in calls]


# Returns and targets.


def return_sites(facts: Facts, audit: Audit) -> list[Site | None]:
    """Return the lines that compute the returns.

    Those are the lines of a value-based script's target, or else those that apply the discount,
    or else those where the advantages enter torch.
    """
    return target_sites(facts) or _discounting_sites(facts, audit) or advantage_sites(facts)


def _discounting_sites(facts: Facts, audit: Audit) -> list[Site | None]:
    """Return the lines that apply the discount, found by the numbers that each line read.

    Best are the lines that multiply by the γ or γ λ that the audit fitted, such as
    `total = reward + gamma * total`. If there are none, those that pass it to a call are returned,
    such as `discount(rewards, gamma)`. The last resort is the lines that multiply by any number in
    the usual range of discounts.
    """
    gamma = audit.fit.gamma
    tolerance = _EXACT_TOLERANCE if audit.exact else _ROUGH_TOLERANCE
    fitted: list[_Range] = []  # Around γ, and around γ λ.
    if gamma:
        fitted.append((gamma - tolerance, gamma + tolerance))
        if audit.fit.lam:
            decay = gamma * audit.fit.lam
            fitted.append((decay - tolerance, decay + tolerance))

    lines = facts.trace.lines
    if facts.batches:  # Returns are computed before the first loss.
        lines = [line for line in lines if line.time < facts.batches[0].backward.time] or lines
    multiplying: list[Site | None] = []
    passing: list[Site | None] = []
    usual: list[Site | None] = []
    for line in lines:
        if _any_within(line.factors, fitted):
            multiplying.append(line.site)
        if _any_within(line.arguments, fitted):
            passing.append(line.site)
        if _any_within(line.factors, [_USUAL_DISCOUNTS]):
            usual.append(line.site)
    if gamma and gamma > _NO_DISCOUNT:
        return multiplying or passing
    return multiplying or passing or usual


def _any_within(numbers: list[float], ranges: list[_Range]) -> bool:
    """Tell whether one of the numbers lies strictly inside one of the ranges."""
    for number in numbers:
        for low, high in ranges:
            if low < number < high:
                return True
    return False


def target_sites(facts: Facts) -> list[Site | None]:
    """Return the lines that compute a value-based script's target. Empty for any other script.

    First comes the line that joins the reward and the bootstrap, such as
    `target = reward + gamma * future`. The others follow, from the finished target back to the
    networks' outputs. The list is also empty if no torch call joins the two.
    """
    replay = facts.replay
    if replay is None:
        return []
    ops = []  # Those between the networks' outputs and the first target, the latest first.
    for op in replay.ops_of_target(replay.audited_regressions[0]):
        if op.layers and op not in replay.outputs:
            ops.append(op)
    for op in ops:  # Find the one that joins the reward and the bootstrap.
        if op.name in (*SUMS, "addcmul", "where"):
            return sites_of([op, *ops])
    return []


def running_sum_sites(facts: Facts, audit: Audit) -> list[Site | None]:
    """Return the `return_sites`, with those that carry a sum from step to step first."""
    return sorted(return_sites(facts, audit), key=lambda site: _running_sum(site) is None)


def storing_sum_sites(facts: Facts, audit: Audit) -> list[Site | None]:
    """Return where each result of the running sum is put away, and then the sum's own lines."""
    sites = running_sum_sites(facts, audit)
    if not sites or sites[0] is None:
        return sites
    file, _ = sites[0]
    loop = _running_sum(sites[0])
    if loop is None or not loop.stored:
        return sites
    return [(file, loop.stored), *sites]


def _running_sum(site: Site | None) -> RunningSum | None:
    """Return the running sum that a line carries on, if it carries one on."""
    if site is None:
        return None
    file, line = site
    return running_sum(Path(file), line)


def bootstrap_sites(facts: Facts, audit: Audit) -> list[Site | None]:
    """Return the lines that put the value of a rollout's last state into its returns.

    There are three kinds, and the fault that the audit found decides which comes first:

        last_value = critic(state).item()       # asking: it runs once for each rollout
        total = last_value                      # starting: the sum gets its first value
        total = reward + gamma * total          # summing
    """
    of_target = target_sites(facts)
    if of_target:  # The script is value-based. Begin at the line nearest to the network's values.
        return of_target[::-1]
    asking = _rare_critic_exit(facts) or _untrained_critic_call(facts)
    summing = return_sites(facts, audit)
    if "bootstrap" in audit.faults:
        # The last value is discounted wrongly, so some line adds it outside the running sum.
        apart = [site for site in summing if _running_sum(site) is None]
        return apart + asking + summing
    # The sum's first value matters only if the fault is at the rollout's end, and not with GAE,
    # whose sum rightly starts at 0.
    is_wrong_at_rollout_end = "cut" in audit.faults
    uses_gae = audit.fit.lam is not None
    if not is_wrong_at_rollout_end or uses_gae:
        return asking + summing
    starting = _start_of_running_sum(summing)
    # If the last state is valued at zero, the likeliest culprit is a line such as `total = 0`.
    if audit.faults["cut"] == "zero":
        return starting + asking + summing
    return asking + starting + summing


def _start_of_running_sum(sites: list[Site | None]) -> list[Site | None]:
    """Return the line that gives the first running sum among these its first value."""
    for site in sites:
        loop = _running_sum(site)
        if site and loop and loop.started:
            file, _ = site
            return [(file, loop.started)]
    return []


def _rare_critic_exit(facts: Facts) -> list[Site | None]:
    """Return the first line that takes the critic's value out of torch, at under half the steps.

    A line that fetches the bootstrap runs once for each rollout, and not at every step.
    """
    exits = Counter(sites_of(facts.graph.ops_after(facts.critic, _LEAVES_TORCH)))
    for site, count in exits.items():
        if count < len(facts.steps) / 2:
            return [site]
    return []


def _untrained_critic_call(facts: Facts) -> list[Site | None]:
    """Return the line that asks the critic and never sends it a gradient, if there is just one.

    A line such as `last_value = critic(state).detach()` is likely to fetch the bootstrap, since the
    call in the critic's own loss does get a gradient.
    """
    calls = facts.graph.calls_of(facts.critic)
    got_gradient: set[Op] = set()
    for backward in facts.trace.backwards:
        got_gradient.update(backward.reached)
    untrained = set(sites_of(calls)) - set(sites_of(got_gradient.intersection(calls)))
    # A line that calls the policy too may only be acting.
    if len(untrained) == 1 and untrained.isdisjoint(sites_of(facts.policy_calls)):
        return list(untrained)
    return []


def flag_sites(facts: Facts) -> list[Site | None]:
    """Return the lines where a value-based script counts a time limit as an episode's end.

    Such a line is `done = terminated or truncated`, or one that stores that flag or its opposite.
    It is found by its numbers: they mark every end of an episode, including some time limit.
    """
    if facts.replay is None:
        return []
    steps = facts.steps
    is_limit = steps.column("is_stopped", bool) & ~steps.terminated
    is_end = steps.terminated | is_limit
    sites: list[Site | None] = []
    for (site, _), series in stored_series(facts.trace, steps).items():
        known = np.isfinite(series)
        marks_ends = np.array_equal(series[known], is_end[known])
        marks_all_but_ends = np.array_equal(series[known], ~is_end[known])
        covers_a_limit = is_limit[known].any()
        steps_the_env = site == steps[0].site  # That line only receives the env's own flags.
        if (marks_ends or marks_all_but_ends) and covers_a_limit and not steps_the_env:
            sites.append(site)
    return sites


def series_sites(audit: Audit, series: Array) -> list[Site | None]:
    """Return the lines that stored these `[step]` numbers, or a positive multiple of them."""
    sites: list[Site | None] = []
    for (site, _), stored in audit.rollouts.stored.items():
        both_known = np.isfinite(stored + series)
        if both_known.sum() <= 5:  # So few may correlate by chance.
            continue
        if np.corrcoef(stored[both_known], series[both_known])[0, 1] > _PERFECT_CORRELATION:
            sites.append(site)
    return sites


# The loss and the optimizer.


def advantage_sites(facts: Facts) -> list[Site | None]:
    """Return where the advantages' data enter torch, and where they meet the log-probabilities.

    Those are lines such as `returns = torch.tensor(returns)`, and then
    `loss = -(log_probs * returns).mean()`. For a value-based script, they are the line that
    finishes the target, and the line that compares it with the network's estimate.
    """
    if facts.replay:
        estimates = facts.replay.audited_regressions[0]
        return [estimates.target.site, estimates.error.site]
    if not facts.batches:
        return []
    batch = facts.batches[0]
    if not batch.surrogate.weightings:  # No product with the advantages was found in the loss.
        log_prob = batch.scores[0]
        return [log_prob.op.site]
    weighting = batch.surrogate.weightings[0]
    data = []  # What the advantages are made from, apart from the networks. The nearest is first.
    for op in ancestors([weighting.advantages]):
        if not op.layers and op.name != "parameter":
            data.append(op)
    furthest = data[::-1][:_ADVANTAGE_OPS]
    sources = [op for op in furthest if not op.parents]
    return sites_of([*sources, weighting.product])


def loss_sites(facts: Facts) -> list[Site | None]:
    """Return where log-probabilities meet their advantages, and the loss's lines from its end."""
    if not facts.batches:
        return []
    surrogate = facts.batches[0].surrogate
    # `scored` holds the log-probabilities, and every op of the loss that they go into.
    ops = sorted(surrogate.scored, key=by_time, reverse=True)[:_LOSS_OPS]
    if surrogate.weightings:
        ops.insert(0, surrogate.weightings[0].product)
    return sites_of(ops)


def optimizer_sites(
    facts: Facts, heads: set[int]
) -> tuple[OptimizerStep | None, list[Site | None]]:
    """Return the first step of a network's optimizer, and the lines that set its rate and built it.

    `heads` are the network's last layers. If no optimizer holds it, any other stands in. If there
    is none at all, the line is that of the first backward pass.
    """
    steps = facts.trace.optimizer_steps
    if not steps:
        return None, sites_of(facts.trace.backwards[:1])
    parameters = facts.parameters(heads)
    first_step = steps[0]
    for step in steps:
        held_by_optimizer = step.gradient_sizes.keys()
        if not parameters.isdisjoint(held_by_optimizer):
            first_step = step
            break
    rate_sites = facts.definitions.of_value(first_step.rate, [first_step.built_at])
    return first_step, [*rate_sites, first_step.built_at]


# The env loop.


def action_sites(facts: Facts) -> list[Site | None]:
    """Return the lines that turn the policy's output into the action that the env is given.

    The lines that choose, such as `action = dist.sample()` or `q(state).argmax()`, come first. Then
    come all the lines of the forward pass and after it, the latest first, and then `env.step`.

    The lines are read from one step, which is the first that was trained on. A value-based script
    starts with random actions, so for it the last training step that its network chose is used.
    """
    if facts.replay:
        is_chosen_by_network = facts.steps.rows >= 0
        indices = np.flatnonzero(facts.play.is_training & is_chosen_by_network)[-1:]
    else:
        indices = facts.trained_steps
    if not len(indices):
        return []
    step = facts.steps[indices[0]]
    if step.row < 0:  # No forward pass was seen to choose its action.
        return [step.site]

    # Collect the ops from that forward pass up to the env step, in the thread that made the pass.
    pass_began = facts.graph.row_times[step.row]
    ops: list[Op] = []
    for time in range(pass_began, step.time):
        op = facts.graph.ops.get(time)
        if op is not None and (not ops or op.thread == ops[0].thread):
            ops.append(op)
    choosing = [op for op in ops if op.name in _CHOOSERS]
    return [*sites_of(choosing), *sites_of(reversed(ops)), step.site]


def storing_sites(facts: Facts) -> list[Site | None]:
    """Return the lines that put an observation into a list or a buffer.

    Such a line is `states.append(state)`. It is found by comparing the arrays that each line stored
    early in the run with the observations that the env returned.
    """
    observed = {step.after.state for step in facts.steps[:_EARLY_STEPS] if step.after}
    # A line that steps the env assigns an observation too, but does not put it away.
    stepping = set(sites_of(facts.trace.env_steps[:_EARLY_STEPS]))
    sites: list[Site | None] = []
    for stored in facts.trace.stored[:_EARLY_STORES]:
        for value in stored.values:
            if not isinstance(value, Packed) or stored.site in stepping or stored.site in sites:
                continue
            as_one_row = unpacked(value).reshape(1, -1)
            if fingerprints(as_one_row)[0] in observed:
                sites.append(stored.site)
    return sites


def seeding_sites(facts: Facts) -> list[Site | None]:
    """Return the first reset, beside which seeds are set or should be."""
    return sites_of(facts.trace.resets[:1])


def settings_sites(facts: Facts) -> list[Site | None]:
    """Return the line that built the first optimizer to take a step, if any took one.

    In a script that uses a library, that is the line which is given all the settings.
    """
    if not facts.trace.optimizer_steps:
        return []
    return [facts.trace.optimizer_steps[0].built_at]
