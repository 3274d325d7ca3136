"""Finds the code in a user's script that made something which the recorder saw.

A *site* is a file and a line. An *op* is one recorded torch call, and stands for the tensor that
the call made. Each search raises `UnplacedError` if it cannot tell which code is meant.
"""

import ast
from collections.abc import Iterable
from pathlib import Path

from upslope.doctor.analysis.trace import Op, Site
from upslope.doctor.edits.source import (
    UnplacedError,
    end_of,
    find_all,
    operands_of,
    parse_file,
    start_of,
    the_last,
    the_only,
)
from upslope.doctor.syntax import callee, holds_line

Operation = ast.Call | ast.BinOp | ast.UnaryOp | ast.Subscript | ast.Attribute | ast.AugAssign
"""The kinds of code that can make a tensor."""

_OP_NAMES: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.USub: "neg",
}
"""What the recorder calls each operator."""


def known_sites(sites: Iterable[Site | None]) -> list[Site]:
    """Leave out the sites that the recorder could not place in the user's code."""
    return [site for site in sites if site is not None]


def statement_at(site: Site | None) -> ast.stmt:
    """Return the innermost statement that covers the site's line."""
    if site is None:
        raise UnplacedError
    file, line = site
    try:
        tree = parse_file(Path(file))
    except (OSError, SyntaxError) as error:  # It is no file, or is written for a newer Python.
        raise UnplacedError from error
    for statement in reversed(find_all(tree, ast.stmt)):
        if holds_line(statement, line):
            return statement
    raise UnplacedError


def node_of(op: Op) -> Operation:
    """Return the call or operator that made the op's tensor.

    From 3.11 on, Python tells the recorder where that code starts and ends, which is the op's
    `span`. Without a span, the code is found only if its statement has no other of its kind.
    """
    statement = statement_at(op.site)
    operations = [node for node in ast.walk(statement) if isinstance(node, Operation)]
    if op.span is None:
        return the_only([node for node in operations if _op_name_of(node) == op.name])

    first_line, first_column, last_line, last_column = op.span
    start = (first_line, first_column)
    end = (last_line, last_column)
    exact_matches = []
    calls_with_that_end = []
    for node in operations:
        if end_of(node) != end:
            continue
        if start_of(node) == start:
            exact_matches.append(node)
        elif isinstance(node, ast.Call):
            calls_with_that_end.append(node)
    if exact_matches:
        return the_only(exact_matches)
    # A method call that spans several lines may be recorded as starting on its last line.
    return the_last(calls_with_that_end)


def _op_name_of(node: Operation) -> str | None:
    """Return the name under which the recorder would have recorded this code."""
    if isinstance(node, ast.Call):
        return callee(node).replace("minimum", "min").replace("maximum", "max")
    if isinstance(node, ast.BinOp | ast.UnaryOp | ast.AugAssign):
        return _OP_NAMES.get(type(node.op))
    return None


def call_of(op: Op) -> ast.Call:
    """Return the code that made the op's tensor, which has to be a call and not an operator."""
    node = node_of(op)
    if not isinstance(node, ast.Call):
        raise UnplacedError
    return node


def operand_for(op: Op, tensor: Op) -> ast.expr:
    """Return the expression that gave the op one of its input tensors, such as `b` in `a * b`."""
    node = node_of(op)
    operands = operands_of(node)
    if op.name == "log_prob":  # In `distribution.log_prob(action)`, only `action` is a tensor.
        return operands[-1]
    if op.name.endswith("_loss") and isinstance(node, ast.Call) and len(node.args) > 1:
        operands = node.args  # In `agent.loss(a, b)`, `agent` is no input.
    # A literal is never a tensor. Any other operand may be one, or may be a plain number.
    possible_tensors = []
    for operand in operands:
        if not isinstance(operand, ast.Constant):
            possible_tensors.append(operand)
    if isinstance(node, ast.BinOp) and len(op.parents) != len(possible_tensors):
        raise UnplacedError  # One operand is a plain number, and there is no telling which.
    # `op.parents` are the op's input tensors, in the order of the operands.
    position = op.parents.index(tensor)
    if position >= len(possible_tensors):
        raise UnplacedError
    return possible_tensors[position]
