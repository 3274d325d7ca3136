"""Edits to a setting that the script writes as a number, such as a learning rate or a discount.

Such an edit is safe if the number serves as that setting and as nothing else. To tell, the number
is followed through the code. A *read* is an expression that may hold it, and a *flow* is the graph
of all such reads.
"""

import ast
import math
from collections.abc import Callable, Iterable, Sequence

from upslope.doctor.analysis.trace import OptimizerStep, Site
from upslope.doctor.edits.changes import replace
from upslope.doctor.edits.edit import Doubt, Edit, Edits, Safe
from upslope.doctor.edits.flow import NAMESPACES, Flow, Read
from upslope.doctor.edits.project import Project
from upslope.doctor.edits.recorded import statement_at
from upslope.doctor.edits.source import (
    find_all,
    is_call_of,
    is_within_call_of,
    literal_value,
    parent_of,
    statement_of,
    text_of,
)
from upslope.doctor.edits.training import OPTIMIZERS
from upslope.doctor.syntax import callee

_USUAL_RATES = (1e-3, 3e-4, 1e-4)
"""The learning rates to try, in this order, for any optimizer but SGD."""
_MATCHING_TOLERANCE = 2e-3
"""How far, relatively, a number in the text may be from the setting's measured value."""
_DISPLAYS = ("print", "info", "debug", "log", "add_scalar", "add_text")

_IsTheSetting = Callable[[Read, Flow], bool]
"""Tells whether a read uses the number as the setting that was measured."""


def set_weight(sites: Sequence[Site | None], old: float, new: float) -> Edits:
    """Change a discount, or the entropy's weight, on the first of these lines.

        Before: GAMMA = 0.5
        After:  GAMMA = 0.99

    It is safe if only the loss uses the number.
    """
    yield from _replace_number(sites[0], old, [new], _is_a_weight_in_the_loss)


def set_rate(step: OptimizerStep | None, sites: Sequence[Site | None], factor: float) -> Edits:
    """Move the learning rate of this optimizer step, on the first of these lines.

        Before: optimizer = Adam(actor.parameters(), lr=0.1)
        After:  optimizer = Adam(actor.parameters(), lr=0.001)

    SGD's right rate depends on the task, so it changes by about `factor`. Any other optimizer gets
    the usual rates that lie in that direction. It is safe if the number is only used as a rate, and
    no other rate is made from it.
    """
    if step is None:
        return
    rates: Sequence[float] = _USUAL_RATES
    if step.name == "SGD":
        scaled_rate = step.rate * factor
        rates = [_to_one_digit(scaled_rate), _to_one_digit(scaled_rate * 0.1)]
    better_rates = []
    for rate in rates:
        is_in_that_direction = (rate - step.rate) * (factor - 1) > 0
        if is_in_that_direction:
            better_rates.append(rate)
    yield from _replace_number(sites[0], step.rate, better_rates, _is_a_learning_rate)


def _to_one_digit(value: float) -> float:
    """Round to one significant digit: 0.00034 becomes 0.0003."""
    return float(f"{value:.0e}")


def _replace_number(
    site: Site | None, old_value: float, new_values: Iterable[float], is_the_setting: _IsTheSetting
) -> Edits:
    """Offer each new value in place of the old, if that stands exactly once in the statement."""
    matches = []
    for literal in find_all(statement_at(site), ast.Constant):
        if not isinstance(literal.value, int | float):
            continue
        if math.isclose(literal.value, old_value, rel_tol=_MATCHING_TOLERANCE):
            matches.append(literal)
    if len(matches) != 1:
        return
    number = matches[0]
    safety = Safe(_doubt_other_uses(number, is_the_setting))
    for value in new_values:
        yield Edit([replace(number, _spell_like(value, text_of(number)))], safety)


def _spell_like(value: float, old_text: str) -> str:
    """Write a number in the style of the old one: as `3e-4` after `1e-2`, and else as `0.0003`."""
    if "e" in old_text.lower() and _to_one_digit(value) == value:
        digit, exponent = f"{value:.0e}".split("e")
        return f"{digit}e{int(exponent)}"
    return f"{value:g}"


