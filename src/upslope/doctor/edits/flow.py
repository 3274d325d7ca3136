"""Follows a value through the user's code, to every expression that may read it.

A *read* is one expression that may hold the value, or something made from it. In

    error = value - target
    loss = error.pow(2).mean()
    loss.backward()

the value of `value - target` goes to the read `error` on the second line, and from there to the
read `loss` on the third. It is followed through variables, lists, arguments, returns and *fields*,
which are attributes and string keys. Fields and functions are matched by name alone, so too many
reads are found rather than too few.
"""

import ast
from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

from upslope.doctor.edits.project import Project
from upslope.doctor.edits.source import (
    any_contains,
    call_to,
    contains,
    enclosing,
    enclosing_loops,
    end_of,
    find_in_scope,
    find_keyword,
    is_imported,
    is_within_call_of,
    literal_value,
    owner_of,
    parameters_of,
    parent_of,
    scope_of,
    source_of,
    start_of,
    starts_before,
    statement_of,
    targets_of,
)
from upslope.doctor.syntax import callee

LIST_STORES = ("append", "appendleft", "extend", "insert")
"""The methods that put their argument into a list or a deque."""
NAMESPACES = ("dict", "Namespace", "SimpleNamespace")
"""The calls that make a field of each keyword argument."""
_BUFFER_STORES = ("add", "push", "put", "store")
"""The methods that are taken to keep their argument, if the user's own code defines none such."""
_MAX_CALL_DEPTH = 2
"""How many calls a read remembers. Beyond them, a `return` goes back to every caller."""


class Read(NamedTuple):
    """One expression that may hold the followed value."""

    node: ast.AST
    tuple_position: int | None = None
    """If the node is a call that returns a tuple, where in that tuple the value is."""
    call_stack: tuple[ast.Call, ...] = ()
    """The calls that brought the value here as an argument. A `return` goes back to the last."""


class Flow:
    """The graph of all the reads that the values of some expressions reach."""

    def __init__(self, nodes: Iterable[ast.AST], project: Project) -> None:
        self.starts = [Read(node) for node in nodes]
        self.next_reads: dict[Read, list[Read]] = {}
        """For each read, those to which its statement hands the value."""
        waiting = list(self.starts)
        while waiting:
            read = waiting.pop()
            if read not in self.next_reads:
                self.next_reads[read] = _find_next_reads(read, project)
                waiting += self.next_reads[read]
        self._reads_toward_loss = self._find_reads_toward_loss()

    def _find_reads_toward_loss(self) -> set[Read]:
        """Collect the reads in calls of `backward`, and then whatever feeds those, repeatedly."""
        toward_loss = set()
        for read in self.next_reads:
            if is_within_call_of(read.node, "backward"):
                toward_loss.add(read)
        has_grown = True
        while has_grown:
            has_grown = False
            for read, next_reads in self.next_reads.items():
                if read not in toward_loss and not toward_loss.isdisjoint(next_reads):
                    toward_loss.add(read)
                    has_grown = True
        return toward_loss

    def leads_to_loss(self, read: Read) -> bool:
        """Tell whether the value goes on from this read to a call of `backward`."""
        return read in self._reads_toward_loss

    def reads_until(self, stops_at: Callable[[Read, "Flow"], bool]) -> Iterator[Read]:
        """Yield the reads, nearest first. One that `stops_at` is neither yielded nor followed."""
        queue = list(self.starts)
        for read in queue:  # It grows as the loop runs.
            if stops_at(read, self):
                continue
            yield read
            for next_read in self.next_reads[read]:
                if next_read not in queue:
                    queue.append(next_read)


