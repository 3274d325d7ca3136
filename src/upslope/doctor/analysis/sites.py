"""The user's lines at which the things that the audit found were made."""

from collections import Counter
from pathlib import Path

import numpy as np

from upslope.doctor.analysis.audit import Audit
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.rollouts import stored_series
from upslope.doctor.analysis.trace import Array, OptimizerStep, Site, unpacked
from upslope.doctor.recorder.recording import fingerprints
from upslope.doctor.syntax import RunningSum, running_sum

_USUAL_DISCOUNTS = 0.85, 1.0


def return_sites(facts: Facts, audit: Audit) -> list[Site | None]:
    """The lines that multiply by the recovered discount, or else where advantages enter torch."""
    if made := target_sites(facts):
        return made
    gamma, lam = audit.fit.gamma, audit.fit.lam
    tolerance = 5e-4 if audit.exact else 0.02
    ranges = [(x - tolerance, x + tolerance) for x in (gamma, (gamma or 0) * (lam or 0)) if x]
    learned = facts.batches[0].backward.time if facts.batches else 0
    lines = [line for line in facts.trace.lines if line.time < learned] or facts.trace.lines
    searches = [("factors", ranges), ("arguments", ranges), ("factors", [_USUAL_DISCOUNTS])]
    for kind, wanted in searches[: 2 if gamma and gamma > 0.999 else 3]:
        sites: list[Site | None] = [
            line.site
            for line in lines
            if any(low < x < high for x in getattr(line, kind) for low, high in wanted)
        ]
        if sites:
            return sites
    return advantage_sites(facts)


def target_sites(facts: Facts) -> list[Site | None]:
    """Where torch puts a value-based script's target together, from the sum back to the values."""
    if facts.replay is None:
        return []
    ops = ancestors(
        [facts.replay.ours[0].target], lambda op: op not in facts.outputs and bool(op.layers)
    )
    made = [op for op in ops if op.layers and op not in facts.outputs]
    sums = [op for op in made if op.name in ("add", "sub", "rsub", "addcmul", "where")]
    return [op.site for op in [*sums[:1], *made]] if sums else []


def flag_sites(facts: Facts) -> list[Site | None]:
    """Where a replayed step's flag is made to say that a time limit ends the episode."""
    steps = facts.steps
    limits = np.array(
        [not step.terminated and bool(step.truncated or step.reset) for step in steps]
    )
    ends = limits | steps.column("terminated", bool)
    found: list[Site | None] = []
    for (site, _), series in stored_series(facts.trace, steps).items() if facts.replay else ():
        known = np.isfinite(series)
        is_flag = any(np.array_equal(series[known], each[known]) for each in (ends, ~ends))
        found += [site] if is_flag and limits[known].any() and site != steps[0].site else []
    return found


def optimizer_sites(
    facts: Facts, heads: set[int]
) -> tuple[OptimizerStep | None, list[Site | None]]:
    """The first step of these layers' optimizer, and the lines that set its rate and built it."""
    ours = facts.parameters(heads)
    steps = facts.trace.optimizer_steps
    step = next(
        (each for each in steps if not ours.isdisjoint(each.gradient_sizes)),
        next(iter(steps), None),
    )
    if step is None:
        return None, [each.site for each in facts.trace.backwards[:1]]
    return step, [*facts.definitions.of_value(step.rate, [step.built_at]), step.built_at]


def running_sum_sites(facts: Facts, audit: Audit) -> list[Site | None]:
    """The same lines, with the one that carries the sum from step to step first."""
    return sorted(return_sites(facts, audit), key=lambda site: _running_sum(site) is None)


def storing_sum_sites(facts: Facts, audit: Audit) -> list[Site | None]:
    """Where each result of the running sum is put away, and then the sum."""
    sums = running_sum_sites(facts, audit)
    found = _running_sum(sums[0]) if sums else None
    return [(sums[0][0], found.stored), *sums] if found and sums[0] and found.stored else sums


