"""The hidden state in learning is not the one that acted, or it crosses a reset."""

from itertools import islice

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.consistency import Pair, consistency
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.trace import Op, Site
from upslope.doctor.rules import needs
from upslope.doctor.rules.policy_mismatch import agreement
from upslope.doctor.rules.rule import Fault, Result, Rule, Skip

_NEAREST_OPS = 30


def check(facts: Facts) -> Result:
    layers = facts.graph.recurrent_layers(facts.policy)
    if not layers:
        return Skip("the policy has no recurrent layer", applies=False)
    found = consistency(facts)
    if found.other_outputs and not found.noise:
        differing = found.other_outputs
        gap = float(np.median([pair.output_gap for pair in differing]))
        return Fault(
            "the hidden state in learning is not the one that acted",
            f"for the same observation and weights, the outputs differ in {len(differing):,} of "
            f"{len(found.pairs):,} rows, typically by {gap:.0%} of their size",
            {"differing": len(differing), "rows": len(found.pairs), "relative_gap": gap},
            _sites(facts, differing[0], layers),
            around=True,
        )
    return _crosses_resets(facts, layers) or agreement(found)


def _crosses_resets(facts: Facts, layers: set[int]) -> Fault | None:
    steps, trained = facts.steps, set(facts.trained_steps.tolist())
    starts, carried = 0, []
    for last in steps:
        first = steps[last.following] if last.following in trained else last
        if first.episode != last.episode and min(first.row, last.row) >= 0:
            left, read = (facts.graph.memories(step.row) for step in (last, first))
            known = left.keys() & read.keys() & layers
            starts += bool(known)
            if any(left[layer].after == read[layer].before for layer in known):
                carried.append(last)
    if len(carried) < max(thresholds.MIN_REPEATS, thresholds.NEARLY_ALL * starts):
        return None
    return Fault(
        "the hidden state is carried from one episode into the next",
        f"{len(carried):,} of {starts:,} episodes began with the state that the last one left",
        {"carried": len(carried), "episodes": starts},
        [carried[0].reset or carried[0].site],
        severity="warning",
        fix="Set the hidden state to zero whenever its env is reset, in acting and in learning.",
        around=True,
    )


def _sites(facts: Facts, pair: Pair, layers: set[int]) -> list[Site | None]:
    """Where single steps were shuffled, or else where learning got its hidden state."""
    graph = facts.graph
    score = pair.log_prob
    since = graph.row_times[pair.batch.rows].min()
    behind = ancestors([score], lambda op: op.time >= since)
    calls = sorted((op for op in behind if op.applies_any(layers)), key=lambda op: op.time)
    if not calls:
        return [score.site]
    entry = graph.passes[graph.pass_of[pair.row]]
    made = list(ancestors(entry.parents[:1], lambda op: op.name not in ("stack", "cat")))
    shuffles = [op for op in made if _shuffles_steps(op, len(pair.batch.rows))]
    # Acting often runs the same `forward`, so the lines that only learning runs are the suspects.
    acted = [memory.call for memory in graph.memories(pair.acting_row).values()]
    shared = {op.site for op in islice(ancestors(acted), _NEAREST_OPS)}
    hidden = ancestors(calls[0].parents[1:2], lambda op: op not in graph.entries)
    starts = [op.site for op in islice(hidden, _NEAREST_OPS) if op.site not in shared]
    return [*(op.site for op in shuffles[:1]), *starts[:1], calls[0].site]


def _shuffles_steps(op: Op, rows: int) -> bool:
    if op.name not in ("getitem", "index_select"):
        return False
    index = op.arguments.array_index or (op.parents[-1].packed if len(op.parents) > 1 else None)
    return index is not None and index.shape == (rows,)


RULE = Rule(
    name="recurrent-state",
    family="Data",
    tier="sampling",
    needs=(needs.log_probs,),
    summary="The hidden state in learning is not the one that acted, or it crosses a reset",
    verified="learning sees the hidden state that acted",
    measures="A recurrent policy's outputs for the same step and the same weights, when acting "
    "and when learning, and the hidden state with which each episode begins. Truncated "
    "backpropagation changes neither.",
    why="A recurrent policy acts on its memory. If learning starts from another hidden state, or "
    "reads shuffled steps as a sequence, it trains a policy that never acted, and the memory "
    "learns nothing.",
    fix="Store the hidden state at the start of each sequence, and replay the steps from it in "
    "order. Shuffle whole sequences, and zero the state at the same resets as in acting.",
    bad="outputs, _ = gru(states[shuffled_steps])",
    good="outputs, _ = gru(states[:, shuffled_envs], first_hidden[:, shuffled_envs])",
    check=check,
)
