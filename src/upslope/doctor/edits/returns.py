"""Edits to how a script computes its returns and its Q targets.

Lists and NumPy leave no recorded call, so these edits go by `sites`, the lines that a rule
suspects, and by the names of variables. Each public function yields alternative edits, the
likeliest first, and a rerun decides. A guess that fits may still change what other code reads, so
each is safe only if the changed value goes nowhere but into the discounted sum, or the loss.
"""

import ast
import re

from upslope.doctor.analysis.trace import Site
from upslope.doctor.edits.changes import Change, bracketed, rename_call, replace
from upslope.doctor.edits.doubts import safe_if_only_the_loss_reads, safe_if_only_the_sum_reads
from upslope.doctor.edits.edit import Edit, Edits
from upslope.doctor.edits.env_step import REWARD, StepStatement
from upslope.doctor.edits.guesses import Sites, main_word, safety_of_rerouting, suspected_statements
from upslope.doctor.edits.masks import masking_factors
from upslope.doctor.edits.source import (
    any_contains,
    assigned_name,
    enclosing,
    end_of,
    find_all,
    find_calls,
    find_in_scope,
    find_reads,
    has_operator,
    is_call_of,
    operands_of,
    parameters_in_scope,
    parent_of,
    reads_any,
    scope_of,
    source_of,
    starts_before,
    statement_of,
    text_of,
    the_last,
)
from upslope.doctor.edits.surrogate import MIN_AND_MAX
from upslope.doctor.syntax import callee

_STATE_NAME = re.compile(r"state|obs|^(b_?)?s$", re.I)
_NEXT_NAME = re.compile(r"next|nxt|new|2|_$|prime|reached|follow|after|^n[so]|^sp$|1$", re.I)
_NEXT_AFFIXES = "n2_1p"
"""The characters that mark a short name as the next one's: `ns`, `s2`, `s_`, `s1` and `sp`."""
_BACKWARD_ITERATION = re.compile(r"reversed|::\s*-1|-1\s*\)$|flip")
"""Matches `reversed(x)`, `x[::-1]`, `range(n, -1, -1)` and `flip(x)`."""
_REVERSAL = re.compile(r"reverse|::\s*-1|flip")

# Each guess costs a rerun, so only the likeliest are made.
_MAX_BOOTSTRAP_STATEMENTS = 4
_MAX_SUM_STATEMENTS = 2
_MAX_UNRELATED_NAMES = 2


def bootstrap_from_next(sites: Sites) -> Edits:
    """Bootstrap from the next state's value, where the script uses the current state's.

    Before: target = reward + gamma * critic(state)
    After:  target = reward + gamma * critic(next_state)

    Before: delta = rewards[t] + gamma * values[t] - values[t]
    After:  delta = rewards[t] + gamma * values[t + 1] - values[t]
    """
    for statement in suspected_statements(sites)[:_MAX_BOOTSTRAP_STATEMENTS]:
        for node in find_all(statement, ast.Name, ast.Attribute):
            if not _may_be_the_current_state(node):
                continue
            for next_state in _guess_next_states(node, statement):
                yield Edit([replace(node, next_state)], safe_if_only_the_sum_reads(node))
        for item in find_all(statement, ast.Subscript):
            if isinstance(item.slice, ast.Name) and _may_be_the_next_value(item, statement):
                change = replace(item.slice, f"{item.slice.id} + 1")
                yield Edit([change], safe_if_only_the_sum_reads(item))


def _may_be_the_current_state(node: ast.expr) -> bool:
    """Tell whether a variable or attribute is in a call's arguments, and not named as the next."""
    is_only_an_owner = isinstance(parent_of(node), ast.Attribute)  # `batch` in `batch.state`
    if is_only_an_owner or _NEXT_NAME.search(main_word(node)):
        return False
    return any(any_contains(call.args, node) for call in enclosing(node, ast.Call))


def _guess_next_states(state: ast.expr, statement: ast.stmt) -> list[str]:
    """Spell what may hold the successor of a variable, or of a field such as `batch.state`."""
    word = main_word(state)
    if isinstance(state, ast.Attribute):
        next_field = f"next_{word}"
        # A batch from a library's replay buffer has this field, even if the script never reads it.
        known_fields = {"next_observations"}
        for attribute in find_all(source_of(state).tree, ast.Attribute):
            known_fields.add(attribute.attr)
        if next_field in known_fields:
            return [f"{text_of(state.value)}.{next_field}"]
        return []

    variables = _variables_set_before(statement)
    if word not in variables:
        return []
    next_names = []
    for name in variables:
        if _NEXT_NAME.search(name) and name != "_":
            next_names.append(name)
    # The bug often leaves the true next state unused, so the names that are read least come first.
    next_names.sort(key=lambda name: len(find_reads(name, scope_of(statement))))
    if namesakes := _named_after(word, next_names):
        return namesakes
    if _STATE_NAME.search(word):  # The successor of `state` may still be called `new_obs`.
        return next_names[:_MAX_UNRELATED_NAMES]
    return []


def _variables_set_before(statement: ast.stmt) -> list[str]:
    """Name the function's parameters, then the variables set above a statement, nearest first."""
    names = parameters_in_scope(statement)
    for variable in reversed(find_in_scope(statement, ast.Name)):
        if isinstance(variable.ctx, ast.Store) and starts_before(variable, statement):
            names.append(variable.id)
    return list(dict.fromkeys(names))


def _named_after(word: str, next_names: list[str]) -> list[str]:
    """Pick the names that are made from a word: `next_state` for "states", or `s2` for "s"."""
    stem = word.removesuffix("s") or word
    namesakes = []
    for name in next_names:
        contains_stem = len(stem) > 1 and stem in name  # A single letter is in too many names.
        if contains_stem or name.strip(_NEXT_AFFIXES) == stem:
            namesakes.append(name)
    return namesakes


