"""Edits that empty a script's memory of env steps after an update, so that none is used twice.

The memory is either some plain lists, or an object of the user's own class that holds them. A
variable called `step` here is the statement `optimizer.step()`, and never a step of the env.
"""

import ast
from collections.abc import Iterable
from typing import NamedTuple

from upslope.doctor.analysis.trace import Site
from upslope.doctor.edits.changes import insert_after
from upslope.doctor.edits.doubts import safe_to_empty
from upslope.doctor.edits.edit import Edit, Edits, Unsafe
from upslope.doctor.edits.recorded import known_sites, statement_at
from upslope.doctor.edits.source import (
    assigned_name,
    class_or_module_of,
    enclosing,
    enclosing_loops,
    find_all,
    find_bindings,
    find_calls,
    find_env_steps,
    find_in_scope,
    is_call_of,
    operands_of,
    reads_any,
    scope_of,
    source_of,
    statements_after,
    targets_of,
    text_of,
)

_EMPTYING_METHODS = ("clear", "reset", "empty")
"""How the name of a method starts if it empties a memory object."""


def empty_memory(stores: Iterable[Site | None], step_site: Site | None) -> Edits:
    """Empty the lists that the loss is made from, after the update.

        Before: optimizer.step()
        After:  optimizer.step()
                log_probs.clear()

    `stores` are the lines that put steps into the memory, and `step_site` is that of the
    optimizer's step. It is safe if nothing but the loss reads the lists.
    """
    step = statement_at(step_site)
    update = _whole_update(step)
    memory_classes = _classes_that_append(stores)
    # A class that both stores and trains is an agent with plain lists, and not a memory object.
    same_class_stores_and_trains = not memory_classes.isdisjoint(_class_names_around(step))
    if memory_classes and not same_class_stores_and_trains:
        yield from _call_emptying_method(memory_classes, update)
    else:
        yield from _clear_lists(step, update)


def _whole_update(step: ast.stmt) -> ast.stmt:
    """Find the outermost loop around the optimizer's step that steps no env, or else the step."""
    update = step
    for loop in enclosing_loops(step):
        if not find_env_steps(loop):
            update = loop
    return update


def _classes_that_append(sites: Iterable[Site | None]) -> set[str]:
    """Name the classes in which one of these lines adds to a list."""
    class_names = set()
    for site in known_sites(sites):
        statement = statement_at(site)
        if find_calls(statement, "append", "extend"):
            class_names |= _class_names_around(statement)
    return class_names


def _class_names_around(statement: ast.stmt) -> set[str]:
    """Name the classes whose definitions contain the statement."""
    return {definition.name for definition in enclosing(statement, ast.ClassDef)}


def _call_emptying_method(memory_classes: set[str], update: ast.stmt) -> Edits:
    """Offer a line such as `memory.clear()` after the update, for each object of these classes."""
    tree = source_of(update).tree
    safety = Unsafe("Other code may read the memory, or need what else that method clears.")
    for memory_class in find_all(tree, ast.ClassDef):
        if memory_class.name not in memory_classes:
            continue
        for assignment in find_all(tree, ast.Assign):
            if not is_call_of(assignment.value, memory_class.name):
                continue
            for method in find_all(memory_class, ast.FunctionDef):
                if method.name.startswith(_EMPTYING_METHODS):
                    line = f"{assigned_name(assignment)}.{method.name}()"
                    yield Edit([insert_after(update, line)], safety)


def _clear_lists(step: ast.stmt, update: ast.stmt) -> Edits:
    """Clear the growing lists behind the loss, below the update and any line that reads them."""
    names_behind_loss = _names_behind_the_loss(step)
    lists = {}
    for name, empty_list in _ever_growing_lists(step).items():
        if name in names_behind_loss:
            lists[name] = empty_list
    if not lists:
        return
    last_reader = update
    for statement in statements_after(update):
        if reads_any(list(lists), statement):
            last_reader = statement
    new_lines = [f"{name}.clear()" for name in lists]
    yield Edit([insert_after(last_reader, *new_lines)], safe_to_empty(list(lists.values())))


def _ever_growing_lists(step: ast.stmt) -> dict[str, ast.expr]:
    """Find the lists in the step's class or module that start empty and are never assigned again.

    Returns the `[]` of each, by its name.
    """
    values_by_name: dict[str, list[ast.expr]] = {}
    for name, value in find_bindings(class_or_module_of(step)):
        values_by_name.setdefault(name, []).append(value)
    lists = {}
    for name, values in values_by_name.items():
        is_assigned_once = len(values) == 1 and not enclosing_loops(values[0])
        if is_assigned_once and text_of(values[0]) == "[]":
            lists[name] = values[0]
    return lists


class _Dependency(NamedTuple):
    """Says that one statement makes some variables or attributes from some others."""

    outputs: set[str]
    inputs: set[str]


def _names_behind_the_loss(step: ast.stmt) -> set[str]:
    """Name all that the loss is made from, however indirectly, in the step's function.

    A list that is only logged, such as the episodes' scores, is not among them.
    """
    dependencies = _dependencies_around(step)
    names = _names_in(*find_calls(scope_of(step), "backward"))
    has_grown = True
    while has_grown:
        has_grown = False
        for dependency in dependencies:
            feeds_the_loss = not dependency.outputs.isdisjoint(names)
            if feeds_the_loss and not dependency.inputs <= names:
                names |= dependency.inputs
                has_grown = True
    return names


def _dependencies_around(step: ast.stmt) -> list[_Dependency]:
    """List a dependency for each assignment, `for` and `append` in the function around the step.

    The output is `y` and the input is `x` in each of `y = f(x)`, `for y in x` and `y.append(x)`.
    """
    dependencies = []
    for statement in find_in_scope(step, ast.stmt):
        assigned_names = _names_in(*targets_of(statement))
        if isinstance(statement, ast.Assign | ast.AugAssign):
            input_names = _names_in(statement.value)
        elif isinstance(statement, ast.For):
            input_names = _names_in(statement.iter)
        else:
            continue
        dependencies.append(_Dependency(outputs=assigned_names, inputs=input_names))

    for call in find_calls(scope_of(step), "append", "extend", "insert"):
        list_and_arguments = operands_of(call)
        if list_and_arguments:
            list_names = _names_in(list_and_arguments[0])
            dependencies.append(_Dependency(outputs=list_names, inputs=_names_in(*call.args)))
    return dependencies


def _names_in(*nodes: ast.AST) -> set[str]:
    """Return the text of every variable and attribute within these nodes, but for a bare `self`."""
    names = set()
    for node in nodes:
        for variable in find_all(node, ast.Name, ast.Attribute):
            names.add(text_of(variable))
    return names - {"self"}