def _find_next_reads(read: Read, project: Project) -> list[Read]:
    """Find the reads to which the statement around this one hands its value.

    It works outward from the read, one expression at a time. A list or a `:=` on the way keeps the
    value, and the search goes on. If a parameter or a field gets the value, the search ends there.
    Otherwise the statement itself returns or assigns it.
    """
    if _picks_another_position(read):
        return []
    next_reads: list[Read] = []
    node = read.node
    parent = parent_of(node)
    while not isinstance(parent, ast.stmt):
        next_reads += _with_call_stack_of(read, _reads_of_kept_value(node, project))
        if receiving_reads := _reads_of_handed_value(node, read, project):
            return next_reads + receiving_reads
        node = parent
        parent = parent_of(node)

    tuple_position = _tuple_position_in(node, read)
    if isinstance(parent, ast.Return):
        return next_reads + _calls_returned_to(parent, read, tuple_position, project)
    for target in targets_of(parent):
        receiver = _unpacked_into(target, tuple_position)
        next_reads += _with_call_stack_of(read, _reads_of_target(receiver, parent, project))
    return next_reads


def _picks_another_position(read: Read) -> bool:
    """Tell whether the value is dropped at once, as by `f()[0]` if `f` returns it second."""
    parent = parent_of(read.node)
    if read.tuple_position is None or not isinstance(parent, ast.Subscript):
        return False
    index = literal_value(parent.slice)
    return isinstance(index, int) and index >= 0 and index != read.tuple_position


def _tuple_position_in(expression: ast.AST, read: Read) -> int | None:
    """Return where the read's value is in the tuple that a statement's whole expression gives.

    Returns None if the expression gives no tuple, or if the position cannot be known.
    """
    if expression is read.node:
        return read.tuple_position
    if not isinstance(expression, ast.Tuple) or _has_star(expression):
        return None
    if isinstance(parent_of(expression), ast.For):  # The loop's variable gets every element.
        return None
    for position, element in enumerate(expression.elts):
        if contains(element, read.node):
            return position
    return None


def _unpacked_into(target: ast.expr, position: int | None) -> ast.expr:
    """Return the part of a target such as `a, b` that gets this position, or else all of it."""
    if position is None or not isinstance(target, ast.Tuple):
        return target
    if position >= len(target.elts) or _has_star(target):
        return target
    return target.elts[position]


def _has_star(elements: ast.Tuple) -> bool:
    """Tell whether a tuple has a `*rest`, which makes its positions unknown."""
    return any(isinstance(element, ast.Starred) for element in elements.elts)


def _calls_returned_to(
    statement: ast.Return, read: Read, tuple_position: int | None, project: Project
) -> list[Read]:
    """Find the calls that get a returned value: the one that passed it in, or else all of them."""
    if read.call_stack:
        latest_call = read.call_stack[-1]
        return [Read(latest_call, tuple_position, call_stack=read.call_stack[:-1])]
    reads = []
    for call in project.callers_of(statement):
        reads.append(Read(call, tuple_position))
    return reads


def _with_call_stack_of(origin: Read, reads: list[Read]) -> list[Read]:
    """Copy the origin's call stack to each of the reads that is a variable in the same function.

    Such a variable is read during the same call. Any other read is returned as it is.
    """
    updated_reads = []
    for read in reads:
        if isinstance(read.node, ast.Name) and scope_of(read.node) is scope_of(origin.node):
            updated_reads.append(Read(read.node, call_stack=origin.call_stack))
        else:
            updated_reads.append(read)
    return updated_reads


def _reads_of_kept_value(node: ast.AST, project: Project) -> list[Read]:
    """Find the reads of `x` if the node stands in `x.append(node)` or in `(x := node)`."""
    parent = parent_of(node)
    if isinstance(parent, ast.NamedExpr):
        return _reads_of_target(parent.target, statement_of(parent), project)
    if not isinstance(parent, ast.Call) or node is parent.func:
        return []
    method = callee(parent)
    is_library_buffer = method in _BUFFER_STORES and not project.functions[method]
    if method not in LIST_STORES and not is_library_buffer:
        return []
    container = owner_of(parent)
    if container is None or is_imported(container):  # `np.append` and `torch.add` keep nothing.
        return []
    return _reads_of_target(container, statement_of(parent), project)


