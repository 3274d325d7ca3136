"""The conditions under which edits are safe. Each is checked on the text, whether or not it ran.

A *doubt* is a function that searches the user's project for one way in which an edit could do harm.
It returns a sentence about what it has found, or None. `Safe(doubt, ...)` marks an edit as safe
unless one of its doubts finds something.

A *read* is an expression that may hold the edited value, or something made from it, and a *flow* is
the graph of all such reads. A read *leads to the loss* if the value goes on from it to `backward`.
A *term* is one number of the loss, such as a mean over the batch. Other code may log the loss and
its terms as before, so a value is not followed beyond them.
"""

import ast
from collections.abc import Callable, Sequence

from upslope.doctor.edits.edit import Doubt, Safe
from upslope.doctor.edits.flow import LIST_STORES, Flow, Read
from upslope.doctor.edits.project import Project
from upslope.doctor.edits.source import (
    any_calls,
    any_contains,
    assignments_to,
    enclosing,
    has_operator,
    is_call_of,
    is_within_call_of,
    member_taken_from,
    operands_of,
    parameters_of,
    parent_of,
    statement_of,
    text_of,
)
from upslope.doctor.syntax import callee

_LOSSES = ("mse_loss", "smooth_l1_loss", "huber_loss")
_ORDERINGS = (ast.Lt, ast.LtE, ast.Gt, ast.GtE)
_RANKINGS = ("min", "max", "argmin", "argmax", "sorted", "argsort")
_GRADIENTS_OFF = ("no_grad", "inference_mode")
_SPELLINGS_OF_TORCH_LOAD = ("torch.", "T.", "th.", "load")
"""How a call of torch's `load` starts, as opposed to `json.load` or `np.load`."""

_IsUnharmed = Callable[[Read, Flow], bool]
"""Tells whether a read, and all that comes of it, works as well after the edit as before."""


def safe_if_only_the_loss_reads(*nodes: ast.AST) -> Safe:
    """Let these values change if only the loss reads them, until they are reduced to a term."""
    return Safe(_doubt_other_readers(nodes, _makes_a_term), doubt_other_callers(nodes[0]))


def safe_to_negate(node: ast.AST) -> Safe:
    """Let a value change its sign if only the loss reads it, or it is logged through `item()`.

    Nothing may be chosen by its size either, such as the best model so far.
    """

    def is_unharmed(read: Read, flow: Flow) -> bool:
        """Tell whether one use of the value goes into the loss, or is only logged by `.item()`."""
        return _makes_a_term(read, flow) or _has_method_call(read.node, "item")

    other_readers = _doubt_other_readers([node], is_unharmed)
    return Safe(other_readers, doubt_other_callers(node), _doubt_comparisons(node))


def safe_to_reshape(node: ast.AST) -> Safe:
    """Let a value get another shape if only the loss reads it."""
    other_readers = _doubt_other_readers([node], _makes_a_term, may_crash=True)
    return Safe(other_readers, doubt_other_callers(node))


def safe_to_stop_broadcasting(node: ast.AST) -> Safe:
    """Let a value get another shape if every reader but the loss takes only its mean or sum."""

    def is_unharmed(read: Read, flow: Flow) -> bool:
        return _makes_a_term(read, flow) or _is_reduced_to_a_number(read.node)

    other_readers = _doubt_other_readers([node], is_unharmed, may_crash=True)
    return Safe(other_readers, doubt_other_callers(node))


def safe_to_keep_gradient(*nodes: ast.AST) -> Safe:
    """Let these values keep their gradient if all but the loss take them without it."""

    def is_unharmed(read: Read, flow: Flow) -> bool:
        if _makes_the_loss(read, flow) or _is_detached(read.node):
            return True
        # A call that is made with gradients off returns none, whatever its function keeps.
        return isinstance(read.node, ast.Call) and _is_under_no_grad(read.node)

    return Safe(_doubt_other_readers(nodes, is_unharmed, may_crash=True))


def safe_if_only_the_sum_reads(*nodes: ast.AST) -> Safe:
    """Let these values change if only the discounted sum reads them, which was measured wrong."""

    def is_unharmed(read: Read, flow: Flow) -> bool:
        if _makes_a_term(read, flow):
            return True
        is_edited_or_leads_to_loss = flow.leads_to_loss(read) or read in flow.starts
        return is_edited_or_leads_to_loss and _is_in_a_discounted_term(read.node)

    return Safe(_doubt_other_readers(nodes, is_unharmed), doubt_other_callers(nodes[0]))


