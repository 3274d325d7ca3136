"""Edits to the one expression that made a recorded tensor.

Most change a value on its way to the loss, and are safe if nothing else reads that value.
"""

import ast
from collections.abc import Iterable

from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.trace import Op, Site
from upslope.doctor.edits.doubts import (
    broadcast_in_the_loss,
    graph_in_the_loss,
    loaded_weights,
    only_in_the_loss,
    other_callers,
    other_inputs,
    shape_in_the_loss,
    sign_in_the_loss,
)
from upslope.doctor.edits.edit import Edit, Edits, Safe, Safety, Unsafe
from upslope.doctor.edits.source import (
    Change,
    UnplacedError,
    add_argument,
    append,
    around,
    assignments,
    atom,
    block_of,
    call_of,
    calls,
    delete,
    first,
    holds,
    in_scope,
    method_on,
    name_for,
    node_of,
    only,
    operands,
    parent,
    reads,
    rename,
    replace,
    scope_of,
    set_operator,
    source_of,
    start_of,
    statement_at,
    statement_of,
    text,
    within,
)
from upslope.doctor.syntax import callee

_TO_TENSOR = ("tensor", "Tensor", "FloatTensor", "as_tensor")
_CUTS = ("detach", "item", "numpy", "tolist", "data")


def operand(op: Op, tensor: Op) -> ast.expr:
    """The expression that gave `op` this input."""
    node = node_of(op)
    given: list[ast.expr] = operands(node)
    if op.name == "log_prob":
        return given[-1]
    if op.name.endswith("_loss") and isinstance(node, ast.Call) and len(node.args) > 1:
        given = node.args  # It may be called through a module, as in `agent.loss(a, b)`.
    tensors = [each for each in given if not isinstance(each, ast.Constant)]
    if isinstance(node, ast.BinOp) and len(op.parents) != len(tensors):
        raise UnplacedError
    return first(tensors[op.parents.index(tensor) :])


def detach(inputs: Iterable[tuple[Op, Op]]) -> Edits:
    """Stop the gradient at these inputs of these ops. That is safe, since no value changes."""
    nodes = [operand(op, tensor) for op, tensor in inputs]
    changes = [append(node, ".detach()") for node in nodes]
    yield Edit(changes, Safe(*map(other_inputs, nodes)))


def draw_without_graph(draw: Op) -> Edits:
    """Call `sample` for `rsample`. The values are the same, and only another loss could tell."""
    call = call_of(draw)
    if callee(call) == "rsample":
        yield Edit([rename(call, "sample")], Safe(other_callers(call)))


def apply(op: Op, tensor: Op, method: str) -> Edits:
    node = operand(op, tensor)
    yield Edit([append(node, method)], only_in_the_loss(node))


def take_logarithm(product: Op, probability: Op) -> Edits:
    node = operand(product, probability)
    if isinstance(node, ast.UnaryOp):
        node = node.operand
    yield Edit([append(node, ".log()")], only_in_the_loss(node))


MIN_AND_MAX = {"min": "max", "max": "min", "minimum": "maximum", "maximum": "minimum"}


def swap_min_and_max(op: Op) -> Edits:
    call = call_of(op)
    if callee(call) in MIN_AND_MAX:
        yield Edit([rename(call, MIN_AND_MAX[callee(call)])], only_in_the_loss(call))


def take_the_highest(sites: Iterable[Site | None]) -> Edits:
    """Call `argmax` for an `argmin` on one of these lines, which NumPy may have made."""
    names = {"argmin": "argmax", "min": "max"}
    safety = Unsafe("The rewards may be costs, and other code may still take the lowest value.")
    for site in filter(None, sites):
        for call in calls(statement_at(site), *names):
            yield Edit([rename(call, names[callee(call)])], safety)


