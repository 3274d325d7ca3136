"""Edits to the network, its optimizer and their settings."""

import ast
import math
from collections.abc import Iterable, Sequence

from upslope.doctor.analysis.trace import Op, OptimizerStep, Site
from upslope.doctor.edits.expressions import bypassed
from upslope.doctor.edits.source import (
    Edit,
    Edits,
    around,
    assigned_by,
    assignments,
    calls,
    class_or_module_of,
    delete,
    in_scope,
    insert_after,
    insert_before,
    name_for,
    node_of,
    operands,
    parent,
    reads,
    replace,
    scope_of,
    source_of,
    start_of,
    statement_at,
    statement_of,
    text,
    within,
)
from upslope.doctor.syntax import callee

_OPTIMIZERS = ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Adamax", "NAdam", "RAdam")
_USUAL_RATES = (1e-3, 3e-4, 1e-4)


def set_number(sites: Sequence[Site | None], old: float, new: Iterable[float]) -> Edits:
    """At the first of these lines, where the number stands once."""
    numbers = within(statement_at(sites[0]), ast.Constant)
    found = [
        node
        for node in numbers
        if isinstance(node.value, int | float) and math.isclose(node.value, old, rel_tol=2e-3)
    ]
    for value in new if len(found) == 1 else ():
        digits, exponent = f"{value:.0e}".split("e")
        is_short = "e" in text(found[0]).lower() and float(f"{value:.0e}") == value
        yield [replace(found[0], f"{digits}e{int(exponent)}" if is_short else f"{value:g}")]


def set_rate(step: OptimizerStep | None, sites: Sequence[Site | None], factor: float) -> Edits:
    """`factor` is about what the rate should be multiplied by. Only SGD's depends on the task."""
    if step is None:
        return
    scaled = [float(f"{step.rate * factor * more:.0e}") for more in (1, 0.1)]
    rates = scaled if step.name == "SGD" else _USUAL_RATES
    yield from set_number(
        sites, step.rate, (r for r in rates if (r - step.rate) * (factor - 1) > 0)
    )


def add_brackets(site: Site | None, *methods: str) -> Edits:
    """`optimizer.step` without them does nothing."""
    for statement in in_scope(statement_at(site), ast.Expr):
        if isinstance(statement.value, ast.Attribute) and statement.value.attr in methods:
            yield [replace(statement.value, f"{text(statement.value)}()")]


def clear_gradients(backward_site: Site | None, step_sites: Sequence[Site | None]) -> Edits:
    backward = statement_at(backward_site)
    yield from add_brackets(backward_site, "zero_grad")
    for site in step_sites[:1]:
        [step] = calls(statement_at(site), "step")
        line = f"{text(operands(step)[0])}.zero_grad()"
        # Gradients that are added up on purpose must last until the step.
        passes = [c for c in calls(parent(backward), "backward") if start_of(c) < start_of(step)]
        is_plain = parent(backward) is parent(statement_of(step)) and len(passes) == 1
        yield [insert_before(backward, line) if is_plain else insert_after(step, line)]
    # In A3C, the optimizer holds the shared model, and the worker's own is the one to clear.
    for pairing in calls(scope_of(backward), "zip"):
        for call in calls(pairing, "parameters"):
            yield [insert_before(backward, f"{text(operands(call)[0])}.zero_grad()")]


def clear_earlier(cleared: Site | None, backward: Site | None) -> Edits:
    """`zero_grad` stands between `backward` and `step`."""
    clearing, first = statement_at(cleared), statement_at(backward)
    if parent(clearing) is parent(first):
        yield [delete(clearing), insert_before(first, text(clearing))]


