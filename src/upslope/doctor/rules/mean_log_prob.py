"""Log-probabilities are averaged before they are weighted.

The check reads the sizes of the two factors where the log-probabilities meet their advantages. It
is a fault if there is an advantage for each step, but there are fewer log-probabilities, so that
all the steps get the same gradient.
"""

import numpy as np

from upslope.doctor.analysis.batches import LossBatch
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.edits.shapes import keep_rows_apart
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip

_REDUCTIONS = ("mean", "sum", "cross_entropy", "nll_loss")
_MAX_BATCHES = 10


def check(facts: Facts) -> Result:
    """Check that each step in the first losses gets a gradient of its own."""
    rows = 0  # The steps in those batches whose gradients differ.
    for batch in facts.batches[:_MAX_BATCHES]:
        if fault := _find_early_reduction(batch):
            return fault
        if np.ptp(batch.advantages):
            rows += len(batch.rows)
    if not rows:
        return Skip("no loss holds rows with different advantages")
    return Pass(
        measured=f"the gradient differs from row to row, over {rows:,} rows",
        evidence={"rows": rows},
    )


def _find_early_reduction(batch: LossBatch) -> Fault | None:
    """Return a fault if a loss sums its log-probabilities before it weights them.

    An example is `F.nll_loss(log_probs, actions) * returns`, where `nll_loss` has already averaged
    over the steps.
    """
    if not batch.surrogate.weightings:
        return None
    product, log_probs, advantages = batch.surrogate.weightings[0]  # A product, and its factors.
    steps = len(batch.rows)
    if advantages.size != steps or log_probs.size >= steps:
        return None
    gradients = batch.advantages  # The weight that each step really got.
    # Several sums, as one for each episode, are a fault only if all the steps get the same weight.
    if log_probs.size != 1 and not np.allclose(gradients, gradients[0], atol=0):
        return None

    edits = []
    for op in ancestors([log_probs], through=lambda op: op.size == 1):
        if op.size == 1 and op.name in _REDUCTIONS:
            edits.append(keep_rows_apart(op))
    return Fault(
        message="all the steps get the same advantage",
        measured=f"the log-probabilities of {steps} steps are summed by the time that they meet "
        f"their {steps} advantages",
        evidence={"steps": steps},
        sites=[log_probs.site, product.site],
        edits=edits,
    )


RULE = Rule(
    name="mean-log-prob",
    family="Objective",
    tier="sampling",
    needs=(needs.log_probs,),
    summary="Log-probabilities are averaged before they are weighted",
    verified="each log-probability has a weight of its own",
    measures="The shapes of the two factors where log-probabilities meet their returns.",
    why="Once the log-probabilities are one number, every action gets the batch's mean return, "
    "and good and bad actions are pushed alike. `cross_entropy` and `nll_loss` average unless "
    "told not to.",
    fix="Weight first and average last. Pass `reduction='none'` to a loss function.",
    bad="loss = (F.cross_entropy(logits, actions) * returns).mean()",
    good='loss = (F.cross_entropy(logits, actions, reduction="none") * returns).mean()',
    check=check,
)