def set_axis(op: Op, axis: int) -> Edits:
    """Give a softmax or a `gather` another axis.

    A softmax over the last axis is safe: it is the actions' for one state and for any batch.
    """
    call = call_of(op) if op.origin == op.site else None
    safety = Safe()
    if call is None or callee(call) != op.name:  # It is a module.
        call = only(calls(statement_at(op.origin), "Softmax", "LogSoftmax"))
        given = [*call.args, *(keyword.value for keyword in call.keywords)]
    else:
        inputs = operands(call)
        named = [keyword.value for keyword in call.keywords if keyword.arg in ("dim", "axis")]
        given = named or inputs[1 : len(inputs) - len(call.keywords)]
        safety = Safe(other_inputs(first(inputs)))
    if op.name == "gather":
        safety = only_in_the_loss(call)
    if given:
        yield Edit([replace(given[0], str(axis))], safety)
    else:
        yield Edit([add_argument(call, f"dim={axis}")], safety)


def align_shapes(op: Op, left: tuple[int, ...], right: tuple[int, ...]) -> Edits:
    """Flatten the column, or else make a column of the other."""
    if op.name == "getitem":
        match node := node_of(op):
            case ast.Subscript(value=ast.Name(id=name), slice=ast.Tuple(elts=[index, *_])):
                rows = f"{name_for('torch', node)}.arange(len({name}))"
                yield Edit([replace(index, rows)], broadcast_in_the_loss(node))
        return
    sides = [(left, op.parents[0]), (right, op.parents[-1])][op.name == "log_prob" :]
    for shape, tensor in sorted(sides, key=lambda side: -len(side[0])):
        node, other = operand(op, tensor), right if shape is left else left
        if shape[-1] == 1 or len(shape) > len(other):
            suffix = ".squeeze(-1)" if shape[-1] == 1 and shape[-2:] != (1, 1) else ".flatten()"
            yield from _reshaped(node, suffix)
        else:
            yield from _reshaped(node, ".unsqueeze(-1)")


def _reshaped(node: ast.expr, suffix: str) -> Edits:
    """Where it is made, if that serves its other uses too or only takes a reshaping away."""
    use = start_of(statement_of(node))
    earlier = [statement for statement in assignments(node) if start_of(statement) < use]
    if earlier:
        value = earlier[-1].value
        is_shared = len(reads(text(node), scope_of(node))) > 1
        if suffix == ".squeeze(-1)" and (flat := _before_unsqueezing(value)):
            yield Edit([replace(value, text(flat))], shape_in_the_loss(value))
        elif is_shared and len(earlier) == 1:
            yield Edit([append(value, suffix)], shape_in_the_loss(value))
    change = append(node, suffix)
    if suffix == ".squeeze(-1)" and (flat := _before_unsqueezing(node)):
        change = replace(node, text(flat))
    yield Edit([change], broadcast_in_the_loss(node))


def _before_unsqueezing(node: ast.expr) -> ast.expr | None:
    ends = (".unsqueeze(1)", ".unsqueeze(-1)", ".view(-1, 1)", ".reshape(-1, 1)", "[:, None]")
    found: ast.expr | None = (
        operands(node)[0]
        if ast.unparse(node).endswith(ends) and isinstance(node, ast.Call | ast.Subscript)
        else None
    )
    return found


def swap_operands(op: Op) -> Edits:
    node = node_of(op)
    if isinstance(node, ast.expr) and len(operands(node)) > 1:
        left, right = operands(node)[:2]
        changes = [replace(left, text(right)), replace(right, text(left))]
        yield Edit(changes, only_in_the_loss(node))


def drop_minus(op: Op) -> Edits:
    node = node_of(op)
    yield Edit([bypassed(node)], sign_in_the_loss(first(operands(node))))


def bypassed(node: ast.expr) -> Change:
    """Leave out this call or operator, and keep what it was applied to."""
    inner, statement = first(operands(node)), parent(node)
    is_in_place = isinstance(statement, ast.Assign) and text(statement.targets[0]) == text(inner)
    if is_in_place and len(block_of(statement)) > 1:
        return delete(statement)
    return replace(node, text(inner))


def negate(op: Op) -> Edits:
    """At the front of the term that this op is in: outside any `mean` or `sum` around it."""
    node = node_of(op)
    if not isinstance(node, ast.expr):
        return
    safety = sign_in_the_loss(node)
    while True:
        outer = parent(parent(node)) if isinstance(parent(node), ast.Attribute) else parent(node)
        if not (isinstance(outer, ast.Call) and callee(outer) in ("mean", "sum")):
            break
        node = outer
    if isinstance(outer, ast.BinOp) and node is outer.right and _is_sum(outer):
        yield Edit([_flipped(outer)], safety)
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        yield Edit([replace(node, text(node.operand))], safety)
    else:
        is_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Div)
        yield Edit([replace(node, "-" + (text(node) if is_product else atom(node)))], safety)


