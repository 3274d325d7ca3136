"""A reparameterized sample cancels the score function."""

import numpy as np

from upslope.doctor.analysis import probabilities
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.edits import expressions
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip


def check(facts: Facts) -> Result:
    for batch in facts.batches[:5]:
        for score in batch.scores[:1]:
            sample = score.sample
            if sample is not None and sample.live_layers and batch.backward.pulls(sample):
                gradient = batch.backward.gradient(sample)
                size = 0.0 if gradient is None else float(np.abs(gradient).max())
                drawn = probabilities.behind(sample, "rsample") or sample
                return Fault(
                    "the sampled action keeps its graph",
                    f"a gradient of up to {size:.2g} flows back through the action itself",
                    {"gradient": size},
                    [drawn.site, score.op.site],
                    edits=[
                        expressions.draw_without_graph(drawn),
                        expressions.detach([(score.op, sample)]),
                    ],
                )
    rows = sum(len(b.rows) for b in facts.batches[:5] if b.scores[0].sample is not None)
    if not rows:
        return Skip("the actions are discrete", applies=False)
    return Pass(f"no gradient flows through the action in {rows:,} rows", {"rows": rows})


RULE = Rule(
    name="pathwise-sample",
    family="Gradients",
    tier="sampling",
    needs=(needs.log_probs,),
    summary="A reparameterized sample cancels the score function",
    verified="sampled actions are constants in the loss",
    measures="Whether a gradient flows back through the action whose log-probability is trained.",
    why="`rsample()` makes the action a function of the mean, so the action minus the mean no "
    "longer depends on it. The two paths cancel, and the mean gets no gradient at all.",
    fix="Draw with `sample()`, or detach the action before `log_prob`.",
    bad="action = dist.rsample()",
    good="action = dist.sample()",
    check=check,
)