def _doubt_other_uses(number: ast.Constant, is_the_setting: _IsTheSetting) -> Doubt:
    """Make a check for a use of the number that is not the setting, nor only prints or logs it."""

    def doubt(project: Project) -> str | None:
        flow = Flow([number], project)
        has_found_the_setting = False
        queue = list(flow.starts)
        for read in queue:  # It grows as the loop runs.
            if is_the_setting(read, flow):
                has_found_the_setting = True
            elif _is_only_passed_on(read, flow, project):
                for next_read in flow.next_reads[read]:
                    if next_read not in queue:
                        queue.append(next_read)
            elif not _is_only_displayed(read.node):
                return f"{project.quote(read.node)} also uses that number."
        if not has_found_the_setting:
            return "Not every use of that number could be found."
        return None

    return doubt


def _is_a_weight_in_the_loss(read: Read, flow: Flow) -> bool:
    """Tell whether the read is in arithmetic whose result goes on to the loss."""
    is_in_arithmetic = isinstance(parent_of(read.node), ast.BinOp | ast.AugAssign)
    return is_in_arithmetic and flow.leads_to_loss(read)


def _is_a_learning_rate(read: Read, flow: Flow) -> bool:
    """Tell whether an optimizer or a parameter group gets the read as its rate, or anneals it."""
    parent = parent_of(read.node)
    if isinstance(parent, ast.keyword):  # `Adam(weights, lr=rate)`
        return parent.arg == "lr" and is_call_of(parent_of(parent), *OPTIMIZERS)
    if isinstance(parent, ast.Call):  # `Adam(weights, rate)`
        return callee(parent) in OPTIMIZERS
    if isinstance(parent, ast.Dict):  # `{"params": weights, "lr": rate}`
        entries = {}
        for key, value in zip(parent.keys, parent.values, strict=True):
            entries[literal_value(key)] = value
        return "params" in entries and entries.get("lr") is read.node
    if isinstance(parent, ast.BinOp):  # `share * rate`
        return _is_annealed(read, flow)
    return False


def _is_annealed(read: Read, flow: Flow) -> bool:
    """Tell whether the arithmetic around the read only gives a parameter group its current rate.

    That may take one statement, `group["lr"] = share * rate`. It may also take two, with
    `current = share * rate` first. Then `current` may be printed or logged, but has no other use.
    """
    if _sets_a_groups_rate(read):
        return True
    uses_of_the_result = flow.next_reads[read]
    sets_a_rate = False
    for use in uses_of_the_result:
        if _is_only_displayed(use.node):
            continue
        if not _sets_a_groups_rate(use):
            return False
        sets_a_rate = True
    return sets_a_rate


def _sets_a_groups_rate(read: Read) -> bool:
    """Tell whether the read is in a statement such as `group["lr"] = share * rate`."""
    match statement_of(read.node):
        case ast.Assign(targets=[ast.Subscript(slice=ast.Constant("lr"))]):
            return True
    return False


def _is_only_passed_on(read: Read, flow: Flow, project: Project) -> bool:
    """Tell whether the number only gets another name here, under which it can be followed."""
    receiver = parent_of(read.node)
    if isinstance(receiver, ast.keyword | ast.Tuple):
        receiver = parent_of(receiver)
    if not isinstance(receiver, ast.Call):
        # It is assigned, or is a parameter's default (in `ast.arguments`), or a value in a dict.
        return isinstance(receiver, ast.Assign | ast.AnnAssign | ast.arguments | ast.Dict)
    name = callee(receiver)
    can_be_followed = name in ("add_argument", *NAMESPACES) or bool(project.functions[name])
    return can_be_followed and bool(flow.next_reads[read])


def _is_only_displayed(node: ast.AST) -> bool:
    """Tell whether the node is in a call that prints or logs, in a statement that keeps nothing."""
    if not isinstance(statement_of(node), ast.Expr):
        return False
    return is_within_call_of(node, *_DISPLAYS)
