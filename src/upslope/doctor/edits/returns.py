"""Edits to how returns and targets are computed.

Lists and NumPy leave no recorded call, so these go by the lines that the audit found, and by what
people call their variables. That only orders the guesses: the rerun's audit has to fit exactly.
A guess that fits may still change what other code reads, so each is safe only if the value that it
changes goes nowhere but into the sum.
"""

import ast
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from upslope.doctor.analysis.trace import Site
from upslope.doctor.edits.doubts import only_in_the_loss, only_in_the_sum
from upslope.doctor.edits.edit import Edit, Edits, Safety, Unsafe
from upslope.doctor.edits.env_loop import EnvStep, controls_flow
from upslope.doctor.edits.expressions import MIN_AND_MAX
from upslope.doctor.edits.source import (
    Change,
    around,
    assignments,
    atom,
    calls,
    first,
    in_scope,
    operands,
    parent,
    reads,
    rename,
    replace,
    scope_of,
    source_of,
    start_of,
    statement_at,
    statement_of,
    text,
    within,
)
from upslope.doctor.syntax import callee

Sites = Sequence[Site | None]

_GOES_ON = re.compile(r"mask|no[nt]_?(done|term|final)|alive|cont|live|keep|^m$|^nd$", re.I)
_ENDED = re.compile(r"done|term|final|end|over|finish|^(b_?)?d[sn]?$", re.I)
_STATE = re.compile(r"state|obs|^(b_?)?s$", re.I)
_NEXT = re.compile(r"next|nxt|new|2|_$|prime|reached|follow|after|^n[so]|^sp$|1$", re.I)


def _statements(sites: Sites) -> list[Any]:
    """Those at these lines, and then the assignments just before them that they read."""
    found = [statement_at(site) for site in list(filter(None, sites))[:6]]
    found = [each for each in found if not hasattr(each, "body")]
    for statement in found[:1]:
        for name in within(statement, ast.Name):
            nearby = [each for each in assignments(name) if 0 < statement.lineno - each.lineno < 6]
            found += nearby[-1:]
    return list(dict.fromkeys(found))


def _word(node: ast.AST) -> str:
    """The name in `self.masks[t]` or `done.float()`."""
    while isinstance(node, ast.Subscript | ast.Call) and operands(node):
        if isinstance(getattr(node, "slice", None), ast.Constant):
            key = getattr(node, "slice").value  # noqa: B009
            if isinstance(key, str):
                return key
        node = operands(node)[0]
    return str(getattr(node, "attr", None) or getattr(node, "id", ""))


def _negated(node: ast.AST) -> ast.expr | None:
    """The `x` in `1 - x`, `~x` and `not x`."""
    match node:
        case ast.BinOp(ast.Constant(1), ast.Sub(), inner) | ast.UnaryOp(
            ast.Invert() | ast.Not(), inner
        ):
            return inner
    return None


def _flags_in(statement: ast.stmt) -> Iterator[ast.expr]:
    """The factors that look like a done flag or a mask."""
    for product in within(statement, ast.BinOp):
        for factor in (product.left, product.right) if isinstance(product.op, ast.Mult) else ():
            word = _word(_negated(factor) or factor)
            if _GOES_ON.search(word) or _ENDED.search(word):
                yield factor


def _says_goes_on(factor: ast.expr) -> bool:
    inner = _negated(factor)
    return bool(_GOES_ON.search(_word(inner or factor))) == (inner is None)


def _inverted(node: ast.expr, form: str = "1 - {}") -> Change:
    inner = _negated(node)
    return replace(node, text(inner) if inner else form.format(atom(node)))


