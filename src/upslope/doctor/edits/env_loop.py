"""Edits to the loop that steps the env, and to an env's `reset`."""

import ast
from collections.abc import Iterable, Sequence
from itertools import takewhile
from typing import Any

from upslope.doctor.analysis.trace import Site
from upslope.doctor.edits.edit import Doubt, Edit, Edits, Safe, Safety, Unsafe
from upslope.doctor.edits.project import Project
from upslope.doctor.edits.source import (
    Change,
    UnplacedError,
    append,
    around,
    assigned_by,
    atom,
    block_of,
    calls,
    delete,
    end_of,
    first,
    holds,
    imports_of,
    in_scope,
    insert_after,
    insert_before,
    name_for,
    only,
    operands,
    parent,
    reads,
    replace,
    scope_of,
    start_of,
    statement_at,
    statement_of,
    text,
    within,
)
from upslope.doctor.syntax import callee

_EXITS = (ast.Break, ast.Continue, ast.Return)
_PLAIN_MAKERS = ("array", "zeros", "ones", "full", "copy", "list", "set", "dict", "int", "float")


class EnvStep:
    """The statement `observation, reward, terminated, truncated, info = env.step(action)`."""

    def __init__(self, site: Site | None) -> None:
        self.statement = statement = statement_at(site)
        if not (isinstance(statement, ast.Assign) and isinstance(statement.targets[0], ast.Tuple)):
            raise UnplacedError
        self.targets = statement.targets[0].elts
        if len(calls(statement, "step")) != 1 or len(self.targets) < 2:
            raise UnplacedError
        self.observation = text(self.targets[0])
        block = block_of(statement)
        self.later = block[block.index(statement) + 1 :]

    def resets(self) -> list[ast.Assign]:
        """The statements nearby that keep what the env's `reset` returns."""
        return [each for each in in_scope(self.statement, ast.Assign) if calls(each, "reset")]

    def first_reset(self) -> ast.Assign:
        """The one that the first step follows."""
        earlier = [reset for reset in self.resets() if start_of(reset) < start_of(self.statement)]
        return first(earlier[-1:])

    def state(self) -> str:
        """The variable that the first observation of an episode goes into."""
        target = self.first_reset().targets[0]
        while isinstance(target, ast.Tuple):
            target = target.elts[0]
        return text(target)

    def named(self, position: int, name: str) -> tuple[str, list[Change]]:
        """The name of one of its results. One that the script throws away is given this `name`."""
        old = text(self.targets[position])
        if not old.startswith("_"):
            return old, []
        scope = scope_of(self.statement)
        if reads(name, scope) or reads(old, scope):
            raise UnplacedError
        return name, [replace(self.targets[position], name)]


def advance_state(site: Site | None) -> Edits:
    """Add `state = next_state`. That is safe, since the state was measured to be stale."""
    step = EnvStep(site)
    state = step.state()
    name, naming = step.named(0, f"next_{state.rpartition('.')[2]}")
    if name == state:
        return
    # Before a reset sets the state itself, and before a `break`; after the old state's last use.
    before = [step.statement, *takewhile(lambda each: not calls(each, "reset"), step.later)]
    last = [each for each in before if not isinstance(each, ast.If) or reads(state, each)][-1]
    value = name
    if not any(_sets(statement, name) for statement in before[1:]):  # Else it is converted already.
        value = _converted_like(step.first_reset(), state, name)
    change = insert_after(last, f"{state} = {value}")
    yield Edit([*naming, change], Safe(_calls_own_code(value)))


def _calls_own_code(expression: str) -> Doubt:
    def doubt(project: Project) -> str | None:
        for node in ast.walk(ast.parse(f"({expression})")):
            if isinstance(node, ast.Call) and project.functions[callee(node)]:
                return f"It calls `{callee(node)}` once more in every step, which may keep a state."
        return None

    return doubt


def _sets(statement: ast.stmt, name: str) -> bool:
    """Tell whether the statement, or one within it, assigns this variable or attribute."""
    for node in ast.walk(statement):
        is_set = isinstance(getattr(node, "ctx", None), ast.Store)
        if is_set and text(node) == name:
            return True
    return False


def _converted_like(reset: ast.Assign, state: str, name: str) -> str:
    """`name`, within the calls that make the state from what `reset` returns."""
    call = only(calls(reset, "reset"))
    observation: ast.AST = parent(call) if isinstance(parent(call), ast.Subscript) else call
    if observation is not reset.value and not isinstance(reset.value, ast.Tuple):
        return text(reset.value).replace(text(observation), name)
    block = getattr(parent(reset), "body", [])
    for following in block[block.index(reset) + 1 :][:1] if reset in block else ():
        if isinstance(following, ast.Assign) and text(following.targets[0]) == state:
            use = only(reads(state, following.value))
            start = replace(following.value, "_").start
            whole, change = text(following.value), replace(use, name)
            return whole[: change.start - start] + name + whole[change.end - start :]
    return name


