"""Log-probabilities are averaged before they are weighted."""

import numpy as np

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.edits import expressions
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip


def check(facts: Facts) -> Result:
    for batch in facts.batches[:10]:
        for product, ours, advantages in batch.surrogate.weightings[:1]:
            alike = ours.size == 1 or np.allclose(batch.advantages, batch.advantages[0], atol=0)
            if alike and ours.size < advantages.size == len(batch.rows):
                return Fault(
                    "all the steps get the same advantage",
                    f"the log-probabilities of {advantages.size} steps are summed by the time "
                    f"that they meet their {advantages.size} advantages",
                    {"steps": advantages.size},
                    [ours.site, product.site],
                    edits=[
                        expressions.keep_rows_apart(op)
                        for op in ancestors([ours], lambda op: op.size == 1)
                        if op.size == 1 and op.name in ("mean", "sum", "cross_entropy", "nll_loss")
                    ],
                )
    rows = [len(batch.rows) for batch in facts.batches[:10] if np.ptp(batch.advantages)]
    if not rows:
        return Skip("no loss holds rows with different advantages")
    return Pass(
        f"the gradient differs from row to row, over {sum(rows):,} rows", {"rows": sum(rows)}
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