def _reads_of_handed_value(node: ast.AST, origin: Read, project: Project) -> list[Read]:
    """Find the reads of the parameter or field that gets the node's value, if one does.

    One does if the node is a parameter's default, a value in a dict, or an argument.
    """
    parent = parent_of(node)
    if isinstance(parent, ast.arguments):
        parameter = _parameter_with_default(node, parent)
        return _reads_of_parameter(parameter, parent_of(parent), project)
    if isinstance(parent, ast.Dict):
        for key, value in zip(parent.keys, parent.values, strict=True):
            if value is node:
                return _reads_of_field(str(literal_value(key)), project)
    if isinstance(parent, ast.Call) and node is not parent.func:
        return _reads_of_argument(node, parent, origin, project)
    return []


def _reads_of_argument(
    argument: ast.AST, call: ast.Call, origin: Read, project: Project
) -> list[Read]:
    """Find where an argument is read: in the user's function that is called, or as a field."""
    name = callee(call)
    keyword = argument.arg if isinstance(argument, ast.keyword) else None
    if name == "add_argument" and keyword == "default":
        return _reads_of_field(_argparse_destination(call), project)
    if keyword and name in NAMESPACES:
        return _reads_of_field(keyword, project)

    call_stack = (*origin.call_stack, call)[-_MAX_CALL_DEPTH:]
    reads = []
    for function in project.functions[name]:
        parameter = keyword or _parameter_for(argument, call, function)
        if parameter is None:
            continue
        for read in _reads_of_parameter(parameter, function, project):
            reads.append(Read(read.node, call_stack=call_stack))
    return reads


def _parameter_for(argument: ast.AST, call: ast.Call, function: ast.FunctionDef) -> str | None:
    """Name the function's parameter that gets a positional argument. None if it has no such."""
    if not isinstance(argument, ast.expr):  # It is a `**mapping`.
        return None
    parameters = function.args.posonlyargs + function.args.args
    if parameters and parameters[0].arg in ("self", "cls"):
        parameters = parameters[1:]
    position = call.args.index(argument)
    if position < len(parameters):
        return parameters[position].arg
    if function.args.vararg:
        return function.args.vararg.arg
    return None


def _parameter_with_default(default: ast.AST, signature: ast.arguments) -> str:
    """Name the parameter that has this node as its default value."""
    # The defaults belong to the last positional parameters, and the first ones may have none.
    positional = signature.posonlyargs + signature.args
    required_count = len(positional) - len(signature.defaults)
    with_defaults = positional[required_count:] + signature.kwonlyargs
    defaults: list[ast.AST | None] = [*signature.defaults, *signature.kw_defaults]
    return with_defaults[defaults.index(default)].arg


def _argparse_destination(option: ast.Call) -> str:
    """Name the attribute that an option sets: "step_size" for `add_argument("--step-size")`."""
    if destination := find_keyword(option, "dest"):
        return str(literal_value(destination.value))
    naming_flag = ""  # It is the first long flag, or else the first flag.
    for argument in option.args:
        flag = str(literal_value(argument))
        if flag.startswith("--"):
            naming_flag = flag
            break
        if not naming_flag:
            naming_flag = flag
    return naming_flag.lstrip("-").replace("-", "_")


def _reads_of_target(target: ast.expr, statement: ast.stmt, project: Project) -> list[Read]:
    """Find the reads that may see what the statement puts into the target."""
    match target:
        case ast.Tuple(elts=elements) | ast.List(elts=elements):
            reads = []
            for element in elements:
                reads += _reads_of_target(element, statement, project)
            return reads
        case ast.Attribute(attr=name):
            return _reads_of_field(name, project)
        case ast.Subscript(value=container) | ast.Starred(value=container):
            return _reads_of_target(container, statement, project)
        case ast.Name(id=name) if isinstance(parent_of(statement), ast.ClassDef):
            return _reads_of_field(name, project)  # A class's variable is read as an attribute.
        case ast.Name():
            return _reads_of_variable(target, statement, project)
    return []


def _reads_of_field(name: str, project: Project) -> list[Read]:
    """Find each `x.name`, `x["name"]`, `x.get("name")` and `getattr(x, "name")` that is read."""
    reads = []
    for field in project.fields[name]:
        is_a_method = call_to(field) is not None
        if _is_read(field) and not is_a_method:
            reads.append(Read(field))
    for call in project.calls["get"] + project.calls["getattr"]:
        if any(literal_value(argument) == name for argument in call.args):
            reads.append(Read(call))
    return reads


