"""The user's code as a syntax tree, and changes to its text that leave all else as it is."""

import ast
import io
import re
import tokenize
import warnings
from collections.abc import Iterator, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from asttokens import ASTText

from upslope.doctor.analysis.trace import Op, Site
from upslope.doctor.syntax import callee

T = TypeVar("T", bound=ast.AST)

_PRECEDENCE: dict[type, int] = {
    **dict.fromkeys([ast.IfExp, ast.Lambda, ast.NamedExpr, ast.Tuple], 0),
    **{ast.Or: 1, ast.And: 2, ast.Not: 3, ast.Compare: 4, ast.BitOr: 5, ast.BitXor: 6},
    **{ast.BitAnd: 7, ast.LShift: 8, ast.RShift: 8, ast.Add: 9, ast.Sub: 9},
    **dict.fromkeys([ast.Mult, ast.Div, ast.FloorDiv, ast.Mod, ast.MatMult], 10),
    **{ast.USub: 11, ast.UAdd: 11, ast.Invert: 11, ast.Pow: 12},
}
_ATOM = 13
_OPERATORS: dict[type, str] = {
    ast.Add: "add",
    ast.Sub: "sub",
    ast.Mult: "mul",
    ast.Div: "div",
    ast.USub: "neg",
}


class UnplacedError(LookupError):
    """The code is not in a form that the edit knows."""


class Source:
    def __init__(self, path: Path, content: bytes) -> None:
        self.path, self.content = path, content
        self.encoding = tokenize.detect_encoding(io.BytesIO(content).readline)[0]
        self.text = content.decode(self.encoding)
        with warnings.catch_warnings(action="ignore"):
            self.tree = ast.parse(self.text)
        self.positions = ASTText(self.text, self.tree)
        for node in ast.walk(self.tree):
            vars(node)["source"] = self
            for child in ast.iter_child_nodes(node):
                vars(child)["parent"] = node


class Change(NamedTuple):
    source: Source
    start: int
    end: int
    text: str


def only(nodes: list[T]) -> T:
    """Return the one node. Raises `UnplacedError` if there are none or several."""
    if len(nodes) != 1:
        raise UnplacedError
    return nodes[0]


def first(nodes: Sequence[T]) -> T:
    """Return the first node. Raises `UnplacedError` if there is none."""
    if not nodes:
        raise UnplacedError
    return nodes[0]


def tree_of(file: str) -> ast.Module:
    return _source(Path(file), Path(file).read_bytes()).tree


@lru_cache(maxsize=1024)  # A project's nodes are compared by identity, so each file has one tree.
def _source(path: Path, content: bytes) -> Source:
    return Source(path, content)


def source_of(node: ast.AST) -> Source:
    source: Source = vars(node)["source"]
    return source


def parent(node: ast.AST) -> Any:
    return vars(node).get("parent")


def around(node: ast.AST, *kinds: type) -> list[Any]:
    """The nodes of those kinds that hold this one, or are it, from the inside out."""
    rest = around(parent(node), *kinds) if parent(node) else []
    return [node, *rest] if isinstance(node, kinds) else rest


def holds(outer: ast.AST, node: ast.AST | None) -> bool:
    """Tell whether the node is within `outer`, or is it."""
    while node is not None and node is not outer:
        node = parent(node)
    return node is outer


def method_on(node: ast.AST) -> Any:
    """Find the method call, or else the attribute, that has this node as its owner."""
    outer = parent(node)
    if not isinstance(outer, ast.Attribute):
        return None
    call = parent(outer)
    return call if getattr(call, "func", None) is outer else outer


def block_of(statement: ast.stmt) -> list[ast.stmt]:
    """Find the list of statements that this one is in."""
    for name in "body", "orelse", "finalbody":
        block: list[ast.stmt] = getattr(parent(statement), name, [])
        if statement in block:
            return block
    raise UnplacedError


def statement_of(node: ast.AST) -> Any:
    return around(node, ast.stmt)[0]


def scope_of(node: ast.AST) -> Any:
    return around(node, ast.FunctionDef, ast.Module)[0]


def class_or_module_of(node: ast.AST) -> Any:
    return around(node, ast.ClassDef, ast.Module)[0]


def within(node: ast.AST, kind: type[T]) -> list[T]:
    """In the order of the text."""
    return sorted((each for each in ast.walk(node) if isinstance(each, kind)), key=start_of)


def in_scope(node: ast.AST, kind: type[T]) -> list[T]:
    """Those in the same function as this node, or else outside all functions."""
    scope = scope_of(node)
    return [each for each in within(scope, kind) if scope_of(each) is scope]


