"""Edits to a network's layers."""

import ast
from collections.abc import Iterable

from upslope.doctor.analysis.trace import Op
from upslope.doctor.edits.doubts import any_use_of, other_inputs
from upslope.doctor.edits.edit import Doubt, Edit, Edits, Safe, Unsafe
from upslope.doctor.edits.expressions import bypassed
from upslope.doctor.edits.project import Project
from upslope.doctor.edits.source import (
    UnplacedError,
    around,
    calls,
    class_or_module_of,
    first,
    name_for,
    node_of,
    operands,
    parent,
    reads,
    replace,
    statement_at,
    text,
)
from upslope.doctor.syntax import callee


def remove_layers(ops: Iterable[Op]) -> Edits:
    """Put `Identity` in place of dropout or of a ReLU, or leave out the function's call.

    The other layers keep their numbers and names, and so checkpoints keep their keys.
    """
    changes = []
    doubts: list[Doubt] = []
    for op in {(op.site, op.span, op.origin): op for op in ops}.values():
        layers = _built_for(op)
        for layer in layers:
            changes.append(replace(layer, f"{name_for('torch.nn', layer)}.Identity()"))
        place = layers[0] if layers else node_of(op)
        if layers:
            doubts.append(_other_networks(around(place, ast.ClassDef, ast.FunctionDef)))
        else:
            changes.append(bypassed(place))
            doubts.append(_other_networks(around(place, ast.ClassDef)))
            doubts.append(other_inputs(first(operands(place))))
        if op.name == "relu" and _is_repeated(place):
            raise UnplacedError  # The hidden layers would lose theirs too.
        if op.name != "relu":
            doubts.append(any_use_of("p", "may read the dropout's rate"))
    yield Edit(changes, Safe(*doubts))


def _built_for(op: Op) -> list[ast.Call]:
    """Find the constructors to replace. There are none where the call itself is to go."""
    if op.origin is None or (op.origin == op.site and callee(node_of(op)) == op.name):
        return []
    names = ["ReLU"] if op.name == "relu" else ["Dropout", "Dropout1d", "Dropout2d"]
    built = [call for call in calls(statement_at(op.origin), *names) if call.lineno == op.origin[1]]
    if not built:
        raise UnplacedError
    if op.name != "relu":
        return built
    holder = parent(built[-1])
    if isinstance(holder, ast.Assign):
        uses = reads(text(holder.targets[0]), class_or_module_of(holder))
        if len(uses) > 1:
            return []
    return built[-1:]


def _is_repeated(layer: ast.AST) -> bool:
    """Tell whether a loop within a function builds it or calls it, once for every layer."""
    if around(layer, ast.ListComp, ast.GeneratorExp):
        return True
    return any(around(loop, ast.FunctionDef) for loop in around(layer, ast.For))


def _other_networks(makers: list[ast.ClassDef | ast.FunctionDef]) -> Doubt:
    def doubt(project: Project) -> str | None:
        for maker in makers:
            networks = {ast.unparse(call) for call in project.calls[maker.name]}
            if len(networks) > 1 and maker.name != "__init__":
                return f"It changes every network that `{maker.name}` makes, and there are several."
        return None

    return doubt


def normalize_each_row(ops: Iterable[Op]) -> Edits:
    """Put `LayerNorm` in place of batch norm."""
    changes = []
    for origin in {op.origin for op in ops}:
        for layer in calls(statement_at(origin), "BatchNorm1d"):
            if not layer.args:
                raise UnplacedError
            new = f"{name_for('torch.nn', layer)}.LayerNorm({text(layer.args[0])})"
            changes.append(replace(layer, new))
    yield Edit(changes, Unsafe("It changes a checkpoint's keys, so older ones will not load."))
