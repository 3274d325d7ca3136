"""Follows a value through the user's code, to every expression that may read it.

It goes through variables, attributes, lists, arguments and returns. Attributes and functions are
matched by name alone, so it finds too many readers rather than too few.
"""

import ast
from collections.abc import Iterable
from typing import Any, NamedTuple

from upslope.doctor.edits.project import Project
from upslope.doctor.edits.source import (
    around,
    end_of,
    holds,
    in_scope,
    is_module,
    parameters_of,
    parent,
    scope_of,
    source_of,
    start_of,
    statement_of,
    targets_of,
)
from upslope.doctor.syntax import callee

STORES = ("append", "appendleft", "extend", "insert")
NAMESPACES = ("dict", "Namespace", "SimpleNamespace")
_LIBRARY_STORES = ("add", "push", "put", "store")
_MAX_CALLS = 2
"""How many calls a read remembers. Beyond them, a `return` goes back to every caller."""


class Read(NamedTuple):
    node: ast.expr
    part: int | None = None
    """For a call that returns a tuple, the position of the value in it."""
    calls: tuple[ast.Call, ...] = ()
    """Those that brought the value here as an argument. A `return` goes back to the last."""


class Flow:
    """Holds every read that the values of some expressions reach, and who passes them to whom."""

    def __init__(self, nodes: Iterable[ast.expr], project: Project) -> None:
        self.starts = [Read(node) for node in nodes]
        self.next: dict[Read, list[Read]] = {}
        waiting = list(self.starts)
        while waiting:
            read = waiting.pop()
            if read not in self.next:
                self.next[read] = readers(read, project)
                waiting += self.next[read]

        self.to_the_loss = {read for read in self.next if is_differentiated(read.node)}
        """The reads from which the value goes on to a call of `backward`."""
        count = 0
        while count < len(self.to_the_loss):
            count = len(self.to_the_loss)
            for read, following in self.next.items():
                if not self.to_the_loss.isdisjoint(following):
                    self.to_the_loss.add(read)


def is_differentiated(node: ast.AST) -> bool:
    return any(callee(call) == "backward" for call in around(node, ast.Call))


def readers(read: Read, project: Project) -> list[Read]:
    """Find the reads to which the statement around this one hands its value."""
    node: Any = read.node
    outer = parent(node)
    if read.part is not None and isinstance(outer, ast.Subscript):
        index = getattr(outer.slice, "value", None)
        if isinstance(index, int) and index >= 0 and index != read.part:
            return []

    found: list[Read] = []
    while not isinstance(outer, ast.stmt):
        found += _within_calls(_holders_in(outer, node, project), read)
        if takers := _takers(outer, node, read, project):
            return found + takers
        node = outer
        outer = parent(node)

    part = read.part if node is read.node else None
    if isinstance(node, ast.Tuple) and node is not read.node:
        part = _position_in(node, read.node)
    if isinstance(outer, ast.Return) and read.calls:
        return [*found, Read(read.calls[-1], part, read.calls[:-1])]
    if isinstance(outer, ast.Return):
        return found + [Read(call, part) for call in project.callers(outer)]
    for target in targets_of(outer):
        if part is not None and _has_part(target, part):
            target = target.elts[part]
        found += _within_calls(reads_of(target, outer, project), read)
    return found


def _within_calls(found: list[Read], origin: Read) -> list[Read]:
    """Keep the reads of a function's own variables within the call that the origin is in."""
    kept = []
    for read in found:
        if isinstance(read.node, ast.Name) and scope_of(read.node) is scope_of(origin.node):
            read = Read(read.node, None, origin.calls)
        kept.append(read)
    return kept


def _holders_in(outer: ast.AST, node: ast.AST, project: Project) -> list[Read]:
    """Find the reads of the list that `outer` adds the node to, or of the name that it gives it."""
    if isinstance(outer, ast.NamedExpr):
        return reads_of(outer.target, statement_of(outer), project)
    if not isinstance(outer, ast.Call) or node is outer.func:
        return []
    name = callee(outer)
    owner = getattr(outer.func, "value", None)
    is_a_store = name in STORES or (name in _LIBRARY_STORES and not project.functions[name])
    if is_a_store and owner and not is_module(owner):
        return reads_of(owner, statement_of(outer), project)
    return []