def optimize(made: Site | None, backward: Site | None, optimizer: Site | None) -> Edits:
    """The parameter that was `made` on that line gets gradients, and no step."""
    yield from add_brackets(backward, "step")
    born = statement_at(made)
    owners, tree = _holders(born), source_of(born).tree
    for call in calls(source_of(statement_at(backward)).tree, *_OPTIMIZERS):
        if isinstance(parent(call), ast.Assign) and (not optimizer or _mentions(call, owners)):
            yield from _step_it(text(parent(call).targets[0]), statement_at(backward))
    yield from _register(born)
    builders = calls(statement_at(optimizer), *_OPTIMIZERS)
    for call in builders[:1]:
        given = operands(call)[0]
        twins = [c for c in calls(tree, *_OPTIMIZERS) if text(operands(c)[0]) == text(given)]
        for owner in owners:
            if scope_of(owner) is scope_of(call) and start_of(owner) < start_of(call):
                name = text(owner.targets[0])
                is_tensor = bool(calls(owner, "Parameter")) or "requires_grad" in text(owner)
                more = name if is_tensor else f"*{name}.parameters()"
                if len(twins) > 1 and not is_tensor:  # One optimizer is a copy of another's line.
                    yield from ([replace(operands(twin)[0], more[1:])] for twin in twins[::-1])
                elif reads(name, given):  # It was given a part of the network.
                    yield [replace(given, more[1:])] * (len(calls(tree, *_OPTIMIZERS)) == 1)
                elif isinstance(given, ast.List):
                    yield [replace(given, f"{text(given)[:-1].rstrip(', ')}, {more}]")]
                elif isinstance(given, ast.BinOp):
                    listed = f"[{name}]" if is_tensor else f"list({name}.parameters())"
                    yield [replace(given, f"{text(given)} + {listed}")]
                else:
                    yield [replace(given, f"[*{text(given)}, {more}]")]


def _holders(born: ast.stmt) -> list[ast.Assign]:
    """The assignment itself, and those of what the classes and functions around it make."""
    makers = [each.name for each in around(born, ast.ClassDef, ast.FunctionDef)]
    made = [each for each in within(source_of(born).tree, ast.Assign) if calls(each, *makers)]
    own = [born] if isinstance(born, ast.Assign) else []
    return [each for each in own + made if not isinstance(each.targets[0], ast.Tuple)]


def _mentions(call: ast.Call, owners: list[ast.Assign]) -> bool:
    return any(reads(text(owner.targets[0]), call) for owner in owners)


def _step_it(name: str, backward: ast.stmt) -> Edits:
    later = [each for each in in_scope(backward, ast.Call) if start_of(each) > start_of(backward)]
    if not any(text(each.func) == f"{name}.step" for each in later):
        clips = [each for each in later if callee(each).startswith("clip_grad")]
        last = next((c for c in clips if parent(statement_of(c)) is parent(backward)), backward)
        yield [insert_after(last, f"{name}.step()")]


def _register(born: ast.stmt) -> Edits:
    """A module finds its layers only in torch's own containers, and tensors only as parameters."""
    appended = [operands(call)[0] for call in calls(born, "append")]
    for statement in assignments(appended[0]) if appended else within(born, ast.Assign):
        value = statement.value
        if not (isinstance(statement.targets[0], ast.Attribute) and around(value, ast.ClassDef)):
            continue
        nn = name_for("torch.nn", value)
        if isinstance(value, ast.List | ast.ListComp | ast.Dict | ast.DictComp):
            kind = "ModuleList" if isinstance(value, ast.List | ast.ListComp) else "ModuleDict"
            yield [
                replace(value, f"{nn}.{kind}({text(value) * (text(value) not in ('[]', '{}'))})")
            ]
        elif "requires_grad" in text(value):
            yield [replace(value, f"{nn}.Parameter({text(value)})")]


def remove_layers(ops: Iterable[Op]) -> Edits:
    """Dropout or an activation: from a list of layers, or else from the `forward` that calls it."""
    edit: Edit = []
    for op in {(each.site, each.span, each.origin): each for each in ops}.values():
        if op.origin == op.site and callee(node_of(op)) == op.name:
            edit.append(bypassed(node_of(op)))
            continue
        names = ("ReLU",) if op.name == "relu" else ("Dropout", "Dropout1d", "Dropout2d")
        built = calls(statement_at(op.origin), *names)
        built = [call for call in built if call.lineno == (op.origin or ("", 0))[1]]
        for layer in built[-1:] if op.name == "relu" else built:
            outer = parent(layer)
            if isinstance(outer, ast.Assign):
                uses = reads(text(outer.targets[0]), class_or_module_of(outer))
                is_only_called = all(getattr(parent(use), "func", None) is use for use in uses)
                if is_only_called and (op.name != "relu" or len(uses) == 1):
                    edit += [delete(outer), *(bypassed(parent(use)) for use in uses)]
                else:
                    edit.append(bypassed(node_of(op)))
            elif isinstance(outer, ast.Call) and callee(outer) == "append":
                edit.append(delete(statement_of(layer)))
            else:
                edit.append(delete(layer))
    yield edit


