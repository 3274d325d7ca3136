"""The conditions under which edits are safe. Each is checked on the text, whether or not it ran."""

import ast
from collections.abc import Callable, Iterator

from upslope.doctor.edits.edit import Doubt, Safe
from upslope.doctor.edits.flow import STORES, Flow, Read, is_differentiated
from upslope.doctor.edits.project import Project
from upslope.doctor.edits.source import (
    around,
    assignments,
    calls,
    holds,
    method_on,
    operands,
    parameters_of,
    parent,
    statement_of,
    text,
)
from upslope.doctor.syntax import callee

_REDUCTIONS = ("mean", "sum", "mse_loss", "smooth_l1_loss", "huber_loss")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)

IsUnharmed = Callable[[Read, Flow], bool]
"""Tells that a read, and all that comes of it, works as well after the edit as before."""


def only_in_the_loss(*nodes: ast.expr) -> Safe:
    """Let these values change if only the loss reads them, until they are reduced to a term."""
    return Safe(other_readers(nodes, _is_a_term), other_callers(nodes[0]))


def sign_in_the_loss(node: ast.expr) -> Safe:
    """As `only_in_the_loss`, and nothing may be chosen by its size, such as the best model."""

    def is_unharmed(read: Read, flow: Flow) -> bool:
        return _is_a_term(read, flow) or _called_on(read.node) == "item"

    return Safe(other_readers([node], is_unharmed), other_callers(node), _comparisons(node))


def broadcast_in_the_loss(node: ast.expr) -> Safe:
    """As `only_in_the_loss`, but anything may take a mean or a sum, which fits every shape."""

    def is_unharmed(read: Read, flow: Flow) -> bool:
        return _is_a_term(read, flow) or _is_reduced(read.node)

    return Safe(other_readers([node], is_unharmed, may_crash=True), other_callers(node))


def shape_in_the_loss(node: ast.expr) -> Safe:
    """As `only_in_the_loss`, for a value that gets another shape."""
    return Safe(other_readers([node], _is_a_term, may_crash=True), other_callers(node))


def graph_in_the_loss(*nodes: ast.expr) -> Safe:
    """Let these values keep their gradient if all but the loss take them without it."""

    def is_unharmed(read: Read, flow: Flow) -> bool:
        if _is_the_loss(read, flow) or _is_detached(read.node):
            return True
        return isinstance(read.node, ast.Call) and _is_without_graph(read.node)

    return Safe(other_readers(nodes, is_unharmed, may_crash=True))


def only_in_the_sum(*nodes: ast.expr) -> Safe:
    """Let these values change if only the discounted sum reads them, which was measured wrong."""

    def is_unharmed(read: Read, flow: Flow) -> bool:
        is_on_the_way = read in flow.to_the_loss or read in flow.starts
        return _is_a_term(read, flow) or (is_on_the_way and _is_in_a_sum(read.node))

    return Safe(other_readers(nodes, is_unharmed), other_callers(nodes[0]))


def emptied_for_the_loss(uses: list[ast.expr]) -> Safe:
    """Let lists be emptied if only the loss reads them. Here even their length matters."""

    def doubt(project: Project) -> str | None:
        flow = Flow(uses, project)
        for read in _reads_until(flow, _is_a_term):
            if read not in flow.to_the_loss and _called_on(read.node) not in STORES:
                return f"{project.place(read.node)} also reads what it empties."
        return None

    return Safe(doubt)


def other_readers(
    nodes: tuple[ast.expr, ...] | list[ast.expr], is_unharmed: IsUnharmed, may_crash: bool = False
) -> Doubt:
    """Look for a read that does not lead to the loss.

    Where the edit changes a type or a shape it `may_crash` a reader. Then a read on the way to the
    loss counts too, if it is in a branch that the rerun may not have taken.
    """

    def is_settled(read: Read, flow: Flow) -> bool:
        return _is_bookkeeping(read.node) or is_unharmed(read, flow)

    def doubt(project: Project) -> str | None:
        flow = Flow(nodes, project)
        for read in _reads_until(flow, is_settled):
            if read in flow.starts and read not in flow.to_the_loss:
                return "Not every reader of the value that it changes could be found."
            is_aside = may_crash and _is_in_a_side_branch(read.node, nodes[0])
            if is_aside or not (read in flow.to_the_loss or _is_dropped(read, flow)):
                return f"{project.place(read.node)} also reads the value that it changes."
        return None

    return doubt


def other_callers(node: ast.AST) -> Doubt:
    """Look for calls that give the node's function different arguments, as for another purpose."""

    def doubt(project: Project) -> str | None:
        callers = project.callers(node)
        for call in callers[1:]:
            if _arguments(call) != _arguments(callers[0]):
                return f"It changes `{callee(call)}` for every caller, and there are several."
        return None

    return doubt


def other_inputs(node: ast.expr) -> Doubt:
    """As `other_callers`, but only if the node is a parameter, which may then be anything."""

    def doubt(project: Project) -> str | None:
        functions = around(node, ast.FunctionDef)
        if functions and text(node) in parameters_of(functions[0]) and not assignments(node):
            return other_callers(node)(project)
        return None

    return doubt


def any_use_of(field: str, harm: str) -> Doubt:
    """Look for an attribute of this name. `harm` ends the sentence that starts with its line."""

    def doubt(project: Project) -> str | None:
        if project.fields[field]:
            return f"{project.place(project.fields[field][0])} {harm}."
        return None

    return doubt


