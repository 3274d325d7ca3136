"""The loss scores an action under another distribution than the one that it was drawn from."""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.consistency import Consistency, Pair, consistency
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.trace import Op, Site
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip

_CAUSES = ("softmax-axis", "double-softmax", "stale-observation", "action-mismatch", "squash")


def check(facts: Facts) -> Result:
    found = consistency(facts)
    differing = found.other_distributions
    # Their own rules name dropout and a lost hidden state.
    named = found.other_outputs and (found.noise or facts.graph.recurrent_layers(facts.policy))
    if named or not differing:
        return agreement(found)
    gap = float(np.median([pair.distribution_gap for pair in differing]))
    other_input = [pair for pair in differing if not pair.same_input]
    measured = (
        f"under the same weights, the probabilities differ for {len(differing):,} of "
        f"{len(found.pairs):,} rows, typically by {gap:.2g}"
    )
    evidence = {"differing": len(differing), "rows": len(found.pairs), "typical_gap": gap}
    if len(other_input) > len(differing) / 2:
        return Fault(
            "the policy reads other inputs in learning than it did in acting",
            measured,
            evidence,
            _input_sites(facts, other_input[0]),
            severity="warning",
            fix="Store the input just as the policy read it, after any normalization or scaling.",
            around=True,
            caused_by=_CAUSES,
            only_if_unexplained=True,
        )
    return Fault(
        "the loss uses other probabilities than those that the actions were drawn from",
        measured,
        evidence,
        _output_sites(facts, differing[0]),
        severity="error" if gap > thresholds.MATERIAL_GAP else "warning",
        around=True,
        caused_by=_CAUSES,
        only_if_unexplained=True,
    )


def agreement(found: Consistency) -> Pass | Skip:
    """For a rule whose own cause of a difference was not found."""
    if not found.holds:
        return Skip("acting and learning differ, but not in a way that this rule names")
    if len(found.pairs) < thresholds.MIN_ROWS:
        return Skip("too few rows were trained on under the weights that acted")
    agreeing = sum(not (pair.outputs_differ or pair.distributions_differ) for pair in found.pairs)
    return Pass(
        f"under the same weights, acting and learning agree on {agreeing:,} of "
        f"{len(found.pairs):,} rows",
        {"agreeing": agreeing, "rows": len(found.pairs)},
    )


def _input_sites(facts: Facts, pair: Pair) -> list[Site | None]:
    """Where the input to learning was last changed, or else where it entered torch."""
    entry = facts.graph.passes[facts.graph.pass_of[pair.row]]
    acting = facts.graph.passes[facts.graph.pass_of[pair.acting_row]]
    ours, theirs = (list(ancestors(each.parents[:1])) for each in (entry, acting))
    changes = [op for op in [*ours[:20], *theirs[:20]] if op.name in ("sub", "div", "mul", "clamp")]
    return [op.site for op in [*changes[:1], *(op for op in ours if not op.parents), entry]]


def _output_sites(facts: Facts, pair: Pair) -> list[Site | None]:
    """Where the two paths from the network part. The learning side comes first."""
    score = pair.log_prob
    draw = facts.sampled.samples[pair.acting_row][0].op

    def path(op: Op) -> list[Op]:
        found = ancestors([op], lambda each: each not in facts.graph.entries)
        return sorted((each for each in found if each.layers), key=lambda each: each.time)

    acting = {op.site for op in path(draw)}
    own = [op.site for op in path(score) if op.site not in acting]
    return [*own[:1], score.site]


RULE = Rule(
    name="policy-mismatch",
    family="Objective",
    tier="sampling",
    needs=(needs.log_probs,),
    summary="The loss scores an action under another distribution than it was drawn from",
    verified="the policy in the loss is the one that acted",
    measures="For rows that are trained on under the weights that acted, the probabilities in the "
    "loss against those that the action was drawn from. Where NumPy draws the action, the "
    "network's outputs are compared instead.",
    why="The gradient is right only for the distribution that chose the action. An action mask, a "
    "temperature or a normalization that differs between acting and learning makes it the "
    "gradient of another policy, and moves PPO's ratio away from 1 before anything is learned.",
    fix="Build the distribution in one function, and call it for both acting and learning. Store "
    "what it needs, such as the action mask, with each step.",
    bad="acting = Categorical(logits=logits.masked_fill(illegal, -1e9))\n"
    "learning = Categorical(logits=net(states))",
    good="acting = Categorical(logits=logits.masked_fill(illegal, -1e9))\n"
    "learning = Categorical(logits=net(states).masked_fill(stored_illegal, -1e9))",
    check=check,
)