def bootstrap_sites(facts: Facts, audit: Audit) -> list[Site | None]:
    """Where the sum gets its first value, where a value leaves torch once for each rollout, and
    the sum itself."""
    if made := target_sites(facts):
        return made[::-1]
    exits = Counter(op.site for op in facts.graph.on(facts.critic, "exit"))
    rare = [site for site, count in exits.items() if count < 0.5 * len(facts.steps)][:1]
    rare = rare or _untrained_critic_call(facts)
    sums = return_sites(facts, audit)
    loops = {site: found for site in sums if site and (found := _running_sum(site))}
    starts = [(site[0], found.started) for site, found in loops.items() if found.started][:1]
    if "bootstrap" in audit.faults:  # The value is added apart from the sum.
        return [*(site for site in sums if site not in loops), *rare, *sums]
    if "cut" not in audit.faults or audit.fit.lam is not None:  # GAE's sum rightly starts at 0.
        return [*rare, *sums]
    return [*starts, *rare, *sums] if audit.faults["cut"] == "zero" else [*rare, *starts, *sums]


def _untrained_critic_call(facts: Facts) -> list[Site | None]:
    """The line that asks the critic and sends it no gradient, if there is just one."""
    calls = [call for head in facts.critic for call in facts.graph.calls[head]]
    reached = {op for backward in facts.trace.backwards for op in backward.reached}
    sites = {call.site for call in calls} - {call.site for call in calls if call in reached}
    acting = {call.site for call in facts.policy_calls}
    return list(sites) if len(sites) == 1 and sites.isdisjoint(acting) else []


def _running_sum(site: Site | None) -> RunningSum | None:
    return running_sum(Path(site[0]), site[1]) if site else None


def advantage_sites(facts: Facts) -> list[Site | None]:
    if facts.replay:
        return [facts.replay.ours[0].target.site, facts.replay.ours[0].error.site]
    for batch in facts.batches[:1]:
        for product, _, advantages in batch.surrogate.weightings[:1]:
            made = [
                op for op in ancestors([advantages]) if not op.layers and op.name != "parameter"
            ]
            return [*(op.site for op in made[::-1][:8] if not op.parents), product.site]
        return [batch.scores[0].op.site]
    return []


def series_sites(audit: Audit, series: Array) -> list[Site | None]:
    """The lines that stored these numbers, or a multiple of them, one at each step."""
    found: list[Site | None] = []
    for (site, _), stored in audit.rollouts.stored.items():
        both = np.isfinite(stored + series)
        if both.sum() > 5 and np.corrcoef(stored[both], series[both])[0, 1] > 1 - 1e-6:
            found.append(site)
    return found


def loss_sites(facts: Facts) -> list[Site | None]:
    """Where log-probabilities meet their advantages, and where the loss is finished."""
    for batch in facts.batches[:1]:
        products = [product.site for product, _, _ in batch.surrogate.weightings[:1]]
        after = sorted(batch.surrogate.scored, key=lambda op: op.time)
        return [*products, *(op.site for op in after[::-1][:12])]
    return []


def action_sites(facts: Facts) -> list[Site | None]:
    """From the policy's output to the env, in the first step that was trained on."""
    chosen_steps = (
        np.flatnonzero(facts.play.is_training & (facts.steps.rows >= 0))[::-1]
        if facts.replay
        else facts.trained_steps
    )
    for index in chosen_steps[:1].tolist():
        step = facts.steps[index]
        start = facts.graph.row_times[step.row] if step.row >= 0 else step.time
        ops = [facts.graph.ops[t] for t in range(start, step.time) if t in facts.graph.ops]
        ops = [op for op in ops if op.thread == ops[0].thread]
        chosen = [op for op in ops if op.name in ("argmax", "max", "exit", "sample", "multinomial")]
        return [*(op.site for op in [*chosen, *ops[::-1]]), step.site]
    return []


def storing_sites(facts: Facts) -> list[Site | None]:
    """The lines that put an observation into a list or a buffer."""
    seen = {step.after.state for step in facts.steps[:40] if step.after}
    found: list[Site | None] = []
    for note in facts.trace.stored[:400]:
        arrays = [
            unpacked(value).reshape(1, -1) for value in note.values if isinstance(value, tuple)
        ]
        if any(fingerprints(array)[0] in seen for array in arrays):
            found.append(note.site)
    calls = {step.site for step in facts.trace.env_steps[:40]}
    return [site for site in dict.fromkeys(found) if site not in calls]


def seeding_sites(facts: Facts) -> list[Site | None]:
    """The first reset, beside which seeds are set or should be."""
    return [each.site for each in facts.trace.resets[:1]]