def loaded_weights(project: Project) -> str | None:
    """Look for weights that come from a file. They may be frozen on purpose."""
    loads = [*project.calls["from_pretrained"], *project.calls["load_file"]]
    for call in project.calls["load"]:
        if text(call.func).startswith(("torch.", "T.", "th.", "load")):
            loads.append(call)
    for call in loads:
        return f"{project.place(call)} loads weights, which may be frozen on purpose."
    return None


def unseen_programs(project: Project) -> str | None:
    """Look for code that no edit's argument covers. This holds for every edit."""
    if project.unreadable:
        return f"{project.unreadable[0]} may use what it changes, and could not be parsed."
    if len(project.trainers) > 1:
        return f"Training code in both {' and '.join(project.trainers[:2])} may use that line."
    return None


def _comparisons(node: ast.expr) -> Doubt:
    def doubt(project: Project) -> str | None:
        flow = Flow([node], project)
        for read in _reads_until(flow, lambda read, _: _is_bookkeeping(read.node)):
            if _is_ranked(read.node) and read not in flow.to_the_loss:
                return f"{project.place(read.node)} compares the value whose sign it changes."
        return None

    return doubt


def _reads_until(flow: Flow, is_settled: IsUnharmed) -> Iterator[Read]:
    """Yield the flow's reads, nearest first, but no settled one and none that only those feed."""
    waiting = list(flow.starts)
    for read in waiting:
        if not is_settled(read, flow):
            yield read
            waiting += [later for later in dict.fromkeys(flow.next[read]) if later not in waiting]


def _is_a_term(read: Read, flow: Flow) -> bool:
    """Tell whether the statement makes one number of the loss, which others may log as before."""
    return _is_the_loss(read, flow) or (read in flow.to_the_loss and _is_reduced(read.node))


def _is_the_loss(read: Read, flow: Flow) -> bool:
    if is_differentiated(read.node):
        return True
    return any(_called_on(later.node) == "backward" for later in flow.next[read])


def _is_reduced(node: ast.expr) -> bool:
    for call in around(parent(node), ast.Call):
        if callee(call) in _REDUCTIONS:
            is_a_loss = callee(call).endswith("_loss")
            if not call.keywords and (is_a_loss or len(operands(call)) == 1):
                return True
    return False


def _is_detached(node: ast.expr) -> bool:
    """Tell whether its chain of methods has `detach` or `item`, with no `numpy` before that."""
    if isinstance(parent(node), ast.Subscript) and node is parent(node).value:
        node = parent(node)
    call = method_on(node)
    while isinstance(call, ast.Call) and callee(call) != "numpy":
        if callee(call) in ("detach", "item"):
            return True
        call = method_on(call)
    return False


def _is_without_graph(node: ast.expr) -> bool:
    for block in around(node, ast.With, ast.FunctionDef):
        for guard in getattr(block, "items", None) or block.decorator_list:
            if calls(guard, "no_grad", "inference_mode"):
                return True
    return False


def _is_in_a_sum(node: ast.expr) -> bool:
    """Tell whether it is in a product that is added to something, as in `r + gamma * later`."""
    for product in around(node, ast.BinOp):
        if isinstance(product.op, ast.Mult):
            for outer in around(product, ast.BinOp, ast.AugAssign):
                if isinstance(outer.op, ast.Add):
                    return True
    return False


def _is_bookkeeping(node: ast.expr) -> bool:
    """Tell whether it only counts, fills or empties a list, and reads nothing in it."""
    outer = parent(node)
    if isinstance(outer, ast.Subscript) and node is outer.value:
        is_augmented = isinstance(parent(outer), ast.AugAssign)
        return not isinstance(outer.ctx, ast.Load) and not is_augmented
    if isinstance(outer, ast.Call) and callee(outer) == "len":
        return True
    return _called_on(node) in (*STORES, "clear", "reverse")


def _is_dropped(read: Read, flow: Flow) -> bool:
    """Tell whether it is a part of a call's result that the caller never looks at."""
    is_unpacked = isinstance(parent(read.node), ast.Assign | ast.Subscript)
    return read.part is not None and is_unpacked and not flow.next[read]


def _is_ranked(node: ast.expr) -> bool:
    for comparison in around(node, ast.Compare):
        if any(isinstance(operator, _ORDERINGS) for operator in comparison.ops):
            return True
    rankings = ("min", "max", "argmin", "argmax", "sorted", "argsort")
    return any(callee(call) in rankings for call in around(parent(node), ast.Call))


def _is_in_a_side_branch(node: ast.expr, edited: ast.expr) -> bool:
    statement = statement_of(node)
    for branch in around(parent(statement), ast.If):
        for block in branch.body, branch.orelse:
            if any(holds(part, statement) for part in block):
                is_taken = any(holds(part, edited) or calls(part, "backward") for part in block)
                if not is_taken:
                    return True
    return False


def _called_on(node: ast.expr) -> str:
    """Name the method that is called on this node. Empty if none is."""
    call = method_on(node)
    return callee(call) if isinstance(call, ast.Call) else ""


def _arguments(call: ast.Call) -> list[str]:
    return [ast.unparse(argument) for argument in [*call.args, *call.keywords]]
