"""Finds the lines of the env's source to blame for something that an experiment has measured.

Most of it goes by a trace of one call of `reset` or `step`. A *site* is a file and a line. Names
are written `x` for a variable, and `.x` for an attribute of any object.
"""

from __future__ import annotations

import ast
import inspect
import sys
from typing import Any, NamedTuple

from ..portable.env_conventions import layers_of
from .call_trace import Call, last_call_named, syntax_tree, trace
from .episode import PlayedEpisode
from .results import Site
from .subject import Subject

# Positions in the tuple that `step` returns.
OBSERVATION = 0
REWARD = 1
ENDING = 2

_WRAPPER_METHODS = {OBSERVATION: "observation", REWARD: "reward"}
"""In Gymnasium's wrappers, these methods make those parts."""
_CASTING_METHODS = ("copy", "astype", "flatten")
_CASTING_FUNCTIONS = ("float", "bool", "int", "array", "asarray", "float32")
_MAX_PAIRS = 6


class _Target(NamedTuple):
    """Something that a statement assigns to."""

    node: ast.expr
    position: int | None
    """Its place in the tuple that is unpacked, as `y` has 1 in `x, y = point`."""


def origin(
    subject: Subject, episode: PlayedEpisode, time: int, part: int, descend: bool = True
) -> list[Site]:
    """Find the lines that made the `OBSERVATION`, the `REWARD` or the `ENDING` at one time.

    Time 0 is `reset`. The line that computed the value comes first, and then those that passed it
    on. Without `descend`, only lines of `step` or `reset` itself count, and not of their helpers.
    """
    method_name = "step" if time else "reset"
    call = last_call_named(trace(subject, episode, time), method_name, _WRAPPER_METHODS.get(part))
    if call is None:
        return []
    sites = _origin_of_result(call, part)
    if descend:
        return sites
    sites_in_call = {call.site(statement.node) for statement in call.statements()}
    return [site for site in sites if site in sites_in_call]


def _origin_of_result(call: Call, position: int | None) -> list[Site]:
    """Go back from a call's `return`, for as long as the value is only passed on.

    With a `position`, the value is a tuple, and only that item of it is followed.
    """
    sites: list[Site] = []
    # The search is first for the `return`, and then for the assignment to the variable `holder`,
    # which held the value on its way there.
    holder: ast.expr | None = None
    for statement, inner_calls in reversed(call.statements()):
        if holder is None:
            if not isinstance(statement, ast.Return):
                continue
        else:
            target = _find_target(statement, holder)
            if target is None:
                continue
            if target.position is not None:
                position = target.position
        sites.insert(0, call.site(statement))
        if isinstance(statement, ast.AugAssign):  # `reward += bonus` computes the value.
            break

        value = getattr(statement, "value", None)
        if isinstance(value, ast.Tuple) and position is not None and position < len(value.elts):
            value = value.elts[position]
            position = None
        value = _without_casts(value)
        if isinstance(value, ast.Call):
            callee = last_call_named(inner_calls, _bare_name(value.func))
            if callee:
                sites = _origin_of_result(callee, position) + sites
        is_only_passed_on = isinstance(value, (ast.Name, ast.Attribute))
        if not is_only_passed_on:
            break
        holder = value
    return sites or [call.header]


def _targets(statement: ast.AST) -> list[_Target]:
    """List what a statement assigns to. A tuple counts both whole and item by item."""
    if isinstance(statement, ast.Assign):
        nodes = statement.targets
    elif isinstance(statement, (ast.AugAssign, ast.AnnAssign)):
        nodes = [statement.target]
    else:
        return []
    targets = []
    for node in nodes:
        targets.append(_Target(node, None))
        for position, item in enumerate(getattr(node, "elts", ())):
            targets.append(_Target(item, position))
    return targets


def _find_target(statement: ast.stmt, variable: ast.expr) -> _Target | None:
    """Return the target with which a statement assigns to a variable or attribute, if it does."""
    for target in reversed(_targets(statement)):
        if _spelling(target.node) == _spelling(variable):
            return target
    return None


def _spelling(node: ast.expr) -> str:
    """Return text that is equal for equal expressions, whether they are read or assigned to."""
    return ast.dump(node).replace("ctx=Store()", "ctx=Load()")


def _without_casts(value: Any) -> Any:
    """Strip the calls that only pass a value on: `np.array(x).copy()` gives `x`."""
    while isinstance(value, ast.Call):
        name = _bare_name(value.func)
        is_copy_function = name == "copy" and bool(value.args)  # As in `copy.copy(x)`.
        if name in _CASTING_METHODS and not is_copy_function:
            value = getattr(value.func, "value", None)
        elif name in _CASTING_FUNCTIONS and value.args:
            value = value.args[0]
        else:
            break
    return value