def calls(node: ast.AST, *names: str) -> list[ast.Call]:
    return [call for call in within(node, ast.Call) if callee(call) in names]


def start_of(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "lineno", 0), getattr(node, "col_offset", 0)


def end_of(node: ast.AST) -> tuple[int, int]:
    return getattr(node, "end_lineno", 0), getattr(node, "end_col_offset", 0)


def statement_at(site: Site | None) -> Any:
    """The innermost that covers this line."""
    if site is None:
        raise UnplacedError
    try:
        tree = tree_of(site[0])
    except (OSError, SyntaxError) as error:  # It is no file, or is written for a newer Python.
        raise UnplacedError from error
    for node in reversed(within(tree, ast.stmt)):
        if node.lineno <= site[1] <= (node.end_lineno or 0):
            return node
    raise UnplacedError


def node_of(op: Op) -> Any:
    """The expression that made this tensor. Python records its columns from 3.11 on. Before that,
    it has to be the only one of its kind in its statement."""
    kinds = ast.Call, ast.BinOp, ast.UnaryOp, ast.Subscript, ast.Attribute, ast.AugAssign
    nodes: list[Any] = [n for n in ast.walk(statement_at(op.site)) if isinstance(n, kinds)]
    if op.span is None:
        found = [node for node in nodes if _name_of(node) == op.name]
    else:  # A method call's recorded start may be that of its last line.
        found = [node for node in nodes if (node.end_lineno, node.end_col_offset) == op.span[2:]]
        exact = [node for node in found if start_of(node) == op.span[:2]]
        found = exact or [node for node in found if isinstance(node, ast.Call)][-1:]
    return only(found)


def call_of(op: Op) -> ast.Call:
    """As `node_of`, for an edit that knows only the form of a call."""
    node = node_of(op)
    if not isinstance(node, ast.Call):
        raise UnplacedError
    return node


def _name_of(node: ast.AST) -> str | None:
    if isinstance(node, ast.Call):
        return callee(node).replace("minimum", "min").replace("maximum", "max")
    return _OPERATORS.get(type(getattr(node, "op", None)))


def operands(node: Any) -> list[Any]:
    """Of an operator or a call, alike for `a * b`, `a.mul(b)`, `torch.mul(a, b)` and `f(a, b)`."""
    match node:
        case ast.BinOp(left, _, right) | ast.AugAssign(left, _, right):
            return [left, right]
        case ast.UnaryOp(operand=value) | ast.Subscript(value=value) | ast.Attribute(value=value):
            return [value]
        case ast.Call(func=func, args=args, keywords=keywords):
            given = [*args, *(each.value for each in keywords)]
            owner = getattr(func, "value", None)
            is_method = owner is not None and text(owner) != "self" and not is_module(owner)
            return [owner, *given] if is_method else given
    raise UnplacedError


def imports_of(node: ast.AST) -> dict[str, str]:
    """Each imported name, by what the file calls it."""
    aliases = within(source_of(node).tree, ast.alias)
    return {
        each.asname or each.name.partition(".")[0]: each.name
        if each.asname
        else each.name.partition(".")[0]
        for each in aliases
    }


def is_module(node: ast.AST) -> bool:
    return isinstance(node, ast.Name | ast.Attribute) and text(node).split(".")[0] in imports_of(
        node
    )


def name_for(module: str, node: ast.AST) -> str:
    """What this node's file calls `torch`, `torch.nn` or `numpy`."""
    names = {real: name for name, real in imports_of(node).items()}
    package, _, inner = module.partition(".")
    if found := names.get(module) or names.get(inner):
        return found
    if package in names:
        return f"{names[package]}.{inner}"
    raise UnplacedError


def assignments(node: ast.AST) -> list[ast.Assign]:
    """Those in its scope that give this name, or this attribute, a value by itself."""
    return [each for each in in_scope(node, ast.Assign) if text(each.targets[0]) == text(node)]


def targets_of(statement: ast.stmt) -> list[Any]:
    """List what an assignment or a `for` sets."""
    if isinstance(statement, ast.Assign):
        return statement.targets
    if isinstance(statement, ast.AugAssign | ast.AnnAssign | ast.For):
        return [statement.target]
    return []


def parameters_of(function: ast.FunctionDef) -> list[str]:
    return [node.arg for node in ast.walk(function.args) if isinstance(node, ast.arg)]


def assigned_by(statement: ast.Assign) -> Iterator[tuple[str, ast.expr]]:
    """Each name with its value, also in `a, b = 1, 2`."""
    for target in statement.targets:
        names = getattr(target, "elts", [target])
        values = getattr(statement.value, "elts", ()) if names != [target] else ()
        for index, name in enumerate(names):
            yield text(name), values[index] if len(values) == len(names) else statement.value


