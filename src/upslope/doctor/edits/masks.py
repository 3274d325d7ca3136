"""Edits to the mask that stops a discounted sum at the end of an episode.

    total = reward + gamma * total * mask

A *flag* is true where an episode has ended, and a *mask* is 1 where it goes on, so `1 - done` is a
mask. Which of the two a variable holds is guessed from its name. Each public function yields
alternative edits, the likeliest first, and a rerun decides. A guess that fits may still change what
other code reads, so each is safe only if the changed value goes nowhere but into the sum.
"""

import ast
import re

from upslope.doctor.analysis.trace import Site
from upslope.doctor.edits.changes import Change, bracketed, replace, swap
from upslope.doctor.edits.doubts import safe_if_only_the_sum_reads
from upslope.doctor.edits.edit import Edit, Edits, Safety, Unsafe
from upslope.doctor.edits.env_step import TERMINATED, TRUNCATED, StepStatement, decides_episode_end
from upslope.doctor.edits.guesses import (
    Sites,
    is_simple,
    main_word,
    safety_of_rerouting,
    suspected_statements,
)
from upslope.doctor.edits.source import (
    assigned_name,
    enclosing,
    find_all,
    find_calls,
    find_in_scope,
    find_reads,
    has_operator,
    last_part,
    operands_of,
    parameters_in_scope,
    parent_of,
    scope_of,
    source_of,
    starts_before,
    text_of,
    texts_of,
    the_first,
)

_MASK_NAME = re.compile(r"mask|no[nt]_?(done|term|final)|alive|cont|live|keep|^m$|^nd$", re.I)
_FLAG_NAME = re.compile(r"done|term|final|end|over|finish|^(b_?)?d[sn]?$", re.I)
_MAX_SUMS_TO_MASK = 2
"""How many statements `add_mask` tries, since each of its guesses costs a rerun."""


def invert_mask(sites: Sites, step_site: Site | None) -> Edits:
    """Turn round a mask that keeps the future only where the episode has ended.

        Before: total = reward + gamma * total * done
        After:  total = reward + gamma * total * (1 - done)

    `sites` are the lines of the sum, and `step_site` is that of `env.step`. If the names say that
    the formula is wrong, it is mended first. If not, the places that make the mask come first.
    """
    statements = suspected_statements(sites)
    factors = []
    for statement in statements:
        factors += masking_factors(statement)

    wrong_factors = [factor for factor in factors if not _reads_as_a_mask(factor)]
    if wrong_factors:
        safety = safe_if_only_the_sum_reads(*wrong_factors)
        yield Edit(_invert_all(wrong_factors, "1 - "), safety)
        yield Edit(_invert_all(wrong_factors, "~"), safety)  # A tensor of bools has no `1 - x`.

    for statement in statements:
        yield from _invert_tests_around(statement)
    yield from _invert_where_made(factors, source_of(the_first(statements)).tree)
    yield from _invert_where_stored(StepStatement(step_site))

    if factors and not wrong_factors:
        risk = "The formula reads rightly, so the fault may be where the mask is made."
        yield Edit(_invert_all(factors, "1 - "), Unsafe(risk))


def masking_factors(statement: ast.stmt) -> list[ast.expr]:
    """Find the factors in a statement's products that are named like a flag or a mask."""
    factors = []
    for product in find_all(statement, ast.BinOp):
        if not has_operator(product, ast.Mult):
            continue
        for factor in product.left, product.right:
            word = _word_under_inversion(factor)
            if _MASK_NAME.search(word) or _FLAG_NAME.search(word):
                factors.append(factor)
    return factors


def _inverted_operand(node: ast.AST) -> ast.expr | None:
    """Return the `x` in `1 - x`, `~x` or `not x`, and None for any other node."""
    match node:
        case ast.BinOp(ast.Constant(1), ast.Sub(), operand):
            return operand
        case ast.UnaryOp(ast.Invert() | ast.Not(), operand):
            return operand
    return None


def _word_under_inversion(node: ast.AST) -> str:
    """Return the name of a flag or mask, inverted or not: "dones" for `1 - self.dones[t]`."""
    return main_word(_inverted_operand(node) or node)


def _reads_as_a_mask(factor: ast.expr) -> bool:
    """Tell whether a factor is 1 where the episode goes on, by its name: `mask` or `1 - done`."""
    is_named_as_a_mask = bool(_MASK_NAME.search(_word_under_inversion(factor)))
    if _inverted_operand(factor):
        return not is_named_as_a_mask
    return is_named_as_a_mask


