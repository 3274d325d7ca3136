"""Guesses which code computes a script's returns, from lines and from the names of variables.

Lists and NumPy leave no recorded call, so edits to returns have only those to go by. A guess may be
wrong at no cost but time, since an edit is kept only if the rerun's returns then fit exactly.
"""

import ast
from collections.abc import Callable, Sequence

from upslope.doctor.analysis.trace import Site
from upslope.doctor.edits.edit import Safety, Unsafe
from upslope.doctor.edits.recorded import known_sites, statement_at
from upslope.doctor.edits.source import assignments_to, find_all, find_calls, operands_of

Sites = Sequence[Site | None]
"""The files and lines at which a rule suspects the fault, the likeliest first."""

_MAX_SUSPECTED_SITES = 6
_NEARBY_LINES = 5
"""How far above a statement an assignment may be, and still count as part of its formula."""


def suspected_statements(sites: Sites) -> list[ast.stmt]:
    """List the simple statements at these sites, and then the nearby ones that feed the first."""
    statements = []
    for site in known_sites(sites)[:_MAX_SUSPECTED_SITES]:
        statement = statement_at(site)
        if is_simple(statement):
            statements.append(statement)
    if statements:
        statements += _nearby_inputs(statements[0])
    return list(dict.fromkeys(statements))


def _nearby_inputs(statement: ast.stmt) -> list[ast.Assign]:
    """Find the last assignment to each of the statement's variables, if it is just above."""
    inputs = []
    for variable in find_all(statement, ast.Name):
        for assignment in reversed(assignments_to(variable)):
            if 0 < statement.lineno - assignment.lineno <= _NEARBY_LINES:
                inputs.append(assignment)
                break
    return inputs


def is_simple(statement: ast.stmt) -> bool:
    """Tell whether a statement has no block under it, as a loop or an `if` has."""
    return not hasattr(statement, "body")


def main_word(node: ast.AST) -> str:
    """Return the name that says what an expression holds, or "" if it has none.

    That is "masks" for `self.masks[t]`, and "done" for `done.float()` and for `batch["done"]`.
    """
    match node:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Subscript(slice=ast.Constant(str(key))):
            return key
        case ast.Subscript() | ast.Call() if operands_of(node):
            return main_word(operands_of(node)[0])
    return ""


def safety_of_rerouting(statements: list[ast.stmt], safety_of: Callable[..., Safety]) -> Safety:
    """Judge an edit that changes when some statements run, or in which order.

    They may only assign values or put them into lists. `safety_of` then judges those values.
    """
    values = []
    queue = list(statements)
    for statement in queue:  # It grows by the branches of each `if`.
        stores = find_calls(statement, "append", "insert")
        if isinstance(statement, ast.Assign | ast.AugAssign):
            values.append(statement.value)
        elif isinstance(statement, ast.Expr) and stores:
            arguments = stores[0].args
            if arguments:
                values.append(arguments[-1])  # It is `x` in both `append(x)` and `insert(0, x)`.
        elif isinstance(statement, ast.If):
            queue += statement.body + statement.orelse
        else:
            return Unsafe("It also changes when the other statements in that block run.")
    return safety_of(*values)
