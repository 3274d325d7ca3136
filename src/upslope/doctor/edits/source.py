"""Parses a user's file, and searches its syntax tree.

Every node of a tree that is parsed here knows its file and its parent, so the functions take only
nodes. A node's *scope* is the innermost function around it, or else its module. A *name* is the
text of a variable or of an attribute, such as `returns` or `self.returns`.
"""

import ast
import io
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import NamedTuple, TypeVar

from asttokens import ASTText

from upslope.doctor.syntax import callee

Node = TypeVar("Node", bound=ast.AST)


class UnplacedError(LookupError):
    """The code is not in a form that the edit knows, so the edit is not offered."""


class Source:
    """One file's bytes, text and syntax tree."""

    def __init__(self, path: Path, content: bytes) -> None:
        self.path = path
        self.content = content
        self.encoding, _ = tokenize.detect_encoding(io.BytesIO(content).readline)
        self.text = content.decode(self.encoding)
        with warnings.catch_warnings(action="ignore"):
            self.tree = ast.parse(self.text)
        self.positions = ASTText(self.text, self.tree)
        for node in ast.walk(self.tree):
            vars(node)["source"] = self
            for child in ast.iter_child_nodes(node):
                vars(child)["parent"] = node


def parse_file(path: Path) -> ast.Module:
    """Return a file's syntax tree, which is the same object for as long as the file is the same."""
    return _cached_source(path, path.read_bytes()).tree


@lru_cache(maxsize=1024)  # Nodes are compared by identity, so a file must have only one tree.
def _cached_source(path: Path, content: bytes) -> Source:
    return Source(path, content)


def the_only(nodes: Sequence[Node]) -> Node:
    """Return the one node. Raises `UnplacedError` if there are none or several."""
    if len(nodes) != 1:
        raise UnplacedError
    return nodes[0]


def the_first(nodes: Sequence[Node]) -> Node:
    """Return the first node. Raises `UnplacedError` if there is none."""
    if not nodes:
        raise UnplacedError
    return nodes[0]


def the_last(nodes: Sequence[Node]) -> Node:
    """Return the last node. Raises `UnplacedError` if there is none."""
    if not nodes:
        raise UnplacedError
    return nodes[-1]


# A node's place in its file.


def source_of(node: ast.AST) -> Source:
    """Return the file that the node is in."""
    source: Source = vars(node)["source"]
    return source


def text_range(node: ast.AST) -> tuple[int, int]:
    """Return where the node starts and ends in its file's text, counted in characters."""
    start, end = source_of(node).positions.get_text_range(node, padded=False)
    return start, end


def text_of(node: ast.AST) -> str:
    """Return the node as the user wrote it, without any brackets around it."""
    start, end = text_range(node)
    return source_of(node).text[start:end]


def texts_of(nodes: Sequence[ast.AST]) -> list[str]:
    """Return the text of each node."""
    return [text_of(node) for node in nodes]


def start_of(node: ast.AST) -> tuple[int, int]:
    """Return the line and the column where the node starts, or zeros for a module."""
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def end_of(node: ast.AST) -> tuple[int, int]:
    """Return the line and the column where the node ends, or zeros for a module."""
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


def starts_before(node: ast.AST, other: ast.AST) -> bool:
    """Tell whether the first node starts earlier in the text than the second."""
    return start_of(node) < start_of(other)


# Looking outward from a node.


def parent_of(node: ast.AST) -> ast.AST:
    """Return the node directly above this one, which must not be a module."""
    parent: ast.AST = vars(node)["parent"]
    return parent


def _outward_from(node: ast.AST) -> Iterator[ast.AST]:
    """Yield the node, its parent, and so on up to the module."""
    yield node
    while not isinstance(node, ast.Module):
        node = parent_of(node)
        yield node


def enclosing(node: ast.AST, *kinds: type[Node]) -> list[Node]:
    """List the nodes of these kinds that contain the node, or are it, from the inside out."""
    return [outer for outer in _outward_from(node) if isinstance(outer, kinds)]


def enclosing_loops(node: ast.AST) -> list[ast.stmt]:
    """List the `for` and `while` loops that contain the node, or are it, from the inside out."""
    return enclosing(node, ast.For, ast.While)


def enclosing_definitions(node: ast.AST) -> list[ast.ClassDef | ast.FunctionDef]:
    """List the classes and functions that contain the node, or are it, from the inside out."""
    definitions = []
    for outer in _outward_from(node):
        if isinstance(outer, ast.ClassDef | ast.FunctionDef):
            definitions.append(outer)
    return definitions


def contains(outer: ast.AST, node: ast.AST) -> bool:
    """Tell whether the node is within `outer`, or is it."""
    return outer in _outward_from(node)


def any_contains(outers: Sequence[ast.AST], node: ast.AST) -> bool:
    """Tell whether the node is within one of `outers`, or is one of them."""
    return any(contains(outer, node) for outer in outers)


