"""Finds a reparameterized sample that cancels the score function.

`rsample()` gives a = μ + σ · ε with its graph. In log π(a), the term (a − μ) / σ is then just ε, so
the mean gets no gradient. The check looks for a gradient at the action itself. A *batch* is what
one backward pass trains on, and its *scores* are the log-probabilities in its loss.
"""

import numpy as np

from upslope.doctor.analysis import probabilities
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.trace import Backward, Op
from upslope.doctor.edits.gradients import detach, sample_without_gradient
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip

_BATCHES_READ = 5
"""The same code builds every loss, so the first few tell all."""


def check(facts: Facts) -> Result:
    """Report a gradient that flows from a log-probability through its action to the network."""
    rows = 0
    for batch in facts.batches[:_BATCHES_READ]:
        score = batch.scores[0]
        action = score.sample
        if action is None:  # Only a continuous action has a `sample`.
            continue
        is_attached_to_network = bool(action.live_layers)
        if is_attached_to_network and batch.backward.pulls(action):
            return _kept_graph_fault(batch.backward, action, score.op)
        rows += len(batch.rows)

    if not rows:
        return Skip("the actions are discrete", applies=False)
    return Pass(
        measured=f"no gradient flows through the action in {rows:,} rows",
        evidence={"rows": rows},
    )


def _kept_graph_fault(backward: Backward, action: Op, log_prob: Op) -> Fault:
    """Describe the gradient that reached the action, and point to where the action was drawn."""
    gradient = backward.gradient(action)
    size = 0.0
    if gradient is not None:
        size = float(np.abs(gradient).max())
    draw = probabilities.behind(action, "rsample") or action
    return Fault(
        message="the sampled action keeps its graph",
        measured=f"a gradient of up to {size:.2g} flows back through the action itself",
        evidence={"gradient": size},
        sites=[draw.site, log_prob.site],
        edits=[sample_without_gradient(draw), detach([(log_prob, action)])],
    )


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