def where_the_action_goes(
    subject: Subject, pairs: list[tuple[PlayedEpisode, PlayedEpisode]]
) -> list[Site]:
    """Find the statements of the first step that read the action, or a value that differs with it.

    Each pair is one episode, played with different actions. The last such statement comes first.
    After them come the first statement that changes the env, and the head of the function.
    """
    traces = []
    for episode, other_episode in pairs[:_MAX_PAIRS]:
        traces.append((trace(subject, episode, time=1), trace(subject, other_episode, time=1)))
    names: set[str] = set()  # Of the variables that hold the action, or depend on it.
    for calls, other_calls in traces:
        names |= _names_that_differ(calls, other_calls)

    first_calls, _ = traces[0]
    for call in first_calls:
        if call.name in ("step", "action"):  # The latter is the method of an `ActionWrapper`.
            names.update(call.parameters[-1:])  # The last parameter is the action.
            readers = _statements_reading(call, names)
            return readers[::-1] + _first_change_and_header(call)
    return []


def _names_that_differ(calls: list[Call], other_calls: list[Call]) -> set[str]:
    """Return the variables that ended with other values in two traces of the same code."""
    names = set()
    for call, other_call in zip(calls, other_calls):
        for name, value in call.values.items():
            if other_call.values.get(name) != value:
                names.add(name)
        names |= _names_that_differ(call.inner_calls(), other_call.inner_calls())
    return names


def _statements_reading(call: Call, names: set[str]) -> list[Site]:
    """List the statements, other than a `return`, that mention any of the names, in order.

    The names are of variables that depend on the action. The search goes on into the helpers that
    those statements call.
    """
    sites = []
    for statement, inner_calls in call.statements():
        # Of an `if`, a `while` or a `for`, only the head counts. Its body comes up separately.
        head = getattr(statement, "test", None) or getattr(statement, "iter", statement)
        if isinstance(statement, ast.Return) or names.isdisjoint(_names_in(head)):
            continue
        sites.append(call.site(statement))
        for inner in inner_calls:
            inner_sites = _statements_reading(inner, names)
            is_given_but_unread = not inner_sites and not names.isdisjoint(inner.parameters)
            if is_given_but_unread:
                # The helper should have used the action where it first changes the env.
                first_change_or_header = _first_change_and_header(inner)[0]
                inner_sites = [first_change_or_header]
            sites += inner_sites
        right_side = getattr(statement, "value", None) or head
        if names.isdisjoint(_names_in(right_side)):
            # What this statement assigns to no longer depends on the action.
            for target in _targets(statement):
                names = names - {_name(target.node)}
    return sites


def _first_change_and_header(call: Call) -> list[Site]:
    """Return the first statement of a call that sets an attribute, if any, and then its head."""
    for statement, _ in call.statements():
        for target in _targets(statement):
            if isinstance(target.node, ast.Attribute):
                return [call.site(statement), call.header]
    return [call.header]


def mentions(call: Call, name: str) -> list[Site]:
    """List a call's simple statements, but for a `return`, that name an attribute or a key."""
    sites = []
    for statement, _ in call.statements():
        is_compound = hasattr(statement, "body")
        if is_compound or isinstance(statement, ast.Return):
            continue
        if _spells(statement, name):
            sites.append(call.site(statement))
    return sites


def _spells(statement: ast.stmt, name: str) -> bool:
    """Return whether a statement has a variable, an attribute or a string of this name."""
    for node in ast.walk(statement):
        if isinstance(node, ast.Constant) and node.value == name:
            return True
        if isinstance(node, (ast.Name, ast.Attribute)) and _bare_name(node) == name:
            return True
    return False


def declaration(subject: Subject, attribute: str) -> list[Site]:
    """Find the line where the env's own classes set an attribute, such as `action_space`."""
    for layer in layers_of(subject.env):
        for cls in type(layer).__mro__:
            if not subject.snapshot.ownership.owns_class(cls):
                continue
            if site := _declaration_in(cls, attribute):
                return [site]
    return []


def _declaration_in(cls: type, attribute: str) -> Site | None:
    """Find where a class assigns an attribute, or the last statement of a property of that name."""
    file = _file_of(cls)
    if not file:
        return None
    for definition in ast.walk(syntax_tree(file)):
        if not isinstance(definition, ast.ClassDef) or definition.name != cls.__name__:
            continue
        for node in ast.walk(definition):
            if isinstance(node, ast.FunctionDef) and node.name == attribute:
                return file, node.body[-1].lineno
            for target in _targets(node):
                if isinstance(node, ast.stmt) and _bare_name(target.node) == attribute:
                    return file, node.lineno
    return None


def _file_of(cls: type) -> str | None:
    """Return the file of a class's first method, which may be a notebook cell, or its module's."""
    for member in vars(cls).values():
        function = getattr(member, "fget", member)  # Of a property, this takes the getter.
        if inspect.isfunction(function):
            return str(inspect.unwrap(function).__code__.co_filename)
    return getattr(sys.modules.get(cls.__module__), "__file__", None)


def _names_in(node: ast.AST) -> set[str]:
    return {_name(inner) for inner in ast.walk(node)}


def _name(node: ast.AST) -> str:
    """Return `x` for a variable, `.x` for an attribute, and nothing for any other node."""
    if isinstance(node, ast.Attribute):
        return f".{node.attr}"
    if isinstance(node, ast.Name):
        return node.id
    return ""


def _bare_name(node: ast.AST) -> str:
    """Return `x` for both the variable `x` and the attribute `.x`."""
    return _name(node).lstrip(".")