def statement_of(node: ast.AST) -> ast.stmt:
    """Return the innermost statement that contains the node, or is it."""
    return enclosing(node, ast.stmt)[0]


def scope_of(node: ast.AST) -> ast.AST:
    """Return the innermost function that contains the node, or is it, or else the module."""
    return enclosing(node, ast.FunctionDef, ast.Module)[0]


def class_or_module_of(node: ast.AST) -> ast.AST:
    """Return the innermost class that contains the node, or is it, or else the module."""
    return enclosing(node, ast.ClassDef, ast.Module)[0]


def block_of(statement: ast.stmt) -> list[ast.stmt]:
    """Return the list of statements that this one is in, such as the body of a loop."""
    for field in "body", "orelse", "finalbody":
        block: list[ast.stmt] = getattr(parent_of(statement), field, [])
        if statement in block:
            return block
    raise UnplacedError


def statements_after(statement: ast.stmt) -> list[ast.stmt]:
    """List the statements that follow this one in its block."""
    block = block_of(statement)
    return block[block.index(statement) + 1 :]


def call_to(node: ast.AST) -> ast.Call | None:
    """Return the call in which the node is what is called: `f(x)` for its `f`. None if none is."""
    parent = parent_of(node)
    if isinstance(parent, ast.Call) and parent.func is node:
        return parent
    return None


def member_taken_from(node: ast.AST) -> ast.Call | ast.Attribute | None:
    """Return the method call or attribute that follows the node: `x.mean()` or `x.data` for `x`."""
    parent = parent_of(node)
    if not isinstance(parent, ast.Attribute):
        return None
    return call_to(parent) or parent


# Searching within a node. All results are in the order of the text.


def find_all(node: ast.AST, *kinds: type[Node]) -> list[Node]:
    """List the nodes of these kinds within the node, which may itself be one."""
    matches = [inner for inner in ast.walk(node) if isinstance(inner, kinds)]
    return sorted(matches, key=start_of)


def find_in_scope(node: ast.AST, *kinds: type[Node]) -> list[Node]:
    """List the nodes of these kinds that have the same scope as the node."""
    scope = scope_of(node)
    return [inner for inner in find_all(scope, *kinds) if scope_of(inner) is scope]


def find_calls(node: ast.AST, *names: str) -> list[ast.Call]:
    """List the calls, within the node, of the functions and methods with these names."""
    return [call for call in find_all(node, ast.Call) if callee(call) in names]


def find_reads(name: str, node: ast.AST) -> list[ast.expr]:
    """List the places within the node that read the variable or attribute with this name."""
    reads: list[ast.expr] = []
    for inner in ast.walk(node):
        if not isinstance(inner, ast.Name | ast.Attribute):
            continue
        if isinstance(inner.ctx, ast.Load) and text_of(inner) == name:
            reads.append(inner)
    return sorted(reads, key=start_of)


def any_calls(nodes: Sequence[ast.AST], *names: str) -> bool:
    """Tell whether any of the nodes has a call with one of these names within it."""
    return any(find_calls(node, *names) for node in nodes)


def find_env_steps(node: ast.AST) -> list[ast.Call]:
    """List the calls of `step` within the node that have an argument, as no optimizer's has."""
    return [call for call in find_calls(node, "step") if call.args]


def reads_any(names: Sequence[str], node: ast.AST) -> bool:
    """Tell whether anything within the node reads one of these variables or attributes."""
    return any(find_reads(name, node) for name in names)


# Calls and operators.


def is_call_of(node: ast.AST | None, *names: str) -> bool:
    """Tell whether the node is a call of a function or method with one of these names."""
    return isinstance(node, ast.Call) and callee(node) in names


def is_within_call_of(node: ast.AST, *names: str) -> bool:
    """Tell whether the node is, or is any part of, a call with one of these names."""
    return any(callee(call) in names for call in enclosing(node, ast.Call))


def has_operator(node: ast.AST, *operators: type[ast.AST]) -> bool:
    """Tell whether the node applies one of these operators, as `a + b` and `a += b` do `Add`."""
    return isinstance(getattr(node, "op", None), operators)


def owner_of(call: ast.Call) -> ast.expr | None:
    """Return what a method is called on, such as `env` in `env.step(a)`. None for a plain `f()`."""
    if isinstance(call.func, ast.Attribute | ast.Subscript):
        return call.func.value
    return None


def arguments_of(call: ast.Call) -> list[ast.expr]:
    """List a call's positional arguments, and then the values of its keywords."""
    return call.args + [keyword.value for keyword in call.keywords]


def find_keyword(call: ast.Call, *names: str) -> ast.keyword | None:
    """Return the call's first keyword argument that has one of these names, if there is one."""
    for keyword in call.keywords:
        if keyword.arg in names:
            return keyword
    return None


