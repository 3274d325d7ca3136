"""Probabilities are used as logits, or the reverse.

The check reads the values that enter each of the policy's softmaxes, cross-entropies and
`Categorical`s, once for each place in the code. It then asks whether the numbers from which the
loss picks its log-probabilities were ever normalized.
"""

import numpy as np

from upslope.doctor.analysis import probabilities
from upslope.doctor.analysis.batches import LossBatch
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import SOFTMAXES
from upslope.doctor.analysis.trace import Array, Op
from upslope.doctor.edits.policy import call_method_on_input, normalize_once
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.portable.wording import counted

_TAKES_PROBABILITIES = "Categorical.probs"
"""The name under which `Categorical(probs=...)` is recorded."""
_TAKE_LOGITS = (*SOFTMAXES, "cross_entropy")
_MAKE_PROBABILITIES = ("softmax", "sigmoid", "exp")
_MAX_BATCHES = 5


def check(facts: Facts) -> Result:
    """Check that each op gets the kind of number that it expects."""
    places_seen = set()
    lines = set()
    for op in facts.graph.ops_after(facts.policy, *_TAKE_LOGITS, _TAKES_PROBABILITIES):
        source = op.parents[0]
        values = source.value
        place = (op.site, op.name, source.site)
        if values is None or values.ndim == 0 or place in places_seen:
            continue
        places_seen.add(place)
        lines.add(op.site)
        if op.name == _TAKES_PROBABILITIES:
            fault = _find_logits_as_probabilities(op, values)
        else:
            fault = _find_probabilities_as_logits(op, values)
        if fault:
            return fault

    for batch in facts.batches[:_MAX_BATCHES]:
        if fault := _find_logit_as_log_prob(batch):
            return fault
    if not lines:
        return Skip("the policy has no softmax", applies=False)
    return Pass(
        measured="the values that enter a softmax or `Categorical` were read at "
        + counted(len(lines), "line"),
        evidence={"lines": len(lines)},
    )


def _find_logits_as_probabilities(op: Op, values: Array) -> Fault | None:
    """Return a fault if an op that expects probabilities was given a negative number."""
    lowest = values.min()
    if lowest < 0:
        return Fault(
            message="logits are used as probabilities",
            measured=f"the probabilities given to `Categorical` go as low as {lowest:.3g}",
            evidence={"lowest": float(lowest)},
            sites=[op.site],
            edits=[normalize_once(op)],
        )
    return None


def _find_probabilities_as_logits(op: Op, values: Array) -> Fault | None:
    """Return a fault if an op that expects logits was given probabilities, `[..., action]`.

    An example is `Categorical(logits=probs)`. `op` is the torch call, and `values` is its input.
    """
    # Find the nearest of these ops before it. If that is a logarithm, the input is logits again.
    maker = probabilities.behind(op.parents[0], *_MAKE_PROBABILITIES, "log", "log_softmax")
    if maker is None or maker.name not in _MAKE_PROBABILITIES:
        return None
    # Probabilities that were scaled up past 1, as by a low temperature, can serve as logits.
    is_within_one = values.max() <= 1
    if not is_within_one:
        return None
    # An `exp` gives probabilities only if it was given their logarithms.
    if maker.name == "exp" and not probabilities.is_probabilities(values):
        return None

    # At best one logit is 1 and the others are 0, which gives e¹ / (e¹ + (actions − 1) e⁰).
    num_actions = values.shape[-1]
    ceiling = np.e / (np.e + num_actions - 1)
    edits = []
    # The repair keeps one normalization of the two. A sigmoid's outputs do not sum to 1, so it is
    # not offered for them.
    if maker.name != "sigmoid":
        edits.append(normalize_once(op))
    return Fault(
        message="probabilities go through a softmax as if they were logits",
        measured=f"its inputs come from a {maker.name}, so none of the {num_actions} actions can "
        f"get more than {ceiling:.0%}",
        evidence={"highest_probability": ceiling},
        sites=[op.site, maker.origin],
        edits=edits,
    )


def _find_logit_as_log_prob(batch: LossBatch) -> Fault | None:
    """Return a fault if a loss picks from raw outputs, and does not normalize them afterwards.

    The mistake is `logits.gather(1, actions)` used as a log-probability. A script may also
    normalize after picking, as in `logits.gather(1, actions) - logits.logsumexp(1, True)`, so a
    loss that holds any `logsumexp` or `log` is let through.
    """
    score = batch.scores[0]  # The first op that the loss uses as the actions' log-probabilities.
    if score.normalized or any(op.name in ("logsumexp", "log") for op in batch.backward.reached):
        return None
    return Fault(
        message="a raw logit is used as a log-probability",
        measured="the numbers that the loss picks from do not sum to 1, nor do their exponentials",
        evidence={"normalized": False},
        sites=[score.op.site],
        fix="Pick from `F.log_softmax(logits, dim=-1)`.",
        edits=[call_method_on_input(score.op, score.op.parents[0], ".log_softmax(-1)")],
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
