"""Edits to an optimizer, and to the calls of `zero_grad`, `backward` and `step`.

A *site* is a file and a line. Each public function yields alternative edits, the likeliest first.
A *doubt* is a function that searches the user's project for a way in which an edit could do harm,
and returns a sentence about it, or None.
"""

import ast
from collections.abc import Sequence

from upslope.doctor.analysis.trace import Site
from upslope.doctor.edits.changes import delete, insert_after, insert_before, replace
from upslope.doctor.edits.doubts import doubt_any_use_of, find_loaded_weights
from upslope.doctor.edits.edit import Doubt, Edit, Edits, Safe, Safety, Unsafe
from upslope.doctor.edits.project import Project
from upslope.doctor.edits.recorded import statement_at
from upslope.doctor.edits.source import (
    assigned_name,
    assignments_to,
    contains,
    enclosing,
    enclosing_definitions,
    find_all,
    find_calls,
    find_in_scope,
    find_reads,
    first_part,
    last_part,
    name_of_module,
    operands_of,
    owner_of,
    parent_of,
    reads_any,
    scope_of,
    source_of,
    starts_before,
    statement_of,
    text_of,
    texts_of,
    the_first,
    the_only,
)
from upslope.doctor.syntax import callee

OPTIMIZERS = ("Adam", "AdamW", "SGD", "RMSprop", "Adagrad", "Adamax", "NAdam", "RAdam")


def add_brackets(site: Site | None, *methods: str) -> Edits:
    """Call one of these methods where a statement in the site's function only names it.

        Before: optimizer.step
        After:  optimizer.step()

    It is safe, since the statement did nothing before.
    """
    for statement in find_in_scope(statement_at(site), ast.Expr):
        method = statement.value
        if isinstance(method, ast.Attribute) and method.attr in methods:
            yield Edit([replace(method, f"{text_of(method)}()")], Safe())


def clear_gradients(backward_site: Site | None, step_sites: Sequence[Site | None]) -> Edits:
    """Add a missing `zero_grad`, for the optimizer that steps at the first of `step_sites`.

        Before: loss.backward()
        After:  optimizer.zero_grad()
                loss.backward()

    Before an update's only backward pass it is safe, since that pass fills the gradients again.
    Otherwise it goes after the step, and leaves them empty, which is safe if nothing reads them.
    """
    backward = statement_at(backward_site)
    yield from add_brackets(backward_site, "zero_grad")

    if step_sites:
        step = the_only(find_calls(statement_at(step_sites[0]), "step"))
        new_line = f"{_owner_text(step)}.zero_grad()"
        if _are_side_by_side(backward, step) and _is_the_only_pass(backward, until=step):
            yield Edit([insert_before(backward, new_line)], Safe())
        else:  # Gradients that are added up on purpose must last until the step.
            doubt = doubt_any_use_of("grad", "may read a gradient after it is cleared")
            yield Edit([insert_after(step, new_line)], Safe(doubt))

    yield from _clear_a_workers_model(backward)


def _clear_a_workers_model(backward: ast.stmt) -> Edits:
    """Call `zero_grad` on a model, and not on an optimizer, before the backward pass.

    In A3C, the optimizer holds the shared model, and the worker's own is the one to clear. Both are
    named where the gradients are handed over: `zip(local.parameters(), shared.parameters())`. The
    text does not say which is which, so each is offered.
    """
    for handover in find_calls(scope_of(backward), "zip"):
        safety = _safety_of_clearing_before(backward, until=handover)
        for call in find_calls(handover, "parameters"):
            yield Edit([insert_before(backward, f"{_owner_text(call)}.zero_grad()")], safety)