def _takers(outer: ast.AST, node: Any, origin: Read, project: Project) -> list[Read]:
    """Find the reads of the parameter or the key under which `outer` takes the node."""
    if isinstance(outer, ast.arguments):
        return _reads_of_parameter(_defaulted(outer, node), parent(outer), project)
    if isinstance(outer, ast.Dict) and node in outer.values:
        key = getattr(outer.keys[outer.values.index(node)], "value", None)
        return _reads_of_field(str(key), project)
    if not isinstance(outer, ast.Call) or node is outer.func:
        return []

    name = callee(outer)
    keyword = node.arg if isinstance(node, ast.keyword) else None
    if name == "add_argument" and keyword == "default":
        return _reads_of_field(_destination(outer), project)
    if keyword and name in NAMESPACES:
        return _reads_of_field(keyword, project)
    calls = (*origin.calls, outer)[-_MAX_CALLS:]
    found = []
    for function in project.functions[name]:
        parameter = keyword or _parameter_for(node, outer, function)
        for read in _reads_of_parameter(parameter, function, project):
            found.append(Read(read.node, None, calls))
    return found


def _position_in(values: ast.Tuple, node: ast.AST) -> int | None:
    if any(isinstance(value, ast.Starred) for value in values.elts):
        return None
    if isinstance(parent(values), ast.For):
        return None
    return [holds(value, node) for value in values.elts].index(True)


def _has_part(target: ast.expr, part: int) -> bool:
    if not isinstance(target, ast.Tuple) or part >= len(target.elts):
        return False
    return not any(isinstance(name, ast.Starred) for name in target.elts)


def reads_of(target: ast.expr, statement: ast.stmt, project: Project) -> list[Read]:
    """Find the reads that may see what this statement puts into the target."""
    match target:
        case ast.Tuple(elts=parts) | ast.List(elts=parts):
            found = []
            for part in parts:
                found += reads_of(part, statement, project)
            return found
        case ast.Attribute(attr=name):
            return _reads_of_field(name, project)
        case ast.Subscript(value=holder) | ast.Starred(value=holder):
            return reads_of(holder, statement, project)
        case ast.Name(id=name) if isinstance(parent(statement), ast.ClassDef):
            return _reads_of_field(name, project)
        case ast.Name():
            return _reads_of_variable(target, statement, project)
    return []


def _reads_of_field(name: str, project: Project) -> list[Read]:
    found = []
    for field in project.fields[name]:
        is_a_method = getattr(parent(field), "func", None) is field
        if _is_read(field) and not is_a_method:
            found.append(Read(field))
    for call in project.calls["get"] + project.calls["getattr"]:
        if any(isinstance(given, ast.Constant) and given.value == name for given in call.args):
            found.append(Read(call))
    return found


def _reads_of_variable(variable: ast.Name, statement: ast.stmt, project: Project) -> list[Read]:
    home = _home_of(variable, project)
    is_global = isinstance(home, ast.Module)
    found = []
    for use in filter(_is_read, project.variables[variable.id]):
        if source_of(use) is not source_of(variable):
            if is_global and _home_of(use, project) is None:  # That file has imported it.
                found.append(Read(use))
        elif _home_of(use, project) is home and _may_see(use, statement, project):
            found.append(Read(use))
    if is_global:
        for read in _reads_of_field(variable.id, project):
            if isinstance(read.node, ast.Attribute) and is_module(read.node.value):
                found.append(read)
    return found


def _reads_of_parameter(
    name: str | None, function: ast.FunctionDef | ast.Lambda, project: Project
) -> list[Read]:
    found = []
    for use in project.variables[name or ""]:
        if _is_read(use) and holds(function, use):
            found.append(Read(use))
    return found