def normalize_each_row(ops: Iterable[Op]) -> Edits:
    lines = {op.origin for op in ops}
    layers = [call for line in lines for call in calls(statement_at(line), "BatchNorm1d")]
    yield [replace(c, f"{name_for('torch.nn', c)}.LayerNorm({text(c.args[0])})") for c in layers]


def empty_memory(stores: Iterable[Site | None], step_site: Site | None) -> Edits:
    """After the update, or after the loop of updates that ends in this optimizer step."""
    step = statement_at(step_site)
    tree, loops = source_of(step).tree, around(step, ast.For, ast.While)
    stepping = [call for call in calls(tree, "step") if call.args]
    last = [
        step,
        *(loop for loop in loops if not any(loop in around(c, type(loop)) for c in stepping)),
    ][-1]
    stored = [statement_at(site) for site in dict.fromkeys(stores) if site]
    appends = [call for each in stored for call in calls(each, "append", "extend")]
    classes = {owner.name for call in appends for owner in around(call, ast.ClassDef)}
    if classes and not classes & {owner.name for owner in around(step, ast.ClassDef)}:
        for made in within(tree, ast.Assign):  # The lists belong to a memory object.
            if isinstance(made.value, ast.Call) and callee(made.value) in classes:
                yield from _renew(made, last)
        return
    needed = _behind_the_loss(step)
    kept = [name for name in _growing_lists(step) if name in needed]
    if kept:
        yield [insert_after(last, *(f"{name}.clear()" for name in kept))]


def _renew(made: ast.Assign, last: ast.stmt) -> Edits:
    assert isinstance(made.value, ast.Call)
    name, tree = text(made.targets[0]), source_of(made).tree
    [kind] = (each for each in within(tree, ast.ClassDef) if each.name == callee(made.value))
    for method in within(kind, ast.FunctionDef):
        if method.name.startswith(("clear", "reset", "empty")):
            yield [insert_after(last, f"{name}.{method.name}()")]
    # The constructor's arguments may be out of scope by now. The old memory has usually kept them.
    kept = {text(each.value): text(each.targets[0]) for each in within(kind, ast.Assign)}
    own = [kept.get(text(each), "").replace("self", name, 1) for each in made.value.args]
    if all(own) and not made.value.keywords:
        yield [insert_after(last, f"{name} = {kind.name}({', '.join(own)})")]


def _growing_lists(step: ast.stmt) -> list[str]:
    """Those of its function, or of its class, that start empty and are never set again."""
    values: dict[str, list[ast.expr]] = {}
    for statement in within(class_or_module_of(step), ast.Assign):
        for name, value in assigned_by(statement):
            values.setdefault(name, []).append(value)
    once = {name: each[0] for name, each in values.items() if len(each) == 1}
    return [
        n
        for n, value in once.items()
        if text(value) == "[]" and not around(value, ast.For, ast.While)
    ]


def _behind_the_loss(step: ast.stmt) -> set[str]:
    """The names that the loss is made from. A list that is only logged, such as the scores, is
    not among them."""

    def names(*nodes: ast.AST) -> set[str]:
        found = (each for node in nodes for each in ast.walk(node))
        return {text(each) for each in found if isinstance(each, ast.Name | ast.Attribute)} - {
            "self"
        }

    flows = [(names(*each.targets), names(each.value)) for each in in_scope(step, ast.Assign)]
    flows += [(names(each.target), names(each.value)) for each in in_scope(step, ast.AugAssign)]
    flows += [(names(each.target), names(each.iter)) for each in in_scope(step, ast.For)]
    for call in calls(scope_of(step), "append", "extend", "insert"):
        flows.append((names(operands(call)[0]), names(*call.args)))
    needed = names(*calls(scope_of(step), "backward"))
    while more := set().union(*(read for made, read in flows if made & needed)) - needed:
        needed |= more
    return needed