def _may_be_the_next_value(item: ast.Subscript, statement: ast.stmt) -> bool:
    """Tell whether an item such as `values[t]` is discounted, or assigned to a next-like name."""
    if item in masking_factors(statement):
        return False
    parent = parent_of(item)
    if name := assigned_name(parent):
        return _NEXT_NAME.search(name) is not None
    return has_operator(parent, ast.Mult)


def take_best_value(sites: Sites) -> Edits:
    """Mend a Q target's reduction over the next state's actions, or over twin critics.

    Before: target = reward + gamma * next_q.mean(1)
    After:  target = reward + gamma * next_q.amax(1)
    """
    for statement in suspected_statements(sites):
        for call in find_calls(statement, *MIN_AND_MAX, "argmax", "mean"):
            yield Edit([_mend_reduction(call)], safe_if_only_the_sum_reads(call))


def _mend_reduction(call: ast.Call) -> Change:
    """Guess from its form what is wrong with a `max`, `min`, `argmax` or `mean`, and change it."""
    parent = parent_of(call)
    name = callee(call)
    operands = operands_of(call)
    if isinstance(parent, ast.Attribute) and parent.attr == "indices":  # `q.max(1).indices`
        return replace(parent, f"{text_of(call)}.values")
    if isinstance(parent, ast.Subscript) and text_of(parent.slice) == "1":  # `q.max(1)[1]`
        return replace(parent.slice, "0")
    if name in ("argmax", "mean"):
        return rename_call(call, "amax")
    if name == "max" and len(operands) == 1:  # `q.max()` takes one value from the whole batch.
        return replace(call, f"{bracketed(operands[0])}.max(dim=1).values")
    if name == "max" and len(operands) > 1 and text_of(operands[1]) == "0":  # `q.max(0)`
        return replace(operands[1], "1")
    opposite_extreme = MIN_AND_MAX[name]
    return rename_call(call, opposite_extreme)


def sum_backward(sites: Sites) -> Edits:
    """Run the loop of a discounted sum from the last step, and keep its results in forward order.

        Before: for reward in rewards:
                    total = reward + gamma * total
                    returns.append(total)
        After:  for reward in reversed(rewards):
                    total = reward + gamma * total
                    returns.insert(0, total)

    It is safe if only the loss reads what the loop makes.
    """
    for statement in suspected_statements(sites)[:_MAX_SUM_STATEMENTS]:
        loops = enclosing(statement, ast.For)
        if not loops:
            continue
        loop = loops[0]
        changes = _iterate_backward(loop) + _store_in_forward_order(loop)
        yield Edit(changes, safety_of_rerouting(loop.body, safe_if_only_the_loss_reads))


def _iterate_backward(loop: ast.For) -> list[Change]:
    """Make a loop run from its last item. There is no change if it does so already."""
    items = text_of(loop.iter)
    if _BACKWARD_ITERATION.search(items):
        return []
    if is_call_of(loop.iter, "zip", "enumerate"):  # An iterator cannot be reversed.
        items = f"list({items})"
    return [replace(loop.iter, f"reversed({items})")]


def _store_in_forward_order(loop: ast.For) -> list[Change]:
    """Make the list that a backward loop fills end up in forward order, if it would not."""
    stores = find_calls(loop, "append", "insert")
    if not stores:
        return []
    store = stores[0]
    list_name = text_of(operands_of(store)[0])
    value = text_of(the_last(store.args))
    is_reversed_later = _is_reversed_after(list_name, loop)
    if callee(store) == "append" and not is_reversed_later:
        return [replace(store, f"{list_name}.insert(0, {value})")]
    if callee(store) == "insert" and is_reversed_later:
        return [replace(store, f"{list_name}.append({value})")]
    return []


def _is_reversed_after(list_name: str, loop: ast.For) -> bool:
    """Tell whether a statement below the loop reads the list and reverses something."""
    last_line, _ = end_of(loop)
    for use in find_reads(list_name, scope_of(loop)):
        if use.lineno > last_line and _REVERSAL.search(text_of(statement_of(use))):
            return True
    return False


def store_reward(sites: Sites, step_site: Site | None) -> Edits:
    """Store the reward from the `env.step` at `step_site`, in place of a running score or a count.

    Before: rewards.append(score)
    After:  rewards.append(reward)
    """
    step = StepStatement(step_site)
    reward = step.name_result(REWARD, "reward")
    counters = _counters_around(step.statement)
    for statement in suspected_statements(sites) + step.later_statements:
        if not isinstance(statement, ast.Expr) or find_calls(statement, "print"):
            continue
        for value in _values_passed_by(statement):
            if not isinstance(value, ast.Call) and reads_any(counters, value):
                changes = [*reward.changes, replace(value, reward.name)]
                yield Edit(changes, safe_if_only_the_sum_reads(value))


def _counters_around(statement: ast.stmt) -> list[str]:
    """Name what the statement's function changes by `+=` or the like, and its loop's variable."""
    counters = []
    for update in find_in_scope(statement, ast.AugAssign):
        counters.append(text_of(update.target))
    if loops := enclosing(statement, ast.For):
        counters.append(text_of(loops[0].target))
    return counters


def _values_passed_by(statement: ast.stmt) -> list[ast.expr]:
    """List the positional arguments of a statement's calls, with each tuple or list taken apart."""
    values = []
    for call in find_all(statement, ast.Call):
        for argument in call.args:
            if isinstance(argument, ast.Tuple | ast.List):
                values += argument.elts
            else:
                values.append(argument)
    return values
