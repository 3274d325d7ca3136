"""Makes changes to the text of a user's file, which leave its comments and layout as they are.

Each function only describes a change. It raises `UnplacedError` if the text does not allow it.
"""

import ast
import re
from typing import NamedTuple

from upslope.doctor.edits.source import (
    Source,
    UnplacedError,
    assigned_name,
    block_of,
    operands_of,
    parent_of,
    source_of,
    start_of,
    statement_of,
    text_of,
    text_range,
    the_first,
)
from upslope.doctor.syntax import callee

_PRECEDENCE_LEVELS: list[tuple[type, ...]] = [
    (ast.IfExp, ast.Lambda, ast.NamedExpr, ast.Tuple),
    (ast.Or,),
    (ast.And,),
    (ast.Not,),
    (ast.Compare,),
    (ast.BitOr,),
    (ast.BitXor,),
    (ast.BitAnd,),
    (ast.LShift, ast.RShift),
    (ast.Add, ast.Sub),
    (ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.MatMult),
    (ast.USub, ast.UAdd, ast.Invert),
    (ast.Pow,),
]
"""Python's operators, from those that bind most loosely to those that bind most tightly."""
_TIGHTEST = len(_PRECEDENCE_LEVELS)
"""The precedence of names, calls and all else that never needs brackets."""

_OPERATOR = re.compile(r"(?:[\s)\\]|#.*)*([-+*/])")
"""Matches from the end of a left operand, past spaces, brackets and comments, to the operator."""


class Change(NamedTuple):
    """Says that `source.text[start:end]` is to become `text`."""

    source: Source
    start: int
    end: int
    text: str


def bracketed(node: ast.AST) -> str:
    """Return the node's text, in brackets if it needs them as an operand: `(a + b)`, but `f(a)`."""
    if _precedence(node) == _TIGHTEST:
        return text_of(node)
    return f"({text_of(node)})"


def changed_text(node: ast.AST, change: Change) -> str:
    """Return the node's text as it would be after a change to a part of it."""
    start, end = text_range(node)
    file_text = source_of(node).text
    return file_text[start : change.start] + change.text + file_text[change.end : end]


def overwrite(node: ast.AST, new_text: str) -> Change:
    """Put any text in the node's place, with no regard for brackets."""
    start, end = text_range(node)
    return Change(source_of(node), start, end, new_text)


def replace(node: ast.AST, new_text: str) -> Change:
    """Put new code in the node's place, and add or drop the brackets around it as it needs.

    Replacing `a` by `a + 1` in `a * b` gives `(a + 1) * b`, and the reverse gives `a * b` again.
    """
    change = overwrite(node, new_text)
    if not isinstance(node, ast.expr):
        return change
    new_expression = ast.parse(f"({new_text})", mode="eval").body
    needed_precedence = _precedence_needed_at(node)
    if needed_precedence is None:  # Any brackets here may be a call's, and so have to stay.
        return change

    before = change.source.text[: change.start]
    after = change.source.text[change.end :]
    has_brackets = before.endswith("(") and after.startswith(")")
    needs_brackets = _precedence(new_expression) < needed_precedence
    if needs_brackets and not has_brackets:
        return overwrite(node, f"({new_text})")
    if has_brackets and not needs_brackets:
        # Brackets also keep words apart, as in `not(done)`, and hold several lines together.
        characters_outside_brackets = before[-2:-1] + after[1:2]
        touches_a_word = re.search(r"\w", characters_outside_brackets)
        if not touches_a_word and "\n" not in new_text:
            return Change(change.source, change.start - 1, change.end + 1, new_text)
    return change


def _precedence_needed_at(node: ast.expr) -> int | None:
    """Return how tightly code must bind to stand in the node's place without brackets.

    Returns None where any expression may stand, such as in a call's arguments.
    """
    parent = parent_of(node)
    if isinstance(parent, ast.BinOp) and node is parent.right:
        return _precedence(parent) + 1  # `a - (b - c)` is not `a - b - c`.
    if isinstance(parent, ast.BinOp | ast.UnaryOp | ast.BoolOp | ast.Compare):
        return _precedence(parent)
    if isinstance(parent, ast.Attribute | ast.Subscript) and node is parent.value:
        return _TIGHTEST
    return None


def _precedence(node: ast.AST) -> int:
    """Return how tightly the node's outermost operator binds. A higher number is tighter."""
    operator = getattr(node, "op", node)  # A tuple, say, has no `op`, and is listed itself.
    for level, kinds in enumerate(_PRECEDENCE_LEVELS):
        if isinstance(operator, kinds):
            return level
    return _TIGHTEST


