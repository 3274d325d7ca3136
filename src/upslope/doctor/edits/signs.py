"""Edits that turn round a sign or a direction in the loss.

An *op* is one recorded torch call, and stands for the tensor that the call made. Each public
function yields alternative edits, the likeliest first. An edit that negates a value is safe if only
the loss reads that value, and nothing compares it with another.
"""

import ast
from collections.abc import Iterable

from upslope.doctor.analysis.trace import Op, Site
from upslope.doctor.edits.changes import (
    Change,
    bracketed,
    bypass,
    rename_call,
    replace,
    set_operator,
    swap,
)
from upslope.doctor.edits.doubts import safe_if_only_the_loss_reads, safe_to_negate
from upslope.doctor.edits.edit import Edit, Edits, Unsafe
from upslope.doctor.edits.recorded import known_sites, node_of, operand_for, statement_at
from upslope.doctor.edits.source import (
    find_calls,
    has_operator,
    is_call_of,
    operands_of,
    parent_of,
    text_of,
    the_first,
)
from upslope.doctor.syntax import callee

_HIGHEST_FOR_LOWEST = {"argmin": "argmax", "min": "max"}


def swap_operands(op: Op) -> Edits:
    """Swap the two sides of a difference or a quotient. It is safe if only the loss reads it.

    Before: advantage = value - returns
    After:  advantage = returns - value
    """
    node = node_of(op)
    if isinstance(node, ast.AugAssign):  # Swapping `a -= b` would assign to `b`.
        return
    operands = operands_of(node)
    if len(operands) > 1:
        yield Edit(swap(operands[0], operands[1]), safe_if_only_the_loss_reads(node))


def drop_minus(op: Op) -> Edits:
    """Take out the negation that made this op.

    Before: loss = -policy_loss
    After:  loss = policy_loss
    """
    negation = node_of(op)
    negated_value = the_first(operands_of(negation))
    yield Edit([bypass(negation)], safe_to_negate(negated_value))


def negate(op: Op) -> Edits:
    """Change the sign at the front of the op's term, outside any `mean` or `sum` around it.

    Before: loss = (log_probs * returns).mean()
    After:  loss = -(log_probs * returns).mean()
    """
    node = node_of(op)
    if isinstance(node, ast.AugAssign):  # `a *= b` is a statement, which cannot take a minus.
        return
    term = _with_reductions(node)
    parent = parent_of(term)
    if isinstance(parent, ast.BinOp) and term is parent.right and _is_plus_or_minus(parent):
        change = _flip_operator(parent)
    elif _is_negation(term):
        change = replace(term, text_of(operands_of(term)[0]))
    elif has_operator(term, ast.Mult, ast.Div):  # `-a * b` needs no brackets.
        change = replace(term, f"-{text_of(term)}")
    else:
        change = replace(term, f"-{bracketed(term)}")
    yield Edit([change], safe_to_negate(node))


def _with_reductions(node: ast.AST) -> ast.AST:
    """Extend the node over each `mean` or `sum` that is taken of it: from `x` to `x.mean()`."""
    outer = parent_of(node)
    if isinstance(outer, ast.Attribute):
        outer = parent_of(outer)
    if is_call_of(outer, "mean", "sum"):
        return _with_reductions(outer)
    return node


def flip_term(term: Op, ops: Iterable[Op]) -> Edits:
    """Change a term's sign where it is first added to another. `ops` are in the order of the run.

    Before: loss = policy_loss + 0.01 * entropy
    After:  loss = policy_loss - 0.01 * entropy
    """
    made_from_term = {term}
    for op in ops:
        inputs_from_term = []
        for tensor in op.parents:  # These are its input tensors.
            if tensor in made_from_term:
                inputs_from_term.append(tensor)
        if not inputs_from_term:
            continue
        other_input_count = len(op.parents) - len(inputs_from_term)
        if op.name in ("add", "sub") and other_input_count == 1:
            yield from _flip_input(op, inputs_from_term[0])
            return
        made_from_term.add(op)


def _flip_input(addition: Op, tensor: Op) -> Edits:
    """Change the sign with which one tensor goes into an addition or a subtraction."""
    node = node_of(addition)
    operand = operand_for(addition, tensor)
    is_on_the_right = addition.parents[1] is tensor
    if is_on_the_right and _is_plus_or_minus(node):
        change = _flip_operator(node)
    elif _is_negation(operand):
        change = replace(operand, text_of(operands_of(operand)[0]))
    elif isinstance(node, ast.BinOp):
        change = replace(operand, f"-{bracketed(operand)}")
    else:
        return
    yield Edit([change], safe_to_negate(operand))


def _is_plus_or_minus(node: ast.AST) -> bool:
    """Tell whether the node is `a + b`, `a - b`, `a += b` or `a -= b`."""
    return has_operator(node, ast.Add, ast.Sub)


def _is_negation(node: ast.AST) -> bool:
    """Tell whether the node is `-a`."""
    return has_operator(node, ast.USub)


def _flip_operator(operation: ast.AST) -> Change:
    """Change an operation's `+` into `-`, or its `-` into `+`."""
    if has_operator(operation, ast.Add):
        return set_operator(operation, "-")
    return set_operator(operation, "+")


def take_the_highest(sites: Iterable[Site | None]) -> Edits:
    """Choose the action with the highest value where one of these lines chooses the lowest.

        Before: action = q_values.argmin()
        After:  action = q_values.argmax()

    It goes by lines and not by ops, since the call may be NumPy's, which is not recorded.
    """
    safety = Unsafe("The rewards may be costs, and other code may still take the lowest value.")
    for site in known_sites(sites):
        for call in find_calls(statement_at(site), *_HIGHEST_FOR_LOWEST):
            yield Edit([rename_call(call, _HIGHEST_FOR_LOWEST[callee(call)])], safety)
