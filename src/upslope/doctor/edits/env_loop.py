"""Edits to the loop in which a script steps its env.

The *state* is the variable from which the policy acts: the one that gets what `env.reset` returns.
A *site* is a file and a line, here that of the call of `env.step` unless its name says otherwise.
Each public function yields alternative edits, the likeliest first.
"""

import ast
from collections.abc import Iterable

from upslope.doctor.analysis.trace import Site
from upslope.doctor.edits.changes import (
    append_method,
    changed_text,
    delete,
    insert_after,
    insert_before,
    replace,
)
from upslope.doctor.edits.edit import Doubt, Edit, Edits, Safe, Safety, Unsafe
from upslope.doctor.edits.env_step import (
    OBSERVATION,
    REWARD,
    TERMINATED,
    TRUNCATED,
    NamedResult,
    StepStatement,
    decides_episode_end,
)
from upslope.doctor.edits.project import Project
from upslope.doctor.edits.recorded import known_sites, statement_at
from upslope.doctor.edits.source import (
    any_contains,
    assigned_name,
    enclosing_loops,
    end_of,
    find_all,
    find_calls,
    find_env_steps,
    find_reads,
    imports_of,
    last_part,
    name_of_module,
    operands_of,
    parent_of,
    reads_any,
    scope_of,
    start_of,
    starts_before,
    statement_of,
    statements_after,
    text_of,
    the_first,
    the_last,
    the_only,
)
from upslope.doctor.syntax import callee


def advance_state(site: Site | None) -> Edits:
    """Move the state on after each step, where the script keeps acting from the first one.

        Before: next_state, reward, done, info = env.step(action)
        After:  next_state, reward, done, info = env.step(action)
                state = next_state

    The state was measured to be stale, so it is safe unless converting the observation calls the
    user's own code.
    """
    step = StepStatement(site)
    state = step.state_name()
    observation = step.name_result(OBSERVATION, f"next_{last_part(state)}")
    if observation.name == state:
        return

    # The new line goes as late as it can, so that the old state is no longer needed. But it stays
    # above a reset, which sets the state itself. It also stays above any `if`s at the end that do
    # not read the state, since they may leave the loop.
    predecessor: ast.stmt = step.statement
    is_converted_already = False
    for statement in step.later_statements:
        if find_calls(statement, "reset"):
            break
        if not isinstance(statement, ast.If) or find_reads(state, statement):
            predecessor = statement
        if _assigns(statement, observation.name):
            is_converted_already = True

    new_state = observation.name
    if not is_converted_already:
        new_state = _convert_as_after_reset(step, observation.name)
    change = insert_after(predecessor, f"{state} = {new_state}")
    yield Edit([*observation.changes, change], Safe(_doubt_calls_of_user_code(new_state)))


def _doubt_calls_of_user_code(expression: str) -> Doubt:
    """Make a check for whether new code calls one of the user's functions, such as a filter."""

    def doubt(project: Project) -> str | None:
        for node in ast.walk(ast.parse(f"({expression})")):
            if isinstance(node, ast.Call) and project.functions[callee(node)]:
                return f"It calls `{callee(node)}` once more in every step, which may keep a state."
        return None

    return doubt


def _assigns(statement: ast.stmt, name: str) -> bool:
    """Tell whether the statement, or one within it, assigns this variable or attribute."""
    for node in ast.walk(statement):
        is_assigned = isinstance(getattr(node, "ctx", None), ast.Store)
        if is_assigned and text_of(node) == name:
            return True
    return False


def _convert_as_after_reset(step: StepStatement, observation: str) -> str:
    """Spell the code that makes a state of the named observation, as is done after the first reset.

    After `state = encode(env.reset()[0])`, that is `encode(observation)`. If the script converts
    nothing, it is the name alone.
    """
    reset = step.first_reset()
    first_observation: ast.AST = the_only(find_calls(reset, "reset"))
    if isinstance(parent_of(first_observation), ast.Subscript):  # `env.reset()[0]`
        first_observation = parent_of(first_observation)
    is_inside_other_code = first_observation is not reset.value
    if is_inside_other_code and not isinstance(reset.value, ast.Tuple):
        return text_of(reset.value).replace(text_of(first_observation), observation)

    # The conversion may also be the next line, as in `state = encode(state)`.
    state = step.state_name()
    is_in_a_body = reset in getattr(parent_of(reset), "body", [])
    following = statements_after(reset)
    if is_in_a_body and following:
        conversion = following[0]
        if isinstance(conversion, ast.Assign) and assigned_name(conversion) == state:
            raw_state = the_only(find_reads(state, conversion.value))
            return changed_text(conversion.value, replace(raw_state, observation))
    return observation


