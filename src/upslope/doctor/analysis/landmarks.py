"""Finds lines by what they look like, for a measured fault that no line on the tape is behind."""

import ast
import math
import re
from collections.abc import Iterable
from pathlib import Path

from upslope.doctor.analysis.trace import EnvDescription, Site
from upslope.doctor.syntax import callee, parsed


class Landmarks:
    def __init__(self, files: Iterable[str]) -> None:
        self.trees = {file: parsed(Path(file)) for file in files}

    def around(self, site: Site) -> list[ast.AST]:
        """The nodes that hold this line, outermost first."""
        nodes = ast.walk(self.trees.get(site[0], ast.Pass()))
        return [
            n
            for n in nodes
            if getattr(n, "lineno", math.inf) <= site[1] <= getattr(n, "end_lineno", 0)
        ]

    def env_result(self, env: EnvDescription | None, name: str) -> list[Site]:
        """Where an env, as the recorder describes it, makes what this method returns. If its class
        is a library's, the line that makes it."""
        if env is None:
            return []
        file = env.file
        if file is None:
            nodes = ((file, node) for file, tree in self.trees.items() for node in ast.walk(tree))
            return [
                (file, node.lineno)
                for file, node in nodes
                if isinstance(node, ast.Constant) and node.value and node.value == env.id
            ][:1]
        classes = (node for node in ast.walk(self.trees[file]) if isinstance(node, ast.ClassDef))
        members = [each for node in classes if node.name == env.class_name for each in node.body]
        methods = {each.name: each for each in members if isinstance(each, ast.FunctionDef)}
        found, is_reset = list[Site](), name == "reset"
        while name in methods:
            parts = ast.walk(methods.pop(name))
            for node in [each for each in parts if isinstance(each, ast.Return)][-1:]:
                calls = (each.func for each in ast.walk(node) if isinstance(each, ast.Call))
                names = (getattr(each, "attr", "") for each in calls)
                found, name = (
                    [(file, node.lineno)],
                    next((n for n in names if n in methods and is_reset), ""),
                )
        return found

    def schedule(self) -> list[Site]:
        """Where one of torch's schedulers is built, or a learning rate is set by hand."""
        found = []
        for file, tree in self.trees.items():
            for node in ast.walk(tree):
                match node:
                    case ast.Call() if callee(node).endswith("LR"):
                        found.append((file, node.lineno))
                    case ast.Subscript(slice=ast.Constant(value="lr"), ctx=ast.Store()):
                        found.append((file, node.lineno))
        return found[:1]

    def copying(self) -> list[Site]:
        """The line that seems meant to copy weights from one network to another, again and
        again."""
        found = []
        for file, tree in self.trees.items():
            for node in ast.walk(tree):
                match node:
                    case ast.Call(func=ast.Attribute(attr="load_state_dict")):
                        found.append((file, node.lineno))
                    case ast.For() if re.search("parameters'|state_dict'", ast.dump(node.iter)):
                        found.append((file, node.body[-1].lineno))
        return [site for site in found if self._repeats(site)][-1:]

    def _repeats(self, site: Site, depth: int = 0) -> bool:
        """Whether it seems to be in a loop, or in a function that is called from one."""
        around = self.around(site)
        loops = [each for each in around if isinstance(each, ast.For | ast.While)]
        if any("parameters'" not in ast.dump(getattr(each, "iter", each)) for each in loops):
            return True
        names = {each.name for each in around if isinstance(each, ast.FunctionDef)}
        callers = (
            (file, node.lineno)
            for file, tree in self.trees.items()
            for node in ast.walk(tree)
            if isinstance(node, ast.Call) and callee(node) in names
        )
        return depth < 3 and any(self._repeats(each, depth + 1) for each in callers)
