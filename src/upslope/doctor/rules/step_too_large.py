"""An update moves the policy so far that it collapses."""

from collections import defaultdict
from collections.abc import Iterator
from itertools import pairwise

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis import dynamics
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.movement import movements
from upslope.doctor.analysis.sites import optimizer_sites
from upslope.doctor.analysis.trace import Array
from upslope.doctor.edits import settings
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip

_CAUSES = (
    "unscaled-input",
    "stale-gradients",
    "clip",
    "ratio",
    "wrong-sign",
    "train-mode-noise",
    "softmax-axis",
    "broadcast",
    "greedy-action",
)


def check(facts: Facts) -> Result:
    if facts.replay:
        return _in_weights(facts)
    step, sites = optimizer_sites(facts, facts.learning)
    rate = f"with {step.name} at {step.rate:g}, " if step else ""
    if len(facts.policy_moves) < 2:
        return Skip("too few updates were seen")
    distances = list(_distances(facts))
    for distance in distances:
        if distance > thresholds.LONG_STEP:
            return Fault(
                "one update moves the policy very far",
                f"{rate}the KL divergence across one update is {distance:.3g}, where 0.02 is usual",
                {"kl": distance},
                sites,
                edits=[settings.set_rate(step, sites, 0.1)],
                severity="warning",
                caused_by=_CAUSES,
            )
    mixes = _mixes(facts)
    jumps = [
        float(np.sum(a * np.log((a + 1e-12) / (b + 1e-12))))
        for a, b in pairwise(mixes[: thresholds.EARLY_UPDATES + 1])
    ]
    certainty = float(
        np.median([mix.max() for mix in mixes[2 : 2 * thresholds.EARLY_UPDATES]] or [0])
    )
    if (
        jumps
        and max(jumps) > thresholds.LONG_STEP / 2
        and certainty > thresholds.COLLAPSED
        and mixes[0].max() < thresholds.NEARLY_ALL
    ):
        return Fault(
            "the policy collapses onto one action within a few updates",
            f"{rate}one update moves it by a KL divergence of {max(jumps):.3g}, and one action "
            f"then gets {certainty:.1%} in all states",
            {"kl": max(jumps), "top_probability": certainty},
            sites,
            edits=[settings.set_rate(step, sites, 0.1)],
            severity="warning",
            caused_by=_CAUSES,
        )
    if not facts.play.improves and isinstance(fault := _in_weights(facts), Fault):
        return fault
    if not distances and not jumps:
        return Skip("the policy could not be compared across an update")
    largest = max([0, *distances, *jumps])
    if largest > thresholds.LONG_STEP:
        return Skip("the policy changes much between rollouts, but so may their states")
    return Pass(f"the largest KL divergence estimated is {largest:.2g}", {"kl": largest})


def _in_weights(facts: Facts) -> Result:
    found = max(movements(facts), key=lambda each: each.first, default=None)
    if found and len(facts.graph.body(found.heads)) == 1:
        return Skip("a table or a linear model has no features to lose", applies=False)
    if found is None:
        return Skip("too few updates were seen")
    measured = f"the first gradient steps each move the weights by {found.first:.2%} of their size"
    is_stuck = facts.replay and facts.play.trend and not facts.play.improves
    if found.first < (thresholds.RISKY_WEIGHT_STEP if is_stuck else thresholds.LONG_WEIGHT_STEP):
        return Pass(measured, {"step": found.first})
    step, sites = optimizer_sites(facts, found.heads)
    factor = found.first / thresholds.USUAL_WEIGHT_STEP
    return Fault(
        "each gradient step overwrites much of the network",
        f"{f'with {step.name} at {step.rate:g}, ' if step else ''}{measured}",
        {"step": found.first, "factor": factor},
        sites,
        severity="warning",
        fix=f"Divide the learning rate by about {float(f'{factor:.1g}'):,g}.",
        caused_by=("unscaled-input", "stale-gradients"),
        edits=[settings.set_rate(step, sites, 1 / factor)],
    )


def _distances(facts: Facts) -> Iterator[float]:
    """Estimates from rollouts that the script scored again, or from a Gaussian's drift."""
    graph, first = facts.graph, dict[bytes, Array]()
    end = min(
        [update.time for update in facts.updates if update.batches][thresholds.EARLY_UPDATES :],
        default=np.inf,
    )
    changes = [r.log_prob_changes for r in dynamics.revisits(facts) if r.batch.backward.time < end]
    # A script that stops early on a large divergence never differentiates the pass that shows it.
    for op in graph.on(facts.policy, "log_prob"):
        values, rows, actions = op.value, graph.rows(op), op.parents[-1].value
        if (
            values is not None
            and rows is not None
            and actions is not None
            and op.size >= thresholds.MIN_ROWS
            and op.time < end
        ):
            key = graph.states[rows].tobytes() + actions.tobytes()
            changes += [values - first[key]] if key in first else []
            first.setdefault(key, values)
    for change in changes:
        known = change[~np.isnan(change)].clip(-1e6, 1e6)
        if len(known) >= thresholds.MIN_ROWS:
            yield float(-known.mean())
    firsts = [update.batches[0] for update in facts.updates if update.batches][
        : thresholds.EARLY_UPDATES + 1
    ]
    for before, after in pairwise(firsts):
        if (
            before.means is None
            or after.means is None
            or before.deviations is None
            or len(before.rows) < thresholds.MIN_ROWS
        ):
            continue
        # Beyond what the change of states alone could do.
        drift = np.abs(after.means.mean(axis=0) - before.means.mean(axis=0)) - 2 * before.means.std(
            axis=0
        )
        yield float(np.nansum((drift.clip(0) / np.median(before.deviations, axis=0)) ** 2) / 8)


def _mixes(facts: Facts) -> list[Array]:
    """The mean probabilities in each version of the policy."""
    versions: dict[int, list[Array]] = defaultdict(list)
    for step, table in sorted(dynamics.acting_tables(facts).items()):
        versions[facts.version(facts.steps[step].time)].append(table)
    return [np.mean(each, axis=0) for each in versions.values() if len({len(t) for t in each}) == 1]


RULE = Rule(
    name="step-too-large",
    family="Numerics",
    tier="progress",
    needs=(needs.objective,),
    summary="An update moves the policy so far that it collapses",
    verified="no early update moves the policy very far",
    measures="How much the log-probabilities of one rollout change within an update, and whether "
    "the policy jumps to a single action in its first few updates. In a value-based script, how "
    "far a step moves the weights.",
    why="A gradient holds only near the policy that collected the data. One long step can make an "
    "action nearly certain in every state, after which nothing else is tried and no gradient is "
    "left to undo it.",
    fix="Lower the learning rate: 3e-4 to 3e-3 suits Adam on small networks.",
    bad="torch.optim.Adam(policy.parameters(), lr=0.1)",
    good="torch.optim.Adam(policy.parameters(), lr=1e-3)",
    check=check,
)