def keep_first_observation(reset_site: Site | None, step_site: Site | None) -> Edits:
    """Assign what a `reset` returns to the state, where the script throws it away.

        Before: env.reset()
        After:  state, _ = env.reset()

    It is safe if the state needs no conversion, and nothing still reads the episode's last one.
    """
    reset = statement_at(reset_site)
    step = StepStatement(step_site)
    if not isinstance(reset, ast.Expr):
        return
    state = step.state_name()

    safety: Safety = Safe()
    placeholder = "_"
    needs_conversion = _convert_as_after_reset(step, placeholder) != placeholder
    if needs_conversion:
        safety = Unsafe("The observation must be converted as it is after the other `reset`.")
    if loops := enclosing_loops(reset):
        for use in find_reads(state, loops[0]):
            if start_of(step.statement) < start_of(reset) < start_of(use):
                safety = Unsafe("A later line may need the episode's last observation.")

    # An env whose `step` returns both `terminated` and `truncated` returns an info from `reset`.
    targets = f"{state}, _" if step.has_two_flags else state
    yield Edit([replace(reset, f"{targets} = {text_of(reset)}")], safety)


def copy_observations(stores: Iterable[Site | None], step_site: Site | None) -> Edits:
    """Copy the observations of an env that changes one array in place.

        Before: states.append(state)
        After:  states.append(state.copy())

    That is done at the first of the lines `stores`, unless it comes after the step, which is too
    late. The other offer is to copy each observation as it leaves the env. Both are safe, since a
    copy is equal, and only the loop that was measured gets one.
    """
    step = StepStatement(step_site)
    state = step.state_name()
    if store_sites := known_sites(stores):
        store = statement_at(store_sites[0])
        uses = find_reads(state, store)
        if uses and starts_before(store, step.statement):
            yield Edit([append_method(uses[0], ".copy()")], Safe())

    observation = step.result_names[OBSERVATION]
    changes = [insert_after(step.statement, f"{observation} = {observation}.copy()")]
    for reset in step.resets():
        # `state[i] = env.reset()` sets a part of the state, and in the tree it reads `state`.
        sets_the_state = _assigns(reset, state) or find_reads(state, reset.targets[0])
        is_for_this_loop = any_contains(step.later_statements, reset) or reset is step.first_reset()
        if sets_the_state and is_for_this_loop:
            changes.append(insert_after(reset, f"{state} = {state}.copy()"))
    yield Edit(changes, Safe())


def store_before_advancing(site: Site | None) -> Edits:
    """Store the state that the action was chosen in, where the script stores the next one.

        Before: state = next_state
                memory.append((state, action, reward))
        After:  memory.append((state, action, reward))
                state = next_state

    It is safe if no statement that the moved line passes uses the state, or leaves the loop.
    """
    step = StepStatement(site)
    state = step.state_name()
    stores = []  # Statements such as `memory.append(state)`.
    advances = []  # Statements such as `state = next_state`.
    for statement in step.later_statements:
        if isinstance(statement, ast.Expr) and find_reads(state, statement):
            stores.append(statement)
        elif assigned_name(statement) == state:
            advances.append(statement)
    if not stores:
        return

    if advances:
        changes = [delete(advances[0]), insert_after(stores[-1], text_of(advances[0]))]
        yield Edit(changes, _safety_of_reordering(step, advances[0], stores[-1]))
        return
    if step.result_names[OBSERVATION] != state:
        return

    # The step itself overwrites the state. So the store moves above it, or else the step's
    # observation gets a variable of its own.
    next_state = f"next_{state}"
    if not _reads_other_results(step, stores[0]):
        changes = [delete(stores[0]), insert_before(step.statement, text_of(stores[0]))]
        yield Edit(changes, _safety_of_reordering(step, step.statement, stores[0]))
    elif state.isidentifier() and not find_reads(next_state, scope_of(step.statement)):
        renaming = replace(step.results[OBSERVATION], next_state)
        changes = [renaming, insert_after(stores[-1], f"{state} = {next_state}")]
        yield Edit(changes, _safety_of_reordering(step, step.statement, stores[-1]))


def _reads_other_results(step: StepStatement, statement: ast.stmt) -> bool:
    """Tell whether the statement reads a result of the step other than its observation."""
    names_after_observation = step.result_names[REWARD:]
    return reads_any(names_after_observation, statement)


