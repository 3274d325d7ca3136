"""Finds the loops that are a script's env themselves: they act, work out a reward, and store it.

A *store* is a statement such as `memory.add(state, action, reward, next_state, done)` or
`rewards.append(reward)`. `recorder/loop_env.py` takes each store for one step of an env.
"""

import ast
import re
import zlib
from collections.abc import Iterator
from pathlib import Path

from upslope.doctor.recorder.settings import ActingLoop, Position, Store
from upslope.doctor.supervisor.env_search import ENDING, REWARD, Trees
from upslope.doctor.syntax import callee

_MAX_LOOPS = 10
_ACTION = re.compile(
    r"(?i)^(?!.*(prob|logp|mask|valid|legal|space))(a_?[\dt]?|act|move|.*action.*)$"
)
_NEXT_STATE = re.compile(r"(?i)(next|new).*(state|obs|board)|^(s|state|obs)(_|_?2|_prime|_next)$")
_OF_AN_AGENT = re.compile(r"(?i)\bnn\.|optim|backward|no_grad|argmax|\.sample\(|multinomial")
_ONLY_REPORTS = re.compile(r"(?i)print|log|write|format|scalar|plot|render|debug|info")

_Loop = ast.For | ast.While
_Block = list[ast.stmt]


def find_acting_loops(trees: Trees) -> list[ActingLoop]:
    """List the loops that choose an action, and that work out and store a reward."""
    loops = []
    for file, tree in trees.items():
        for node in ast.walk(tree):
            if isinstance(node, _Loop) and (loop := _read_loop(file, node, trees)):
                loops.append(loop)
    return loops[:_MAX_LOOPS]


def _read_loop(file: Path, loop: _Loop, trees: Trees) -> ActingLoop | None:
    assigned = _assigned_names(loop.body)
    if not any(_ACTION.search(name) for name in assigned):
        return None
    # A bare reward may be kept only for a plot, so whole transitions come first.
    statements = _storing_statements(loop.body, assigned, needs_action=True)
    statements = statements or _storing_statements(loop.body, assigned, needs_action=False)
    if not statements:
        return None

    stores = [_read_store(statement, loop) for statement in statements]
    knows_endings = all(store.ending for store in stores)
    return ActingLoop(
        file=file.as_posix(),
        position=_position_of(loop),
        stores=stores,
        plays_one_episode=not knows_endings or _may_end_early(loop),
        choice=_statement_that_chooses(loop, statements, stores[0].action),
        env_checksum=_checksum_of_env(loop, {store.reward for store in stores}, trees),
    )


def _position_of(statement: ast.stmt) -> Position:
    return [statement.lineno, statement.col_offset]


def _checksum_of_env(loop: _Loop, rewards: set[str], trees: Trees) -> int:
    """Checksum the statements that set the reward, and all that the loop calls but the agent.

    `compare` needs this to tell whether two versions of a script are paid alike.
    """
    parts = []
    for statement in _statements_in(loop.body):
        if rewards & _assigned_names([statement]):
            part = statement.test if isinstance(statement, ast.If) else statement
            parts.append(ast.unparse(part))
    called = {callee(node) for node in ast.walk(loop) if isinstance(node, ast.Call)}
    for tree in trees.values():
        for definition in tree.body:
            if not isinstance(definition, ast.ClassDef | ast.FunctionDef):
                continue
            functions = [node for node in ast.walk(definition) if isinstance(node, ast.FunctionDef)]
            is_called = any(function.name in called for function in functions)
            if is_called and not _OF_AN_AGENT.search(ast.unparse(definition)):
                parts.append(ast.unparse(definition))
    return zlib.crc32("\n".join(parts).encode())


def _storing_statements(block: _Block, assigned: set[str], needs_action: bool) -> _Block:
    """Return the statements that store a reward, but none that would store one a second time."""
    statements: _Block = []
    for statement in block:
        names = [name for name in _names_in(_stored_values(statement)) if name in assigned]
        has_reward = any(REWARD.search(name) for name in names)
        has_action = any(_ACTION.search(name) for name in names)
        if has_reward and (has_action if needs_action else _only_appends(statement)):
            return [*statements, statement]
        for inner_block in _blocks_in(statement):
            statements += _storing_statements(inner_block, assigned, needs_action)
    return statements


def _read_store(statement: ast.stmt, loop: _Loop) -> Store:
    """Say where a store's reward is, and how to read the other parts of its step."""
    values = _stored_values(statement)
    stored = _names_in(values)
    assigned = _assigned_names(loop.body)
    earlier = _names_assigned_before(statement, loop)
    actions = [name for name in [*stored, *earlier] if _ACTION.search(name) and name in assigned]
    next_states = [name for name in stored if _NEXT_STATE.search(name)]
    return Store(
        position=_position_of(statement),
        reward=next(name for name in stored if REWARD.search(name) and name in assigned),
        action=actions[0] if actions else None,
        observation=next_states[0] if next_states else None,
        ending=_ending_at(values, earlier, loop),
    )


