"""Edits to a tensor's shape, or to the axis along which a call works.

An *op* is one recorded torch call, and stands for the tensor that the call made. Each public
function yields alternative edits, the likeliest first.
"""

import ast

from upslope.doctor.analysis.trace import Op
from upslope.doctor.edits.changes import (
    Change,
    add_argument,
    append_method,
    bracketed,
    bypass,
    replace,
)
from upslope.doctor.edits.doubts import (
    doubt_other_inputs,
    safe_if_only_the_loss_reads,
    safe_to_reshape,
    safe_to_stop_broadcasting,
)
from upslope.doctor.edits.edit import Edit, Edits, Safe, Safety, Unsafe
from upslope.doctor.edits.recorded import call_of, node_of, operand_for, statement_at
from upslope.doctor.edits.source import (
    arguments_of,
    assignments_to,
    find_calls,
    find_keyword,
    find_reads,
    name_of_module,
    operands_of,
    scope_of,
    starts_before,
    statement_of,
    text_of,
    the_first,
    the_only,
)
from upslope.doctor.syntax import callee

_SQUEEZE = ".squeeze(-1)"
_COLUMN_MAKERS = (".unsqueeze(1)", ".unsqueeze(-1)", ".view(-1, 1)", ".reshape(-1, 1)", "[:, None]")
"""The usual ways to make a column `[batch, 1]` of a vector `[batch]`."""

_Shape = tuple[int, ...]


def set_axis(op: Op, axis: int) -> Edits:
    """Give a softmax or a `gather` another axis.

        Before: probs = F.softmax(logits, dim=0)
        After:  probs = F.softmax(logits, dim=-1)

    A softmax over the last axis is safe, since that is the actions' for one state and for any
    batch. A `gather` may change if only the loss reads it.
    """
    # An op's `origin` is the line that built its torch module, or else the line of its own call.
    is_a_function = op.origin == op.site and callee(call_of(op)) == op.name
    if is_a_function:
        call = call_of(op)
        old_axis = _axis_argument(call)
        safety = Safe(doubt_other_inputs(the_first(operands_of(call))))
    else:  # It is a module, which gets its axis where it is built.
        call = the_only(find_calls(statement_at(op.origin), "Softmax", "LogSoftmax"))
        old_axis = next(iter(arguments_of(call)), None)
        safety = Safe()
    if op.name == "gather":
        safety = safe_if_only_the_loss_reads(call)

    if old_axis is None:
        yield Edit([add_argument(call, f"dim={axis}")], safety)
    else:
        yield Edit([replace(old_axis, str(axis))], safety)


def _axis_argument(call: ast.Call) -> ast.expr | None:
    """Return the axis in a call such as `softmax(x, 0)` or `x.softmax(dim=0)`, if it gives one."""
    if keyword := find_keyword(call, "dim", "axis"):
        return keyword.value
    operands = operands_of(call)  # They are the tensor, any other positionals, and the keywords.
    positional_count = len(operands) - len(call.keywords)
    if positional_count > 1:
        return operands[1]
    return None


def align_shapes(op: Op, left: _Shape, right: _Shape) -> Edits:
    """Stop an op from broadcasting a column `[batch, 1]` and a vector `[batch]` into a square.

        Before: advantages = returns - values
        After:  advantages = returns - values.squeeze(-1)

    `left` and `right` are the shapes of its inputs. It first offers to flatten the column, and then
    to make a column of the vector. That is safe if all but the loss take only a mean or a sum.
    """
    if op.name == "getitem":
        yield from _index_each_row(op)
        return
    left_tensor = op.parents[0]
    right_tensor = op.parents[-1]
    if op.name == "log_prob":  # Its left side is the distribution, which cannot be reshaped.
        yield from _reshape_input(op, right_tensor, right, left)
    elif len(left) >= len(right):  # The column is the side with more axes.
        yield from _reshape_input(op, left_tensor, left, right)
        yield from _reshape_input(op, right_tensor, right, left)
    else:
        yield from _reshape_input(op, right_tensor, right, left)
        yield from _reshape_input(op, left_tensor, left, right)