def flip_term(term: Op, ops: Iterable[Op]) -> Edits:
    """Change the term's sign in the first sum among `ops` where it meets another."""
    after = {term}
    for op in ops:
        ours = [tensor for tensor in op.parents if tensor in after]
        if not ours:
            continue
        if op.name in ("add", "sub") and len(op.parents) - len(ours) == 1:
            node = node_of(op)
            value = operand(op, ours[0])
            if op.parents[1] is ours[0] and _is_sum(node):
                yield Edit([_flipped(node)], sign_in_the_loss(value))
            elif isinstance(value, ast.UnaryOp) and isinstance(value.op, ast.USub):
                yield Edit([replace(value, text(value.operand))], sign_in_the_loss(value))
            elif isinstance(node, ast.BinOp):
                yield Edit([replace(value, f"-{atom(value)}")], sign_in_the_loss(value))
            return
        after.add(op)


def _is_sum(node: ast.AST) -> bool:
    return isinstance(getattr(node, "op", None), ast.Add | ast.Sub)


def _flipped(node: ast.BinOp) -> Change:
    return set_operator(node, "-" if isinstance(node.op, ast.Add) else "+")


def normalize_once(op: Op) -> Edits:
    """Mend an op that takes probabilities for logits, or logits for probabilities.

    That is safe, since it gives the same kind of result as before, and now the right one.
    """
    call = call_of(op)
    value = first(operands(call))
    if op.name.startswith("Categorical"):
        wanted = "logits" if op.name.endswith("probs") else "probs"
        named = [keyword for keyword in call.keywords if keyword.arg in ("logits", "probs")]
        given = first([*named, *call.args])
        value = named[0].value if named else call.args[0]
        changes = [replace(given, text(given))._replace(text=f"{wanted}={text(value)}")]
    elif op.name == "softmax" and op.origin == op.site:
        changes = [bypassed(call)]
    elif op.name == "log_softmax" and op.origin == op.site:
        changes = [replace(call, f"{atom(value)}.log()")]
    elif callee(call) == "cross_entropy":
        changes = [rename(call, "nll_loss"), append(value, ".log()")]
    else:
        return
    yield Edit(changes, Safe(other_inputs(value)))


def clip_around_one(clamp: Op, low: float, high: float) -> Edits:
    call = call_of(clamp)
    if len(operands(call)) != 3:
        return
    _, lower, upper = operands(call)
    if high < 1 < low:
        changes = [replace(lower, text(upper)), replace(upper, text(lower))]
    elif low == -high:
        changes = [replace(lower, f"1 - {atom(upper)}"), replace(upper, f"1 + {atom(upper)}")]
    else:
        return
    yield Edit(changes, only_in_the_loss(call))


def clip_before_weighting(clamp: Op, ratio: Op) -> Edits:
    call, product = call_of(clamp), clamp.parents[0]
    other = only([operand(product, factor) for factor in product.parents if factor is not ratio])
    value, *bounds = operands(call)
    if value is node_of(product):
        inside = f"{atom(operand(product, ratio))}.clamp({', '.join(map(text, bounds))})"
        yield Edit([replace(call, f"{inside} * {atom(other)}")], only_in_the_loss(call))


def weight_before_choosing(choice: Op, product: Op, advantages: Op) -> Edits:
    """`min(ratio, clipped) * advantage` is pessimistic only where the advantage is positive."""
    call, weight = call_of(choice), atom(operand(product, advantages))
    if parent(call) is node_of(product):
        terms = ", ".join(f"{atom(argument)} * {weight}" for argument in call.args)
        yield Edit([replace(parent(call), f"{text(call.func)}({terms})")], only_in_the_loss(call))


