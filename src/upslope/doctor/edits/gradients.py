"""Edits that stop a gradient, or let one through.

An *op* is one recorded torch call, and stands for the tensor that the call made. Each public
function yields alternative edits, the likeliest first. A *cut* is a method or an attribute that
gives a tensor's numbers without their gradient, such as `detach`, `item` or `data`.
"""

import ast
from collections.abc import Iterable

from upslope.doctor.analysis.trace import Op
from upslope.doctor.edits.changes import Change, append_method, operator_of, rename_call, replace
from upslope.doctor.edits.doubts import (
    doubt_other_callers,
    doubt_other_inputs,
    find_loaded_weights,
    safe_to_keep_gradient,
)
from upslope.doctor.edits.edit import Edit, Edits, Safe
from upslope.doctor.edits.recorded import call_of, node_of, operand_for
from upslope.doctor.edits.source import (
    assigned_name,
    find_calls,
    find_in_scope,
    find_reads,
    is_call_of,
    last_part,
    member_taken_from,
    name_of_module,
    operands_of,
    parent_of,
    source_of,
    text_of,
    the_first,
)
from upslope.doctor.syntax import callee

_CUTS = ("detach", "item", "numpy", "tolist", "data", "cpu")
"""`cpu` keeps the gradient. It is listed so that all of `x.detach().cpu().numpy()` is removed."""
_TO_TENSOR = ("tensor", "Tensor", "FloatTensor", "as_tensor")
"""The calls that make a new tensor from plain numbers."""


def detach(inputs: Iterable[tuple[Op, Op]]) -> Edits:
    """Stop the gradient at some inputs, each given as an op and one of the tensors that it takes.

        Before: loss = -(log_prob * advantage).mean()
        After:  loss = -(log_prob * advantage.detach()).mean()

    No value changes, so it is safe unless another caller may pass something that is no tensor.
    """
    changes = []
    doubts = []
    for op, tensor in inputs:
        operand = operand_for(op, tensor)
        changes.append(append_method(operand, ".detach()"))
        doubts.append(doubt_other_inputs(operand))
    yield Edit(changes, Safe(*doubts))


def sample_without_gradient(draw: Op) -> Edits:
    """Draw an action through which no gradient flows.

        Before: action = distribution.rsample()
        After:  action = distribution.sample()

    The values are the same, so it is safe unless another caller's loss may need the gradient.
    """
    call = call_of(draw)
    if callee(call) == "rsample":
        yield Edit([rename_call(call, "sample")], Safe(doubt_other_callers(call)))


def restore_gradient(cuts: Iterable[Op]) -> Edits:
    """Let the gradient through the first of these ops, each of which loses that of its input.

        Before: values = critic(states).detach()
        After:  values = critic(states)

        Before: loss = torch.tensor(losses).sum()
        After:  loss = torch.stack(losses).sum()

    It also calls `rsample` for `sample`. It is safe if all readers but the loss detach the value.
    """
    op = next(iter(cuts), None)
    if op is None:
        return
    node = node_of(op)
    if op.name == "sample":
        if isinstance(node, ast.Call) and callee(node) == "sample":
            yield Edit([rename_call(node, "rsample")], safe_to_keep_gradient(node))
        return

    chain = _with_following_cuts(node)
    if _is_a_cut(chain):
        for edit in _remove_cuts(chain):
            if op.name == "detach":  # It may freeze a pretrained part, which is one more risk.
                find_own_risk = edit.safety.risk_in
                yield Edit(edit.changes, Safe(find_own_risk, find_loaded_weights))
            else:
                yield edit
    elif isinstance(chain, ast.Call) and callee(chain) in (*_TO_TENSOR, "Variable"):
        # In `torch.tensor(x)`, `x` may be a list of tensors, or else a tensor already.
        safety = safe_to_keep_gradient(chain)
        yield Edit([_stack_instead(chain)], safety)
        yield Edit([replace(chain, text_of(chain.args[0]))], safety)


def _is_a_cut(node: ast.AST) -> bool:
    """Tell whether the node ends in a cut, as `x.item()` and `x.data` do."""
    if isinstance(node, ast.Attribute):
        return node.attr in _CUTS
    return is_call_of(node, *_CUTS)


def _with_following_cuts(node: ast.AST) -> ast.AST:
    """Extend the node over the cuts that follow it: from `x.detach()` to `x.detach().numpy()`."""
    member = member_taken_from(node)
    if member is not None and _is_a_cut(member):
        return _with_following_cuts(member)
    return node


def _without_cuts(node: ast.AST) -> ast.AST:
    """Return what a chain of cuts starts from: `x` for `x.detach().cpu().numpy()`."""
    while _is_a_cut(node):
        node = the_first(operands_of(node))
    return node


def _remove_cuts(chain: ast.AST) -> Edits:
    """Take out a chain of cuts, and any `torch.tensor` that brings its numbers back into torch."""
    tensor_text = text_of(_without_cuts(chain))
    removal = replace(chain, tensor_text)
    parent = parent_of(chain)

    if is_call_of(parent, *_TO_TENSOR, "Variable", "from_numpy"):  # `torch.tensor(x.item())`
        yield Edit([replace(parent, tensor_text)], safe_to_keep_gradient(chain))
    elif is_call_of(parent, "append"):  # `kept.append(x.item())`, and later `torch.tensor(kept)`
        kept_list = operands_of(parent)[0]
        conversions = _conversions_of_list(kept_list)
        changes = [removal]
        for conversion in conversions:
            changes.append(_stack_instead(conversion))
        yield Edit(changes, safe_to_keep_gradient(chain, *conversions))
    else:
        if variable := assigned_name(parent):  # `y = x.numpy()`, and later `torch.tensor(y)`
            yield from _remove_round_trip(chain, removal, variable)
        yield Edit([removal], safe_to_keep_gradient(chain))


def _conversions_of_list(numbers: ast.expr) -> list[ast.Call]:
    """Find the calls in the file that make a tensor of a list, whichever object holds the list."""
    list_name = last_part(text_of(numbers))
    conversions = []
    for call in find_calls(source_of(numbers).tree, *_TO_TENSOR):
        if call.args and last_part(text_of(call.args[0])) == list_name:
            conversions.append(call)
    return conversions


def _remove_round_trip(chain: ast.AST, removal: Change, variable: str) -> Edits:
    """Remove the cuts together with the first `torch.tensor` that reads their variable."""
    conversions = []
    for call in find_in_scope(chain, ast.Call):
        if callee(call) in _TO_TENSOR and find_reads(variable, call):
            conversions.append(call)
    if not conversions:
        return
    conversion = conversions[0]
    argument = the_first(conversion.args)
    safety = safe_to_keep_gradient(chain, conversion)
    if isinstance(argument, ast.BinOp) and text_of(argument.left) == variable:
        # In `torch.tensor(y * returns)`, `returns` may be a list that still has to be converted.
        converted_right = f"{text_of(conversion.func)}({text_of(argument.right)})"
        new_text = f"{variable} {operator_of(argument)} {converted_right}"
        yield Edit([removal, replace(conversion, new_text)], safety)
    yield Edit([removal, replace(conversion, text_of(argument))], safety)


def _stack_instead(conversion: ast.Call) -> Change:
    """Change `torch.tensor(items)` into `torch.stack(items)`, which keeps the items' gradients."""
    torch = name_of_module("torch", conversion)
    items = text_of(the_first(conversion.args))
    return replace(conversion, f"{torch}.stack({items})")