def swap(node: ast.expr, other: ast.expr) -> list[Change]:
    """Put each of two expressions in the other's place."""
    return [replace(node, text_of(other)), replace(other, text_of(node))]


def append_method(node: ast.AST, method_call: str) -> Change:
    """Call a method on an expression. With ".detach()", `a - b` becomes `(a - b).detach()`."""
    return replace(node, bracketed(node) + method_call)


def bypass(operation: ast.AST) -> Change:
    """Leave out a call or an operator, and keep what it was applied to.

    `y = relu(x)` becomes `y = x`. `x = relu(x)` is deleted, unless its block would then be empty.
    """
    operand_text = text_of(the_first(operands_of(operation)))
    parent = parent_of(operation)
    would_assign_to_itself = assigned_name(parent) == operand_text
    if would_assign_to_itself and isinstance(parent, ast.Assign) and len(block_of(parent)) > 1:
        return delete(parent)
    return replace(operation, operand_text)


def rename_call(call: ast.Call, name: str) -> Change:
    """Call another function or method. With "max", `torch.min(a, b)` becomes `torch.max(a, b)`."""
    _, end = text_range(call.func)
    return Change(source_of(call), end - len(callee(call)), end, name)


def add_argument(call: ast.Call, argument: str) -> Change:
    """Give a call one more argument, after all its others."""
    arguments = [*call.args, *call.keywords]
    if arguments:
        _, end = text_range(max(arguments, key=start_of))
        return Change(source_of(call), end, end, f", {argument}")
    _, end = text_range(call)
    closing_bracket = end - 1
    return Change(source_of(call), closing_bracket, closing_bracket, argument)


def operator_of(operation: ast.AST) -> str:
    """Return the `+`, `-`, `*` or `/` that stands between an operation's two operands."""
    return _find_operator(operation).group(1)


def set_operator(operation: ast.AST, operator: str) -> Change:
    """Change the `+`, `-`, `*` or `/` in an operation such as `a + b` or `a += b`."""
    start, end = _find_operator(operation).span(1)
    return Change(source_of(operation), start, end, operator)


def _find_operator(operation: ast.AST) -> re.Match[str]:
    """Search the text between two operands, since the tree has no position for an operator."""
    left, right = operands_of(operation)
    _, left_end = text_range(left)
    right_start, _ = text_range(right)
    match = _OPERATOR.match(source_of(operation).text, left_end, right_start)
    if match is None:
        raise UnplacedError
    return match


class _Lines(NamedTuple):
    """The whole lines that one statement takes up in its file's text."""

    start: int
    end: int
    """Where the last line ends: after any comment, and before its line ending."""
    indent: str
    newline: str
    """The file's line ending."""


def insert_before(node: ast.AST, *new_lines: str) -> Change:
    """Add lines above the statement that contains the node, with the same indent."""
    lines = _lines_of(statement_of(node))
    new_text = ""
    for line in new_lines:
        new_text += lines.indent + line + lines.newline
    return Change(source_of(node), lines.start, lines.start, new_text)


def insert_after(node: ast.AST, *new_lines: str) -> Change:
    """Add lines below the statement that contains the node, with the same indent."""
    lines = _lines_of(statement_of(node))
    new_text = ""
    for line in new_lines:
        new_text += lines.newline + lines.indent + line
    return Change(source_of(node), lines.end, lines.end, new_text)


def delete(statement: ast.stmt) -> Change:
    """Take out a statement with its lines. A comment beside it stays."""
    source = source_of(statement)
    lines = _lines_of(statement)
    start, end = text_range(statement)
    comment_start = source.text.find("#", end, lines.end)
    if comment_start >= 0:
        return Change(source, start, comment_start, "")
    next_line_start = min(lines.end + len(lines.newline), len(source.text))
    return Change(source, lines.start, next_line_start, "")


def _lines_of(statement: ast.stmt) -> _Lines:
    """Find a statement's lines. Raises `UnplacedError` if it shares one with other code."""
    file_text = source_of(statement).text
    start, end = text_range(statement)
    line_before = file_text[:start].rpartition("\n")[2]
    line_after = file_text[end:].partition("\n")[0].rstrip("\r")
    code_after = line_after.partition("#")[0]
    if line_before.strip() or code_after.strip():
        raise UnplacedError
    return _Lines(
        start=start - len(line_before),
        end=end + len(line_after),
        indent=line_before,
        newline="\r\n" if "\r\n" in file_text else "\n",
    )
