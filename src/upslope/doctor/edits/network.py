"""Edits to a network's layers.

An *op* is one recorded torch call. Its `site` is the line of the call, and its `origin` is the line
that built its module, or the site again if it has no module.
"""

import ast
from collections.abc import Iterable, Sequence

from upslope.doctor.analysis.trace import Op, Site
from upslope.doctor.edits.changes import bypass, replace
from upslope.doctor.edits.doubts import doubt_any_use_of, doubt_other_inputs
from upslope.doctor.edits.edit import Doubt, Edit, Edits, Safe, Unsafe
from upslope.doctor.edits.project import Project
from upslope.doctor.edits.recorded import call_of, node_of, statement_at
from upslope.doctor.edits.source import (
    UnplacedError,
    assigned_name,
    class_or_module_of,
    enclosing,
    enclosing_definitions,
    find_calls,
    find_reads,
    name_of_module,
    operands_of,
    parent_of,
    text_of,
    the_first,
)
from upslope.doctor.syntax import callee

_DROPOUT_MODULES = ("Dropout", "Dropout1d", "Dropout2d")


def remove_layers(ops: Iterable[Op]) -> Edits:
    """Take out the dropout or the ReLU that made each of these ops.

        Before: nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5), nn.Linear(64, 2))
        After:  nn.Sequential(nn.Linear(4, 64), nn.Identity(), nn.Linear(64, 2))

        Before: logits = F.relu(self.head(x))
        After:  logits = self.head(x)

    The other layers keep their numbers and names, and so checkpoints keep their keys. It is safe if
    that code builds only one kind of network, and nothing reads the dropout's rate.
    """
    # A layer is recorded each time it runs, and has to be edited once.
    one_for_each_place = {(op.site, op.span, op.origin): op for op in ops}
    changes = []
    doubts: list[Doubt] = []
    for op in one_for_each_place.values():
        edited_node: ast.AST
        if constructors := _constructors_to_replace(op):
            edited_node = constructors[0]
            for constructor in constructors:
                nn = name_of_module("torch.nn", constructor)
                changes.append(replace(constructor, f"{nn}.Identity()"))
            doubts.append(_doubt_other_networks(enclosing_definitions(edited_node)))
        else:
            edited_node = node_of(op)
            changes.append(bypass(edited_node))
            doubts.append(_doubt_other_networks(enclosing(edited_node, ast.ClassDef)))
            doubts.append(doubt_other_inputs(the_first(operands_of(edited_node))))

        is_a_dropout = op.name != "relu"
        if is_a_dropout:
            doubts.append(doubt_any_use_of("p", "may read the dropout's rate"))
        elif _is_repeated_for_every_layer(edited_node):
            raise UnplacedError  # The hidden layers would lose their ReLUs too.
    yield Edit(changes, Safe(*doubts))


def _constructors_to_replace(op: Op) -> list[ast.Call]:
    """Find the calls that build the op's module, such as `nn.Dropout(0.5)`.

    Returns none if the layer has to be taken out where it is applied, as `F.relu(x)` has.
    """
    if op.origin is None:
        return []
    is_a_function = op.origin == op.site and callee(call_of(op)) == op.name
    if is_a_function:
        return []
    is_a_dropout = op.name != "relu"
    if is_a_dropout:
        return _calls_on_line(op.origin, *_DROPOUT_MODULES)

    # Of several ReLUs on one line, the last is the one on the network's output.
    last_relu = _calls_on_line(op.origin, "ReLU")[-1]
    name = assigned_name(parent_of(last_relu))
    if name and len(find_reads(name, class_or_module_of(last_relu))) > 1:
        return []  # The hidden layers share the module, so it has to stay.
    return [last_relu]


def _calls_on_line(site: Site, *names: str) -> list[ast.Call]:
    """Find the calls with these names that start on a line. Raises `UnplacedError` if none does."""
    _, line = site
    calls = []
    for call in find_calls(statement_at(site), *names):
        if call.lineno == line:
            calls.append(call)
    if not calls:
        raise UnplacedError
    return calls


def _is_repeated_for_every_layer(node: ast.AST) -> bool:
    """Tell whether the node is in a comprehension, or in a `for` loop within a function."""
    if enclosing(node, ast.ListComp, ast.GeneratorExp):
        return True
    return any(enclosing(loop, ast.FunctionDef) for loop in enclosing(node, ast.For))


def _doubt_other_networks(builders: Sequence[ast.ClassDef | ast.FunctionDef]) -> Doubt:
    """Make a check for whether one of these classes or functions builds different networks."""

    def doubt(project: Project) -> str | None:
        for builder in builders:
            name = builder.name
            distinct_calls = {ast.unparse(call) for call in project.calls[name]}
            # A class is called by its own name. Calls of `__init__` may be those of any class.
            if len(distinct_calls) > 1 and name != "__init__":
                return f"It changes every network that `{name}` makes, and there are several."
        return None

    return doubt


def use_layer_norm(ops: Iterable[Op]) -> Edits:
    """Normalize each sample by itself, where these ops normalize over the batch.

    Before: self.norm = nn.BatchNorm1d(64)
    After:  self.norm = nn.LayerNorm(64)
    """
    origins = {op.origin for op in ops}
    changes = []
    for origin in origins:
        for constructor in find_calls(statement_at(origin), "BatchNorm1d"):
            width = text_of(the_first(constructor.args))
            nn = name_of_module("torch.nn", constructor)
            changes.append(replace(constructor, f"{nn}.LayerNorm({width})"))
    yield Edit(changes, Unsafe("It changes a checkpoint's keys, so older ones will not load."))