def _safety_of_reordering(step: StepStatement, advance: ast.stmt, store: ast.stmt) -> Safety:
    """Judge by the lines between them whether `store` may run before `advance` sets the state."""
    state = step.state_name()
    names_to_keep = [state]
    is_store_moved_up = advance is step.statement and not _reads_other_results(step, store)
    if is_store_moved_up:  # It must not pass a line that makes something which it stores.
        for variable in find_all(store, ast.Name):
            names_to_keep.append(variable.id)

    for statement in step.later_statements:
        is_between = end_of(advance) <= start_of(statement) < start_of(store)
        if not is_between:
            continue
        may_leave = find_all(statement, ast.Break, ast.Continue, ast.Return)
        assigns_a_kept_name = any(_assigns(statement, name) for name in names_to_keep)
        if may_leave or assigns_a_kept_name or find_reads(state, statement):
            return Unsafe(f"A line in between may need the new `{state}`, or may leave the loop.")
    return Safe()


def clip_action(site: Site | None) -> Edits:
    """Clip the action to the env's bounds, as it goes into the step.

    Before: env.step(action)
    After:  env.step(np.clip(action, env.action_space.low, env.action_space.high))
    """
    call = the_only(find_calls(statement_at(site), "step"))
    action = the_last(call.args)
    env = text_of(operands_of(call)[0])
    bounds = f"{env}.action_space.low, {env}.action_space.high"
    if "numpy" in imports_of(call).values():
        numpy = name_of_module("numpy", call)
        change = replace(action, f"{numpy}.clip({text_of(action)}, {bounds})")
    else:
        change = append_method(action, f".clip({bounds})")
    safety = Unsafe("Evaluation and deployment must clip their actions in the same way.")
    yield Edit([change], safety)


def end_on_both_flags(site: Site | None) -> Edits:
    """End the episode on `terminated` and on `truncated`, where the script reads only one of them.

        Before: if terminated:
        After:  if terminated or truncated:

    A flag that is stored directly stays as it is. The edit is safe if the changed tests only leave
    the loop or reset. One that also counts a win, say, would count the other ending too.
    """
    step = StepStatement(site)
    if not step.has_two_flags:
        return
    loop = the_first(enclosing_loops(step.statement))
    truncated = step.name_result(TRUNCATED, "truncated")
    yield from _add_flag(step, loop, step.result_names[TERMINATED], truncated)
    terminated = step.name_result(TERMINATED, "terminated")
    yield from _add_flag(step, loop, step.result_names[TRUNCATED], terminated)


def _add_flag(step: StepStatement, loop: ast.stmt, flag: str, missing: NamedResult) -> Edits:
    """Write `flag or missing` where `flag` ends the episode, unless the loop reads `missing`."""
    tests = []
    for use in find_reads(flag, loop):
        if decides_episode_end(use):
            tests.append(use)
    # After `done = flag`, it is that line which gets the `or`, and each use of `done` is affected.
    uses_to_extend = list(tests)
    affected_uses = list(tests)
    for statement in step.later_statements:
        if isinstance(statement, ast.Assign) and text_of(statement.value) == flag:
            alias = text_of(statement.targets[0])
            uses_to_extend.append(statement.value)
            affected_uses += find_reads(alias, scope_of(statement))
    if not uses_to_extend or find_reads(missing.name, loop):
        return

    changes = list(missing.changes)  # These name the missing flag, if the script has it as `_`.
    for use in uses_to_extend:
        changes.append(replace(use, f"{flag} or {missing.name}"))
    for test in tests:
        if isinstance(statement_of(test), ast.While):  # A `while` tests it before any step sets it.
            changes.append(insert_before(test, f"{missing.name} = False"))

    safety: Safety = Unsafe(f"What else depends on `{flag}` would follow `{missing.name}` too.")
    is_the_only_step = len(find_env_steps(loop)) == 1
    if is_the_only_step and all(_only_ends_the_episode(use) for use in affected_uses):
        safety = Safe()
    yield Edit(changes, safety)


def _only_ends_the_episode(flag: ast.expr) -> bool:
    """Tell whether a flag is tested by a `while`, or by an `if` that only breaks or resets."""
    tester = statement_of(flag)
    if isinstance(tester, ast.While):
        return True
    if not isinstance(tester, ast.If):
        return False
    for statement in tester.body + tester.orelse:
        is_a_reset = isinstance(statement, ast.Assign) and find_calls(statement, "reset")
        if not is_a_reset and not isinstance(statement, ast.Break):
            return False
    return True