def _is_read(node: ast.Name | ast.Attribute | ast.Subscript) -> bool:
    return isinstance(node.ctx, ast.Load) or isinstance(parent(node), ast.AugAssign)


def _home_of(variable: ast.Name, project: Project) -> ast.AST | None:
    """Find the function or the module that the variable belongs to. None if nothing assigns it."""
    namesakes = project.variables[variable.id]
    setters = [scope_of(name) for name in namesakes if isinstance(name.ctx, ast.Store)]
    functions: list[ast.FunctionDef] = around(variable, ast.FunctionDef)
    for scope in functions:
        is_local = scope in setters and not _is_declared_outer(variable.id, scope)
        if is_local or variable.id in parameters_of(scope):
            return scope
    tree = source_of(variable).tree
    if any(holds(tree, scope) for scope in setters if _sets_globally(variable.id, scope)):
        return tree
    return None


def _sets_globally(name: str, scope: ast.AST) -> bool:
    return isinstance(scope, ast.Module) or _is_declared_outer(name, scope)


def _is_declared_outer(name: str, function: ast.AST) -> bool:
    declarations: list[ast.Global | ast.Nonlocal] = [*in_scope(function, ast.Global)]
    declarations += in_scope(function, ast.Nonlocal)
    return any(name in declaration.names for declaration in declarations)


def _may_see(use: ast.Name, statement: ast.stmt, project: Project) -> bool:
    """Tell whether the statement can run before this use, with no sure assignment in between."""
    if scope_of(use) is not scope_of(statement):
        return True
    assignment = _last_sure_assignment(use, project)
    for loop in around(use, ast.For, ast.While):
        if holds(loop, statement) and not (assignment and holds(loop, assignment)):
            return True
    if assignment is None and _home_of(use, project) is not scope_of(use):
        return True  # It lasts until the function's next call.
    if start_of(statement) >= start_of(statement_of(use)):
        return False
    return assignment is None or start_of(assignment) <= start_of(statement)


def _last_sure_assignment(use: ast.Name, project: Project) -> ast.Assign | None:
    """Find the last assignment to the variable that runs on every path to this use."""
    sure = []
    for name in project.variables[use.id]:
        statement = statement_of(name)
        is_set = isinstance(name.ctx, ast.Store) and not around(name, ast.comprehension)
        if not (is_set and isinstance(statement, ast.Assign)):
            continue
        if scope_of(name) is not scope_of(use) or end_of(statement) > start_of(use):
            continue
        block = getattr(parent(statement), "body", [])
        if statement in block and any(holds(sibling, use) for sibling in block):
            sure.append(statement)
    return max(sure, key=start_of, default=None)


def _parameter_for(argument: ast.AST, call: ast.Call, function: ast.FunctionDef) -> str | None:
    """Name the parameter that gets this positional argument."""
    if argument not in call.args:
        return None
    names = [parameter.arg for parameter in function.args.posonlyargs + function.args.args]
    if names and names[0] in ("self", "cls"):
        names = names[1:]
    position = call.args.index(argument)
    if position < len(names):
        return names[position]
    return getattr(function.args.vararg, "arg", None)


def _defaulted(arguments: ast.arguments, default: ast.expr) -> str:
    """Name the parameter that has this default."""
    if default in arguments.defaults:
        from_the_end = arguments.defaults.index(default) - len(arguments.defaults)
        return (arguments.posonlyargs + arguments.args)[from_the_end].arg
    return arguments.kwonlyargs[arguments.kw_defaults.index(default)].arg


def _destination(option: ast.Call) -> str:
    """Name the attribute that argparse makes of this call of `add_argument`."""
    for keyword in option.keywords:
        if keyword.arg == "dest":
            return str(getattr(keyword.value, "value", ""))
    flags = [str(getattr(flag, "value", "")) for flag in option.args]
    long_flags = [flag for flag in flags if flag.startswith("--")]
    return [*long_flags, *flags, ""][0].lstrip("-").replace("-", "_")
