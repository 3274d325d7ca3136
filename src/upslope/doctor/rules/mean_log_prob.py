"""Log-probabilities are averaged before they are weighted."""

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.rules.rule import Fault, Results, Rule


def check(facts: Facts) -> Results:
    for batch in facts.batches[:10]:
        for product, ours, advantages in batch.surrogate.weightings[:1]:
            if ours.size == 1 < advantages.size == len(batch.rows):
                yield Fault(
                    "all the steps get the same weight",
                    f"the log-probabilities of {advantages.size} steps are one number by the time "
                    f"that they meet their {advantages.size} weights",
                    {"steps": advantages.size},
                    [ours.site, product.site],
                )


RULE = Rule(
    name="mean-log-prob",
    family="Objective",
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