def _invert(node: ast.AST, prefix: str) -> Change:
    """Take the inversion off a node that has one. Otherwise put `prefix`, such as "not ", on it."""
    if operand := _inverted_operand(node):
        return replace(node, text_of(operand))
    return replace(node, prefix + bracketed(node))


def _invert_all(nodes: list[ast.expr], prefix: str) -> list[Change]:
    """Invert each node: take off its inversion if it has one, and otherwise add `prefix`."""
    return [_invert(node, prefix) for node in nodes]


def _invert_tests_around(statement: ast.stmt) -> Edits:
    """Invert each test of a flag in the statement or its function, unless it ends the episode.

    Before: total = reward + gamma * total if done else reward
    After:  total = reward + gamma * total if not done else reward
    """
    for expression in find_all(statement, ast.IfExp):
        if _is_an_invertible_test(expression.test):
            safety: Safety = safe_if_only_the_sum_reads(expression)
            yield Edit([_invert(expression.test, "not ")], safety)
    for choice in find_in_scope(statement, ast.If):
        if _is_an_invertible_test(choice.test):
            safety = safety_of_rerouting(choice.body + choice.orelse, safe_if_only_the_sum_reads)
            yield Edit([_invert(choice.test, "not ")], safety)


def _is_an_invertible_test(test: ast.expr) -> bool:
    """Tell whether a test is named like a flag, and neither leaves the loop nor resets the env."""
    is_a_flag = _FLAG_NAME.search(_word_under_inversion(test)) is not None
    return is_a_flag and not decides_episode_end(test)


def _invert_where_made(factors: list[ast.expr], tree: ast.Module) -> Edits:
    """Invert each value in the file that is made from a flag, and kept under a factor's name.

    Before: masks.append(0.0 if not done else 1.0)
    After:  masks.append(1.0 if not done else 0.0)
    """
    factor_words = {_word_under_inversion(factor) for factor in factors}
    for value in _values_kept_as(factor_words, tree):
        # What `env.step` returns is the env's own flag, and not a mask that the script has made.
        if find_calls(value, "step") or not _reads_another_flag(value, factor_words):
            continue
        if isinstance(value, ast.IfExp):
            changes = swap(value.body, value.orelse)
        else:
            changes = [_invert(_first_inversion_in(value) or value, "1 - ")]
        yield Edit(changes, safe_if_only_the_sum_reads(value))


def _invert_where_stored(step: StepStatement) -> Edits:
    """Invert the step's done flag at each place that stores it, or take off its inversion there.

    Before: masks.append(done)
    After:  masks.append(not done)
    """
    for flag in _stored_flags(step):
        parent = parent_of(flag)
        stored_value = parent if _inverted_operand(parent) else flag
        yield Edit([_invert(stored_value, "not ")], safe_if_only_the_sum_reads(stored_value))


def _values_kept_as(words: set[str], tree: ast.Module) -> list[ast.expr]:
    """Find what is appended or assigned to anything whose name is a word here, or its plural."""

    def is_named_so(target: ast.expr) -> bool:
        word = main_word(target)
        return word in words or word.removesuffix("s") in words

    values = []
    for call in find_calls(tree, "append"):
        if call.args and is_named_so(operands_of(call)[0]):
            values.append(call.args[0])
    for assignment in find_all(tree, ast.Assign):
        if is_named_so(assignment.targets[0]):
            values.append(assignment.value)
    return values


def _reads_another_flag(value: ast.expr, known_words: set[str]) -> bool:
    """Tell whether the value reads a variable that is named like a flag, other than those known."""
    for variable in find_all(value, ast.Name):
        if _FLAG_NAME.search(variable.id) and variable.id not in known_words:
            return True
    return False


def _first_inversion_in(value: ast.expr) -> ast.expr | None:
    """Return the first `1 - x`, `~x` or `not x` within the value, if it has one."""
    for node in find_all(value, ast.expr):
        if _inverted_operand(node):
            return node
    return None


def _stored_flags(step: StepStatement) -> list[ast.expr]:
    """Find where the script uses the step's done flag for anything but ending the episode.

    That flag is `terminated or truncated`, or a variable that is assigned it. If the script never
    joins the two, it is the step's first flag.
    """
    flag_names = step.result_names[TERMINATED : TRUNCATED + 1]
    joins = _joins_of(flag_names, step.statement)
    done_names = []
    unnamed_joins = []
    for join in joins:
        if name := assigned_name(parent_of(join)):
            done_names.append(name)
        else:
            unnamed_joins.append(join)
    if flag_names and not joins:
        done_names.append(flag_names[0])

    uses = []
    for name in done_names:
        uses += find_reads(name, scope_of(step.statement))
    uses += unnamed_joins
    return [use for use in uses if not decides_episode_end(use)]