def invert_mask(sites: Sites, step_site: Site | None) -> Edits:
    """In the formula if that reads wrongly, and otherwise first where the mask is made."""
    statements = _statements(sites)
    factors = [factor for each in statements for factor in _flags_in(each)]
    if wrong := [factor for factor in factors if not _says_goes_on(factor)]:
        yield Edit(list(map(_inverted, wrong)), only_in_the_sum(*wrong))
        yield Edit([_inverted(factor, "~{}") for factor in wrong], only_in_the_sum(*wrong))
    for statement in statements:
        tests = [each.test for each in within(statement, ast.IfExp)]
        for test in tests + [each.test for each in in_scope(statement, ast.If)]:
            if _ENDED.search(_word(_negated(test) or test)) and not controls_flow(test):
                yield Edit([_inverted(test, "not {}")], _safety_of_inverting(test))
    words = {_word(_negated(factor) or factor) for factor in factors}
    for value in _stored_values(words, first(statements)):
        if isinstance(value, ast.IfExp):
            body, orelse = value.body, value.orelse
            changes = [replace(body, text(orelse)), replace(orelse, text(body))]
        else:
            inner = [node for node in within(value, ast.expr) if _negated(node)]
            changes = [_inverted(inner[0] if inner else value)]
        yield Edit(changes, only_in_the_sum(value))
    for use in _stored_flags(EnvStep(step_site)):
        flag = parent(use) if _negated(parent(use)) else use
        yield Edit([_inverted(flag, "not {}")], only_in_the_sum(flag))
    if factors and not wrong:
        safety = Unsafe("The formula reads rightly, so the fault may be where the mask is made.")
        yield Edit(list(map(_inverted, factors)), safety)


def _safety_of_inverting(test: ast.expr) -> Safety:
    """An `if` may be turned round if its branches only set what the sum reads."""
    branch = parent(test)
    if isinstance(branch, ast.IfExp):
        return only_in_the_sum(branch)
    return _safety_of_changing(branch.body + branch.orelse, only_in_the_sum)


def _safety_of_changing(statements: list[ast.stmt], safety_of: Callable[..., Safety]) -> Safety:
    """Judge by the values that these statements assign or store. They may do nothing else."""
    values = []
    waiting = list(statements)
    for statement in waiting:
        if isinstance(statement, ast.Assign | ast.AugAssign):
            values.append(statement.value)
        elif isinstance(statement, ast.Expr) and (stores := calls(statement, "append", "insert")):
            values += stores[0].args[-1:]
        elif isinstance(statement, ast.If):
            waiting += statement.body + statement.orelse
        else:
            return Unsafe("It also changes when the other statements in that block run.")
    return safety_of(*values)


def _stored_values(words: set[str], near: ast.AST) -> list[ast.expr]:
    """What is made from a done flag, and put into a variable or a list with one of these names."""
    tree = source_of(near).tree
    stores = [(operands(c)[0], c.args[0]) for c in calls(tree, "append") if c.args]
    stores += [(each.targets[0], each.value) for each in within(tree, ast.Assign)]
    return [
        value
        for target, value in stores
        if {_word(target), _word(target).removesuffix("s")} & words and not calls(value, "step")
        if any(_ENDED.search(n.id) and n.id not in words for n in within(value, ast.Name))
    ]


def _stored_flags(step: EnvStep) -> list[ast.expr]:
    """Each use of `terminated or truncated`, or of a name for it, that does not end the loop."""
    flags = [text(each) for each in step.targets[2:4]]
    either = [
        node
        for node in in_scope(step.statement, ast.expr)
        if isinstance(node, ast.BoolOp | ast.BinOp | ast.Call)
        if sorted(map(text, getattr(node, "values", None) or operands(node))) == sorted(flags)
    ]
    named = [parent(each) for each in either if isinstance(parent(each), ast.Assign)]
    names = [text(each.targets[0]) for each in named] or flags[:1] * (not either)
    uses = [use for name in names for use in reads(name, scope_of(step.statement))]
    uses += [each for each in either if parent(each) not in named]
    return [use for use in uses if not controls_flow(use)]


