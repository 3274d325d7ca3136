"""Edits to how a policy's outputs become probabilities, log-probabilities and actions.

An *op* is one recorded torch call, and stands for the tensor that the call made. Each public
function yields an edit if the code is in a form that it knows.
"""

import ast

from upslope.doctor.analysis.trace import Op
from upslope.doctor.edits.changes import (
    append_method,
    bracketed,
    bypass,
    overwrite,
    rename_call,
    replace,
)
from upslope.doctor.edits.doubts import (
    doubt_other_callers,
    doubt_other_inputs,
    safe_if_only_the_loss_reads,
)
from upslope.doctor.edits.edit import Edit, Edits, Safe, Safety, Unsafe
from upslope.doctor.edits.recorded import call_of, node_of, operand_for, statement_at
from upslope.doctor.edits.source import (
    any_calls,
    any_contains,
    assignments_to,
    block_of,
    enclosing,
    enclosing_loops,
    find_calls,
    find_keyword,
    find_reads,
    name_of_module,
    operands_of,
    parent_of,
    scope_of,
    source_of,
    start_of,
    statement_of,
    text_of,
    the_first,
    the_only,
)
from upslope.doctor.syntax import callee


def call_method_on_input(op: Op, tensor: Op, method: str) -> Edits:
    """Call a method, such as ".log_softmax(-1)", on one of the op's input tensors.

        Before: log_prob = logits.gather(1, actions)
        After:  log_prob = logits.log_softmax(-1).gather(1, actions)

    It is safe if only the loss reads the result.
    """
    operand = operand_for(op, tensor)
    yield Edit([append_method(operand, method)], safe_if_only_the_loss_reads(operand))


def take_logarithm(product: Op, probability: Op) -> Edits:
    """Take the logarithm of the probability in a product. It is safe if only the loss reads it.

    Before: loss = -prob * advantage
    After:  loss = -prob.log() * advantage
    """
    factor = operand_for(product, probability)
    if isinstance(factor, ast.UnaryOp):  # A minus has to stay outside the logarithm.
        factor = factor.operand
    yield Edit([append_method(factor, ".log()")], safe_if_only_the_loss_reads(factor))


def normalize_once(op: Op) -> Edits:
    """Mend an op that takes probabilities for logits, or logits for probabilities.

        Before: distribution = Categorical(logits=probs)
        After:  distribution = Categorical(probs=probs)

        Before: log_probs = F.log_softmax(probs, dim=-1)
        After:  log_probs = probs.log()

    It gives the same kind of result as before, so it is safe unless the input comes straight from
    several callers.
    """
    call = call_of(op)
    value = the_first(operands_of(call))
    # An op's `origin` is the line that built its torch module, or else the line of its own call.
    is_a_function = op.origin == op.site
    if op.name.startswith("Categorical"):
        # The op is "Categorical.probs" or "Categorical.logits", after what the script passed.
        right_keyword = "logits" if op.name.endswith("probs") else "probs"
        keyword = find_keyword(call, "logits", "probs")
        value = keyword.value if keyword else the_first(call.args)
        old_argument = keyword or value
        changes = [overwrite(old_argument, f"{right_keyword}={text_of(value)}")]
    elif op.name == "softmax" and is_a_function:
        changes = [bypass(call)]
    elif op.name == "log_softmax" and is_a_function:
        changes = [replace(call, f"{bracketed(value)}.log()")]
    elif callee(call) == "cross_entropy":
        changes = [rename_call(call, "nll_loss"), append_method(value, ".log()")]
    else:
        return
    yield Edit(changes, Safe(doubt_other_inputs(value)))


def reuse_draw(draw: Op, other_draw: Op) -> Edits:
    """Use the earlier of two draws in place of the later, after `action = distribution.sample()`.

        Before: log_prob = distribution.log_prob(distribution.sample())
        After:  log_prob = distribution.log_prob(action)

    It is safe if the variable is sure to still hold the earlier draw there.
    """
    earlier, later = sorted([node_of(draw), node_of(other_draw)], key=start_of)
    assignment = parent_of(earlier)
    if not isinstance(assignment, ast.Assign) or scope_of(earlier) is not scope_of(later):
        return
    name = text_of(assignment.targets[0])
    safety: Safety = Safe()
    if not _still_holds(assignment, later):
        safety = Unsafe(f"On another path, `{name}` may not hold that draw.")
    yield Edit([replace(later, name)], safety)


def _still_holds(assignment: ast.Assign, later: ast.AST) -> bool:
    """Tell whether an assignment has surely run by a later node, with no other in between."""
    if not any_contains(block_of(assignment), later):
        return False
    for reassignment in assignments_to(assignment.targets[0]):
        if start_of(assignment) < start_of(reassignment) < start_of(statement_of(later)):
            return False
    return True


def sample_instead(op: Op, is_logits: bool) -> Edits:
    """Draw an action where the script takes the likeliest.

        Before: action = probs.argmax()
        After:  action = Categorical(probs).sample()

    The op is the `argmax` itself, or else it hands the policy's output to NumPy's `argmax`.
    `is_logits` says whether that output is logits, and not probabilities. The edit is safe only
    in the loop that trains, since evaluation should stay greedy and may share any other code.
    """
    call = the_only(find_calls(statement_at(op.site), "argmax"))
    scores = the_first(operands_of(call))
    if isinstance(scores, ast.Attribute) and scores.attr in ("probs", "logits"):
        draw = f"{text_of(scores.value)}.sample()"  # The script has a distribution already.
    elif op.name == "argmax":
        keyword = "logits=" if is_logits else ""
        draw = f"{_name_of_categorical(call)}({keyword}{text_of(scores)}).sample()"
    elif not is_logits:  # The `argmax` is NumPy's, whose `choice` takes only probabilities.
        numpy = name_of_module("numpy", call)
        action_count = op.parents[0].shape[-1]
        draw = f"{numpy}.random.choice({action_count}, p={text_of(scores)})"
    else:
        return

    safety: Safety = Unsafe("Evaluation may use that line too, and would no longer be greedy.")
    if _is_only_for_training(call):
        safety = Safe(doubt_other_callers(call))
    yield Edit([replace(call, draw)], safety)


def _name_of_categorical(node: ast.AST) -> str:
    """Return how the node's file can refer to torch's `Categorical`."""
    torch = name_of_module("torch", node)
    if find_reads("Categorical", source_of(node).tree):
        return "Categorical"
    return f"{torch}.distributions.Categorical"


def _is_only_for_training(node: ast.AST) -> bool:
    """Tell whether the node is in a loop that calls `backward`, and in no branch within a loop.

    Such a branch may be the one that the script takes when it evaluates.
    """
    if enclosing(node, ast.IfExp):
        return False
    for choice in enclosing(node, ast.If):
        if enclosing_loops(choice):
            return False
    return any_calls(enclosing_loops(node), "backward")
