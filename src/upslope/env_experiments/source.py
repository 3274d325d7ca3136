"""Places a measured finding in the env's source, by tracing one call of `reset` or `step`."""

from __future__ import annotations

import ast
import functools
import inspect
import linecache
import sys
from contextlib import suppress
from typing import Any, Iterator

from .results import Site
from .snapshot import attributes_of, layers_of
from .subject import Episode, Subject
from .variables import frozen

OBSERVATION, REWARD, ENDING = 0, 1, 2
"""Places in what `step` returns."""
_WRAPPER_METHODS = {OBSERVATION: "observation", REWARD: "reward"}
_MAX_LINES = 20_000
_MAX_PAIRS = 6


class Call:
    """One call of a function of the env's own: the lines that ran, and the calls that each made."""

    def __init__(self, code: Any = None) -> None:
        self.code = code
        self.values: dict[str, Any] = {}
        """Of its local variables and its object's attributes, as it returned."""
        self.lines: list[tuple[int, list[Call]]] = []

    def statements(self) -> list[tuple[ast.stmt, list[Call]]]:
        """In the order in which they ran."""
        found: list[tuple[ast.stmt, list[Call]]] = []
        for line, calls in self.lines:
            for statement in _statements(self.code.co_filename).get(line, ()):
                if not found or found[-1][0] is not statement:
                    found.append((statement, []))
                found[-1][1].extend(calls)
        return found

    @property
    def header(self) -> Site:
        return self.code.co_filename, self.code.co_firstlineno

    def site(self, statement: ast.stmt) -> Site:
        return self.code.co_filename, statement.lineno


def trace(subject: Subject, episode: Episode, time: int) -> list[Call]:
    """Replays an episode to `time`, where 0 is its reset. Returns the outermost calls."""
    stack, lines = [Call()], 0
    stack[0].lines.append((0, []))

    def watch(frame: Any, event: str) -> None:
        nonlocal lines
        if event == "call":
            call = Call(frame.f_code)
            if stack[-1].lines:
                stack[-1].lines[-1][1].append(call)
            stack.append(call)
        elif event == "return":
            values, attributes = stack.pop().values, attributes_of(frame.f_locals.get("self"))
            named = {
                **frame.f_locals,
                **{f".{name}": v for name, v in attributes.items()},
                "self": 0,
            }
            for name, value in named.items() if lines < _MAX_LINES / 20 else ():
                with suppress(TypeError, ValueError):
                    values[name] = frozen(value)
        elif event == "line" and (len(stack) == 2 or (lines := lines + 1) < _MAX_LINES):
            stack[-1].lines.append((frame.f_lineno, []))

    actions = iter(episode.actions)
    subject.play(episode.seed, lambda *_: next(actions), steps=time, watch=(time, watch))
    return stack[0].lines[0][1]


def origin(
    subject: Subject, episode: Episode, time: int, part: int, descend: bool = True
) -> list[Site]:
    """The line that made the observation, the reward or the ending of one step. Unless it is to
    `descend`, that is a line of `step` or `reset` itself."""
    names = "step" if time else "reset", _WRAPPER_METHODS.get(part)
    calls = [call for call in trace(subject, episode, time) if call.code.co_name in names]
    sites = _origin(calls[-1], part) if calls else []
    own = {calls[-1].site(statement) for statement, _ in calls[-1].statements()} if calls else set()
    return [site for site in sites if descend or site in own]


def _origin(call: Call, part: int | None) -> list[Site]:
    """Goes back from a function's `return`, for as long as a value is only passed on."""
    statements = call.statements()
    sites: list[Site] = []
    wanted: str | None = None
    for statement, calls in reversed(statements):
        value = getattr(statement, "value", None)
        if not sites and not isinstance(statement, ast.Return):
            continue
        if sites:
            places = {ast.dump(_loaded(target)): at for target, at in _targets(statement)}
            if wanted not in places:
                continue
            part = part if places[wanted] is None else places[wanted]
        sites.insert(0, call.site(statement))
        if isinstance(value, ast.Tuple) and part is not None and part < len(value.elts):
            value, part = value.elts[part], None
        value = _without_casts(value)
        if isinstance(statement, ast.AugAssign):
            break
        if isinstance(value, ast.Call):
            name = _name(value.func).lstrip(".")
            inner = [each for each in calls if each.code.co_name == name]
            return (_origin(inner[-1], part) if inner else []) + sites
        if not isinstance(value, (ast.Name, ast.Attribute)):
            break
        wanted = ast.dump(_loaded(value))
    return sites or [call.header]


def _targets(statement: ast.AST) -> Iterator[tuple[Any, int | None]]:
    """What it assigns to, each with its place in a tuple."""
    if isinstance(statement, (ast.Assign, ast.AugAssign, ast.AnnAssign)):
        for target in getattr(statement, "targets", None) or [vars(statement)["target"]]:
            yield target, None
            yield from ((each, at) for at, each in enumerate(getattr(target, "elts", ())))


def _loaded(node: Any) -> Any:
    return type(node)(**{**dict(ast.iter_fields(node)), "ctx": ast.Load()})