def mask_only_terminals(step_site: Site | None) -> Edits:
    step = EnvStep(step_site)
    uses = _stored_flags(step) if len(step.targets) == 5 else []
    changes = [replace(use, text(step.targets[2])) for use in uses]
    for use, change in zip(uses, changes, strict=True):
        yield Edit([change], only_in_the_sum(use))
    if len(uses) > 1:
        yield Edit(changes, only_in_the_sum(*uses))


def add_mask(sites: Sites) -> Edits:
    """To the discounted term of a sum that has none, with a flag that is at hand."""
    statements = _statements(sites)
    for statement in [each for each in statements if not any(_flags_in(each))][:2]:
        sums = [each for each in within(statement, ast.BinOp) if isinstance(each.op, ast.Add)]
        terms = [side for each in sums for side in (each.right, each.left)]
        terms += [statement.value] if isinstance(statement, ast.AugAssign) else []
        products = [t for t in terms if isinstance(t, ast.BinOp) and isinstance(t.op, ast.Mult)]
        for product in products[:1]:
            for mask in _masks_at_hand(statement):
                yield Edit(
                    [replace(product, f"{text(product)} * {mask}")], only_in_the_sum(product)
                )


def _masks_at_hand(statement: ast.stmt) -> Iterable[str]:
    loops, scope = around(statement, ast.For), scope_of(statement)
    siblings = getattr(parent(statement), "body", [])
    masks = [
        atom(flag) for each in siblings if not hasattr(each, "body") for flag in _flags_in(each)
    ]
    names = [each.arg for each in within(scope, ast.arg) if scope_of(each) is scope]
    names += [n.id for n in in_scope(statement, ast.Name) if start_of(n) < start_of(statement)][
        ::-1
    ]
    names += [
        text(n)
        for c in around(scope, ast.ClassDef)
        for n in within(c, ast.Attribute)
        if text(n.value) == "self"
    ]
    target = loops[0].target if loops else None
    is_indexed = isinstance(target, ast.Name) and any(
        text(each.slice) == target.id for each in within(statement, ast.Subscript)
    )
    for name in dict.fromkeys(names):
        word = name.rpartition(".")[2]
        item = f"{name}[{text(target)}]" if target and is_indexed else name
        if _GOES_ON.search(word):
            masks.append(item)
        elif _ENDED.search(word):
            masks += [f"(1 - {item})", f"(1 - {item}.float())"][: 1 if is_indexed else 2]
    return dict.fromkeys(masks)


def bootstrap_from_next(sites: Sites) -> Edits:
    """Give the critic's call another argument, or read the stored values one step further on."""
    for statement in _statements(sites)[:4]:
        scope = scope_of(statement)
        bound = [each.arg for each in within(scope, ast.arg) if scope_of(each) is scope]
        stores = [n for n in in_scope(statement, ast.Name) if isinstance(n.ctx, ast.Store)]
        bound += [n.id for n in stores if start_of(n) < start_of(statement)][::-1]
        likely = [name for name in dict.fromkeys(bound) if _NEXT.search(name) and name != "_"]
        likely.sort(key=lambda name: len(reads(name, scope)))  # The right one is often left unused.
        nodes: list[Any] = [*within(statement, ast.Name), *within(statement, ast.Attribute)]
        for node in sorted(nodes, key=start_of):
            word = _word(node)
            is_argument = any(node in ast.walk(a) for c in around(node, ast.Call) for a in c.args)
            if not is_argument or _NEXT.search(word) or isinstance(parent(node), ast.Attribute):
                continue
            if isinstance(node, ast.Attribute):  # A field of a batch.
                names = {each.attr for each in within(source_of(node).tree, ast.Attribute)}
                for name in sorted({f"next_{word}"} & (names | {"next_observations"})):
                    yield Edit([replace(node, f"{text(node.value)}.{name}")], only_in_the_sum(node))
            elif word in bound:
                stem = word.removesuffix("s") or word
                namesakes = [name for name in likely if stem in name and len(stem) > 1]
                namesakes += [name for name in likely if name.strip("n2_1p") == stem]
                for name in namesakes or likely[:2] * bool(_STATE.search(word)):
                    yield Edit([replace(node, name)], only_in_the_sum(node))
        for item in within(statement, ast.Subscript):
            is_discounted = isinstance(getattr(parent(item), "op", None), ast.Mult)
            is_next = isinstance(parent(item), ast.Assign) and _NEXT.search(
                text(parent(item).targets[0])
            )
            is_value = (is_discounted or is_next) and item not in _flags_in(statement)
            if isinstance(item.slice, ast.Name) and is_value:
                yield Edit([replace(item.slice, f"{item.slice.id} + 1")], only_in_the_sum(item))