def _ending_at(stored: list[ast.expr], earlier: list[str], loop: _Loop) -> str | None:
    """Return an expression that says at a store whether the episode is over, if there is one."""
    for value in stored:
        is_constant = isinstance(value, ast.Constant) and isinstance(value.value, bool)
        if is_constant or _asks_for_ending(value):
            return ast.unparse(value)
    for name in earlier:
        if ENDING.search(name):
            return name
    if isinstance(loop, ast.While):
        match loop.test:
            case ast.UnaryOp(op=ast.Not(), operand=ast.Attribute() | ast.Call() as value):
                if _asks_for_ending(value):
                    return ast.unparse(value)
    return None


def _asks_for_ending(value: ast.expr) -> bool:
    """Tell whether an expression is like `done`, `game.over` or `game.is_over()`."""
    match value:
        case ast.Name(id=name) | ast.Attribute(attr=name):
            return bool(ENDING.search(name)) and not name.lower().startswith("not")
        case ast.Call(func=function, args=[], keywords=[]):
            return _asks_for_ending(function)
    return False


def _may_end_early(loop: _Loop) -> bool:
    """Tell whether a loop may stop with its episode, unlike one that fills a rollout."""
    if isinstance(loop, ast.While) and ENDING.search(ast.unparse(loop.test)):
        return True
    for statement in _statements_in(loop.body):
        if isinstance(statement, ast.Break | ast.Return):
            return True
    return False


def _statement_that_chooses(loop: _Loop, stores: _Block, action: str | None) -> Position | None:
    """Find the statement after which the action is settled, and not yet played."""
    position = None
    is_played = False
    for statement in loop.body:
        if action in _assigned_names([statement]):
            position = _position_of(statement)
            is_played = False
        elif statement not in stores and not _only_appends(statement):
            is_played |= action in _names_in([statement])
    return position if is_played else None


def _stored_values(statement: ast.stmt) -> list[ast.expr]:
    """List what a statement hands to a call or puts at an index, with tuples and dicts unpacked."""
    match statement:
        case ast.Expr(value=ast.Call() as call) | ast.Assign(value=ast.Call() as call):
            return [] if _ONLY_REPORTS.search(callee(call)) else _unpacked(call)
        case ast.Assign(targets=[ast.Subscript()], value=value):
            return _unpacked(value)
    return []


def _unpacked(value: ast.expr) -> list[ast.expr]:
    match value:
        case ast.Tuple(elts=parts) | ast.List(elts=parts) | ast.Dict(values=parts):
            pass
        case ast.Call() if value.args or value.keywords:
            parts = [*value.args, *[keyword.value for keyword in value.keywords]]
        case _:
            return [value]
    unpacked = []
    for part in parts:
        unpacked += _unpacked(part)
    return unpacked


def _only_appends(statement: ast.stmt) -> bool:
    match statement:
        case ast.Expr(value=ast.Call(func=ast.Attribute(attr="append"))):
            return True
        case ast.Assign(targets=[ast.Subscript()]):
            return True
    return False


def _names_in(nodes: list[ast.expr] | _Block) -> list[str]:
    names = []
    for node in nodes:
        for part in ast.walk(node):
            if isinstance(part, ast.Name):
                names.append(part.id)
    return names


def _assigned_names(block: _Block) -> set[str]:
    names: set[str] = set()
    for statement in _statements_in(block):
        names.update(_targets_of(statement))
    return names


def _names_assigned_before(store: ast.stmt, loop: _Loop) -> list[str]:
    """List the names that a loop assigns above a store, the nearest first."""
    names: list[str] = []
    for statement in _statements_in(loop.body):
        if statement.lineno < store.lineno:
            names = _targets_of(statement) + names
    return names


def _targets_of(statement: ast.stmt) -> list[str]:
    match statement:
        case ast.Assign(targets=[ast.Tuple(elts=targets)]) | ast.Assign(targets=targets):
            return [target.id for target in targets if isinstance(target, ast.Name)]
        case ast.AugAssign(target=ast.Name(id=name)) | ast.AnnAssign(target=ast.Name(id=name)):
            return [name]
    return []


def _statements_in(block: _Block) -> Iterator[ast.stmt]:
    """Yield a block's statements at any depth, except those of inner loops and functions."""
    for statement in block:
        yield statement
        for inner_block in _blocks_in(statement):
            yield from _statements_in(inner_block)


def _blocks_in(statement: ast.stmt) -> list[_Block]:
    if isinstance(statement, ast.If):
        return [statement.body, statement.orelse]
    if isinstance(statement, ast.With | ast.Try):
        return [statement.body]
    return []
