"""The edit to an env's `reset` method, for attributes that leak from one episode into the next."""

import ast
from collections.abc import Iterable, Sequence

from upslope.doctor.analysis.trace import Site
from upslope.doctor.edits.changes import append_method, insert_before
from upslope.doctor.edits.edit import Doubt, Edit, Edits, Safe
from upslope.doctor.edits.project import Project
from upslope.doctor.edits.recorded import statement_at
from upslope.doctor.edits.source import (
    UnplacedError,
    body_after_preamble,
    contains,
    enclosing,
    find_all,
    find_bindings,
    find_calls,
    last_part,
    parameters_of,
    parent_of,
    scope_of,
    text_of,
    the_first,
    the_only,
)
from upslope.doctor.syntax import callee

_PLAIN_MAKERS = ("array", "zeros", "ones", "full", "copy", "list", "set", "dict", "int", "float")
"""The calls that give an equal value each time and do nothing else, so `reset` may repeat them."""


def reset_attributes(sites: Sequence[Site | None], names: Iterable[str]) -> Edits:
    """Make the `reset` at the first site restore these attributes, such as "self.steps".

    One that `reset` forgets gets the value that the constructor gives it:

        Before: def reset(self):
        After:  def reset(self):
                    self.steps = 0

    One that `reset` shares with another attribute is copied:

        Before: self.position = self.start
        After:  self.position = self.start.copy()

    It is safe if the value is plain, and only the env's own steps use the attribute.
    """
    if not sites:
        return
    reset = the_first(enclosing(statement_at(sites[0]), ast.FunctionDef))
    env_class = parent_of(reset)
    methods = find_all(env_class, ast.FunctionDef)
    constructor = the_only([method for method in methods if method.name == "__init__"])
    reset_values = _assigned_values(reset)
    initial_values = _assigned_values(constructor)

    copies = []
    new_lines = []
    doubts = []
    for name in names:
        if shared_values := _values_shared_with(name, reset_values):
            for value in shared_values:
                copies.append(append_method(value, ".copy()"))
        elif name in initial_values:
            new_lines.append(f"{name} = {_spell_initial_value(name, constructor)}")
            doubts.append(_doubt_meant_to_last(name, initial_values[name], env_class))

    safety = Safe(*doubts)
    if not new_lines:
        yield Edit(copies, safety)
        return
    body = body_after_preamble(reset)
    yield Edit([*copies, insert_before(the_first(body), *new_lines)], safety)
    # A value may need something that `reset` sets first, so also try before the last statement.
    if len(body) > 1:
        yield Edit([*copies, insert_before(body[-1], *new_lines)], safety)


def _assigned_values(method: ast.FunctionDef) -> dict[str, ast.expr]:
    """Map each variable and attribute that a method assigns to the last value that it gives it."""
    values = dict(find_bindings(method))
    for assignment in find_all(method, ast.AnnAssign):
        if assignment.value:
            values[text_of(assignment.target)] = assignment.value
    return values


def _values_shared_with(name: str, assigned_values: dict[str, ast.expr]) -> list[ast.expr]:
    """Find `other` in each `name = other`, and `name` in each `other = name`.

    A constant is left out, since it cannot be changed in place and has no `copy`.
    """
    shared_values = []
    for target, value in assigned_values.items():
        if name in (target, text_of(value)) and not isinstance(value, ast.Constant):
            shared_values.append(value)
    return shared_values


def _spell_initial_value(name: str, constructor: ast.FunctionDef) -> str:
    """Spell the value that the constructor gives an attribute, so that `reset` can read it.

    `reset` cannot read the constructor's parameters. So after `self.tank = self.fuel = fuel`, the
    value of `self.fuel` is `self.tank`. Raises `UnplacedError` if no other name has kept it.
    """
    initial_values = _assigned_values(constructor)
    value_text = text_of(initial_values[name])
    if value_text == "self" or value_text not in parameters_of(constructor):
        return value_text
    for other_name, other_value in initial_values.items():
        if other_name != name and text_of(other_value) == value_text:
            return other_name
    raise UnplacedError


def _doubt_meant_to_last(name: str, initial_value: ast.expr, env_class: ast.AST) -> Doubt:
    """Make a check for signs that an attribute is meant to last across episodes.

    The signs are a value that is made by any but a plain call, and a use from outside the env.
    """

    def doubt(project: Project) -> str | None:
        for call in find_all(initial_value, ast.Call):
            if callee(call) not in _PLAIN_MAKERS:
                return f"It calls `{callee(call)}` again in every `reset`."
        for use in project.fields[last_part(name)]:
            if _is_used_from_outside(use, env_class):
                return f"{project.quote(use)} may need `{name}` to last across episodes."
        return None

    return doubt


def _is_used_from_outside(use: ast.Attribute | ast.Subscript, env_class: ast.AST) -> bool:
    """Tell whether other code reaches an env's attribute here, directly or through a setter.

    A setter is a method that assigns the attribute, and that the env itself never calls.
    """
    if text_of(use.value) != "self":
        return True
    if not contains(env_class, use):
        return False  # It is another class's attribute of the same name.
    method = getattr(scope_of(use), "name", "")
    is_run_by_the_env = method in ("__init__", "reset", "step") or find_calls(env_class, method)
    return isinstance(use.ctx, ast.Store) and not is_run_by_the_env