def _reads_of_parameter(name: str, function: ast.AST, project: Project) -> list[Read]:
    """Find the reads of a parameter within its function or lambda."""
    reads = []
    for use in project.variables[name]:
        if _is_read(use) and contains(function, use):
            reads.append(Read(use))
    return reads


def _reads_of_variable(variable: ast.Name, statement: ast.stmt, project: Project) -> list[Read]:
    """Find the reads that may see what the statement puts into a variable, also in other files."""
    owning_scope = _owning_scope(variable, project)
    is_global = isinstance(owning_scope, ast.Module)
    reads = []
    for use in project.variables[variable.id]:
        if not _is_read(use):
            continue
        if source_of(use) is source_of(variable):
            if _owning_scope(use, project) is owning_scope and _may_see(use, statement, project):
                reads.append(Read(use))
        elif is_global and _owning_scope(use, project) is None:  # That file has imported it.
            reads.append(Read(use))
    if is_global:  # Another file may also read it as `module.name`.
        for read in _reads_of_field(variable.id, project):
            if isinstance(read.node, ast.Attribute) and is_imported(read.node.value):
                reads.append(read)
    return reads


def _is_read(node: ast.Name | ast.Attribute | ast.Subscript) -> bool:
    """Tell whether the node's value is used, as it also is on the left of a `+=`."""
    return isinstance(node.ctx, ast.Load) or isinstance(parent_of(node), ast.AugAssign)


def _owning_scope(variable: ast.Name, project: Project) -> ast.AST | None:
    """Find the function or module that a variable belongs to. None if its file never sets it."""
    name = variable.id
    setting_scopes = []
    for use in project.variables[name]:
        if isinstance(use.ctx, ast.Store):
            setting_scopes.append(scope_of(use))

    for function in enclosing(variable, ast.FunctionDef):
        is_local = function in setting_scopes and not _is_declared_outer(name, function)
        if is_local or name in parameters_of(function):
            return function
    module = source_of(variable).tree
    for scope in setting_scopes:
        if scope is module or (contains(module, scope) and _is_declared_outer(name, scope)):
            return module
    return None


def _is_declared_outer(name: str, function: ast.AST) -> bool:
    """Tell whether the function declares the variable `global` or `nonlocal`."""
    for statement in find_in_scope(function, ast.stmt):
        if isinstance(statement, ast.Global | ast.Nonlocal) and name in statement.names:
            return True
    return False


def _may_see(use: ast.Name, statement: ast.stmt, project: Project) -> bool:
    """Tell whether a use of a variable may see the value that the statement gives it.

    It may if the statement can run before it, with no certain assignment in between.
    """
    if scope_of(use) is not scope_of(statement):
        return True  # Functions may be called in any order.
    last_assignment = _last_certain_assignment(use, project)
    for loop in enclosing_loops(use):
        is_overwritten_in_loop = last_assignment is not None and contains(loop, last_assignment)
        if contains(loop, statement) and not is_overwritten_in_loop:
            return True  # The value may come from the loop's previous round.
    if last_assignment is None and _owning_scope(use, project) is not scope_of(use):
        return True  # The variable is not local, so it may keep the value of the previous call.
    if not starts_before(statement, statement_of(use)):
        return False
    return last_assignment is None or not starts_before(statement, last_assignment)


def _last_certain_assignment(use: ast.Name, project: Project) -> ast.Assign | None:
    """Find the last assignment to a variable that runs on every path to this use of it."""
    certain_assignments = []
    for variable in project.variables[use.id]:
        statement = statement_of(variable)
        is_set = isinstance(variable.ctx, ast.Store) and not enclosing(variable, ast.comprehension)
        if not is_set or not isinstance(statement, ast.Assign):
            continue
        if scope_of(variable) is not scope_of(use) or end_of(statement) > start_of(use):
            continue
        # It is certain to have run if the use is further down in the same body.
        body = getattr(parent_of(statement), "body", [])
        if statement in body and any_contains(body, use):
            certain_assignments.append(statement)
    return max(certain_assignments, key=start_of, default=None)