def _joins_of(names: list[str], statement: ast.stmt) -> list[ast.expr]:
    """Find the expressions in the statement's function that combine exactly these variables.

    For `a` and `b`, those may be `a or b`, `a | b` and `np.logical_or(a, b)`.
    """
    joins: list[ast.expr] = []
    for node in find_in_scope(statement, ast.expr):
        if isinstance(node, ast.BoolOp):
            operands = node.values
        elif isinstance(node, ast.BinOp | ast.Call):
            operands = operands_of(node)
        else:
            continue
        if sorted(texts_of(operands)) == sorted(names):
            joins.append(node)
    return joins


def mask_only_terminals(step_site: Site | None) -> Edits:
    """Store `terminated` as the flag, so that the sum goes on past a time limit.

        Before: dones.append(terminated or truncated)
        After:  dones.append(terminated)

    It offers each place that stores the flag alone, and then all of them together.
    """
    step = StepStatement(step_site)
    if not step.has_two_flags:
        return
    flags = _stored_flags(step)
    changes = []
    for flag in flags:
        change = replace(flag, step.result_names[TERMINATED])
        changes.append(change)
        yield Edit([change], safe_if_only_the_sum_reads(flag))
    if len(flags) > 1:
        yield Edit(changes, safe_if_only_the_sum_reads(*flags))


def add_mask(sites: Sites) -> Edits:
    """Mask the discounted term of a sum that has no mask, with each one that is at hand.

    Before: total = rewards[t] + gamma * total
    After:  total = rewards[t] + gamma * total * (1 - dones[t])
    """
    unmasked_statements = []
    for statement in suspected_statements(sites):
        if not masking_factors(statement):
            unmasked_statements.append(statement)
    for statement in unmasked_statements[:_MAX_SUMS_TO_MASK]:
        term = _discounted_term(statement)
        if term is None:
            continue
        for mask in _masks_at_hand(statement):
            change = replace(term, f"{text_of(term)} * {mask}")
            yield Edit([change], safe_if_only_the_sum_reads(term))


def _discounted_term(statement: ast.stmt) -> ast.expr | None:
    """Find the first product that the statement adds to something, as in `r + gamma * total`."""
    terms = []
    for operation in find_all(statement, ast.BinOp):
        if has_operator(operation, ast.Add):
            terms += [operation.right, operation.left]
    if isinstance(statement, ast.AugAssign):
        terms.append(statement.value)
    for term in terms:
        if has_operator(term, ast.Mult):
            return term
    return None


def _masks_at_hand(statement: ast.stmt) -> list[str]:
    """Spell the masks that the statement could use, the likeliest first.

    First come those that other statements in its block multiply by. Then comes one for each name
    that it could read, if that is named like a mask or a flag.
    """
    masks = []
    for sibling in getattr(parent_of(statement), "body", []):
        if is_simple(sibling):
            for factor in masking_factors(sibling):
                masks.append(bracketed(factor))

    loop_index = _loop_index_of(statement)
    for name in _names_in_reach(statement):
        value = f"{name}[{loop_index}]" if loop_index else name
        if _MASK_NAME.search(last_part(name)):
            masks.append(value)
        elif _FLAG_NAME.search(last_part(name)):
            masks.append(f"(1 - {value})")
            if not loop_index:  # It may be a whole tensor of bools.
                masks.append(f"(1 - {value}.float())")
    return list(dict.fromkeys(masks))


def _loop_index_of(statement: ast.stmt) -> str | None:
    """Name the variable of the loop around a statement, if that indexes by it, as in `r[t]`."""
    loops = enclosing(statement, ast.For)
    if not loops or not isinstance(loops[0].target, ast.Name):
        return None
    variable = loops[0].target.id
    for item in find_all(statement, ast.Subscript):
        if text_of(item.slice) == variable:
            return variable
    return None


def _names_in_reach(statement: ast.stmt) -> list[str]:
    """Name what a statement could read.

    That is its function's parameters, the variables above it from the nearest, and the attributes
    of `self`, in that order.
    """
    names = parameters_in_scope(statement)
    for variable in reversed(find_in_scope(statement, ast.Name)):
        if starts_before(variable, statement):
            names.append(variable.id)
    for owning_class in enclosing(scope_of(statement), ast.ClassDef):
        for attribute in find_all(owning_class, ast.Attribute):
            if text_of(attribute.value) == "self":
                names.append(text_of(attribute))
    return names
