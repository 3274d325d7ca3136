"""Edits that empty the memory of steps after an update."""

import ast
from collections.abc import Iterable
from typing import Any

from upslope.doctor.analysis.trace import Site
from upslope.doctor.edits.doubts import emptied_for_the_loss
from upslope.doctor.edits.edit import Edit, Edits, Unsafe
from upslope.doctor.edits.source import (
    around,
    assigned_by,
    block_of,
    calls,
    class_or_module_of,
    in_scope,
    insert_after,
    operands,
    reads,
    scope_of,
    source_of,
    statement_at,
    text,
    within,
)
from upslope.doctor.syntax import callee


def empty_memory(stores: Iterable[Site | None], step_site: Site | None) -> Edits:
    """Empty the lists behind the loss, after the update and after any line there that reads them.

    That is safe if nothing but the loss reads them.
    """
    step = statement_at(step_site)
    update = _whole_update(step)
    classes = set()
    for site in filter(None, stores):
        statement = statement_at(site)
        if calls(statement, "append", "extend"):
            classes |= {owner.name for owner in around(statement, ast.ClassDef)}
    if classes and classes.isdisjoint(owner.name for owner in around(step, ast.ClassDef)):
        yield from _call_its_method(classes, update)
        return

    needed = _behind_the_loss(step)
    names = [name for name in _growing_lists(step) if name in needed]
    if not names:
        return
    block = block_of(update)
    for statement in block[block.index(update) :]:
        if any(reads(name, statement) for name in names):
            update = statement
    change = insert_after(update, *(f"{name}.clear()" for name in names))
    lists = []
    for assignment in within(class_or_module_of(step), ast.Assign):
        for name, value in assigned_by(assignment):
            if name in names:
                lists.append(value)
    yield Edit([change], emptied_for_the_loss(lists))


def _whole_update(step: ast.stmt) -> ast.stmt:
    """Find the outermost loop around the optimizer's step that steps no env, or else the step."""
    update = step
    for loop in around(step, ast.For, ast.While):
        if not any(call.args for call in calls(loop, "step")):
            update = loop
    return update


def _call_its_method(classes: set[str], update: ast.stmt) -> Edits:
    """Offer each method of a memory object whose name says that it empties it."""
    tree = source_of(update).tree
    safety = Unsafe("Other code may read the memory, or need what else that method clears.")
    for kind in within(tree, ast.ClassDef):
        if kind.name not in classes:
            continue
        for made in within(tree, ast.Assign):
            if not (isinstance(made.value, ast.Call) and callee(made.value) == kind.name):
                continue
            for method in within(kind, ast.FunctionDef):
                if method.name.startswith(("clear", "reset", "empty")):
                    line = f"{text(made.targets[0])}.{method.name}()"
                    yield Edit([insert_after(update, line)], safety)


def _growing_lists(step: ast.stmt) -> list[str]:
    """Name the lists of the step's class or module that start empty and are never set again."""
    values: dict[str, list[ast.expr]] = {}
    for statement in within(class_or_module_of(step), ast.Assign):
        for name, value in assigned_by(statement):
            values.setdefault(name, []).append(value)
    names = []
    for name, (first, *later) in values.items():
        if not later and text(first) == "[]" and not around(first, ast.For, ast.While):
            names.append(name)
    return names


def _behind_the_loss(step: ast.stmt) -> set[str]:
    """Name what the loss is made from. A list that is only logged, such as the scores, is not."""
    flows = []
    for assignment in in_scope(step, ast.Assign):
        flows.append((_names(*assignment.targets), _names(assignment.value)))
    for addition in in_scope(step, ast.AugAssign):
        flows.append((_names(addition.target), _names(addition.value)))
    for loop in in_scope(step, ast.For):
        flows.append((_names(loop.target), _names(loop.iter)))
    for call in calls(scope_of(step), "append", "extend", "insert"):
        flows.append((_names(*operands(call)[:1]), _names(*call.args)))

    needed = _names(*calls(scope_of(step), "backward"))
    count = 0
    while count < len(needed):
        count = len(needed)
        for made, read in flows:
            if made & needed:
                needed |= read
    return needed


def _names(*nodes: Any) -> set[str]:
    names = set()
    for node in nodes:
        for inner in ast.walk(node):
            if isinstance(inner, ast.Name | ast.Attribute):
                names.add(text(inner))
    return names - {"self"}