def safe_to_empty(lists: Sequence[ast.expr]) -> Safe:
    """Let lists be emptied if only the loss reads them. Here even their length matters."""

    def doubt(project: Project) -> str | None:
        flow = Flow(lists, project)
        for read in flow.reads_until(_makes_a_term):
            if not flow.leads_to_loss(read) and not _has_method_call(read.node, *LIST_STORES):
                return f"{project.quote(read.node)} also reads what it empties."
        return None

    return Safe(doubt)


def _doubt_other_readers(
    nodes: Sequence[ast.AST], is_unharmed: _IsUnharmed, may_crash: bool = False
) -> Doubt:
    """Make a doubt that looks for a read of these values which does not lead to the loss.

    An edit that changes a type or a shape `may_crash` a reader. Then even a read that leads to the
    loss counts, if it is in a branch that the rerun may not have taken.
    """

    def needs_no_check(read: Read, flow: Flow) -> bool:
        return _is_bookkeeping(read, flow) or is_unharmed(read, flow)

    def doubt(project: Project) -> str | None:
        flow = Flow(nodes, project)
        for read in flow.reads_until(needs_no_check):
            # The edited value is known to reach the loss. If the flow does not show that, it has
            # lost track of the value, and may have missed other readers too.
            if read in flow.starts and not flow.leads_to_loss(read):
                return "Not every reader of the value that it changes could be found."
            is_untested = may_crash and _is_in_a_side_branch(read.node, edited=nodes[0])
            has_another_purpose = not flow.leads_to_loss(read) and not _is_discarded(read, flow)
            if is_untested or has_another_purpose:
                return f"{project.quote(read.node)} also reads the value that it changes."
        return None

    return doubt


def _doubt_comparisons(node: ast.AST) -> Doubt:
    """Make a doubt that looks for code, outside the loss, which ranks this value by its size."""

    def doubt(project: Project) -> str | None:
        flow = Flow([node], project)
        for read in flow.reads_until(_is_bookkeeping):
            if _is_ranked(read.node) and not flow.leads_to_loss(read):
                return f"{project.quote(read.node)} compares the value whose sign it changes."
        return None

    return doubt


def doubt_other_callers(node: ast.AST) -> Doubt:
    """Make a doubt that looks for calls of the node's function with different arguments.

    One of those may use the function for a purpose that the rerun did not measure.
    """

    def doubt(project: Project) -> str | None:
        callers = project.callers_of(node)
        for call in callers[1:]:
            if _argument_texts(call) != _argument_texts(callers[0]):
                return f"It changes `{callee(call)}` for every caller, and there are several."
        return None

    return doubt


def doubt_other_inputs(node: ast.expr) -> Doubt:
    """Make a doubt that looks for different callers if the node is its function's parameter.

    Another caller may then pass anything for it, such as a plain number in place of a tensor.
    """

    def doubt(project: Project) -> str | None:
        functions = enclosing(node, ast.FunctionDef)
        is_a_parameter = functions and text_of(node) in parameters_of(functions[0])
        if not is_a_parameter or assignments_to(node):
            return None
        other_callers = doubt_other_callers(node)
        return other_callers(project)

    return doubt


def doubt_any_use_of(attribute: str, harm: str) -> Doubt:
    """Make a doubt that looks for an attribute of this name, and quotes its line before `harm`."""

    def doubt(project: Project) -> str | None:
        uses = project.fields[attribute]
        if uses:
            return f"{project.quote(uses[0])} {harm}."
        return None

    return doubt


def find_loaded_weights(project: Project) -> str | None:
    """Tell of weights that come from a file, if any do. They may be frozen on purpose."""
    loads = project.calls["from_pretrained"] + project.calls["load_file"]
    for call in project.calls["load"]:
        if text_of(call.func).startswith(_SPELLINGS_OF_TORCH_LOAD):
            loads.append(call)
    if loads:
        return f"{project.quote(loads[0])} loads weights, which may be frozen on purpose."
    return None


def find_unseen_programs(project: Project) -> str | None:
    """Tell of code that makes every edit unsafe: a file that cannot be parsed, or a second trainer.

    The rerun has tested only one of two trainers that share the edited file.
    """
    if project.unparsed_files:
        return f"{project.unparsed_files[0]} may use what it changes, and could not be parsed."
    if len(project.training_files) > 1:
        two_files = " and ".join(project.training_files[:2])
        return f"Training code in both {two_files} may use that line."
    return None


def _makes_a_term(read: Read, flow: Flow) -> bool:
    """Tell whether the read's statement makes the loss, or one number that goes into it."""
    if _makes_the_loss(read, flow):
        return True
    return flow.leads_to_loss(read) and _is_reduced_to_a_number(read.node)


