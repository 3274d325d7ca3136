"""Edits to PPO's clipped objective, which should be

    ratio = exp(new_log_prob - old_log_prob)
    objective = min(ratio * advantage, clamp(ratio, 1 - ε, 1 + ε) * advantage)

An *op* is one recorded torch call, and stands for the tensor that the call made. Each function
yields an edit if the code is in a form that it knows. The edit is safe if only the loss reads the
value that it changes.
"""

import ast

from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.trace import Op
from upslope.doctor.edits.changes import bracketed, rename_call, replace, swap
from upslope.doctor.edits.doubts import safe_if_only_the_loss_reads
from upslope.doctor.edits.edit import Edit, Edits
from upslope.doctor.edits.recorded import call_of, node_of, operand_for
from upslope.doctor.edits.source import (
    name_of_module,
    operands_of,
    parent_of,
    text_of,
    texts_of,
    the_only,
)
from upslope.doctor.syntax import callee

MIN_AND_MAX = {"min": "max", "max": "min", "minimum": "maximum", "maximum": "minimum"}
"""Maps each function that picks an extreme to the one that picks the other."""


def swap_min_and_max(op: Op) -> Edits:
    """Choose the other one of the two terms.

    Before: objective = torch.max(unclipped, clipped)
    After:  objective = torch.min(unclipped, clipped)
    """
    call = call_of(op)
    if callee(call) in MIN_AND_MAX:
        change = rename_call(call, MIN_AND_MAX[callee(call)])
        yield Edit([change], safe_if_only_the_loss_reads(call))


def clip_around_one(clamp: Op, low: float, high: float) -> Edits:
    """Mend a clamp whose measured bounds, `low` and `high`, are swapped or lie around zero.

    Before: clipped = ratio.clamp(-epsilon, epsilon)
    After:  clipped = ratio.clamp(1 - epsilon, 1 + epsilon)
    """
    call = call_of(clamp)
    operands = operands_of(call)
    if len(operands) != 3:  # It needs the ratio and both bounds.
        return
    _, lower_bound, upper_bound = operands
    if high < 1 < low:
        changes = swap(lower_bound, upper_bound)
    elif low == -high:
        epsilon = bracketed(upper_bound)
        changes = [replace(lower_bound, f"1 - {epsilon}"), replace(upper_bound, f"1 + {epsilon}")]
    else:
        return
    yield Edit(changes, safe_if_only_the_loss_reads(call))


def clip_before_weighting(clamp: Op, ratio: Op) -> Edits:
    """Clamp the ratio alone, where the script clamps its product with the advantage.

    Before: clipped = torch.clamp(ratio * advantage, 0.8, 1.2)
    After:  clipped = ratio.clamp(0.8, 1.2) * advantage
    """
    call = call_of(clamp)
    product = clamp.parents[0]
    other_factors = []
    for factor in product.parents:
        if factor is not ratio:
            other_factors.append(operand_for(product, factor))
    advantage_text = bracketed(the_only(other_factors))
    clamped_value, *bounds = operands_of(call)
    if clamped_value is not node_of(product):  # The product is made elsewhere.
        return
    ratio_text = bracketed(operand_for(product, ratio))
    bounds_text = ", ".join(texts_of(bounds))
    change = replace(call, f"{ratio_text}.clamp({bounds_text}) * {advantage_text}")
    yield Edit([change], safe_if_only_the_loss_reads(call))


def weight_before_choosing(choice: Op, product: Op, advantages: Op) -> Edits:
    """Multiply both ratios by the advantage before the minimum, and not its result afterwards.

        Before: objective = torch.min(ratio, clipped) * advantage
        After:  objective = torch.min(ratio * advantage, clipped * advantage)

    The first form is pessimistic only where the advantage is positive.
    """
    call = call_of(choice)
    advantage_text = bracketed(operand_for(product, advantages))
    product_node = node_of(product)
    if parent_of(call) is not product_node:
        return
    terms = []
    for ratio in call.args:
        terms.append(f"{bracketed(ratio)} * {advantage_text}")
    terms_text = ", ".join(terms)
    change = replace(product_node, f"{text_of(call.func)}({terms_text})")
    yield Edit([change], safe_if_only_the_loss_reads(call))


def add_minimum(clamp: Op, product: Op, ratio_factor: Op, advantages: Op) -> Edits:
    """Add the missing minimum, where the clipped term stands alone.

        Before: objective = ratio.clamp(0.8, 1.2) * advantage
        After:  objective = torch.min(ratio * advantage, ratio.clamp(0.8, 1.2) * advantage)

    `product` multiplies `ratio_factor` by `advantages`. That factor has to be the clamp itself.
    """
    clipped_term = node_of(product)
    if ratio_factor is not clamp or not isinstance(clipped_term, ast.BinOp):
        return
    ratio_text = bracketed(operands_of(node_of(clamp))[0])
    advantage_text = bracketed(operand_for(product, advantages))
    torch = name_of_module("torch", clipped_term)
    minimum = f"{torch}.min({ratio_text} * {advantage_text}, {text_of(clipped_term)})"
    yield Edit([replace(clipped_term, minimum)], safe_if_only_the_loss_reads(clipped_term))


def ratio_from_logs(ratio: Op, comparison: Op) -> Edits:
    """Make the ratio from two log-probabilities, where the script divides them or omits the `exp`.

        Before: ratio = new_log_prob / old_log_prob
        After:  ratio = (new_log_prob - old_log_prob).exp()

    `comparison` is the division or subtraction in which the new and the old value meet.
    """
    node = node_of(comparison)
    compared_values = comparison.parents[0].value
    if compared_values is None or not isinstance(node, ast.BinOp):
        return
    if compared_values.max() > 0:  # They may be probabilities, and not their logarithms.
        return
    ops_since_comparison = ancestors([ratio], through=lambda op: op is not comparison)
    has_exp = any(op.name == "exp" for op in ops_since_comparison)
    difference = f"{text_of(node.left)} - {bracketed(node.right)}"
    if not has_exp:
        yield Edit([replace(node, f"({difference}).exp()")], safe_if_only_the_loss_reads(node))
    elif comparison.name == "div":  # The script has `exp(new / old)`.
        yield Edit([replace(node, difference)], safe_if_only_the_loss_reads(node))
