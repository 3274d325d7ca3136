"""Follows the log-probabilities in a loss up to where they are weighted.

What is weighted is the log-probability itself, or a ratio to an older one, perhaps clamped.
"""

import math
from dataclasses import dataclass, field, replace

from upslope.doctor.analysis.log_probs import LogProb
from upslope.doctor.analysis.trace import Backward, Op

Bounds = tuple[float | None, float | None]
_PRODUCTS = {"mul", "dot", "matmul", "mv", "mm", "inner", "einsum"}


@dataclass(frozen=True)
class _Term:
    core: Op
    """The op itself, or the one that it clamps or negates."""
    powered: bool = False
    comparison: Op | None = None
    clamp: Op | None = None


@dataclass
class Surrogate:
    weightings: list[tuple[Op, Op, Op]] = field(default_factory=list)
    """Each product, with its factor from the policy and its other factor."""
    ratios: dict[Op, Op] = field(default_factory=dict)
    """Each ratio, with the subtraction or division in it."""
    clamps: list[Op] = field(default_factory=list)
    choices: list[Op] = field(default_factory=list)
    """Where a minimum or a maximum is taken."""
    scored: set[Op] = field(default_factory=set)
    """Every op that a log-probability goes into."""
    weights_probabilities: bool = False
    """Whether the loss holds an action's probability, with no logarithm and no ratio."""


def follow(backward: Backward, scores: list[LogProb]) -> Surrogate:
    found = Surrogate()
    terms = {score.op: _Term(score.op, powered=not score.logarithmic) for score in scores}
    found.scored.update(terms)
    for op in backward.reached:
        if op in terms or found.scored.isdisjoint(op.parents):
            continue
        found.scored.add(op)
        ours = [parent for parent in op.parents if parent in terms]
        others = [parent for parent in op.parents if parent not in found.scored]
        weighted = len(ours) + len(others) < len(op.parents)
        if op.name in ("min", "max") and len(op.parents) == 2:
            found.choices.append(op)
        if weighted:
            found.clamps += [op] if op.name == "clamp" and found.ratios else []
            continue
        term = max((terms[parent] for parent in ours), key=lambda each: each.clamp is not None)
        is_ratio = term.comparison is not None and (term.powered or term.clamp is not None)
        if op.name in _PRODUCTS and (others or is_ratio or len(ours) > 1):
            found.weightings += [(op, ours[0], other) for other in others]
            found.weights_probabilities |= term.powered and term.comparison is None
            if term.comparison is not None and is_ratio and len(ours) == 1:
                found.ratios[term.core] = term.comparison
                found.clamps += [term.clamp] if term.clamp else []
        elif op.name == "clamp" and math.inf not in op.arguments.bounds:
            terms[op] = replace(term, clamp=op)
        elif op.name in ("neg", "min", "max", "where", "clamp") or (
            term.clamp and term.powered and term.comparison
        ):
            terms[op] = term
        elif op.name == "log":
            terms[op] = _Term(op)
        elif op.name in ("sub", "rsub", "div") and (len(op.parents) == 2 or op.name == "sub"):
            terms[op] = _Term(op, term.powered, op)
        else:
            terms[op] = _Term(op, term.powered or op.name == "exp", term.comparison)
    found.weights_probabilities |= any(terms[op].powered for op in backward.losses if op in terms)
    return found
