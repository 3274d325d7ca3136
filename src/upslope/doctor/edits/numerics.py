"""Edits that keep a script's numbers finite, and of a size that a network can learn from."""

import ast
from collections.abc import Iterable

from upslope.doctor.analysis.trace import Op, Site
from upslope.doctor.edits.changes import bracketed, replace
from upslope.doctor.edits.edit import Edit, Edits, Safe, Unsafe
from upslope.doctor.edits.recorded import call_of, statement_at
from upslope.doctor.edits.source import (
    assignments_to,
    find_all,
    find_calls,
    has_operator,
    is_call_of,
    operands_of,
    text_of,
    the_first,
)


def avoid_singularity(site: Site | None) -> Edits:
    """Add 1e-8 to a standard deviation or a probability on this line, which may be zero.

        Before: returns = (returns - returns.mean()) / returns.std()
        After:  returns = (returns - returns.mean()) / (returns.std() + 1e-8)

    It is always safe, since it is too small to show in any value but zero.
    """
    statement = statement_at(site)
    operations = [*find_all(statement, ast.BinOp), *find_all(statement, ast.AugAssign)]
    for operation in operations:
        divisor = operands_of(operation)[1]
        if has_operator(operation, ast.Div) and _is_a_standard_deviation(divisor):
            yield Edit([replace(divisor, f"{text_of(divisor)} + 1e-8")], Safe())
    for logarithm in find_calls(statement, "log"):
        probability = the_first(operands_of(logarithm))
        yield Edit([replace(probability, f"{text_of(probability)} + 1e-8")], Safe())


def _is_a_standard_deviation(node: ast.expr) -> bool:
    """Tell whether the node is a call of `std`, or a variable that is assigned one."""
    if is_call_of(node, "std"):
        return True
    return any(is_call_of(assignment.value, "std") for assignment in assignments_to(node))


def divide_inputs(entries: Iterable[Op], divisor: int) -> Edits:
    """Divide a network's input at each of these recorded calls of the network.

    Before: logits = actor(frames)
    After:  logits = actor(frames / 255)
    """
    # A call in a loop is recorded many times, and has to be edited once.
    one_for_each_place = {(op.site, op.span): op for op in entries}
    changes = []
    for op in one_for_each_place.values():
        network_input = the_first(call_of(op).args)
        changes.append(replace(network_input, f"{bracketed(network_input)} / {divisor}"))
    risk = f"Every other caller of the network must divide by {divisor} too, and only once."
    yield Edit(changes, Unsafe(risk))
