"""Inputs are far from unit scale."""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.trace import Array
from upslope.doctor.edits import expressions
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip


def _are_pixels(values: Array) -> bool:
    return values.shape[1] >= thresholds.FEWEST_PIXELS and bool(
        values.min() >= 0 and values.max() <= 255
    )


def check(facts: Facts) -> Result:
    graph, heads = facts.graph, facts.acting
    if facts.policy and facts.steps:
        early = facts.trained_steps[:1000].tolist() or range(min(1000, len(facts.steps)))
        rows = facts.steps.rows[early]
    else:
        heads = {min(heads & facts.trained or heads)}
        known = (graph.rows(call) for call in graph.calls[min(heads)][:1000])
        parts = [each.ravel() for each in known if each is not None]
        rows = np.unique(np.concatenate([[-1], *parts]))[:1000]
    inputs = [read for row in rows.tolist() if row >= 0 and (read := graph.input(row)) is not None]
    inputs = [read for read in inputs if read.shape == inputs[0].shape]
    entries = graph.entries[min((graph.calls[head][0] for head in heads), key=lambda op: op.time)]
    if entries and entries[0].network_input.is_indices:
        return Skip("the network's inputs are indices", applies=False)
    if len(inputs) < thresholds.MIN_ROWS or not entries:
        return Skip("too few inputs were seen")
    values = np.array(inputs).reshape(len(inputs), -1)
    sizes, largest = np.sqrt((values**2).mean(axis=0)), float(np.abs(values).max())
    made = [op.site for op in ancestors(entries[0].parents[:1]) if op.name != "parameter"]
    acted = [step.row for step in facts.steps if facts.replay and step.row >= 0][:1]
    for entry in (graph.passes[graph.pass_of[row]] for row in acted):  # Not the replayed copy.
        made = [op.site for op in ancestors(entry.parents[:1]) if op.name != "parameter"][::-1]
    env = facts.run.asides.env
    if any(step.site == entries[0].site for step in facts.steps[:1]):
        # A library both steps the env and runs the network, so only the env can be changed.
        made = [*facts.landmarks.env_result(env, "reset"), *made]
    if sizes.max() > thresholds.LARGE_INPUT or 0 < largest < thresholds.SMALL_INPUT:
        return Fault(
            f"the network's inputs are far too {'large' if largest > 1 else 'small'}",
            f"they reach {largest:.3g}, and the largest feature is typically {sizes.max():.3g}",
            {"largest": largest, "typical": float(sizes.max())},
            [*made[:4], entries[0].site],
            severity="warning",
            edits=[expressions.divide_inputs(graph.passes, 255)] * _are_pixels(values),
        )
    codes = np.unique(values)
    is_index = (
        values.shape[1] == 1 and len(codes) >= thresholds.MIN_STATES and not (codes % 1).any()
    )
    if is_index and facts.play.trend and not facts.play.improves:
        return Fault(
            "a state's index is given to the network as a number",
            f"its only input is a whole number from {codes[0]:g} to {codes[-1]:g}, and the returns "
            "are not rising",
            {"largest": largest, "typical": float(sizes.max())},
            [*made[:4], entries[0].site],
            severity="warning",
            fix="One-hot encode the index, or look it up in an `nn.Embedding`.",
            last_resort=True,
        )
    return Pass(
        f"over {len(inputs):,} inputs, the largest feature is typically {sizes.max():.3g}",
        {"largest": largest, "typical": float(sizes.max())},
    )


RULE = Rule(
    name="unscaled-input",
    family="Numerics",
    tier="general",
    needs=(needs.network,),
    summary="Inputs are far from unit scale",
    verified="the network's inputs are near unit scale",
    measures="The size of the numbers that enter the policy's first layer, against limits of 25 "
    "for a feature's root mean square and 0.02 for the largest value.",
    why="Initial weights and learning rates assume inputs of about 1. With inputs in the "
    "hundreds, the policy starts out nearly certain, units saturate, and each step moves the "
    "outputs far too much. Tiny inputs leave it unable to tell states apart.",
    fix="Divide pixels by 255, once. Scale other features by their range or by running "
    "statistics, and one-hot encode indices.",
    bad="logits = net(torch.from_numpy(frames).float())",
    good="logits = net(torch.from_numpy(frames).float() / 255)",
    check=check,
)
