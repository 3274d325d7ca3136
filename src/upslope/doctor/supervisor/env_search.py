"""Lists the functions that may be a script's env, and finds the one that `--reward` names.

The source only proposes. `recorder/env_finder.py` decides, by what each function does.
"""

import ast
import re
from collections import Counter
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from upslope.doctor.recorder.settings import Candidate
from upslope.doctor.syntax import callee
from upslope.errors import InputError
from upslope.portable.wording import listed

_MAX_CANDIDATES = 60
_MAX_SUGGESTIONS = 3
_ENV_LIBRARIES = {"gym", "gymnasium", "dm_env", "dm_control", "pettingzoo"}
REWARD = re.compile(r"(?i)^(?!.*(total|episod|sum|cumul|mean|avg|best))(r_?\d?$|.*rew)")
"""Matches a name for one step's reward, and not for a sum of rewards."""
ENDING = re.compile(r"(?i)^d$|done|over|termin|dea(d|th)|died|finish|end$|ended|crash")
_PLAINLY_DONE = re.compile(r"(?i)^_?(is_)?(done|terminated|terminal|game_?over)$")
_TIME_LIMIT = re.compile(r"(?i)trunc|time|limit")
_SCORE = re.compile(r"(?i)^r$|rew|score|fitness|payoff|return")
_COST = re.compile(r"(?i)cost|length|dist(ance)?s?$|penalt|regret|makespan")
_NOT_SCORING = re.compile(r"(?i)discount|normali|advantage|gae|plot|^forward$|^sample")
_HARMLESS_DECORATORS = {"staticmethod", "override"}

Trees = Mapping[Path, ast.Module]
"""The syntax of each file, by its path within the folder. The script comes first."""


class _Function(NamedTuple):
    """A function of the user's."""

    file: Path
    name: str
    """Its name within the file, such as `Game.play`."""
    node: ast.FunctionDef
    is_method: bool

    @property
    def full_name(self) -> str:
        module = self.file.with_suffix("").as_posix().replace("/", ".")
        return f"{module}.{self.name}"

    @property
    def takes_arguments(self) -> bool:
        arguments = self.node.args
        return len(arguments.posonlyargs + arguments.args) > self.is_method


def find_candidates(trees: Trees) -> list[Candidate]:
    """List the functions that take an argument and return a few values, as an env's step does."""
    targets = _targets_by_callee(trees)
    candidates = []
    for function in _functions_in(trees):
        is_plain = _decorators_of(function.node) <= _HARMLESS_DECORATORS
        is_special = function.node.name == "forward" or function.node.name.startswith("__")
        if not function.takes_arguments or not is_plain or is_special:
            continue
        candidate = _as_candidate(function, targets, is_named=False)
        if _returned_tuples(function) or (function.is_method and candidate.reward_at is not None):
            candidates.append(candidate)
    # One whose source speaks of both a reward and an ending leaves no chance to its helpers.
    likely = []
    for candidate in candidates:
        if candidate.reward_at is not None and candidate.done_at is not None:
            likely.append(candidate)
    return (likely or candidates)[:_MAX_CANDIDATES]


def named_candidates(trees: Trees, name: str) -> list[Candidate]:
    """List the functions that a name such as `Game.play` or `rewards.score` may stand for.

    Raises `InputError` if there is none.
    """
    wanted = name.strip().removesuffix("()").replace(".py:", ".").replace(":", ".")
    wanted = wanted.replace("/", ".")
    exact_matches = []
    namesakes = []  # The name may be written as it is called, as in `game.play`.
    for function in _functions_in(trees):
        if f".{function.full_name}".endswith(f".{wanted}"):
            exact_matches.append(function)
        elif function.node.name == wanted.rpartition(".")[2]:
            namesakes.append(function)
    matches = exact_matches or namesakes
    if not matches:
        advice = "Name a function or a method of your own that returns the reward"
        if names := suggest_rewards(trees):
            advice += f", such as {listed(names[:1])}"
        raise InputError(f"--reward: no file in the script's folder defines {name!r}. {advice}.")
    targets = _targets_by_callee(trees)
    return [_as_candidate(match, targets, is_named=True) for match in matches[:_MAX_CANDIDATES]]


def suggest_rewards(trees: Trees) -> list[str]:
    """Name the functions that are likeliest to return the reward, by their names and results'."""
    targets = _targets_by_callee(trees)
    merits: Counter[str] = Counter()
    for function in _functions_in(trees):
        own_name = function.node.name
        if _NOT_SCORING.search(own_name) or _calls_backward(function):
            continue
        result_names = [name for names in targets.get(own_name, []) for name in names]
        merit = 2 * any(REWARD.search(name) for name in [own_name, *result_names])
        for name in own_name, " ".join(result_names):
            merit += any(_SCORE.search(word) or _COST.search(word) for word in name.split())
        if merit and function.takes_arguments:
            merits[function.name] = max(merit, merits[function.name])
    return [name for name, _ in merits.most_common(_MAX_SUGGESTIONS)]


def find_late_ending(trees: Trees) -> tuple[int, int] | None:
    """Find a `step` like `return state, reward, has_eaten, done`, whose third value is no ending.

    Returns the number of its values, and the position of `done`.
    """
    for function in _functions_in(trees):
        if function.node.name != "step":
            continue
        for values in _returned_tuples(function):
            names = [_name_of(value) for value in values.elts]
            position = _position_named(_PLAINLY_DONE, [names])
            if position is not None and position > 2 and REWARD.search(names[1]):
                is_third_a_limit = not names[2] or _TIME_LIMIT.search(names[2])
                return None if is_third_a_limit else (len(names), position)
    return None