def operands_of(node: ast.AST) -> list[ast.expr]:
    """List what an operator or a call is applied to. Raises `UnplacedError` for any other node.

    It gives `a` and `b` alike for `a * b`, `a.mul(b)`, `torch.mul(a, b)` and `self.f(a, b)`.
    """
    match node:
        case ast.BinOp(left, _, right):
            return [left, right]
        case ast.AugAssign(target, _, value):
            return [target, value]
        case ast.UnaryOp(operand=value) | ast.Subscript(value=value) | ast.Attribute(value=value):
            return [value]
        case ast.Call():
            owner = owner_of(node)
            if owner is None or text_of(owner) == "self" or is_imported(owner):
                return arguments_of(node)
            return [owner, *arguments_of(node)]
    raise UnplacedError


def literal_value(node: ast.AST | None) -> object:
    """Return the value of a literal such as `1` or `"lr"`, and None for any other node."""
    if isinstance(node, ast.Constant):
        return node.value
    return None


# Imports and names.


def imports_of(node: ast.AST) -> dict[str, str]:
    """Map each name that the node's file imports to its real name, such as "np" to "numpy"."""
    real_names = {}
    for alias in find_all(source_of(node).tree, ast.alias):
        if alias.asname:
            real_names[alias.asname] = alias.name
        else:  # `import torch.nn` binds only `torch`.
            package = first_part(alias.name)
            real_names[package] = package
    return real_names


def is_imported(node: ast.AST) -> bool:
    """Tell whether the node is an imported name or an attribute of one, as `torch.nn` may be."""
    if not isinstance(node, ast.Name | ast.Attribute):
        return False
    return first_part(text_of(node)) in imports_of(node)


def name_of_module(module: str, node: ast.AST) -> str:
    """Return what the node's file calls a module, such as "np" for "numpy" or "nn" for "torch.nn".

    Raises `UnplacedError` if the file imports neither the module nor its package.
    """
    local_names = {real_name: name for name, real_name in imports_of(node).items()}
    package, _, submodule = module.partition(".")
    if module in local_names:
        return local_names[module]
    if submodule in local_names:  # `from torch import nn`
        return local_names[submodule]
    if package in local_names:  # `import torch`
        return f"{local_names[package]}.{submodule}"
    raise UnplacedError


def first_part(name: str) -> str:
    """Return what stands before a name's first dot: "self" for "self.actor.body"."""
    return name.partition(".")[0]


def last_part(name: str) -> str:
    """Return what stands after a name's last dot: "body" for "self.actor.body"."""
    return name.rpartition(".")[2]


# Assignments and functions.


def assigned_name(statement: ast.AST) -> str | None:
    """Return the text before the `=` of a plain assignment, and None for any other node."""
    if isinstance(statement, ast.Assign):
        return text_of(statement.targets[0])
    return None


def assignments_to(variable: ast.AST) -> list[ast.Assign]:
    """List the assignments in a variable's scope that set it alone, as opposed to in a tuple."""
    name = text_of(variable)
    assignments = []
    for assignment in find_in_scope(variable, ast.Assign):
        if assigned_name(assignment) == name:
            assignments.append(assignment)
    return assignments


def targets_of(statement: ast.stmt) -> list[ast.expr]:
    """List what an assignment of any kind, or a `for`, sets. Other statements set nothing."""
    if isinstance(statement, ast.Assign):
        return statement.targets
    if isinstance(statement, ast.AugAssign | ast.AnnAssign | ast.For):
        return [statement.target]
    return []


class Binding(NamedTuple):
    """A name, and the expression that an assignment gives it."""

    name: str
    value: ast.expr


def find_bindings(node: ast.AST) -> Iterator[Binding]:
    """Yield each name that a plain assignment within the node sets, with its value.

    `a, b = 1, 2` gives each name its own value, and `a, b = f()` gives both the call.
    """
    for assignment in find_all(node, ast.Assign):
        value = assignment.value
        for target in assignment.targets:
            if not isinstance(target, ast.Tuple | ast.List):
                yield Binding(text_of(target), value)
            elif isinstance(value, ast.Tuple | ast.List) and len(value.elts) == len(target.elts):
                for variable, element in zip(target.elts, value.elts, strict=True):
                    yield Binding(text_of(variable), element)
            else:
                for variable in target.elts:
                    yield Binding(text_of(variable), value)


def parameters_of(function: ast.FunctionDef) -> list[str]:
    """Name all of a function's parameters, `self` among them."""
    return [parameter.arg for parameter in find_all(function.args, ast.arg)]


def parameters_in_scope(node: ast.AST) -> list[str]:
    """Name the parameters of the function around the node, and those of the lambdas in it."""
    return [parameter.arg for parameter in find_in_scope(node, ast.arg)]


def body_after_preamble(function: ast.FunctionDef) -> list[ast.stmt]:
    """List a function's statements, without its docstring and any bare call through `super()`."""
    body = []
    for statement in function.body:
        is_preamble = isinstance(statement, ast.Expr) and (
            isinstance(statement.value, ast.Constant) or find_calls(statement, "super")
        )
        if not is_preamble:
            body.append(statement)
    return body
