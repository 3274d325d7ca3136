"""Edits to a setting that is written as a number."""

import ast
import math
from collections.abc import Callable, Iterable, Sequence

from upslope.doctor.analysis.trace import OptimizerStep, Site
from upslope.doctor.edits.edit import Doubt, Edit, Edits, Safe
from upslope.doctor.edits.flow import NAMESPACES, Flow, Read
from upslope.doctor.edits.project import Project
from upslope.doctor.edits.source import (
    around,
    parent,
    replace,
    statement_at,
    statement_of,
    text,
    within,
)
from upslope.doctor.edits.training import OPTIMIZERS
from upslope.doctor.syntax import callee

_USUAL_RATES = (1e-3, 3e-4, 1e-4)
_DISPLAYS = ("print", "info", "debug", "log", "add_scalar", "add_text")

IsMeant = Callable[[Read, Flow], bool]
"""Tells whether a read uses the number as the setting that was measured."""


def set_weight(sites: Sequence[Site | None], old: float, new: float) -> Edits:
    """Change a discount, or the entropy's weight. That is safe if only the loss uses the number."""
    yield from _set_number(sites[0], old, [new], _weighs_the_loss)


def set_rate(step: OptimizerStep | None, sites: Sequence[Site | None], factor: float) -> Edits:
    """Change a learning rate by about this factor. Only SGD's right rate depends on the task.

    That is safe if the number is only used as a rate, and no other rate is made from it.
    """
    if step is None:
        return
    rates = list(_USUAL_RATES)
    if step.name == "SGD":
        rates = [float(f"{step.rate * factor * share:.0e}") for share in (1, 0.1)]
    better = [rate for rate in rates if (rate - step.rate) * (factor - 1) > 0]
    yield from _set_number(sites[0], step.rate, better, _is_a_rate)


def _set_number(site: Site | None, old: float, new: Iterable[float], is_meant: IsMeant) -> Edits:
    """Replace the number, if it stands only once in the statement."""
    numbers = []
    for node in within(statement_at(site), ast.Constant):
        if isinstance(node.value, int | float) and math.isclose(node.value, old, rel_tol=2e-3):
            numbers.append(node)
    if len(numbers) != 1:
        return
    for value in new:
        spelling = f"{value:g}"
        if "e" in text(numbers[0]).lower() and float(f"{value:.0e}") == value:
            digits, exponent = f"{value:.0e}".split("e")
            spelling = f"{digits}e{int(exponent)}"
        yield Edit([replace(numbers[0], spelling)], Safe(_other_uses(numbers[0], is_meant)))


def _other_uses(number: ast.Constant, is_meant: IsMeant) -> Doubt:
    def doubt(project: Project) -> str | None:
        flow = Flow([number], project)
        is_used = False
        waiting = list(flow.starts)
        for read in waiting:
            if is_meant(read, flow):
                is_used = True
            elif _is_passed_on(read, flow, project):
                waiting += [later for later in flow.next[read] if later not in waiting]
            elif not _is_displayed(read.node):
                return f"{project.place(read.node)} also uses that number."
        if not is_used:
            return "Not every use of that number could be found."
        return None

    return doubt


def _weighs_the_loss(read: Read, flow: Flow) -> bool:
    return isinstance(parent(read.node), ast.BinOp | ast.AugAssign) and read in flow.to_the_loss


def _is_a_rate(read: Read, flow: Flow) -> bool:
    """Tell whether an optimizer or a group gets it as it is, or a schedule anneals it."""
    outer = parent(read.node)
    if isinstance(outer, ast.keyword):
        return outer.arg == "lr" and callee(parent(outer)) in OPTIMIZERS
    if isinstance(outer, ast.Call):
        return callee(outer) in OPTIMIZERS
    if isinstance(outer, ast.Dict) and read.node in outer.values:
        keys = [getattr(key, "value", None) for key in outer.keys]
        return "params" in keys and keys[outer.values.index(read.node)] == "lr"
    if not isinstance(outer, ast.BinOp):
        return False
    if _sets_a_groups_rate(read):
        return True
    following = [later for later in flow.next[read] if not _is_displayed(later.node)]
    return bool(following) and all(map(_sets_a_groups_rate, following))


def _sets_a_groups_rate(read: Read) -> bool:
    match statement_of(read.node):
        case ast.Assign(targets=[ast.Subscript(slice=ast.Constant("lr"))]):
            return True
    return False


def _is_passed_on(read: Read, flow: Flow, project: Project) -> bool:
    """Tell whether the number only gets another name here."""
    outer = parent(read.node)
    if isinstance(outer, ast.keyword | ast.Tuple):
        outer = parent(outer)
    if isinstance(outer, ast.Call):
        holders = ("add_argument", *NAMESPACES)
        is_followed = callee(outer) in holders or bool(project.functions[callee(outer)])
        return is_followed and bool(flow.next[read])
    return isinstance(outer, ast.Assign | ast.AnnAssign | ast.arguments | ast.Dict)


def _is_displayed(node: ast.expr) -> bool:
    is_alone = isinstance(statement_of(node), ast.Expr)
    return is_alone and any(callee(call) in _DISPLAYS for call in around(node, ast.Call))
