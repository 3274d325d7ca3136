"""Edits to an optimizer, and to the calls around `backward`."""

import ast
from collections.abc import Sequence

from upslope.doctor.analysis.trace import Site
from upslope.doctor.edits.doubts import any_use_of, loaded_weights
from upslope.doctor.edits.edit import Doubt, Edit, Edits, Safe, Safety, Unsafe
from upslope.doctor.edits.project import Project
from upslope.doctor.edits.source import (
    around,
    assignments,
    calls,
    delete,
    holds,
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
    source_of,
    start_of,
    statement_at,
    statement_of,
    text,
    within,
)
from upslope.doctor.syntax import callee

OPTIMIZERS = ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Adamax", "NAdam", "RAdam")

_DROPS_A_GRADIENT = Unsafe("It may drop the gradient of an earlier backward pass.")


def add_brackets(site: Site | None, *methods: str) -> Edits:
    """Call a method that is only named. That is safe, since the statement did nothing before."""
    for statement in in_scope(statement_at(site), ast.Expr):
        if isinstance(statement.value, ast.Attribute) and statement.value.attr in methods:
            yield Edit([replace(statement.value, f"{text(statement.value)}()")], Safe())


def clear_gradients(backward_site: Site | None, step_sites: Sequence[Site | None]) -> Edits:
    """Add a `zero_grad`.

    Before an update's only backward pass it is safe, since that pass fills the gradients again.
    After the step it leaves them empty, which is safe if nothing reads them.
    """
    backward = statement_at(backward_site)
    yield from add_brackets(backward_site, "zero_grad")
    if step_sites:
        step = only(calls(statement_at(step_sites[0]), "step"))
        line = f"{_owner_of(step)}.zero_grad()"
        if parent(backward) is parent(statement_of(step)) and _is_the_only_pass(backward, step):
            yield Edit([insert_before(backward, line)], Safe())
        else:  # Gradients that are added up on purpose must last until the step.
            doubt = any_use_of("grad", "may read a gradient after it is cleared")
            yield Edit([insert_after(step, line)], Safe(doubt))
    # In A3C, the optimizer holds the shared model, and the worker's own is the one to clear.
    for pairing in calls(scope_of(backward), "zip"):
        safety: Safety = _DROPS_A_GRADIENT
        if holds(parent(backward), pairing) and _is_the_only_pass(backward, pairing):
            safety = Safe()
        for call in calls(pairing, "parameters"):
            yield Edit([insert_before(backward, f"{_owner_of(call)}.zero_grad()")], safety)


def clear_earlier(cleared: Site | None, backward_site: Site | None) -> Edits:
    """Move a `zero_grad` that stands between `backward` and `step`, as in `clear_gradients`."""
    clearing = statement_at(cleared)
    backward = statement_at(backward_site)
    if parent(clearing) is parent(backward) and isinstance(clearing, ast.Expr):
        safety = Safe() if _is_the_only_pass(backward, clearing) else _DROPS_A_GRADIENT
        yield Edit([delete(clearing), insert_before(backward, text(clearing))], safety)


def _is_the_only_pass(backward: ast.stmt, end: ast.AST) -> bool:
    passes = calls(parent(backward), "backward")
    return sum(start_of(call) < start_of(end) for call in passes) == 1


def _owner_of(call: ast.Call) -> str:
    return text(getattr(call.func, "value", call.func))


def optimize(made: Site | None, backward: Site | None, optimizer: Site | None) -> Edits:
    """Get a step for the parameter that was `made` on that line, which has only had gradients."""
    yield from add_brackets(backward, "step")
    born = statement_at(made)
    owners = _holders(born)
    for call in calls(source_of(statement_at(backward)).tree, *OPTIMIZERS):
        if isinstance(parent(call), ast.Assign) and (not optimizer or _mentions(call, owners)):
            yield from _step_it(text(parent(call).targets[0]), statement_at(backward))
    yield from _register(born)
    builders = calls(statement_at(optimizer), *OPTIMIZERS)
    if not (builders and builders[0].args):
        return
    for owner in owners:
        if scope_of(owner) is scope_of(builders[0]) and start_of(owner) < start_of(builders[0]):
            yield from _hand_over(owner, builders[0])


def _holders(born: ast.stmt) -> list[ast.Assign]:
    """Find the assignment itself, and those of what the classes and functions around it make."""
    makers = [maker.name for maker in around(born, ast.ClassDef, ast.FunctionDef)]
    holders = [born] if isinstance(born, ast.Assign) else []
    for assignment in within(source_of(born).tree, ast.Assign):
        if calls(assignment, *makers):
            holders.append(assignment)
    return [holder for holder in holders if not isinstance(holder.targets[0], ast.Tuple)]


def _mentions(call: ast.Call, owners: list[ast.Assign]) -> bool:
    return any(reads(text(owner.targets[0]), call) for owner in owners)