def has_usual_env(trees: Trees) -> bool:
    """Tell whether the source has a class with `reset` and `step`, or steps a library's env."""
    targets = _targets_by_callee(trees)
    is_step_unpacked = any(len(names) > 1 for names in targets.get("step", []))
    methods_by_class: dict[str, set[str]] = {}
    for function in _functions_in(trees):
        is_step = function.node.name == "step" and function.takes_arguments
        gives_several = is_step and (is_step_unpacked or _returned_tuples(function))
        if function.node.name == "reset" or gives_several:
            class_name = function.full_name.rpartition(".")[0]
            if function.is_method:
                methods_by_class.setdefault(class_name, set()).add(function.node.name)
    if {"reset", "step"} in methods_by_class.values():
        return "step" in targets or not _discards_a_step(trees)

    imports_library = False
    calls_step = False
    for tree in trees.values():
        for node in ast.walk(tree):
            match node:
                case ast.alias(name=module) | ast.ImportFrom(module=str(module)):
                    imports_library |= module.partition(".")[0] in _ENV_LIBRARIES
                case ast.Call(func=ast.Attribute(attr="step"), args=[_, *_]):
                    calls_step = True
    return imports_library and calls_step


def _discards_a_step(trees: Trees) -> bool:
    """Tell whether some `game.step(action)` is a statement of its own, so that it pays nothing."""
    for tree in trees.values():
        for node in ast.walk(tree):
            match node:
                case ast.Expr(ast.Call(func=ast.Attribute(owner, attr="step"), args=[_, *_])):
                    if re.search(r"(?i)env|game|board", _name_of(owner)):
                        return True
    return False


def _as_candidate(
    function: _Function, targets: Mapping[str, list[list[str]]], is_named: bool
) -> Candidate:
    """Describe a function, with the positions in its result that the source gives telling names."""
    namings = [[_name_of(value) for value in each.elts] for each in _returned_tuples(function)]
    fewest_names = 2 if namings else 1  # One name for a whole tuple says nothing of its parts.
    namings += [each for each in targets.get(function.node.name, []) if len(each) >= fewest_names]
    names = [function.node.name]
    for assigned in targets.get(function.node.name, []):
        names += assigned[:1]
    return Candidate(
        file=function.file.as_posix(),
        line=function.node.lineno,
        name=function.name,
        is_method=function.is_method,
        is_named=is_named,
        reward_at=_position_named(REWARD, namings),
        done_at=_position_named(ENDING, namings),
        is_cost=any(_COST.search(name) for name in names) and not _is_negated(function),
    )


def _is_negated(function: _Function) -> bool:
    """Tell whether a function returns minus something, as in `return -length`."""
    for node in ast.walk(function.node):
        match node:
            case ast.Return(value=ast.UnaryOp(op=ast.USub())):
                return True
    return False


def _position_named(pattern: re.Pattern[str], namings: list[list[str]]) -> int | None:
    for names in namings:
        for position, name in enumerate(names):
            if pattern.search(name):
                return position
    return None


def _functions_in(trees: Trees) -> Iterator[_Function]:
    for file, tree in trees.items():
        yield from _functions_under(tree, file, prefix="")


def _functions_under(parent: ast.AST, file: Path, prefix: str) -> Iterator[_Function]:
    """Yield the functions that are defined at any depth in a node, with the classes around them."""
    for node in ast.iter_child_nodes(parent):
        inner_prefix = prefix
        if isinstance(node, ast.ClassDef):
            inner_prefix = f"{prefix}{node.name}."
        elif isinstance(node, ast.FunctionDef):
            is_static = "staticmethod" in _decorators_of(node)
            is_method = isinstance(parent, ast.ClassDef) and not is_static
            yield _Function(file, prefix + node.name, node, is_method)
        if not isinstance(node, ast.expr):
            yield from _functions_under(node, file, inner_prefix)


def _decorators_of(function: ast.FunctionDef) -> set[str]:
    return {_name_of(decorator) for decorator in function.decorator_list}


def _returned_tuples(function: _Function) -> list[ast.Tuple | ast.List]:
    tuples = []
    for node in ast.walk(function.node):
        match node:
            case ast.Return(value=ast.Tuple(elts=[_, _, *_]) | ast.List(elts=[_, _, *_]) as values):
                tuples.append(values)
    return tuples


def _calls_backward(function: _Function) -> bool:
    for node in ast.walk(function.node):
        if isinstance(node, ast.Call) and callee(node) == "backward":
            return True
    return False


def _targets_by_callee(trees: Trees) -> dict[str, list[list[str]]]:
    """Return the names that each function's results get. `a, b = f(x)` gives `f` `["a", "b"]`."""
    targets: dict[str, list[list[str]]] = {}
    for tree in trees.values():
        for node in ast.walk(tree):
            match node:
                case ast.Assign(targets=[target], value=ast.Call() as call):
                    parts = target.elts if isinstance(target, ast.Tuple | ast.List) else [target]
                    targets.setdefault(callee(call), []).append([_name_of(each) for each in parts])
    return targets


def _name_of(expression: ast.expr) -> str:
    """Return the last name in `done`, `self.done` or `self.is_done()`, or "" for anything else."""
    match expression:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return name
        case ast.Call(func=ast.Name(id="float" | "int" | "bool"), args=[value]):
            return _name_of(value)
        case ast.Call():
            return callee(expression)
    return ""
