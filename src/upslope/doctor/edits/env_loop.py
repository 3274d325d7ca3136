"""Edits to the loop that steps the env, and to an env's `reset`."""

import ast
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

from upslope.doctor.analysis.trace import Site
from upslope.doctor.edits.source import (
    Change,
    Edits,
    UnplacedError,
    append,
    around,
    assigned_by,
    calls,
    delete,
    imports_of,
    in_scope,
    insert_after,
    insert_before,
    name_for,
    operands,
    parent,
    reads,
    replace,
    scope_of,
    start_of,
    statement_at,
    text,
    within,
)
from upslope.doctor.syntax import callee


class EnvStep:
    """The statement `observation, reward, terminated, truncated, info = env.step(action)`."""

    def __init__(self, site: Site | None) -> None:
        self.statement = statement = statement_at(site)
        if not (isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Tuple)):
            raise UnplacedError
        [self.call] = calls(statement, "step")
        self.targets = statement.targets[0].elts
        self.observation = text(self.targets[0])
        self.block: list[ast.stmt] = next(
            block
            for block in (getattr(parent(statement), name, []) for name in ("body", "orelse"))
            if statement in block
        )
        self.later = self.block[self.block.index(statement) + 1 :]

    def resets(self) -> list[ast.Assign]:
        """The statements nearby that keep what the env's `reset` returns."""
        return [each for each in in_scope(self.statement, ast.Assign) if calls(each, "reset")]

    def first_reset(self) -> ast.Assign:
        """The one that the first step follows."""
        return [each for each in self.resets() if start_of(each) < start_of(self.statement)][-1]

    def state(self) -> str:
        """The variable that the first observation of an episode goes into."""
        target = self.first_reset().targets[0]
        while isinstance(target, ast.Tuple):
            target = target.elts[0]
        return text(target)

    def named(self, position: int, name: str) -> tuple[str, list[Change]]:
        """The name of one of its results. One that the script throws away is given this `name`."""
        if not text(self.targets[position]).startswith("_"):
            return text(self.targets[position]), []
        if reads(name, scope_of(self.statement)):
            raise UnplacedError
        return name, [replace(self.targets[position], name)]


def advance_state(site: Site | None) -> Edits:
    step = EnvStep(site)
    state = step.state()
    name, naming = step.named(0, f"next_{state.rpartition('.')[2]}")
    if name == state:
        return
    # Before a reset sets the state itself, and before a `break`; after the old state's last use.
    before = [step.statement, *takewhile(lambda each: not calls(each, "reset"), step.later)]
    last = [each for each in before if not isinstance(each, ast.If) or reads(state, each)][-1]
    value = _converted_like(step.first_reset(), state, name)
    yield [*naming, insert_after(last, f"{state} = {value}")]


def _converted_like(reset: ast.Assign, state: str, name: str) -> str:
    """`name`, within the calls that make the state from what `reset` returns."""
    [call] = calls(reset, "reset")
    first: ast.AST = parent(call) if isinstance(parent(call), ast.Subscript) else call
    if first is not reset.value and not isinstance(reset.value, ast.Tuple):
        return text(reset.value).replace(text(first), name)
    block = getattr(parent(reset), "body", [])
    for following in block[block.index(reset) + 1 :][:1] if reset in block else ():
        if isinstance(following, ast.Assign) and text(following.targets[0]) == state:
            [use] = reads(state, following.value)
            start = replace(following.value, "_").start
            whole, change = text(following.value), replace(use, name)
            return whole[: change.start - start] + name + whole[change.end - start :]
    return name


def keep_first_observation(reset_site: Site | None, step_site: Site | None) -> Edits:
    statement, step = statement_at(reset_site), EnvStep(step_site)
    if isinstance(statement, ast.Expr):
        rest = ", _" * (len(step.targets) == 5)
        yield [replace(statement, f"{step.state()}{rest} = {text(statement)}")]


def copy_observations(stores: Iterable[Site | None], step_site: Site | None) -> Edits:
    """Where each is stored. If that is after the step, it is too late, so copy each as it comes."""
    step = EnvStep(step_site)
    for site in list(filter(None, stores))[:1]:
        uses = reads(step.state(), statement := statement_at(site))
        if uses and start_of(statement) < start_of(step.statement):
            yield [append(uses[0], ".copy()")]
    yield [
        insert_after(step.statement, f"{step.observation} = {step.observation}.copy()"),
        *(insert_after(each, f"{step.state()} = {step.state()}.copy()") for each in step.resets()),
    ]


def store_before_advancing(site: Site | None) -> Edits:
    step = EnvStep(site)
    state = step.state()
    users = [each for each in step.later if isinstance(each, ast.Expr) and reads(state, each)]
    moves = [
        each
        for each in step.later
        if isinstance(each, ast.Assign) and text(each.targets[0]) == state
    ]
    if moves and users:
        yield [delete(moves[0]), insert_after(users[-1], text(moves[0]))]
    elif users and step.observation == state:
        results = [text(target) for target in step.targets[1:]]
        if not any(reads(name, users[0]) for name in results):
            yield [delete(users[0]), insert_before(step.statement, text(users[0]))]
        elif not reads(f"next_{state}", scope_of(step.statement)):
            renamed = replace(step.targets[0], f"next_{state}")
            yield [renamed, insert_after(users[-1], f"{state} = next_{state}")]