def take_best_value(sites: Sites) -> Edits:
    """A Q target has the wrong reduction over the next state's actions, or over twin critics."""
    statements = _statements(sites)
    for call in (c for s in statements for c in calls(s, *MIN_AND_MAX, "argmax", "mean")):
        outer, given = parent(call), operands(call)
        if getattr(outer, "attr", None) == "indices":
            change = replace(outer, f"{text(call)}.values")
        elif isinstance(outer, ast.Subscript) and text(outer.slice) == "1":
            change = replace(outer.slice, "0")
        elif callee(call) in ("argmax", "mean"):
            change = rename(call, "amax")
        elif callee(call) == "max" and len(given) == 1:
            change = replace(call, f"{atom(given[0])}.max(dim=1).values")
        elif callee(call) == "max" and len(given) > 1 and text(given[1]) == "0":
            change = replace(given[1], "1")
        else:
            change = rename(call, MIN_AND_MAX[callee(call)])
        yield Edit([change], only_in_the_sum(call))


def sum_backward(sites: Sites) -> Edits:
    """Run the sum's loop from the last step, and keep its results in forward order."""
    for statement in _statements(sites)[:2]:
        for loop in around(statement, ast.For)[:1]:
            changes = []
            if not re.search(r"reversed|::\s*-1|-1\s*\)$|flip", text(loop.iter)):
                pairs = isinstance(loop.iter, ast.Call) and callee(loop.iter) in (
                    "zip",
                    "enumerate",
                )
                items = f"list({text(loop.iter)})" if pairs else text(loop.iter)
                changes.append(replace(loop.iter, f"reversed({items})"))
            for call in calls(loop, "append", "insert")[:1]:
                name, value = text(operands(call)[0]), text(first(call.args[-1:]))
                is_flipped = _is_flipped_later(name, loop)
                if callee(call) == "append" and not is_flipped:
                    changes.append(replace(call, f"{name}.insert(0, {value})"))
                elif callee(call) == "insert" and is_flipped:
                    changes.append(replace(call, f"{name}.append({value})"))
            yield Edit(changes, _safety_of_changing(loop.body, only_in_the_loss))


def _is_flipped_later(name: str, loop: ast.For) -> bool:
    later = (use for use in reads(name, scope_of(loop)) if use.lineno > (loop.end_lineno or 0))
    return any(re.search(r"reverse|::\s*-1|flip", text(statement_of(use))) for use in later)


def store_reward(sites: Sites, step_site: Site | None) -> Edits:
    """In place of a running score or a counter."""
    step = EnvStep(step_site)
    name, naming = step.named(1, "reward")
    counters = {text(each.target) for each in in_scope(step.statement, ast.AugAssign)}
    counters |= {text(loop.target) for loop in around(step.statement, ast.For)[:1]}
    for statement in [*_statements(sites), *step.later]:
        if isinstance(statement, ast.Expr) and not calls(statement, "print"):
            given = [each for call in within(statement, ast.Call) for each in call.args]
            items = [item for each in given for item in getattr(each, "elts", [each])]
            for item in items:
                if not isinstance(item, ast.Call) and any(reads(each, item) for each in counters):
                    yield Edit([*naming, replace(item, name)], only_in_the_sum(item))
