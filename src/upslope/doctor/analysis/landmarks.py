"""Which line looks as if it is behind a fault that was measured, where no recorded call is?

This searches the syntax trees of the user's files. It only places a finding, and never makes one.
A *site* is a file and a line. Each search returns a list of one site, or an empty list.
"""

import ast
import math
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from upslope.doctor.analysis.trace import EnvDescription, Site
from upslope.doctor.syntax import callee, parse_file

_MAX_CALL_DEPTH = 3
"""How far up its callers a function is followed, to find a loop."""


class Landmarks:
    """Finds lines in some files by what they look like."""

    def __init__(self, files: Iterable[str]) -> None:
        self._trees = {file: parse_file(Path(file)) for file in files}

    def nodes(self) -> Iterator[tuple[str, ast.AST]]:
        """Yield every node of every file, after the name of its file."""
        for file, tree in self._trees.items():
            for node in ast.walk(tree):
                yield file, node

    def around(self, site: Site) -> list[ast.AST]:
        """Return the nodes that hold this line, outermost first."""
        file, line = site
        if file not in self._trees:
            return []
        holders = []
        for node in ast.walk(self._trees[file]):
            if getattr(node, "lineno", math.inf) <= line <= getattr(node, "end_lineno", 0):
                holders.append(node)
        return holders

    def env_result(self, env: EnvDescription | None, name: str) -> list[Site]:
        """Find the line at which the env's `reset` or `step`, as `name` says, returns its result.

        That is the method's last `return`. If `reset` ends in a call of another method, as in
        `return self._observe(), {}`, it is the last `return` of that method. If the env's class
        comes from a library, it is the line with the env's id, such as `gym.make("CartPole-v1")`.
        """
        if env is None:
            return []
        if env.file is None:
            return self._naming(env.id)
        methods = _methods_of(self._trees[env.file], env.class_name)
        sites = []
        next_name: str | None = name
        while next_name is not None and next_name in methods:
            method = methods.pop(next_name)  # Removing it keeps a recursion from looping here.
            returns = [node for node in ast.walk(method) if isinstance(node, ast.Return)]
            if not returns:
                break
            sites = [(env.file, returns[-1].lineno)]
            if name != "reset":
                break
            next_name = _first_method_called(returns[-1], methods)
        return sites

    def _naming(self, env_id: str | None) -> list[Site]:
        """Find the first string that is an env's id."""
        if env_id:
            for file, node in self.nodes():
                if isinstance(node, ast.Constant) and node.value == env_id:
                    return [(file, node.lineno)]
        return []

    def schedule(self) -> list[Site]:
        """Find where one of torch's schedulers is built, or a learning rate is set by hand."""
        for file, node in self.nodes():
            match node:
                case ast.Call() if callee(node).endswith("LR"):
                    return [(file, node.lineno)]
                case ast.Subscript(slice=ast.Constant(value="lr"), ctx=ast.Store()):
                    return [(file, node.lineno)]
        return []

    def copying(self) -> list[Site]:
        """Find the line that seems meant to copy one network's weights to another, repeatedly.

        That is a line such as `target.load_state_dict(online.state_dict())`, or the last line of a
        loop over parameters, as in a soft update. It must seem to run inside a loop, which rules
        out the copy that scripts make once at the start.
        """
        sites = []
        for file, node in self.nodes():
            match node:
                case ast.Call(func=ast.Attribute(attr="load_state_dict")):
                    sites.append((file, node.lineno))
                # In a dump, names are quoted, so `parameters'` also finds `named_parameters`.
                case ast.For() if re.search("parameters'|state_dict'", ast.dump(node.iter)):
                    sites.append((file, node.body[-1].lineno))
        for site in reversed(sites):
            if self._repeats(site):
                return [site]
        return []

    def _repeats(self, site: Site, depth: int = 0) -> bool:
        """Tell whether a line seems to be in a loop, or in a function that is called from one.

        A loop over a network's parameters does not count, since it makes only one copy of the
        weights. `depth` is the number of callers that have been followed so far.
        """
        function_names = set()
        for node in self.around(site):
            if isinstance(node, ast.For) and "parameters'" not in ast.dump(node.iter):
                return True
            if isinstance(node, ast.While) and "parameters'" not in ast.dump(node):
                return True
            if isinstance(node, ast.FunctionDef):
                function_names.add(node.name)
        if depth >= _MAX_CALL_DEPTH:
            return False
        for file, node in self.nodes():
            if not isinstance(node, ast.Call) or callee(node) not in function_names:
                continue
            if self._repeats((file, node.lineno), depth + 1):
                return True
        return False


def _methods_of(tree: ast.AST, class_name: str) -> dict[str, ast.FunctionDef]:
    """Return the methods that a class with this name defines, by their names."""
    methods = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ClassDef) and node.name == class_name:
            for member in node.body:
                if isinstance(member, ast.FunctionDef):
                    methods[member.name] = member
    return methods


def _first_method_called(statement: ast.AST, methods: dict[str, ast.FunctionDef]) -> str | None:
    """Return the name of the first of these methods that a statement calls, if it calls any."""
    for node in ast.walk(statement):
        match node:
            case ast.Call(func=ast.Attribute(attr=name)) if name in methods:
                return name
    return None
