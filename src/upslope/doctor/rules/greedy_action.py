"""Training actions are not sampled."""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis import dynamics, exploration, probabilities
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.sites import action_sites
from upslope.doctor.analysis.trace import Site
from upslope.doctor.edits import expressions
from upslope.doctor.edits.edit import Edits
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip

_DRAWS = {"randn", "randn_like", "normal"}
"""Noise in the weights explores too."""


def check(facts: Facts) -> Result:
    if facts.replay:
        return _without_epsilon(facts) if facts.replay.actions > 1 else _without_noise(facts)
    scored, offered = dynamics.scored_actions(facts), dynamics.acting_tables(facts)
    pairs = [
        (offered[step], int(action[0]))
        for step, action in scored.items()
        if step in offered and action.size == 1
    ]
    pairs = [
        (table, action)
        for table, action in pairs
        if action < len(table) and probabilities.is_probabilities(table)
    ]
    if pairs:
        tops = np.array([table.max() for table, _ in pairs])
        chances = np.array([table[table == table.max()].sum() for table, _ in pairs]).clip(max=1)
        hits = sum(table[action] == top for (table, action), top in zip(pairs, tops, strict=True))
        excess = (hits - chances.sum()) / np.sqrt((chances * (1 - chances)).sum() + 1)
        if abs(excess) > thresholds.GREEDY_SIGMAS:
            always = hits == len(pairs)
            return Fault(
                "the likeliest action is always taken"
                if always
                else "actions are not drawn with the policy's probabilities",
                f"it was taken in {hits / len(pairs):.0%} of {len(pairs):,} steps, where sampling "
                f"would give {chances.mean():.0%}",
                {
                    "taken": hits / len(pairs),
                    "expected": float(chances.mean()),
                    "steps": len(pairs),
                },
                action_sites(facts),
                severity="error" if always else "warning",
                edits=_edits(facts) * bool(always),
                around=True,
                caused_by=()
                if always
                else ("action-mismatch", "softmax-axis", "double-softmax", "stale-observation"),
            )
        if (
            chances.sum() > len(pairs) - thresholds.MIN_ROWS
            or len(pairs) < 2 * thresholds.MIN_STEPS
        ):
            return Skip("too few steps were seen in which the policy was unsure")
        return Pass(
            f"the likeliest action was taken in {hits / len(pairs):.0%} of {len(pairs):,} steps, "
            f"where sampling would give {chances.mean():.0%}",
            {"taken": hits / len(pairs), "expected": float(chances.mean()), "steps": len(pairs)},
        )
    gaps = [
        np.abs(b.actions - b.means)[b.fresh].max(axis=1)
        for b in facts.batches
        if b.means is not None
    ]
    gap = np.concatenate([[], *gaps])
    if len(gap) < thresholds.MIN_ROWS:
        return Skip("the policy's distribution at acting could not be read")
    if np.median(gap) < thresholds.SAME_ACTION:
        share = float((gap < thresholds.SAME_ACTION).mean())
        return Fault(
            "the mean is always taken",
            f"the action equals the mean in {share:.0%} of {len(gap):,} steps",
            {"taken": share, "steps": len(gap)},
            action_sites(facts),
            around=True,
        )
    if isinstance(quiet := _without_noise(facts), Fault):
        return quiet
    return Pass(
        f"in {len(gap):,} steps, the action is typically {np.median(gap):.2g} from the mean",
        {"typical_distance": float(np.median(gap)), "steps": len(gap)},
    )


def _edits(facts: Facts) -> list[Edits]:
    sites = action_sites(facts)
    ops = facts.graph.named.get("argmax", []) + facts.graph.on(facts.policy, "exit")
    edits = []
    for op in [op for op in ops if op.site in sites][:1]:
        read = op.parents[0].value
        is_logits = read is not None and not probabilities.is_probabilities(read)
        edits.append(expressions.sample_instead(op, is_logits))
    return edits


def _without_epsilon(facts: Facts) -> Result:
    found = exploration.choices(facts)
    if found is None or len(found.random) < thresholds.MIN_CHOICES:
        return Skip("too few actions could be compared with the network's values")
    steps, share = len(found.random), float(found.random.mean())
    if share:
        return Pass(
            f"about {min(share, 1):.0%} of {steps:,} actions were random",
            {"random": share, "steps": steps},
        )
    if (
        facts.play.improves
        or not facts.play.training[0].is_taped
        or facts.graph.named.keys() & _DRAWS
    ):
        return Skip("no random action was seen, but the script may explore in another way")
    sites = action_sites(facts)
    return Fault(
        "the action of highest value is always taken",
        f"none of {steps:,} training actions was any other",
        {"random": 0, "steps": steps},
        [*facts.definitions.of_a_zero(sites), *sites],
        severity="warning",
        fix="Take a random action with a probability that falls from 1 to about 0.05.",
        around=True,
    )


def _without_noise(facts: Facts) -> Result:
    found = exploration.noise(facts)
    if found is None or np.isnan(found.deviation):
        return Skip("too few actions could be compared with the actor's output")
    evidence = {"noise": found.deviation, "steps": found.steps}
    measured = (
        f"over {found.steps:,} steps, the action's noise is {found.deviation:.2g} of its range"
    )
    if found.deviation >= thresholds.LITTLE_NOISE:
        return Pass(measured, evidence)
    sites, is_none = action_sites(facts), found.deviation < thresholds.SAME_ACTION
    if facts.play.improves:
        return Skip("the actions have next to no noise, but the returns rise")
    return Fault(
        f"the actor's actions are taken with {'no' if is_none else 'next to no'} noise",
        measured,
        evidence,
        [*facts.definitions.of_a_zero(sites), *_deviation_sites(facts), *sites],
        severity="warning",
        fix="While training, add noise with a deviation of about 0.05 to 0.25 of the actions' "
        "range.",
        around=True,
    )


def _deviation_sites(facts: Facts) -> list[Site]:
    """Where a Gaussian policy's deviation, or its logarithm, is set."""
    for batch in facts.batches[:1]:
        if batch.deviations is not None:
            deviation, uses = (
                float(np.median(batch.deviations)),
                [op.site for op in ancestors([batch.scores[0].op])][:40],
            )
            values = deviation, abs(np.log(deviation)), deviation**2
            return [site for value in values for site in facts.definitions.of_value(value, uses)]
    return []


RULE = Rule(
    name="greedy-action",
    family="Data",
    tier="sampling",
    needs=(needs.returns,),
    summary="Training actions are not sampled, or have no noise",
    verified="training actions are drawn, or have noise",
    measures="How often the action is the likeliest one, or a Gaussian's mean, against how often "
    "sampling would make it so. Steps that are never trained on, such as evaluation, do not "
    "count. In a value-based script, whether any action is not the best one, or how much noise is "
    "added to the actor's output.",
    why="The policy gradient compares an action with the others that might have been drawn. If "
    "the likeliest is always taken, nothing else is tried, and the estimate is not the gradient "
    "of anything. A Q network likewise learns nothing of the actions that it never tries.",
    fix="Sample during training. Keep `argmax` and the mean for evaluation.",
    bad="action = probs.argmax()",
    good="action = torch.multinomial(probs, 1)",
    check=check,
)