def _without_casts(value: Any) -> Any:
    """`float(x)`, `np.array(x)`, `x.copy()` and `x.astype(...)` only pass `x` on."""
    while isinstance(value, ast.Call):
        name = _name(value.func).lstrip(".")
        if name in ("copy", "astype", "flatten") and not (name == "copy" and value.args):
            value = getattr(value.func, "value", None)
        elif name in ("float", "bool", "int", "array", "asarray", "float32") and value.args:
            value = value.args[0]
        else:
            break
    return value


def where_the_action_goes(subject: Subject, pairs: list[tuple[Episode, Episode]]) -> list[Site]:
    """The statements of the first step that read a value which differs with the action, the last
    one first. If there are none, then the first that changes the env."""
    traces = [[trace(subject, each, 1) for each in pair] for pair in pairs[:_MAX_PAIRS]]
    differing = {name for one, other in traces for name in _differing(one, other)}
    for call in [each for each in traces[0][0] if each.code.co_name in ("step", "action")][:1]:
        action = call.code.co_varnames[call.code.co_argcount - 1]
        return [*_readers(call, differing | {action})[::-1], *_unread(call)]
    return []


def _unread(call: Call) -> list[Site]:
    """For a function that never reads the action: its first change of the env, and its head."""
    writers = [
        call.site(statement)
        for statement, _ in call.statements()
        if any(isinstance(target, ast.Attribute) for target, _ in _targets(statement))
    ]
    return [*writers[:1], call.header]


def _differing(one: list[Call], other: list[Call]) -> Iterator[str]:
    for a, b in zip(one, other):
        yield from (name for name, value in a.values.items() if b.values.get(name) != value)
        yield from _differing(*([c for _, calls in each.lines for c in calls] for each in (a, b)))


def _readers(call: Call, names: set[str]) -> list[Site]:
    sites = []
    for statement, calls in call.statements():
        head = getattr(statement, "test", None) or getattr(statement, "iter", statement)
        if names & set(map(_name, ast.walk(head))) and not isinstance(statement, ast.Return):
            sites.append(call.site(statement))
            for inner in calls:
                is_given = names & set(inner.code.co_varnames[: inner.code.co_argcount])
                sites += _readers(inner, names) or _unread(inner)[:1] * bool(is_given)
            stored = {_name(target) for target, _ in _targets(statement)}
            if not names & set(map(_name, ast.walk(getattr(statement, "value", None) or head))):
                names = names - stored  # The action is written over.
    return sites


def _name(node: Any) -> str:
    """`x` for a variable, `.x` for an attribute, and else nothing."""
    return f".{node.attr}" if isinstance(node, ast.Attribute) else getattr(node, "id", "")


def mentions(call: Call, name: str) -> list[Site]:
    """The simple statements of a call, but for its `return`, that name an attribute or a key."""
    return [
        call.site(statement)
        for statement, _ in call.statements()
        if not hasattr(statement, "body") and not isinstance(statement, ast.Return)
        if any(name in map(vars(node).get, ("attr", "id", "value")) for node in ast.walk(statement))
    ]


def declaration(subject: Subject, attribute: str) -> list[Site]:
    """Where the env's own classes set an attribute, such as `action_space`."""
    for kind in (kind for layer in layers_of(subject.env) for kind in type(layer).__mro__):
        members = (getattr(each, "fget", each) for each in vars(kind).values())
        functions = [inspect.unwrap(each) for each in members if inspect.isfunction(each)]
        module = getattr(sys.modules.get(kind.__module__), "__file__", None)
        file = functions[0].__code__.co_filename if functions else module
        if not file or not subject.snapshot.own.has_class(kind):
            continue
        for node in ast.walk(_parsed(file)):
            if isinstance(node, ast.ClassDef) and node.name == kind.__name__:
                for each in ast.walk(node):
                    if isinstance(each, ast.FunctionDef) and each.name == attribute:  # A property.
                        return [(file, each.body[-1].lineno)]
                    if any(_name(target).lstrip(".") == attribute for target, _ in _targets(each)):
                        return [(file, vars(each)["lineno"])]
    return []


@functools.lru_cache(maxsize=None)
def _parsed(file: str) -> ast.Module:
    try:
        return ast.parse("".join(linecache.getlines(file)))
    except (SyntaxError, ValueError):
        return ast.parse("")


@functools.lru_cache(maxsize=None)
def _statements(file: str) -> dict[int, list[ast.stmt]]:
    """By line. A compound statement has only the lines of its head."""
    by_line: dict[int, list[ast.stmt]] = {}
    nodes = [node for node in ast.walk(_parsed(file)) if isinstance(node, ast.stmt)]
    for node in sorted(nodes, key=lambda node: (node.lineno, node.col_offset)):
        body = getattr(node, "body", None)
        last = max(body[0].lineno - 1, node.lineno) if body else node.end_lineno or node.lineno
        for line in range(node.lineno, last + 1):
            by_line.setdefault(line, []).append(node)
    return by_line