def keep_first_observation(reset_site: Site | None, step_site: Site | None) -> Edits:
    """Assign what `reset` returns to the state.

    That is safe if the state needs no conversion, and nothing still reads the episode's last one.
    """
    statement, step = statement_at(reset_site), EnvStep(step_site)
    if not isinstance(statement, ast.Expr):
        return
    state = step.state()
    safety: Safety = Safe()
    if _converted_like(step.first_reset(), state, "_") != "_":
        safety = Unsafe("The observation must be converted as it is after the other `reset`.")
    if loops := around(statement, ast.For, ast.While):
        for use in reads(state, loops[0]):
            if start_of(step.statement) < start_of(statement) < start_of(use):
                safety = Unsafe("A later line may need the episode's last observation.")
    targets = f"{state}, _" if len(step.targets) == 5 else state
    yield Edit([replace(statement, f"{targets} = {text(statement)}")], safety)


def copy_observations(stores: Iterable[Site | None], step_site: Site | None) -> Edits:
    """Copy each where it is stored. If that is after the step, it is too late: copy it as it comes.

    That is safe, since a copy is equal, and only the loop that was measured gets one.
    """
    step = EnvStep(step_site)
    state = step.state()
    for site in list(filter(None, stores))[:1]:
        uses = reads(state, statement := statement_at(site))
        if uses and start_of(statement) < start_of(step.statement):
            yield Edit([append(uses[0], ".copy()")], Safe())
    changes = [insert_after(step.statement, f"{step.observation} = {step.observation}.copy()")]
    for reset in step.resets():
        is_in_the_loop = any(holds(statement, reset) for statement in step.later)
        is_the_states = _sets(reset, state) or reads(state, reset.targets[0])
        if is_the_states and (is_in_the_loop or reset is step.first_reset()):
            changes.append(insert_after(reset, f"{state} = {state}.copy()"))
    yield Edit(changes, Safe())


def store_before_advancing(site: Site | None) -> Edits:
    """Let the statement that stores the state see the old one.

    That is safe if no statement that it now passes has to do with the state, or leaves the loop.
    """
    step = EnvStep(site)
    state = step.state()
    users = [each for each in step.later if isinstance(each, ast.Expr) and reads(state, each)]
    moves = [
        each
        for each in step.later
        if isinstance(each, ast.Assign) and text(each.targets[0]) == state
    ]
    if moves and users:
        changes = [delete(moves[0]), insert_after(users[-1], text(moves[0]))]
        yield Edit(changes, _safety_of_passing(step, moves[0], users[-1]))
    elif users and step.observation == state:
        results = [text(target) for target in step.targets[1:]]
        if not any(reads(name, users[0]) for name in results):
            changes = [delete(users[0]), insert_before(step.statement, text(users[0]))]
            yield Edit(changes, _safety_of_passing(step, step.statement, users[0]))
        elif state.isidentifier() and not reads(f"next_{state}", scope_of(step.statement)):
            renamed = replace(step.targets[0], f"next_{state}")
            changes = [renamed, insert_after(users[-1], f"{state} = next_{state}")]
            yield Edit(changes, _safety_of_passing(step, step.statement, users[-1]))


def _safety_of_passing(step: EnvStep, start: ast.stmt, store: ast.stmt) -> Safety:
    state = step.state()
    stored = [name.id for name in within(store, ast.Name)]
    is_moved_up = start is step.statement and not any(
        reads(text(result), store) for result in step.targets[1:]
    )
    for statement in step.later:
        if not end_of(start) <= start_of(statement) < start_of(store):
            continue
        leaves = any(isinstance(node, _EXITS) for node in ast.walk(statement))
        is_needed = is_moved_up and any(_sets(statement, name) for name in stored)
        if leaves or is_needed or reads(state, statement) or _sets(statement, state):
            return Unsafe(f"A line in between may need the new `{state}`, or may leave the loop.")
    return Safe()


def clip_action(site: Site | None) -> Edits:
    call = only(calls(statement_at(site), "step"))
    action, space = first(call.args[-1:]), f"{text(operands(call)[0])}.action_space"
    bounds = f"{space}.low, {space}.high"
    safety = Unsafe("Evaluation and deployment must clip their actions in the same way.")
    if "numpy" in imports_of(call).values():
        new = f"{name_for('numpy', call)}.clip({text(action)}, {bounds})"
        yield Edit([replace(action, new)], safety)
    else:
        yield Edit([append(action, f".clip({bounds})")], safety)


def end_on_both_flags(site: Site | None) -> Edits:
    """Add the missing flag to the tests that end the episode, and not to what is stored.

    That is safe if those tests only leave the loop or reset. One that also counts a win, say, would
    now count the other ending too.
    """
    step = EnvStep(site)
    if len(step.targets) != 5:
        return
    loop = first(around(step.statement, ast.For, ast.While))
    for used, (missing, name) in (2, (3, "truncated")), (3, (2, "terminated")):
        flag, (other, naming) = text(step.targets[used]), step.named(missing, name)
        uses = [use for use in reads(flag, loop) if controls_flow(use)]
        affected = list(uses)
        changed = list(uses)
        for statement in step.later:
            if isinstance(statement, ast.Assign) and text(statement.value) == flag:
                changed.append(statement.value)
                affected += reads(text(statement.targets[0]), scope_of(statement))
        if not changed or reads(other, loop):
            continue
        changes = [*naming, *(replace(use, f"{flag} or {other}") for use in changed)]
        for use in uses:
            if isinstance(statement_of(use), ast.While):
                changes.append(insert_before(use, f"{other} = False"))
        safety: Safety = Unsafe(f"What else depends on `{flag}` would follow `{other}` too.")
        env_steps = [call for call in calls(loop, "step") if call.args]
        if len(env_steps) == 1 and all(map(_only_ends_the_episode, affected)):
            safety = Safe()
        yield Edit(changes, safety)