def choose_the_worse(clamp: Op, product: Op, ours: Op, advantages: Op) -> Edits:
    """The clipped term stands alone, with no minimum against the unclipped one."""
    node = node_of(product)
    if ours is clamp and isinstance(node, ast.BinOp):
        plain = f"{atom(operands(node_of(clamp))[0])} * {atom(operand(product, advantages))}"
        new = f"{name_for('torch', node)}.min({plain}, {text(node)})"
        yield Edit([replace(node, new)], only_in_the_loss(node))


def ratio_from_logs(ratio: Op, comparison: Op) -> Edits:
    node, values = node_of(comparison), comparison.parents[0].value
    if values is None or values.max() > 0 or not isinstance(node, ast.BinOp):
        return
    is_raised = any(op.name == "exp" for op in ancestors([ratio], lambda op: op is not comparison))
    difference = f"{text(node.left)} - {atom(node.right)}"
    if comparison.name == "div" or not is_raised:
        new = difference if is_raised else f"({difference}).exp()"
        yield Edit([replace(node, new)], only_in_the_loss(node))


def keep_rows_apart(op: Op) -> Edits:
    """`op` reduces the log-probabilities of all steps to one number."""
    call = call_of(op)
    safety: Safety = shape_in_the_loss(call)
    if op.name in ("mean", "sum"):
        value = only(operands(call))
        if len(op.parents[0].shape) == 1:
            yield Edit([bypassed(call)], safety)
        else:
            yield Edit([replace(call, f"{atom(value)}.sum(-1)")], safety)
        return
    if op.origin != op.site:
        call = only(calls(statement_at(op.origin), "CrossEntropyLoss", "NLLLoss"))
        safety = Unsafe("Every other call of that loss gets a number for each row, too.")
    given = [keyword.value for keyword in call.keywords if keyword.arg == "reduction"]
    if given:
        yield Edit([replace(given[0], '"none"')], safety)
    else:
        yield Edit([add_argument(call, 'reduction="none"')], safety)


def keep_the_graph(cuts: Iterable[Op]) -> Edits:
    """Let the gradient through the first of these ops, each of which loses that of its input."""
    op = next(iter(cuts), None)
    if op is None:
        return
    node = node_of(op)
    if op.name == "sample":
        if isinstance(node, ast.Call) and callee(node) == "sample":
            yield Edit([rename(node, "rsample")], graph_in_the_loss(node))
        return
    while _cuts(outer := method_on(node)):
        node = outer
    kept = node
    while _cuts(kept):
        kept = first(operands(kept))
    if kept is not node:
        for edit in _with_conversions_removed(node, kept):
            if op.name == "detach":  # That is also how a pretrained part is frozen.
                edit = Edit(edit.changes, Safe(edit.safety.risk_in, loaded_weights))
            yield edit
    elif isinstance(node, ast.Call) and callee(node) in (*_TO_TENSOR, "Variable"):
        yield Edit([_stacked(node)], graph_in_the_loss(node))
        yield Edit([replace(node, text(node.args[0]))], graph_in_the_loss(node))


def _cuts(node: ast.AST | None) -> bool:
    name = callee(node) if isinstance(node, ast.Call) else getattr(node, "attr", "")
    return name in (*_CUTS, "cpu")


def _with_conversions_removed(node: ast.expr, kept: ast.expr) -> Edits:
    """The numbers may have left torch, and be brought back by a later `torch.tensor`."""
    change, outer = replace(node, text(kept)), parent(node)
    safety = graph_in_the_loss(node)
    if isinstance(outer, ast.Call) and callee(outer) in (*_TO_TENSOR, "Variable", "from_numpy"):
        yield Edit([replace(outer, text(kept))], safety)
    elif isinstance(outer, ast.Call) and callee(outer) == "append":
        name = text(operands(outer)[0]).rpartition(".")[2]
        conversions = []
        for call in calls(source_of(node).tree, *_TO_TENSOR):
            if call.args and text(call.args[0]).rpartition(".")[2] == name:
                conversions.append(call)
        changes = [change, *map(_stacked, conversions)]
        yield Edit(changes, graph_in_the_loss(node, *conversions))
    else:
        name = text(outer.targets[0]) if isinstance(outer, ast.Assign) else ""
        back = [c for c in in_scope(node, ast.Call) if callee(c) in _TO_TENSOR and reads(name, c)]
        if back:
            call, value = back[0], first(back[0].args)
            both = graph_in_the_loss(node, call)
            if isinstance(value, ast.BinOp) and text(value.left) == name:  # Times a list, say.
                sign = source_of(value).text[slice(*set_operator(value, "")[1:3])]
                new = f"{name} {sign} {text(call.func)}({text(value.right)})"
                yield Edit([change, replace(call, new)], both)
            yield Edit([change, replace(call, text(value))], both)
        yield Edit([change], safety)