def clear_earlier(cleared: Site | None, backward_site: Site | None) -> Edits:
    """Move a `zero_grad` that stands between `backward` and `step`, at the site `cleared`.

        Before: loss.backward()
                optimizer.zero_grad()
        After:  optimizer.zero_grad()
                loss.backward()

    It is safe if that is the update's only backward pass.
    """
    clearing = statement_at(cleared)
    backward = statement_at(backward_site)
    if isinstance(clearing, ast.Expr) and _are_side_by_side(clearing, backward):
        changes = [delete(clearing), insert_before(backward, text_of(clearing))]
        yield Edit(changes, _safety_of_clearing_before(backward, until=clearing))


def _safety_of_clearing_before(backward: ast.stmt, until: ast.AST) -> Safety:
    """Allow a `zero_grad` before a backward pass if no other pass comes before the node `until`."""
    if contains(parent_of(backward), until) and _is_the_only_pass(backward, until):
        return Safe()
    return Unsafe("It may drop the gradient of an earlier backward pass.")


def _is_the_only_pass(backward: ast.stmt, until: ast.AST) -> bool:
    """Tell whether the block around a backward pass has no other one before the node `until`."""
    pass_count = 0
    for call in find_calls(parent_of(backward), "backward"):
        if starts_before(call, until):
            pass_count += 1
    return pass_count == 1


def _are_side_by_side(node: ast.AST, other: ast.AST) -> bool:
    """Tell whether two nodes' statements stand directly in the same loop, `if` or function."""
    return parent_of(statement_of(node)) is parent_of(statement_of(other))


def _owner_text(call: ast.Call) -> str:
    """Return what a method is called on: "self.optimizer" for `self.optimizer.step()`."""
    return text_of(owner_of(call) or call.func)


def have_parameter_stepped(
    made: Site | None, backward: Site | None, optimizer: Site | None
) -> Edits:
    """Get an optimizer to step a parameter that receives gradients and never changes.

        Before: optimizer = Adam(actor.parameters())
        After:  optimizer = Adam([*actor.parameters(), *critic.parameters()])

    The sites are where the parameter was made, where it got a gradient, and where the optimizer
    that does step was built, if one does. The guesses, in order, are that a `step` lacks its
    brackets, that a `step` is missing, that the parameter's module does not know of it, and that
    the optimizer was not given it.
    """
    yield from add_brackets(backward, "step")

    creation = statement_at(made)
    backward_pass = statement_at(backward)
    networks = _assignments_that_hold(creation)
    network_names = [text_of(network.targets[0]) for network in networks]
    no_optimizer_steps = optimizer is None
    for candidate in find_calls(source_of(backward_pass).tree, *OPTIMIZERS):
        optimizer_name = assigned_name(parent_of(candidate))
        if optimizer_name and (no_optimizer_steps or reads_any(network_names, candidate)):
            yield from _add_step(optimizer_name, backward_pass)

    yield from _register_with_module(creation)

    constructor = the_first(find_calls(statement_at(optimizer), *OPTIMIZERS))
    if not constructor.args:
        return
    for network in networks:
        if scope_of(network) is scope_of(constructor) and starts_before(network, constructor):
            yield from _give_to_optimizer(network, constructor)


def _assignments_that_hold(creation: ast.stmt) -> list[ast.Assign]:
    """Find the assignments whose variable may hold the parameter that a statement creates.

    For `self.head = Linear(4, 1)` in a class `Critic`, those are that line and `critic = Critic()`.
    """
    builder_names = [definition.name for definition in enclosing_definitions(creation)]
    assignments = []
    if isinstance(creation, ast.Assign) and _has_one_target(creation):
        assignments.append(creation)
    for assignment in find_all(source_of(creation).tree, ast.Assign):
        if find_calls(assignment, *builder_names) and _has_one_target(assignment):
            assignments.append(assignment)
    return assignments


def _has_one_target(assignment: ast.Assign) -> bool:
    """Tell whether an assignment keeps its value whole, and does not unpack it as `a, b = f()`."""
    return not isinstance(assignment.targets[0], ast.Tuple)