def _only_ends_the_episode(flag: ast.expr) -> bool:
    branch = statement_of(flag)
    if isinstance(branch, ast.While):
        return True
    if not isinstance(branch, ast.If):
        return False
    for statement in branch.body + branch.orelse:
        is_a_reset = isinstance(statement, ast.Assign) and calls(statement, "reset")
        if not (is_a_reset or isinstance(statement, ast.Break)):
            return False
    return True


def controls_flow(node: ast.AST) -> bool:
    """Whether it is in the test of a `while`, or of an `if` that leaves or resets."""
    for each in around(node, ast.If, ast.IfExp, ast.While):
        if node in ast.walk(each.test):
            leaves = any(isinstance(inner, ast.Break | ast.Return) for inner in ast.walk(each))
            return isinstance(each, ast.While) or leaves or bool(calls(each, "reset"))
    return False


def reset_attributes(sites: Sequence[Site | None], names: Iterable[str]) -> Edits:
    """Give each the value that the constructor does, or a copy where `reset` makes an alias.

    That is safe if the value is plain, and only the env's own steps use the attribute.
    """
    reset = first(around(statement_at(next(iter(sites), None)), ast.FunctionDef))
    methods = within(parent(reset), ast.FunctionDef)
    constructor = only([method for method in methods if method.name == "__init__"])
    arguments = {argument.arg for argument in within(constructor.args, ast.arg)} - {"self"}
    own, initial = _values_in(reset), _values_in(constructor)
    copies, lines, doubts = [], [], []
    for name in names:
        aliases = [value for key, value in own.items() if name in (key, text(value))]
        if aliases:
            copies += [append(value, ".copy()") for value in aliases]
        elif name in initial:
            value = text(initial[name])
            if value in arguments:  # The constructor may have kept it under another name too.
                others = [key for key in initial if text(initial[key]) == value and key != name]
                if not others:
                    raise UnplacedError
                value = others[0]
            lines.append(f"{name} = {value}")
            doubts.append(_meant_to_last(name, initial[name], parent(reset)))
    body = [statement for statement in reset.body if not _is_preamble(statement)]
    safety = Safe(*doubts)
    if not lines:
        yield Edit(copies, safety)
        return
    yield Edit([*copies, insert_before(first(body), *lines)], safety)
    if len(body) > 1:  # A value may need what `reset` sets first.
        yield Edit([*copies, insert_before(body[-1], *lines)], safety)


def _meant_to_last(name: str, value: ast.expr, env: ast.ClassDef) -> Doubt:
    def doubt(project: Project) -> str | None:
        for call in within(value, ast.Call):
            if callee(call) not in _PLAIN_MAKERS:
                return f"It calls `{callee(call)}` again in every `reset`."
        for use in project.fields[name.rpartition(".")[2]]:
            if text(use.value) == "self" and not holds(env, use):
                continue  # It is another class's own.
            if text(use.value) != "self" or _is_set_from_outside(use, env):
                return f"{project.place(use)} may need `{name}` to last across episodes."
        return None

    return doubt


def _is_set_from_outside(use: ast.Attribute | ast.Subscript, env: ast.ClassDef) -> bool:
    """Tell whether it is assigned in a method that the env itself never calls."""
    method = getattr(scope_of(use), "name", "")
    is_the_envs = method in ("__init__", "reset", "step") or bool(calls(env, method))
    return isinstance(use.ctx, ast.Store) and not is_the_envs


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
    function = first(around(statement_at(site), ast.FunctionDef))
    names = [argument.arg for argument in within(function.args, ast.arg)]
    for holder in around(function, ast.ClassDef):
        names += map(text, within(holder, ast.Attribute))
    numbers = [n for n in names if n.rpartition(".")[2] in ("rank", "worker_id", "idx", "wid")]
    if not numbers:
        return
    number = numbers[0]
    seeds = [call for call in calls(function, "seed", "manual_seed") if call.args]
    changes = []
    for call in seeds:
        if not reads(number, call):
            seed = call.args[0]
            changes.append(
                replace(seed, number if text(seed) == "0" else f"{atom(seed)} + {number}")
            )
    if not any(callee(call) == "manual_seed" for call in seeds):  # A fork shares torch's generator.
        start = first([statement for statement in function.body if not _is_preamble(statement)])
        changes.append(insert_before(start, f"{name_for('torch', function)}.manual_seed({number})"))
    yield Edit(changes, Unsafe("A seed may define the task, or be meant to change between runs."))
