"""The user's files that can run together with an edited one, indexed by the names in them.

Nothing is imported or run, so all is matched by name alone: two methods called `update` count as
the same. That finds too much rather than too little, which is the safe side for judging an edit.
"""

import ast
import re
from collections import defaultdict
from collections.abc import Callable, Iterable
from pathlib import Path

from upslope.doctor.edits.source import (
    call_to,
    contains,
    enclosing,
    find_calls,
    is_call_of,
    member_taken_from,
    parameters_of,
    parent_of,
    parse_file,
    source_of,
    start_of,
    statement_of,
    targets_of,
    text_of,
)
from upslope.doctor.syntax import callee

_IMPORT = re.compile(rb"^[ \t]*(?:from|import)\b((?:\([^)]*\)|\\\r?\n|.)*)", re.MULTILINE)
"""Captures an import statement after its first word, also where it goes on for several lines."""
_LAST_NAME = re.compile(r"(\w+)(?![\w.])")
"""Captures each name that no dot follows: `actor` and `critic` in `self.actor, self.critic`."""
_METHODS_THAT_RETURN_SELF = (
    "to",
    "cpu",
    "cuda",
    "float",
    "double",
    "train",
    "eval",
    "requires_grad_",
)
"""The methods of a torch module that return the module itself."""
_MAX_QUOTED_CHARACTERS = 80

_Links = defaultdict[Path, set[Path]]
"""For each file, some other files: those that it imports, or those that import it."""


class Project:
    """Holds the edited files, the files that import them, and all that those import.

    Another script in the same folder is left out, since its names are its own. Looking up a name
    that the code does not have gives an empty list.
    """

    def __init__(self, folder: Path, edited: Iterable[Path], shown: Callable[[str], str]) -> None:
        """Read the files in `folder`. `shown` gives the name by which the user knows a path."""
        self._shown = shown
        self.variables: dict[str, list[ast.Name]] = defaultdict(list)
        """Every place where a variable is read or set."""
        self.fields: dict[str, list[ast.Attribute | ast.Subscript]] = defaultdict(list)
        """Every attribute and string key. `config.rate` and `config["rate"]` are under "rate"."""
        self.calls: dict[str, list[ast.Call]] = defaultdict(list)
        """Every call. `env.step(action)` is under "step"."""
        self.functions: dict[str, list[ast.FunctionDef]] = defaultdict(list)
        """Every function and method. A constructor is also under the name of its class."""
        self.unparsed_files: list[str] = []
        """The files that cannot be parsed."""
        self.training_files: list[str] = []
        """Those of the edited files and their importers that call `backward`."""

        imports = _imports_by_file(folder)
        edited_and_importers = _reachable(set(edited), _reversed_links(imports))
        for file in sorted(_reachable(edited_and_importers, imports)):
            try:
                tree = parse_file(file)
            except (SyntaxError, ValueError):
                self.unparsed_files.append(shown(str(file)))
                continue
            for node in ast.walk(tree):
                self._add_to_index(node)
            if file in edited_and_importers and find_calls(tree, "backward"):
                self.training_files.append(shown(str(file)))

    def _add_to_index(self, node: ast.AST) -> None:
        """File the node under its name, if it is a variable, a field, a call or a function."""
        match node:
            case ast.Name(id=name):
                self.variables[name].append(node)
            case ast.Attribute(attr=name) | ast.Subscript(slice=ast.Constant(str(name))):
                self.fields[name].append(node)
            case ast.Call():
                self.calls[callee(node)].append(node)
            case ast.FunctionDef(name=name):
                self.functions[name].append(node)
                parent = parent_of(node)
                if name == "__init__" and isinstance(parent, ast.ClassDef):
                    self.functions[parent.name].append(node)

    def quote(self, node: ast.AST) -> str:
        """Quote the node's line and name its file, as in "`x = 1` in train.py".

        The line's text serves in a notebook too, where its number would not.
        """
        source = source_of(node)
        line_number, _ = start_of(node)
        line = source.text.split("\n")[line_number - 1].strip()
        file_name = self._shown(str(source.path)).replace(".ipynb.py", ".ipynb")
        return f"`{line[:_MAX_QUOTED_CHARACTERS]}` in {file_name}"

    def callers_of(self, node: ast.AST) -> list[ast.Call]:
        """Find the calls that may run the function which contains the node."""
        functions = enclosing(node, ast.FunctionDef)
        if not functions:
            return []
        function = functions[0]
        classes = enclosing(node, ast.ClassDef)
        if classes and function.name in ("forward", "__call__"):
            return self._calls_of_instances(classes[0])

        calls = self.calls[function.name]
        if _needs_an_argument(function):  # So `optimizer.step()` is not taken for an env's `step`.
            return [call for call in calls if call.args or call.keywords]
        return calls

    def _calls_of_instances(self, network_class: ast.ClassDef) -> list[ast.Call]:
        """Find the calls that may run a class's `forward` or `__call__`.

        After `actor = Actor()` and `learn(policy=actor)`, both `actor(x)` and `policy(x)` count.
        """
        calls = list(self.calls["forward"])
        for call in self.calls["self"]:  # `self(x)`
            if contains(network_class, call):
                calls.append(call)

        names = [network_class.name]
        for name in names:  # The list grows as the instance is followed to other names.
            # A call of the class, or of a function that returns an instance, runs no `forward`.
            is_a_factory = name == network_class.name or bool(self.functions[name])
            uses: list[ast.Name | ast.Attribute | ast.Subscript]
            uses = [*self.variables[name], *self.fields[name]]
            for use in uses:
                call_of_use = call_to(use)
                if call_of_use and not is_a_factory:
                    calls.append(call_of_use)
                elif isinstance(use.ctx, ast.Load):
                    new_names = self._names_handed_to(use) - set(names)
                    names += sorted(new_names)
        return calls

    def _names_handed_to(self, use: ast.expr) -> set[str]:
        """Name the variables, parameters, functions and subclasses that get a network from here.

        `use` mentions the network, its class, or a function that returns it.
        """
        member = member_taken_from(call_to(use) or use)
        if member and not is_call_of(member, *_METHODS_THAT_RETURN_SELF):
            return set()  # What is handed on is something else, as with `actor.parameters()`.

        names = set()
        for call in enclosing(parent_of(use), ast.Call):
            is_an_argument = not contains(call.func, use)
            if is_an_argument:  # To be safe, every parameter is taken to get it.
                for function in self.functions[callee(call)]:
                    names.update(parameters_of(function))
        statement = statement_of(use)
        for target in targets_of(statement):
            names.update(_LAST_NAME.findall(text_of(target)))
        functions = enclosing(statement, ast.FunctionDef)
        if isinstance(statement, ast.Return) and functions:
            names.add(functions[0].name)
        elif isinstance(statement, ast.ClassDef):  # `class Subclass(Network):`
            names.add(statement.name)
        return names - {"self"}