def clip_action(site: Site | None) -> Edits:
    [call] = calls(statement_at(site), "step")
    action, space = call.args[-1], f"{text(operands(call)[0])}.action_space"
    bounds = f"{space}.low, {space}.high"
    if "numpy" in imports_of(call).values():
        yield [replace(action, f"{name_for('numpy', call)}.clip({text(action)}, {bounds})")]
    else:
        yield [append(action, f".clip({bounds})")]


def end_on_both_flags(site: Site | None) -> Edits:
    """Only the tests that end the episode change. What is stored for the bootstrap must not."""
    step = EnvStep(site)
    if len(step.targets) != 5:
        return
    for used, (missing, name) in (2, (3, "truncated")), (3, (2, "terminated")):
        flag, (other, naming) = text(step.targets[used]), step.named(missing, name)
        loop = around(step.statement, ast.For, ast.While)[0]
        uses = [use for use in reads(flag, loop) if controls_flow(use)]
        copies = [
            each.value
            for each in step.later
            if isinstance(each, ast.Assign) and text(each.value) == flag
        ]
        if not (uses or copies) or reads(other, loop):
            continue
        loops = [
            each for use in uses for each in around(use, ast.While) if use in ast.walk(each.test)
        ]
        starts = [insert_before(loop, f"{other} = False") for loop in loops]
        yield [*naming, *starts, *(replace(use, f"{flag} or {other}") for use in uses + copies)]


def controls_flow(node: ast.AST) -> bool:
    """Whether it is in the test of a `while`, or of an `if` that leaves or resets."""
    for each in around(node, ast.If, ast.IfExp, ast.While):
        if node in ast.walk(each.test):
            leaves = any(isinstance(inner, ast.Break | ast.Return) for inner in ast.walk(each))
            return isinstance(each, ast.While) or leaves or bool(calls(each, "reset"))
    return False


def reset_attributes(sites: Sequence[Site | None], names: Iterable[str]) -> Edits:
    """Give each the value that the constructor does, or a copy where `reset` makes an alias."""
    reset = around(statement_at(sites[0]), ast.FunctionDef)[0]
    [start] = (each for each in within(parent(reset), ast.FunctionDef) if each.name == "__init__")
    arguments = {each.arg for each in within(start.args, ast.arg)} - {"self"}
    own, first = _values_in(reset), _values_in(start)
    copies, lines = [], []
    for name in names:
        aliases = [value for key, value in own.items() if name in (key, text(value))]
        if aliases:
            copies += [append(value, ".copy()") for value in aliases]
        elif name in first:
            value = text(first[name])
            if value in arguments:  # The constructor may have kept it under another name too.
                others = [key for key, each in first.items() if text(each) == value and key != name]
                if not others:
                    raise UnplacedError
                value = others[0]
            lines.append(f"{name} = {value}")
    body = [each for each in reset.body if not _is_preamble(each)]
    yield copies + ([insert_before(body[0], *lines)] if lines else [])
    if lines and len(body) > 1:  # A value may need what `reset` sets first.
        yield [*copies, insert_before(body[-1], *lines)]


def _values_in(method: ast.FunctionDef) -> dict[str, Any]:
    values = dict(pair for each in within(method, ast.Assign) for pair in assigned_by(each))
    for each in within(method, ast.AnnAssign):
        values |= {text(each.target): each.value} if each.value else {}
    return values


def _is_preamble(statement: ast.stmt) -> bool:
    """A docstring, or the call of `super().reset`."""
    is_text = isinstance(getattr(statement, "value", None), ast.Constant)
    return isinstance(statement, ast.Expr) and (is_text or bool(calls(statement, "super")))


def seed_each_worker(site: Site | None) -> Edits:
    """Add the worker's number to the constant seeds in its function."""
    function = around(statement_at(site), ast.FunctionDef)[0]
    holders = around(function, ast.ClassDef)
    names = [each.arg for each in within(function.args, ast.arg)]
    names += [text(each) for holder in holders for each in within(holder, ast.Attribute)]
    number = next(n for n in names if n.rpartition(".")[2] in ("rank", "worker_id", "idx", "wid"))
    seeds = [call for call in calls(function, "seed", "manual_seed") if call.args]
    edit = [
        replace(
            call.args[0],
            number if text(call.args[0]) == "0" else f"{text(call.args[0])} + {number}",
        )
        for call in seeds
        if not reads(number, call)
    ]
    if not any(callee(call) == "manual_seed" for call in seeds):  # A fork shares torch's generator.
        first = next(each for each in function.body if not _is_preamble(each))
        edit.append(insert_before(first, f"{name_for('torch', function)}.manual_seed({number})"))
    yield edit