def _makes_the_loss(read: Read, flow: Flow) -> bool:
    """Tell whether the read's statement calls `backward`, or makes what that is called on."""
    if is_within_call_of(read.node, "backward"):
        return True
    return any(_has_method_call(later.node, "backward") for later in flow.next_reads[read])


def _is_reduced_to_a_number(node: ast.AST) -> bool:
    """Tell whether the node is within a mean, a sum or a loss that is taken over all axes."""
    for call in enclosing(parent_of(node), ast.Call):
        if call.keywords:  # It may have a `dim` or a `reduction`.
            continue
        if callee(call) in _LOSSES:
            return True
        if callee(call) in ("mean", "sum") and len(operands_of(call)) == 1:
            return True
    return False


def _is_detached(node: ast.AST) -> bool:
    """Tell whether the methods after the node drop its gradient, as in `node[0].cpu().detach()`.

    A `numpy()` that comes first does not count, since it fails on a tensor with a gradient.
    """
    parent = parent_of(node)
    if isinstance(parent, ast.Subscript) and node is parent.value:
        node = parent
    call = member_taken_from(node)
    while isinstance(call, ast.Call) and callee(call) != "numpy":
        if callee(call) in ("detach", "item"):
            return True
        call = member_taken_from(call)
    return False


def _is_under_no_grad(node: ast.AST) -> bool:
    """Tell whether a `with` or a decorator around the node turns gradients off."""
    contexts_and_decorators: list[ast.AST] = []
    for block in enclosing(node, ast.With):
        contexts_and_decorators += block.items
    for function in enclosing(node, ast.FunctionDef):
        contexts_and_decorators += function.decorator_list
    return any_calls(contexts_and_decorators, *_GRADIENTS_OFF)


def _is_in_a_discounted_term(node: ast.AST) -> bool:
    """Tell whether the node is in a product that is added to something, as in `r + gamma * v`."""
    is_in_a_product = False
    for operation in enclosing(node, ast.BinOp, ast.AugAssign):  # The innermost comes first.
        if has_operator(operation, ast.Mult):
            is_in_a_product = True
        elif is_in_a_product and has_operator(operation, ast.Add):
            return True
    return False


def _is_bookkeeping(read: Read, flow: Flow) -> bool:
    """Tell whether the read only counts, fills or empties a list, and looks at nothing in it."""
    parent = parent_of(read.node)
    if isinstance(parent, ast.Subscript) and read.node is parent.value:
        # `items[i] = x` and `del items[i]` do not look at the item, but `items[i] += x` does.
        is_augmented = isinstance(parent_of(parent), ast.AugAssign)
        return not isinstance(parent.ctx, ast.Load) and not is_augmented
    if is_call_of(parent, "len"):
        return True
    return _has_method_call(read.node, *LIST_STORES, "clear", "reverse")


def _is_discarded(read: Read, flow: Flow) -> bool:
    """Tell whether the value is in a returned tuple, and this caller never looks at that part."""
    is_unpacked = isinstance(parent_of(read.node), ast.Assign | ast.Subscript)
    return read.tuple_position is not None and is_unpacked and not flow.next_reads[read]


def _is_ranked(node: ast.AST) -> bool:
    """Tell whether the node is within a `<` or a `>`, or a call such as `max` or `sorted`."""
    for comparison in enclosing(node, ast.Compare):
        for operator in comparison.ops:
            if isinstance(operator, _ORDERINGS):
                return True
    return is_within_call_of(parent_of(node), *_RANKINGS)


def _is_in_a_side_branch(node: ast.AST, edited: ast.AST) -> bool:
    """Tell whether the node is in a branch of an `if` that the rerun may not have taken.

    A branch is known to be taken if it has the edited code or a call of `backward`.
    """
    statement = statement_of(node)
    for choice in enclosing(parent_of(statement), ast.If):
        for branch in choice.body, choice.orelse:
            if not any_contains(branch, statement):
                continue
            is_known_to_run = any_contains(branch, edited) or any_calls(branch, "backward")
            if not is_known_to_run:
                return True
    return False


def _has_method_call(node: ast.AST, *methods: str) -> bool:
    """Tell whether one of these methods is called directly on the node."""
    return is_call_of(member_taken_from(node), *methods)


def _argument_texts(call: ast.Call) -> list[str]:
    """Spell a call's arguments in a standard way, so that their layout makes no difference."""
    return [ast.unparse(argument) for argument in [*call.args, *call.keywords]]
