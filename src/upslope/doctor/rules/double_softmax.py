"""Probabilities are used as logits, or the reverse."""

import numpy as np

from upslope.doctor.analysis import probabilities
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import SOFTMAXES
from upslope.doctor.edits import expressions
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.text import counted


def check(facts: Facts) -> Result:
    graph, seen = facts.graph, set()
    for op in graph.on(facts.policy, *SOFTMAXES, "cross_entropy", "Categorical.probs"):
        source = op.parents[0]
        values, key = source.value, (op.site, op.name, source.site)
        if values is None or key in seen or not values.ndim:
            continue
        seen.add(key)
        last = probabilities.behind(source, "softmax", "sigmoid", "exp", "log", "log_softmax")
        if op.name == "Categorical.probs":
            if values.min() < 0:
                return Fault(
                    "logits are used as probabilities",
                    f"the probabilities given to `Categorical` go as low as {values.min():.3g}",
                    {"lowest": float(values.min())},
                    [op.site],
                    edits=[expressions.normalize_once(op)],
                )
        elif last is not None and last.name in ("softmax", "sigmoid", "exp"):
            count = values.shape[-1]
            ceiling = np.e / (np.e + count - 1)
            # A temperature below 1 would widen the range again.
            if values.max() <= 1 and (last.name != "exp" or probabilities.is_probabilities(values)):
                return Fault(
                    "probabilities go through a softmax as if they were logits",
                    f"its inputs come from a {last.name}, so none of the {count} actions can get "
                    f"more than {ceiling:.0%}",
                    {"highest_probability": ceiling},
                    [op.site, last.origin],
                    edits=[expressions.normalize_once(op)] * (last.name != "sigmoid"),
                )
    for batch in facts.batches[:5]:
        normalized = any(op.name in ("logsumexp", "log") for op in batch.backward.reached)
        for score in batch.scores[:1]:
            if not score.normalized and not normalized:
                return Fault(
                    "a raw logit is used as a log-probability",
                    "the numbers that the loss picks from do not sum to 1, nor do their "
                    "exponentials",
                    {"normalized": False},
                    [score.op.site],
                    fix="Pick from `F.log_softmax(logits, dim=-1)`.",
                    edits=[expressions.apply(score.op, score.op.parents[0], ".log_softmax(-1)")],
                )
    if not seen:
        return Skip("the policy has no softmax", applies=False)
    places = len({site for site, _, _ in seen})
    return Pass(
        f"the values that enter a softmax or `Categorical` were read at {counted(places, 'line')}",
        {"lines": places},
    )


RULE = Rule(
    name="double-softmax",
    family="Shapes",
    tier="sampling",
    needs=(needs.policy,),
    summary="Probabilities are used as logits, or the reverse",
    verified="logits and probabilities each go where they are expected",
    measures="The values that enter each softmax, `Categorical` and cross-entropy, and those from "
    "which a log-probability is picked.",
    why="Probabilities lie between 0 and 1, so a second softmax flattens them: of two actions, "
    "neither can pass 73%. In the other direction, a logit that is taken for a probability or for "
    "its logarithm has the wrong gradient.",
    fix="Normalize once. Pass raw outputs as `logits=`, or the output of a softmax as `probs=`.",
    bad="Categorical(logits=F.softmax(outputs, dim=-1))",
    good="Categorical(logits=outputs)",
    check=check,
)