def _step_it(name: str, backward: ast.stmt) -> Edits:
    """Add a step after the backward pass. That is safe if nothing else steps this optimizer."""

    def other_steps(project: Project) -> str | None:
        for call in project.calls["step"]:
            if _last_word(_owner_of(call)) == _last_word(name):
                return f"{project.place(call)} steps that optimizer too."
        return None

    last = backward
    for call in in_scope(backward, ast.Call):
        if start_of(call) > start_of(backward):
            if text(call.func) == f"{name}.step":
                return
            is_in_the_block = parent(statement_of(call)) is parent(backward)
            if callee(call).startswith("clip_grad") and is_in_the_block and last is backward:
                last = statement_of(call)
    yield Edit([insert_after(last, f"{name}.step()")], Safe(other_steps))


def _hand_over(owner: ast.Assign, optimizer: ast.Call) -> Edits:
    """Give an optimizer the owner's parameters. One with groups is left alone, for their rates.

    That is safe unless other code counts on which parameters the optimizer holds, or they are
    left out so as to stay as they were loaded.
    """
    given = optimizer.args[0]
    if not _is_one_group(given):
        return
    name = text(owner.targets[0])
    is_tensor = bool(calls(owner, "Parameter")) or "requires_grad" in text(owner)
    optimizers = [call for call in calls(source_of(owner).tree, *OPTIMIZERS) if call.args]
    twins = [call for call in optimizers if text(call.args[0]) == text(given)]
    if len(twins) > 1 and not is_tensor:  # One optimizer is a copy of another's line.
        for twin in reversed(twins):
            safety: Safety = Unsafe("The two optimizers' learning rates may end up swapped.")
            if _last_word(name).lower() in _name_of(twin).lower():
                safety = Safe(_counts_on_it(twin, name))
            yield Edit([replace(twin.args[0], f"{name}.parameters()")], safety)
        return

    item = name if is_tensor else f"*{name}.parameters()"
    if reads(name, given):  # It was given a part of the network.
        if is_tensor or not _holds_only_parts_of(name, given):
            return
        new = f"{name}.parameters()"
    elif isinstance(given, ast.List):
        new = f"[{', '.join([*map(text, given.elts), item])}]"
    elif isinstance(given, ast.BinOp) and is_tensor:
        new = f"{text(given)} + [{name}]"
    elif isinstance(given, ast.BinOp):
        new = f"{text(given)} + list({name}.parameters())"
    else:
        new = f"[*{text(given)}, {item}]"
    yield Edit([replace(given, new)], Safe(_counts_on_it(optimizer, name), loaded_weights))


def _is_one_group(given: ast.expr) -> bool:
    """Tell whether it is written out as tensors and calls of `parameters`, with no dict."""
    match given:
        case ast.List(elts=parts) | ast.Tuple(elts=parts):
            return all(map(_is_one_group, parts))
        case ast.BinOp(left, ast.Add(), right):
            return _is_one_group(left) and _is_one_group(right)
        case ast.Starred(value=inner):
            return _is_one_group(inner)
        case ast.Call(args=parts) if callee(given) in ("list", "chain"):
            return all(map(_is_one_group, parts))
        case ast.Call():
            return callee(given) == "parameters"
        case ast.Name() | ast.Attribute():  # On its own, it may be a list of groups.
            return isinstance(parent(given), ast.List | ast.Tuple)
    return False


def _holds_only_parts_of(name: str, given: ast.expr) -> bool:
    """Tell whether `name.parameters()` loses nothing of what the optimizer was given."""
    for variable in within(given, ast.Name):
        if variable.id not in ("list", "chain", "itertools", name.partition(".")[0]):
            return False
    if "." not in name:
        return True
    return len(reads(name, given)) == len(reads(name.partition(".")[0], given))


def _counts_on_it(optimizer: ast.Call, network: str) -> Doubt:
    def doubt(project: Project) -> str | None:
        for call in project.calls["add_param_group"]:
            return f"{project.place(call)} may add the same parameters later."
        for call in project.calls["load_state_dict"]:
            owner = _last_word(_owner_of(call))
            if owner == _last_word(_name_of(optimizer)) or "opt" in owner.lower():
                return f"{project.place(call)} could no longer load an older checkpoint."
        for kind in OPTIMIZERS:
            for call in project.calls[kind]:
                if call is not optimizer and reads(network, call):
                    return f"{project.place(call)} may train the same parameters."
        return None

    return doubt


def _name_of(optimizer: ast.Call) -> str:
    holder = parent(optimizer)
    return text(holder.targets[0]) if isinstance(holder, ast.Assign) else ""


def _last_word(name: str) -> str:
    return name.rpartition(".")[2]


def _register(born: ast.stmt) -> Edits:
    """Put layers into torch's own containers, or make a tensor a parameter, for its module."""
    safety = Unsafe("It adds keys to a checkpoint, so older ones will not load.")
    statements = within(born, ast.Assign)
    if appends := calls(born, "append"):
        statements = assignments(operands(appends[0])[0])
    for statement in statements:
        value = statement.value
        if not (isinstance(statement.targets[0], ast.Attribute) and around(value, ast.ClassDef)):
            continue
        if isinstance(value, ast.List | ast.ListComp):
            kind = "ModuleList"
        elif isinstance(value, ast.Dict | ast.DictComp):
            kind = "ModuleDict"
        elif "requires_grad" in text(value):
            kind = "Parameter"
        else:
            continue
        contents = "" if text(value) in ("[]", "{}") else text(value)
        new = f"{name_for('torch.nn', value)}.{kind}({contents})"
        yield Edit([replace(value, new)], safety)