def _add_step(optimizer_name: str, backward: ast.stmt) -> Edits:
    """Step an optimizer after the backward pass and any clipping, unless a later line does.

        Before: loss.backward()
        After:  loss.backward()
                optimizer.step()

    It is safe if nothing else steps this optimizer.
    """
    clippings = []
    for call in find_in_scope(backward, ast.Call):
        if not starts_before(backward, call):
            continue
        if text_of(call.func) == f"{optimizer_name}.step":
            return
        is_clipping = callee(call).startswith("clip_grad") and not contains(backward, call)
        if is_clipping and _are_side_by_side(call, backward):
            clippings.append(call)
    predecessor = clippings[0] if clippings else backward
    change = insert_after(predecessor, f"{optimizer_name}.step()")
    yield Edit([change], Safe(_doubt_other_steps(optimizer_name)))


def _doubt_other_steps(optimizer_name: str) -> Doubt:
    """Make a doubt that looks for a `step` of an optimizer with this name, anywhere."""

    def doubt(project: Project) -> str | None:
        for call in project.calls["step"]:
            if last_part(_owner_text(call)) == last_part(optimizer_name):
                return f"{project.quote(call)} steps that optimizer too."
        return None

    return doubt


def _register_with_module(creation: ast.stmt) -> Edits:
    """Wrap a module's list, dict or tensor in torch's own class, so that `parameters()` finds it.

    Before: self.layers = [nn.Linear(4, 64), nn.Linear(64, 2)]
    After:  self.layers = nn.ModuleList([nn.Linear(4, 64), nn.Linear(64, 2)])
    """
    safety = Unsafe("It adds keys to a checkpoint, so older ones will not load.")
    if appends := find_calls(creation, "append"):  # The list is made on another line.
        layer_list = operands_of(appends[0])[0]
        assignments = assignments_to(layer_list)
    else:
        assignments = find_all(creation, ast.Assign)
    for assignment in assignments:
        value = assignment.value
        wrapper = _torch_wrapper_for(value)
        is_an_attribute = isinstance(assignment.targets[0], ast.Attribute)
        if wrapper is None or not is_an_attribute or not enclosing(value, ast.ClassDef):
            continue
        nn = name_of_module("torch.nn", value)
        contents = text_of(value)
        if contents in ("[]", "{}"):
            contents = ""
        yield Edit([replace(value, f"{nn}.{wrapper}({contents})")], safety)


def _torch_wrapper_for(value: ast.expr) -> str | None:
    """Name the class in `torch.nn` that would register this value with its module, if any would."""
    if isinstance(value, ast.List | ast.ListComp):
        return "ModuleList"
    if isinstance(value, ast.Dict | ast.DictComp):
        return "ModuleDict"
    if "requires_grad" in text_of(value):
        return "Parameter"
    return None


def _give_to_optimizer(holder: ast.Assign, constructor: ast.Call) -> Edits:
    """Add the network or tensor that `holder` assigns to the call that builds an optimizer.

    An optimizer with parameter groups is left alone, since each group has its own rate. The edit is
    safe unless other code counts on which parameters the optimizer holds, or they were left out so
    as to stay as they were loaded.
    """
    parameters = constructor.args[0]
    if not _is_one_group(parameters):
        return
    name = text_of(holder.targets[0])
    is_tensor = bool(find_calls(holder, "Parameter")) or "requires_grad" in text_of(holder)

    twins = []  # The optimizers that are built from the same parameters, this one among them.
    for call in find_calls(source_of(holder).tree, *OPTIMIZERS):
        if call.args and text_of(call.args[0]) == text_of(parameters):
            twins.append(call)
    if len(twins) > 1 and not is_tensor:
        yield from _redirect_a_twin(twins, name)
    elif new_parameters := _parameters_with(parameters, name, is_tensor):
        safety = Safe(_doubt_reliance_on(constructor, name), find_loaded_weights)
        yield Edit([replace(parameters, new_parameters)], safety)


