"""The user's files that can run together with an edited one, indexed by the names in them."""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from upslope.doctor.edits.source import (
    around,
    calls,
    holds,
    method_on,
    parameters_of,
    parent,
    scope_of,
    source_of,
    statement_of,
    targets_of,
    text,
    tree_of,
)
from upslope.doctor.syntax import callee

_IMPORT = re.compile(rb"^[ \t]*(?:from|import)\b((?:\([^)]*\)|\\\r?\n|.)*)", re.MULTILINE)
_SAME_MODULE = ("to", "cpu", "cuda", "float", "double", "train", "eval", "requires_grad_")
"""The methods that return the module that they are called on."""


class Project:
    """Holds the edited files, the files that import them, and all that those import.

    Another script in the same folder is left out, since its names are its own.
    """

    def __init__(self, folder: Path, edited: Iterable[Path], shown: Callable[[str], str]) -> None:
        self._shown = shown
        imports = _imports_by_file(folder)
        importers: dict[Path, set[Path]] = defaultdict(set)
        for file, imported in imports.items():
            for other in imported:
                importers[other].add(file)
        users = _reachable(set(edited), importers)

        self.unreadable: list[str] = []
        """The files that cannot be parsed."""
        self.trainers: list[str] = []
        """Those of the edited files and their importers that call `backward`."""
        nodes: list[ast.AST] = []
        for file in sorted(_reachable(users, imports)):
            try:
                tree = tree_of(str(file))
            except (SyntaxError, ValueError):
                self.unreadable.append(shown(str(file)))
                continue
            nodes += ast.walk(tree)
            if file in users and calls(tree, "backward"):
                self.trainers.append(shown(str(file)))

        self.variables: dict[str, list[ast.Name]] = defaultdict(list)
        self.fields: dict[str, list[ast.Attribute | ast.Subscript]] = defaultdict(list)
        """Both `config.rate` and `config["rate"]` are under "rate"."""
        self.calls: dict[str, list[ast.Call]] = defaultdict(list)
        self.functions: dict[str, list[ast.FunctionDef]] = defaultdict(list)
        """A constructor is also under the name of its class."""
        for node in nodes:
            self._index(node)

    def _index(self, node: ast.AST) -> None:
        match node:
            case ast.Name(id=name):
                self.variables[name].append(node)
            case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(str(name))):
                self.fields[name].append(node)
            case ast.Call():
                self.calls[callee(node)].append(node)
            case ast.FunctionDef(name=name):
                self.functions[name].append(node)
                if name == "__init__" and isinstance(parent(node), ast.ClassDef):
                    self.functions[parent(node).name].append(node)

    def callers(self, node: ast.AST) -> list[ast.Call]:
        """Find the calls, by name, of the function that holds this node."""
        functions = around(node, ast.FunctionDef)
        if not functions:
            return []
        if functions[0].name in ("forward", "__call__") and around(node, ast.ClassDef):
            return self._calls_of_instances(around(node, ast.ClassDef)[0])
        arguments = functions[0].args
        names = [argument.arg for argument in arguments.args if argument.arg != "self"]
        callers = self.calls[functions[0].name]
        if len(names) > len(arguments.defaults):  # So `optimizer.step()` is not an env's `step`.
            return [call for call in callers if call.args or call.keywords]
        return callers

    def _calls_of_instances(self, kind: ast.ClassDef) -> list[ast.Call]:
        """Find the calls of every name that an instance of the class may be passed on under."""
        found = self.calls["forward"] + [call for call in self.calls["self"] if holds(kind, call)]
        names = [kind.name]
        for name in names:
            for use in [*self.variables[name], *self.fields[name]]:
                call = parent(use)
                is_called = getattr(call, "func", None) is use
                if is_called and name != kind.name and not self.functions[name]:
                    found.append(call)
                elif isinstance(use.ctx, ast.Load):
                    names += [new for new in self._new_names(use) if new not in names]
        return found

    def _new_names(self, use: ast.expr) -> set[str]:
        """Name the variables, parameters, functions and subclasses that this use may hand it to."""
        method = method_on(parent(use) if getattr(parent(use), "func", None) is use else use)
        if method and not (isinstance(method, ast.Call) and callee(method) in _SAME_MODULE):
            return set()
        names = set()
        for call in around(parent(use), ast.Call):
            for function in self.functions[callee(call)]:
                if not holds(call.func, use):
                    names.update(parameters_of(function))
        statement = statement_of(use)
        for target in targets_of(statement):
            names.update(re.findall(r"(\w+)(?![\w.])", text(target)))
        if isinstance(statement, ast.Return):
            names.add(scope_of(statement).name)
        elif isinstance(statement, ast.ClassDef):
            names.add(statement.name)
        return names - {"self"}

    def place(self, node: ast.AST) -> str:
        """Quote the node's line, which the user can find in a notebook too."""
        source = source_of(node)
        line = source.text.split("\n")[getattr(node, "lineno", 1) - 1].strip()
        name = self._shown(str(source.path)).replace(".ipynb.py", ".ipynb")
        return f"`{line:.80}` in {name}"


def _imports_by_file(folder: Path) -> dict[Path, set[Path]]:
    """Take a file to import every module that a word in its import statements could name."""
    files = [file for file in folder.rglob("*.py") if file.is_file()]
    modules: dict[str, set[Path]] = defaultdict(set)
    for file in files:
        if file.stem == "__init__":
            modules[file.parent.name].add(file)
        else:
            modules[file.stem].add(file)
    imports: dict[Path, set[Path]] = defaultdict(set)
    for file in files:
        statements = b" ".join(_IMPORT.findall(file.read_bytes())).decode(errors="replace")
        for word in re.findall(r"\w+", statements):
            imports[file] |= modules[word]
    return imports


def _reachable(starts: set[Path], links: dict[Path, set[Path]]) -> set[Path]:
    reached = set(starts)
    waiting = list(starts)
    while waiting:
        new = links[waiting.pop()] - reached
        reached |= new
        waiting += new
    return reached
