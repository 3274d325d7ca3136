"""Edits to the one expression that made a recorded tensor."""

import ast
from collections.abc import Iterable
from typing import Any

from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.trace import Op, Site
from upslope.doctor.edits.source import (
    Change,
    Edits,
    UnplacedError,
    add_argument,
    append,
    assignments,
    atom,
    calls,
    class_or_module_of,
    delete,
    in_scope,
    name_for,
    node_of,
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
    return tensors[op.parents.index(tensor)]


def detach(inputs: Iterable[tuple[Op, Op]]) -> Edits:
    """Each is an op, and the input that should pass no gradient on."""
    yield [append(operand(op, tensor), ".detach()") for op, tensor in inputs]


def apply(op: Op, tensor: Op, method: str) -> Edits:
    yield [append(operand(op, tensor), method)]


def take_logarithm(product: Op, probability: Op) -> Edits:
    node = operand(product, probability)
    yield [append(node.operand if isinstance(node, ast.UnaryOp) else node, ".log()")]


def call_instead(op: Op, names: dict[str, str]) -> Edits:
    """Another function, by the name that the script called."""
    call = node_of(op)
    if isinstance(call, ast.Call) and callee(call) in names:
        yield [rename(call, names[callee(call)])]


def rename_at(sites: Iterable[Site | None], names: dict[str, str]) -> Edits:
    """As `call_instead`, for a call on one of these lines that NumPy may have made."""
    for site in filter(None, sites):
        yield from ([rename(c, names[callee(c)])] for c in calls(statement_at(site), *names))


MIN_AND_MAX = {"min": "max", "max": "min", "minimum": "maximum", "maximum": "minimum"}


def set_axis(op: Op, axis: int) -> Edits:
    call = node_of(op) if op.origin == op.site else None
    if call is None or callee(call) != op.name:  # It is a module.
        [call] = calls(statement_at(op.origin), "Softmax", "LogSoftmax")
        given = [*call.args, *(each.value for each in call.keywords)]
    else:
        named = [each.value for each in call.keywords if each.arg in ("dim", "axis")]
        given = named or operands(call)[1 : len(operands(call)) - len(call.keywords)]
    yield [replace(given[0], str(axis)) if given else add_argument(call, f"dim={axis}")]


def align_shapes(op: Op, left: tuple[int, ...], right: tuple[int, ...]) -> Edits:
    """Flatten the column, or else make a column of the other."""
    if op.name == "getitem":
        node = node_of(op)
        if isinstance(node.value, ast.Name) and isinstance(node.slice, ast.Tuple):
            rows = f"{name_for('torch', node)}.arange(len({node.value.id}))"
            yield [replace(node.slice.elts[0], rows)]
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
    earlier = [each for each in assignments(node) if start_of(each) < start_of(statement_of(node))]
    for value in [each.value for each in earlier[-1:]]:
        is_shared = len(reads(text(node), scope_of(node))) > 1
        if suffix == ".squeeze(-1)" and (flat := _before_unsqueezing(value)):
            yield [replace(value, text(flat))]
        elif is_shared and len(earlier) == 1:
            yield [append(value, suffix)]
    flat = _before_unsqueezing(node) if suffix == ".squeeze(-1)" else None
    yield [replace(node, text(flat)) if flat else append(node, suffix)]


def _before_unsqueezing(node: ast.expr) -> ast.expr | None:
    ends = (".unsqueeze(1)", ".unsqueeze(-1)", ".view(-1, 1)", ".reshape(-1, 1)", "[:, None]")
    found: ast.expr | None = (
        operands(node)[0]
        if ast.unparse(node).endswith(ends) and isinstance(node, ast.Call | ast.Subscript)
        else None
    )
    return found


def swap_operands(op: Op) -> Edits:
    left, right = operands(node_of(op))[:2]
    yield [replace(left, text(right)), replace(right, text(left))]


def unwrap(op: Op) -> Edits:
    """Leave out this call or operator, and keep what it was applied to."""
    node = node_of(op)
    if change := bypassed(node) if op.origin == op.site or op.name == "neg" else None:
        yield [change]


def bypassed(node: ast.expr) -> Change:
    inner, statement = operands(node)[0], parent(node)
    if isinstance(statement, ast.Assign) and text(statement.targets[0]) == text(inner):
        return delete(statement)
    return replace(node, text(inner))


def negate(op: Op) -> Edits:
    """At the front of the term that this op is in: outside any `mean` or `sum` around it."""
    node = node_of(op)
    while True:
        outer = parent(parent(node)) if isinstance(parent(node), ast.Attribute) else parent(node)
        if not (isinstance(outer, ast.Call) and callee(outer) in ("mean", "sum")):
            break
        node = outer
    if isinstance(outer, ast.BinOp) and node is outer.right and _is_sum(outer):
        yield [_flipped(outer)]
    elif isinstance(node, ast.UnaryOp) and isinstance(node.op, ast.USub):
        yield [replace(node, text(node.operand))]
    elif isinstance(node, ast.expr):
        is_product = isinstance(node, ast.BinOp) and isinstance(node.op, ast.Mult | ast.Div)
        yield [replace(node, "-" + (text(node) if is_product else atom(node)))]


def flip_term(term: Op, ops: Iterable[Op]) -> Edits:
    """At the first sum among `ops` where this term meets another."""
    after = {term}
    for op in ops:
        ours = [each for each in op.parents if each in after]
        if ours and op.name in ("add", "sub") and len(op.parents) - len(ours) == 1:
            if op.parents[1] is ours[0] and _is_sum(node := node_of(op)):
                yield [_flipped(node)]
            else:
                yield from negate(ours[0])
            return
        after.update([op] if ours else [])


def _is_sum(node: ast.AST) -> bool:
    return isinstance(getattr(node, "op", None), ast.Add | ast.Sub)


def _flipped(node: ast.BinOp) -> Change:
    return set_operator(node, "-" if isinstance(node.op, ast.Add) else "+")


def normalize_once(op: Op) -> Edits:
    """`op` takes probabilities for logits, or logits for probabilities."""
    call = node_of(op)
    if op.name.startswith("Categorical"):
        wanted = "logits" if op.name.endswith("probs") else "probs"
        named = [each for each in call.keywords if each.arg in ("logits", "probs")]
        given, value = (named[0], named[0].value) if named else (call.args[0], call.args[0])
        yield [replace(given, text(given))._replace(text=f"{wanted}={text(value)}")]
    elif op.name == "softmax":
        yield from unwrap(op)
    elif op.name == "log_softmax" and op.origin == op.site:
        yield [replace(call, f"{atom(operands(call)[0])}.log()")]
    elif callee(call) == "cross_entropy":
        yield [rename(call, "nll_loss"), append(call.args[0], ".log()")]


def clip_around_one(clamp: Op, low: float, high: float) -> Edits:
    lower, upper = operands(node_of(clamp))[1:3]
    if high < 1 < low:
        yield [replace(lower, text(upper)), replace(upper, text(lower))]
    elif low == -high:
        yield [replace(lower, f"1 - {atom(upper)}"), replace(upper, f"1 + {atom(upper)}")]


def clip_before_weighting(clamp: Op, ratio: Op) -> Edits:
    call, product = node_of(clamp), clamp.parents[0]
    [other] = (operand(product, each) for each in product.parents if each is not ratio)
    value, *bounds = operands(call)
    if value is node_of(product):
        inside = f"{atom(operand(product, ratio))}.clamp({', '.join(map(text, bounds))})"
        yield [replace(call, f"{inside} * {atom(other)}")]


def weight_before_choosing(choice: Op, product: Op, advantages: Op) -> Edits:
    """`min(ratio, clipped) * advantage` is pessimistic only where the advantage is positive."""
    call, weight = node_of(choice), atom(operand(product, advantages))
    if parent(call) is node_of(product):
        terms = ", ".join(f"{atom(each)} * {weight}" for each in call.args)
        yield [replace(parent(call), f"{text(call.func)}({terms})")]


def choose_the_worse(clamp: Op, product: Op, ours: Op, advantages: Op) -> Edits:
    """The clipped term stands alone, with no minimum against the unclipped one."""
    node = node_of(product)
    if ours is clamp and isinstance(node, ast.BinOp):
        plain = f"{atom(operands(node_of(clamp))[0])} * {atom(operand(product, advantages))}"
        yield [replace(node, f"{name_for('torch', node)}.min({plain}, {text(node)})")]


def ratio_from_logs(ratio: Op, comparison: Op) -> Edits:
    node, values = node_of(comparison), comparison.parents[0].value
    if values is None or values.max() > 0 or not isinstance(node, ast.BinOp):
        return
    is_raised = any(op.name == "exp" for op in ancestors([ratio], lambda op: op is not comparison))
    difference = f"{text(node.left)} - {atom(node.right)}"
    if comparison.name == "div" or not is_raised:
        yield [replace(node, difference if is_raised else f"({difference}).exp()")]


def keep_rows_apart(op: Op) -> Edits:
    """`op` reduces the log-probabilities of all steps to one number."""
    call = node_of(op)
    if op.name in ("mean", "sum") and len(operands(call)) == 1:
        is_flat = len(op.parents[0].shape) == 1
        yield [bypassed(call) if is_flat else replace(call, f"{atom(operands(call)[0])}.sum(-1)")]
        return
    if op.origin != op.site:
        [call] = calls(statement_at(op.origin), "CrossEntropyLoss", "NLLLoss")
    given = [each.value for each in call.keywords if each.arg == "reduction"]
    yield [replace(given[0], '"none"') if given else add_argument(call, 'reduction="none"')]


def keep_the_graph(cuts: Iterable[Op]) -> Edits:
    """Each of `cuts` loses the gradient of its input."""
    for op in list(dict.fromkeys(cuts))[:1]:
        node = node_of(op)
        if op.name == "sample":
            yield from call_instead(op, {"sample": "rsample"})
            return
        while _cuts(outer := _applied_to(node)):
            node = outer
        kept = node
        while _cuts(kept):
            kept = operands(kept)[0]
        if kept is not node:
            yield from _with_conversions_removed(node, kept)
        elif isinstance(node, ast.Call) and callee(node) in (*_TO_TENSOR, "Variable"):
            yield [_stacked(node)]
            yield [replace(node, text(node.args[0]))]


def _applied_to(node: ast.AST) -> Any:
    """The method call, or the attribute, that has this node as its owner."""
    outer = parent(node)
    if not isinstance(outer, ast.Attribute):
        return None
    call = parent(outer)
    return call if getattr(call, "func", None) is outer else outer


def _cuts(node: ast.AST | None) -> bool:
    name = callee(node) if isinstance(node, ast.Call) else getattr(node, "attr", "")
    return name in (*_CUTS, "cpu")


def _with_conversions_removed(node: ast.AST, kept: ast.AST) -> Edits:
    """The numbers may have left torch, and be brought back by a later `torch.tensor`."""
    change, outer, tree = replace(node, text(kept)), parent(node), source_of(node).tree
    if isinstance(outer, ast.Call) and callee(outer) in (*_TO_TENSOR, "Variable", "from_numpy"):
        yield [replace(outer, text(kept))]
    elif isinstance(outer, ast.Call) and callee(outer) == "append":
        name = text(operands(outer)[0]).rpartition(".")[2]
        back = [c for c in calls(tree, *_TO_TENSOR) if text(c.args[0]).rpartition(".")[2] == name]
        yield [change, *map(_stacked, back)]
    else:
        name = text(outer.targets[0]) if isinstance(outer, ast.Assign) else ""
        back = [c for c in in_scope(node, ast.Call) if callee(c) in _TO_TENSOR and reads(name, c)]
        for call in back[:1]:
            value, maker = call.args[0], text(call.func)
            if isinstance(value, ast.BinOp) and text(value.left) == name:  # Times a list, say.
                sign = source_of(value).text[slice(*set_operator(value, "")[1:3])]
                yield [change, replace(call, f"{name} {sign} {maker}({text(value.right)})")]
            yield [change, replace(call, text(value))]
        yield [change]


def _stacked(call: ast.Call) -> Change:
    return replace(call, f"{name_for('torch', call)}.stack({text(call.args[0])})")


def reuse_draw(first: Op, second: Op) -> Edits:
    earlier, later = sorted([node_of(first), node_of(second)], key=start_of)
    statement = parent(earlier)
    if isinstance(statement, ast.Assign) and scope_of(earlier) is scope_of(later):
        yield [replace(later, text(statement.targets[0]))]


def sample_instead(op: Op, is_logits: bool) -> Edits:
    """`op` is an argmax in torch, or else the probabilities' way out to one in NumPy."""
    [call] = calls(statement_at(op.site), "argmax")
    given = operands(call)[0]
    if isinstance(given, ast.Attribute) and given.attr in ("probs", "logits"):
        yield [replace(call, f"{text(given.value)}.sample()")]
    elif op.name == "argmax":
        family = f"{name_for('torch', call)}.distributions.Categorical"
        family = "Categorical" if reads("Categorical", source_of(call).tree) else family
        yield [replace(call, f"{family}({'logits=' * is_logits}{text(given)}).sample()")]
    elif not is_logits:
        count = op.parents[0].shape[-1]
        yield [replace(call, f"{name_for('numpy', call)}.random.choice({count}, p={text(given)})")]


def avoid_singularity(site: Site | None) -> Edits:
    """A deviation that may be zero, or a logarithm of a probability that may be."""
    statement = statement_at(site)
    nodes: list[ast.BinOp | ast.AugAssign] = [
        *within(statement, ast.BinOp),
        *within(statement, ast.AugAssign),
    ]
    for node in nodes:
        divisor = operands(node)[1]
        values = [divisor, *(each.value for each in assignments(divisor))]
        is_deviation = any(isinstance(each, ast.Call) and callee(each) == "std" for each in values)
        if isinstance(node.op, ast.Div) and is_deviation:
            yield [replace(divisor, f"{text(divisor)} + 1e-8")]
    for call in calls(statement, "log"):
        yield [replace(value := operands(call)[0], f"{text(value)} + 1e-8")]


def divide_inputs(entries: Iterable[Op], divisor: int) -> Edits:
    """At every call of the network's first layer, recorded or not, so that training and evaluation
    agree. A network that is handed on under another name cannot be followed."""
    nodes = [node_of(op) for op in {(each.site, each.span): each for each in entries}.values()]
    edit = []
    for node in nodes:
        for use in reads(text(node.func), class_or_module_of(node)):
            if getattr(call := parent(use), "func", None) is use:
                edit.append(replace(call.args[0], f"{atom(call.args[0])} / {divisor}"))
            elif not isinstance(call, ast.Attribute):
                return
    yield edit