def _redirect_a_twin(twins: list[ast.Call], network: str) -> Edits:
    """Give the network to one of several optimizers that all hold the same parameters.

        Before: critic_optimizer = Adam(actor.parameters())
        After:  critic_optimizer = Adam(critic.parameters())

    One line was probably copied from another, so the last is offered first. It is safe only for an
    optimizer that is named after the network.
    """
    for twin in reversed(twins):
        optimizer_name = assigned_name(parent_of(twin)) or ""
        safety: Safety = Unsafe("The two optimizers' learning rates may end up swapped.")
        if last_part(network).lower() in optimizer_name.lower():
            safety = Safe(_doubt_reliance_on(twin, network))
        yield Edit([replace(twin.args[0], f"{network}.parameters()")], safety)


def _parameters_with(parameters: ast.expr, name: str, is_tensor: bool) -> str | None:
    """Spell an optimizer's first argument with the named network or tensor added to it.

    Returns None if the argument has a part of that network, mixed with something else.
    """
    if find_reads(name, parameters):  # It has a part of the network, and should have all of it.
        if is_tensor or not _holds_only_parts_of(name, parameters):
            return None
        return f"{name}.parameters()"

    if isinstance(parameters, ast.BinOp):  # It is a sum of lists.
        if is_tensor:
            return f"{text_of(parameters)} + [{name}]"
        return f"{text_of(parameters)} + list({name}.parameters())"

    if isinstance(parameters, ast.List):
        items = texts_of(parameters.elts)
    else:
        items = [f"*{text_of(parameters)}"]
    items.append(name if is_tensor else f"*{name}.parameters()")
    return f"[{', '.join(items)}]"


def _is_one_group(parameters: ast.expr) -> bool:
    """Tell whether an optimizer's first argument is plainly tensors, with no dict for a group."""
    match parameters:
        case ast.List(elts=parts) | ast.Tuple(elts=parts):
            return all(_is_one_group(part) for part in parts)
        case ast.BinOp(left, ast.Add(), right):
            return _is_one_group(left) and _is_one_group(right)
        case ast.Starred(value=unpacked):
            return _is_one_group(unpacked)
        case ast.Call(args=parts) if callee(parameters) in ("list", "chain"):
            return all(_is_one_group(part) for part in parts)
        case ast.Call():
            return callee(parameters) == "parameters"
        case ast.Name() | ast.Attribute():
            # In `Adam([log_std])` the name is one tensor. In `Adam(groups)` it may hold dicts.
            return isinstance(parent_of(parameters), ast.List | ast.Tuple)
    return False


def _holds_only_parts_of(network: str, parameters: ast.expr) -> bool:
    """Tell whether `network.parameters()` has all that is in an optimizer's first argument."""
    root = first_part(network)
    for variable in find_all(parameters, ast.Name):
        if variable.id not in (root, "list", "chain", "itertools"):
            return False
    # For a network such as `self.actor`, every `self` has to be followed by `.actor`.
    return len(find_reads(network, parameters)) == len(find_reads(root, parameters))


def _doubt_reliance_on(constructor: ast.Call, network: str) -> Doubt:
    """Make a doubt that looks for code which counts on an optimizer not holding the network."""
    optimizer_name = last_part(assigned_name(parent_of(constructor)) or "")

    def doubt(project: Project) -> str | None:
        if additions := project.calls["add_param_group"]:
            return f"{project.quote(additions[0])} may add the same parameters later."
        for call in project.calls["load_state_dict"]:
            loader = last_part(_owner_text(call))
            if loader == optimizer_name or "opt" in loader.lower():
                return f"{project.quote(call)} could no longer load an older checkpoint."
        for optimizer_class in OPTIMIZERS:
            for call in project.calls[optimizer_class]:
                if call is not constructor and find_reads(network, call):
                    return f"{project.quote(call)} may train the same parameters."
        return None

    return doubt
