"""Answers small questions about a Python file by reading it, without running it."""

import ast
import warnings
from pathlib import Path
from typing import NamedTuple


def parse_file(path: Path) -> ast.Module:
    """Parse a file, or return an empty module if this Python cannot.

    A broken script is not reported here, since the script's own Python will say what is wrong.
    """
    try:
        with warnings.catch_warnings(action="ignore"):
            return ast.parse(path.read_bytes())
    except (SyntaxError, ValueError, RecursionError, MemoryError, OSError):
        return ast.Module([], [])


def callee(call: ast.Call) -> str:
    """Return the last name in what is called: "step" for `env.step(a)`, and "" for `f()()`."""
    if isinstance(call.func, ast.Attribute):
        return call.func.attr
    if isinstance(call.func, ast.Name):
        return call.func.id
    return ""


def holds_line(statement: ast.stmt, line: int) -> bool:
    """Tell whether a line is one of a statement's, or of the block under it."""
    return statement.lineno <= line <= (statement.end_lineno or 0)


def import_depth(script: Path) -> int:
    """Return the most dots in any of a script's relative imports, or 0 if it has none.

    Only its top level is read, because a script can do without an import under `try` or `if`.
    """
    depth = 0
    for statement in parse_file(script).body:
        if isinstance(statement, ast.ImportFrom):
            depth = max(depth, statement.level)
    return depth


def runs_on_import(file: Path) -> bool:
    """Tell whether a file has a loop, or calls one of its own functions, at its top level."""
    defined = set()
    called = set()
    for statement in parse_file(file).body:
        match statement:
            case ast.For() | ast.While():
                return True
            case ast.FunctionDef(name=name):
                defined.add(name)
            case ast.Expr(value=ast.Call(func=ast.Name(id=name))):
                called.add(name)
    return bool(defined & called)


class RunningSum(NamedTuple):
    """Two lines that belong to a sum which a loop carries along. For example:

    total = 0                           # started
    for reward in reversed(rewards):
        total = reward + gamma * total
        returns.insert(0, total)        # stored
    """

    started: int | None
    """The line before the loop that gives the sum its first value."""
    stored: int | None
    """The next line in the loop that reads the sum."""


def running_sum(file: Path, line: int) -> RunningSum | None:
    """Find where the sum that is updated at this line is started and stored.

    Returns None unless the line assigns a variable from its own old value, in a loop.
    """
    statements = [node for node in ast.walk(parse_file(file)) if isinstance(node, ast.stmt)]
    update = None
    loop = None
    function_start = 0
    for statement in statements:  # Outer statements come first, so the innermost are kept.
        if not holds_line(statement, line):
            continue
        update = statement
        if isinstance(statement, ast.For | ast.While):
            loop = statement
        elif isinstance(statement, ast.FunctionDef):
            function_start = statement.lineno
    if loop is None or not isinstance(update, ast.Assign):
        return None
    # The sum is a variable that the statement both assigns and reads.
    carried = _names_in(update, ast.Store) & _names_in(update, ast.Load)
    if not carried:
        return None

    starts = []
    for statement in statements:
        is_before_loop = function_start < statement.lineno < loop.lineno
        is_assignment = isinstance(statement, ast.Assign)
        if is_before_loop and is_assignment and _names_in(statement, ast.Store) & carried:
            starts.append(statement.lineno)
    readers = []
    for statement in loop.body:
        if statement.lineno > line and _names_in(statement, ast.Load) & carried:
            readers.append(statement.lineno)
    return RunningSum(started=max(starts, default=None), stored=min(readers, default=None))


def _names_in(statement: ast.stmt, context: type[ast.expr_context]) -> set[str]:
    """Return the variables that a statement reads (`ast.Load`) or assigns (`ast.Store`)."""
    names = set()
    for node in ast.walk(statement):
        if isinstance(node, ast.Name) and isinstance(node.ctx, context):
            names.add(node.id)
    return names