def reads(name: str, scope: ast.AST) -> list[Any]:
    nodes: list[Any] = [*within(scope, ast.Name), *within(scope, ast.Attribute)]
    found = [node for node in nodes if isinstance(node.ctx, ast.Load) and text(node) == name]
    return sorted(found, key=start_of)


def text(node: ast.AST) -> str:
    return source_of(node).text[slice(*_range(node))]


def atom(node: ast.AST) -> str:
    """Its text, in brackets if a method could not be called on it otherwise."""
    return text(node) if _precedence(node) == _ATOM else f"({text(node)})"


def replace(node: ast.AST, new: str) -> Change:
    """Brackets around the node are added or dropped as the new text needs them."""
    source, (start, end), outer = source_of(node), _range(node), parent(node)
    if not isinstance(node, ast.expr):
        return Change(source, start, end, new)
    ours = _precedence(ast.parse(f"({new})", mode="eval").body)
    is_bracketed = source.text[start - 1 : start] + source.text[end : end + 1] == "()"
    if isinstance(outer, ast.BinOp | ast.UnaryOp | ast.BoolOp | ast.Compare):
        is_right = node is getattr(outer, "right", None)
        needs_brackets = ours < _precedence(outer) + is_right
    else:
        is_owner = isinstance(outer, ast.Attribute | ast.Subscript) and node is outer.value
        needs_brackets, is_bracketed = is_owner and ours < _ATOM, is_bracketed and is_owner
    touches_word = re.search(
        r"\w", source.text[start - 2 : start - 1] + source.text[end + 1 : end + 2]
    )
    if is_bracketed and not (needs_brackets or touches_word or "\n" in new):
        start, end = start - 1, end + 1
    return Change(source, start, end, f"({new})" if needs_brackets and not is_bracketed else new)


def append(node: ast.AST, suffix: str) -> Change:
    """A method call, such as `.detach()`."""
    return replace(node, atom(node) + suffix)


def rename(call: ast.Call, name: str) -> Change:
    end = _range(call.func)[1]
    return Change(source_of(call), end - len(callee(call)), end, name)


def add_argument(call: ast.Call, argument: str) -> Change:
    last = max([*call.args, *call.keywords], key=start_of, default=None)
    at = _range(call)[1] - 1 if last is None else _range(last)[1]
    return Change(source_of(call), at, at, argument if last is None else f", {argument}")


def set_operator(node: ast.BinOp | ast.AugAssign, operator: str) -> Change:
    left, right = operands(node)
    gap = re.compile(r"(?:[\s)\\]|#.*)*([-+*/])")
    found = gap.match(source_of(node).text, _range(left)[1], _range(right)[0])
    if found is None:
        raise UnplacedError
    return Change(source_of(node), *found.span(1), operator)


def insert_before(node: ast.AST, *lines: str) -> Change:
    """Before the statement that holds the node."""
    start, _, indent, newline = _lines_of(statement_of(node))
    return Change(source_of(node), start, start, "".join(indent + x + newline for x in lines))


def insert_after(node: ast.AST, *lines: str) -> Change:
    _, end, indent, newline = _lines_of(statement_of(node))
    return Change(source_of(node), end, end, "".join(newline + indent + x for x in lines))


def delete(statement: ast.stmt) -> Change:
    """Take out a statement with its line. A comment beside it stays."""
    source = source_of(statement)
    line_start, line_end, _, newline = _lines_of(statement)
    start, end = _range(statement)
    comment = source.text.find("#", end, line_end)
    if comment >= 0:
        return Change(source, start, comment, "")
    return Change(source, line_start, min(line_end + len(newline), len(source.text)), "")


def _lines_of(statement: ast.stmt) -> tuple[int, int, str, str]:
    """Where its lines start and end, their indent, and the file's line ending."""
    whole, (start, end) = source_of(statement).text, _range(statement)
    indent, rest = whole[:start].rpartition("\n")[2], whole[end:].partition("\n")[0].rstrip("\r")
    if indent.strip() or rest.strip()[:1] not in ("", "#"):  # It shares a line with another.
        raise UnplacedError
    return start - len(indent), end + len(rest), indent, "\r\n" if "\r\n" in whole else "\n"


def _range(node: ast.AST) -> tuple[int, int]:
    start, end = source_of(node).positions.get_text_range(node, padded=False)
    return start, end


def _precedence(node: ast.AST) -> int:
    return _PRECEDENCE.get(type(getattr(node, "op", node)), _ATOM)