def _stacked(call: ast.Call) -> Change:
    return replace(call, f"{name_for('torch', call)}.stack({text(first(call.args))})")


def reuse_draw(one: Op, other: Op) -> Edits:
    """Use the earlier draw for the later. That is safe if its variable is sure to hold it there."""
    earlier, later = sorted([node_of(one), node_of(other)], key=start_of)
    statement = parent(earlier)
    if not isinstance(statement, ast.Assign) or scope_of(earlier) is not scope_of(later):
        return
    name = text(statement.targets[0])
    is_sure = any(holds(sibling, later) for sibling in block_of(statement))
    for assignment in assignments(statement.targets[0]):
        if start_of(statement) < start_of(assignment) < start_of(statement_of(later)):
            is_sure = False
    safety = Safe() if is_sure else Unsafe(f"On another path, `{name}` may not hold that draw.")
    yield Edit([replace(later, name)], safety)


def sample_instead(op: Op, is_logits: bool) -> Edits:
    """Draw an action in place of an argmax: `op` itself, or one in NumPy that `op` leads out to.

    That is safe in the loop that trains. Evaluation, which should stay greedy, may share any other.
    """
    call = only(calls(statement_at(op.site), "argmax"))
    given = first(operands(call))
    safety: Safety = Unsafe("Evaluation may use that line too, and would no longer be greedy.")
    is_in_training = any(calls(loop, "backward") for loop in around(call, ast.For, ast.While))
    if is_in_training and not around(call, ast.IfExp) and not _is_in_a_branch_of_a_loop(call):
        safety = Safe(other_callers(call))
    if isinstance(given, ast.Attribute) and given.attr in ("probs", "logits"):
        new = f"{text(given.value)}.sample()"
    elif op.name == "argmax":
        family = f"{name_for('torch', call)}.distributions.Categorical"
        family = "Categorical" if reads("Categorical", source_of(call).tree) else family
        keyword = "logits=" if is_logits else ""
        new = f"{family}({keyword}{text(given)}).sample()"
    elif not is_logits:
        new = f"{name_for('numpy', call)}.random.choice({op.parents[0].shape[-1]}, p={text(given)})"
    else:
        return
    yield Edit([replace(call, new)], safety)


def _is_in_a_branch_of_a_loop(node: ast.AST) -> bool:
    return any(around(branch, ast.For, ast.While) for branch in around(node, ast.If))


def avoid_singularity(site: Site | None) -> Edits:
    """Add 1e-8 to a deviation or a probability that may be zero. No other value would show it."""
    statement = statement_at(site)
    nodes: list[ast.BinOp | ast.AugAssign] = [
        *within(statement, ast.BinOp),
        *within(statement, ast.AugAssign),
    ]
    for node in nodes:
        divisor = operands(node)[1]
        values = [divisor, *(assignment.value for assignment in assignments(divisor))]
        is_deviation = any(isinstance(v, ast.Call) and callee(v) == "std" for v in values)
        if isinstance(node.op, ast.Div) and is_deviation:
            yield Edit([replace(divisor, f"{text(divisor)} + 1e-8")], Safe())
    for call in calls(statement, "log"):
        value = first(operands(call))
        yield Edit([replace(value, f"{text(value)} + 1e-8")], Safe())


def divide_inputs(entries: Iterable[Op], divisor: int) -> Edits:
    """Divide the input at each recorded call of the network."""
    changes = []
    for op in {(op.site, op.span): op for op in entries}.values():
        given = first(call_of(op).args)
        changes.append(replace(given, f"{atom(given)} / {divisor}"))
    risk = f"Every other caller of the network must divide by {divisor} too, and only once."
    yield Edit(changes, Unsafe(risk))
