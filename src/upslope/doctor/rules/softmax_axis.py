"""Probabilities are normalized over the batch."""

import numpy as np

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.edits import expressions
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.text import counted


def check(facts: Facts) -> Result:
    graph, checked = facts.graph, 0
    for op in graph.on(facts.acting, "softmax", "log_softmax"):
        rows, values, dim = graph.rows(op.parents[0]), op.value, op.arguments.dim
        if rows is None or values is None or not values.ndim:
            continue
        if not facts.policy and op.parents[0] not in graph.entries:
            continue  # Attention and contrastive losses normalize across rows on purpose.
        # With no `dim`, torch picks one from the number of axes.
        axis = int(values.ndim not in (1, 3)) if dim is None else int(dim)
        checked += 1
        mixes = np.ptp(rows, axis=axis).any()
        last = axis % values.ndim == values.ndim - 1
        if (mixes and not last) or (values.shape[axis] == 1 and values.shape[-1] > 1):
            total = float((values if op.name == "softmax" else np.exp(values)).sum(axis=-1).mean())
            return Fault(
                "the softmax runs over the batch and not over the actions",
                f"on shape {op.shape}, axis {axis} is normalized, and a state's probabilities "
                f"sum to {total:.3g}",
                {"shape": op.shape, "axis": axis, "sum": total},
                [op.origin, op.site],
                edits=[expressions.set_axis(op, -1)],
            )
    if not checked:
        return Skip("no softmax is called on the network's outputs", applies=False)
    return Pass(f"none of {counted(checked, 'call')} mixes two states", {"calls": checked})


RULE = Rule(
    name="softmax-axis",
    family="Shapes",
    tier="general",
    needs=(needs.network,),
    summary="Probabilities are normalized over the batch",
    verified="each softmax runs over the actions of one state",
    measures="Whether the elements that a softmax sums over come from one input row, and what "
    "each state's probabilities add up to.",
    why="Along the batch's axis, a softmax makes states compete with each other and not actions. "
    "`dim=0` is right for a single state, so acting works and only learning is wrong: the same "
    "state gets other probabilities in a batch than alone.",
    fix="Use `dim=-1`, which is the action axis for one state and for a batch.",
    bad="nn.Softmax(dim=0)",
    good="nn.Softmax(dim=-1)",
    check=check,
)
