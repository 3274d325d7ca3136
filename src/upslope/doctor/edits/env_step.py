"""Reads the statement in which a script steps its env, and the resets and tests around it."""

import ast
from typing import NamedTuple

from upslope.doctor.analysis.trace import Site
from upslope.doctor.edits.changes import Change, replace
from upslope.doctor.edits.recorded import statement_at
from upslope.doctor.edits.source import (
    UnplacedError,
    contains,
    enclosing,
    find_all,
    find_calls,
    find_in_scope,
    reads_any,
    scope_of,
    starts_before,
    statements_after,
    text_of,
    texts_of,
)

# The positions of the results of `env.step`. The old API has one flag, `done`, in place of two.
OBSERVATION = 0
REWARD = 1
TERMINATED = 2
TRUNCATED = 3
_RESULT_COUNT_WITH_TWO_FLAGS = 5


class NamedResult(NamedTuple):
    """The name under which one result of `env.step` can be read."""

    name: str
    changes: list[Change]
    """What gives it that name. It is empty if the script has named the result itself."""


class StepStatement:
    """The statement `observation, reward, terminated, truncated, info = env.step(action)`.

    Raises `UnplacedError` unless the statement at the site unpacks one call of `step`.
    """

    def __init__(self, site: Site | None) -> None:
        statement = statement_at(site)
        if not isinstance(statement, ast.Assign) or len(find_calls(statement, "step")) != 1:
            raise UnplacedError
        target = statement.targets[0]
        if not isinstance(target, ast.Tuple) or len(target.elts) < 2:
            raise UnplacedError
        self.statement = statement
        self.results = target.elts
        """The variables that the step's results go into."""
        self.result_names = texts_of(self.results)
        self.has_two_flags = len(self.results) == _RESULT_COUNT_WITH_TWO_FLAGS
        self.later_statements = statements_after(statement)
        """What follows the step in its block, which is usually the rest of the loop."""

    def resets(self) -> list[ast.Assign]:
        """List the statements in the step's function that keep what a `reset` returns."""
        resets = []
        for assignment in find_in_scope(self.statement, ast.Assign):
            if find_calls(assignment, "reset"):
                resets.append(assignment)
        return resets

    def first_reset(self) -> ast.Assign:
        """Return the reset that starts the first episode, which is the last one above the step."""
        for reset in reversed(self.resets()):
            if starts_before(reset, self.statement):
                return reset
        raise UnplacedError

    def state_name(self) -> str:
        """Name the variable that gets an episode's first observation, and that the policy reads."""
        target = self.first_reset().targets[0]
        while isinstance(target, ast.Tuple):  # `state, info = env.reset()`
            target = target.elts[0]
        return text_of(target)

    def name_result(self, position: int, new_name: str) -> NamedResult:
        """Return the name of one result. One that the script throws away as `_` gets `new_name`.

        Raises `UnplacedError` if that renaming could change what another line reads.
        """
        old_name = self.result_names[position]
        if not old_name.startswith("_"):
            return NamedResult(old_name, [])
        if reads_any([new_name, old_name], scope_of(self.statement)):
            raise UnplacedError
        return NamedResult(new_name, [replace(self.results[position], new_name)])


def decides_episode_end(node: ast.AST) -> bool:
    """Tell whether the node is in the test of a `while`, or of an `if` that leaves or resets."""
    for outer in enclosing(node, ast.AST):
        if not isinstance(outer, ast.If | ast.IfExp | ast.While) or not contains(outer.test, node):
            continue
        if isinstance(outer, ast.While):
            return True
        return bool(find_all(outer, ast.Break, ast.Return) or find_calls(outer, "reset"))
    return False