def _needs_an_argument(function: ast.FunctionDef) -> bool:
    """Tell whether a function has a positional parameter with no default, besides `self`."""
    parameter_count = 0
    for parameter in function.args.args:
        if parameter.arg != "self":
            parameter_count += 1
    return parameter_count > len(function.args.defaults)


def _imports_by_file(folder: Path) -> _Links:
    """Map each Python file in the folder to the files there that it may import.

    A file is taken to import every module that any word in its import statements could name.
    """
    files = [file for file in folder.rglob("*.py") if file.is_file()]
    files_by_module: dict[str, set[Path]] = defaultdict(set)
    for file in files:
        if file.stem == "__init__":
            files_by_module[file.parent.name].add(file)
        else:
            files_by_module[file.stem].add(file)

    imports: _Links = defaultdict(set)
    for file in files:
        statements = b" ".join(_IMPORT.findall(file.read_bytes())).decode(errors="replace")
        for word in re.findall(r"\w+", statements):
            imports[file] |= files_by_module[word]
    return imports


def _reversed_links(imports: _Links) -> _Links:
    """Turn a map of what each file imports into a map of which files import it."""
    importers: _Links = defaultdict(set)
    for file, imported_files in imports.items():
        for imported_file in imported_files:
            importers[imported_file].add(file)
    return importers


def _reachable(starts: set[Path], links: _Links) -> set[Path]:
    """Return the starting files, and all that any chain of links leads to from them."""
    reached = set(starts)
    waiting = list(starts)
    while waiting:
        newly_reached = links[waiting.pop()] - reached
        reached |= newly_reached
        waiting += newly_reached
    return reached