def _index_each_row(op: Op) -> Edits:
    """Pick one entry from each row, where the script picks every row's entry from all rows.

    Before: chosen = log_probs[:, actions]
    After:  chosen = log_probs[torch.arange(len(log_probs)), actions]
    """
    node = node_of(op)
    match node:
        case ast.Subscript(value=ast.Name(id=matrix), slice=ast.Tuple(elts=[row_index, *_])):
            torch = name_of_module("torch", node)
            change = replace(row_index, f"{torch}.arange(len({matrix}))")
            yield Edit([change], safe_to_stop_broadcasting(node))


def _reshape_input(op: Op, tensor: Op, shape: _Shape, other_shape: _Shape) -> Edits:
    """Make one input of the op, which has `shape`, match the other: where it is made, or here."""
    operand = operand_for(op, tensor)
    method = _reshaping_method(shape, other_shape)
    yield from _reshape_where_made(operand, method)
    change = _undo_column(operand, method) or append_method(operand, method)
    yield Edit([change], safe_to_stop_broadcasting(operand))


def _reshaping_method(shape: _Shape, other_shape: _Shape) -> str:
    """Choose the method call that makes a tensor of this shape match one of the other."""
    is_a_column = shape[-1] == 1
    needs_several_squeezes = shape[-2:] == (1, 1)
    if is_a_column and not needs_several_squeezes:
        return _SQUEEZE
    if is_a_column or len(shape) > len(other_shape):
        return ".flatten()"
    return ".unsqueeze(-1)"


def _reshape_where_made(variable: ast.expr, method: str) -> Edits:
    """Offer to reshape a variable where it is assigned, if that is better than where it is used.

    It is better if the assignment made the needless column itself, or if other code reads the
    variable too, and so may need the same repair.
    """
    earlier_assignments = []
    for assignment in assignments_to(variable):
        if starts_before(assignment, statement_of(variable)):
            earlier_assignments.append(assignment)
    if not earlier_assignments:
        return
    value = earlier_assignments[-1].value
    has_other_uses = len(find_reads(text_of(variable), scope_of(variable))) > 1
    if change := _undo_column(value, method):
        yield Edit([change], safe_to_reshape(value))
    elif has_other_uses and len(earlier_assignments) == 1:
        yield Edit([append_method(value, method)], safe_to_reshape(value))


def _undo_column(node: ast.expr, method: str) -> Change | None:
    """Change `x.unsqueeze(1)` or the like into `x`, if `method` would only squeeze it again."""
    if method != _SQUEEZE or not isinstance(node, ast.Call | ast.Subscript):
        return None
    if not ast.unparse(node).endswith(_COLUMN_MAKERS):
        return None
    return replace(node, text_of(operands_of(node)[0]))


def keep_rows_apart(op: Op) -> Edits:
    """Keep one log-probability for each step, where the op reduces those of all steps to one.

        Before: log_prob = distribution.log_prob(actions).mean()
        After:  log_prob = distribution.log_prob(actions)

        Before: error = F.cross_entropy(logits, actions)
        After:  error = F.cross_entropy(logits, actions, reduction="none")

    It is safe if only the loss reads the result.
    """
    call = call_of(op)
    safety: Safety = safe_to_reshape(call)
    if op.name in ("mean", "sum"):
        log_probs = the_only(operands_of(call))
        if len(op.parents[0].shape) == 1:
            yield Edit([bypass(call)], safety)
        else:  # An action has several parts, whose log-probabilities still have to be added.
            yield Edit([replace(call, f"{bracketed(log_probs)}.sum(-1)")], safety)
        return

    if op.origin != op.site:  # It is a module, which gets its reduction where it is built.
        call = the_only(find_calls(statement_at(op.origin), "CrossEntropyLoss", "NLLLoss"))
        safety = Unsafe("Every other call of that loss gets a number for each row, too.")
    if reduction := find_keyword(call, "reduction"):
        yield Edit([replace(reduction.value, '"none"')], safety)
    else:
        yield Edit([add_argument(call, 'reduction="none"')], safety)
