"""Finds gradients that pile up across optimizer steps, for want of a `zero_grad()`.

The check plays back three kinds of event, in order: backward passes, optimizer steps, and *moves*,
which are changes of the weights, whoever made them. A gradient is *stale* if a backward pass added
to a `.grad` that a move had already used. A parameter is known by a number, its *node*.
"""

from collections import Counter

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.trace import Backward, Move, OptimizerStep, Trace
from upslope.doctor.edits import training
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip


def check(facts: Facts) -> Result:
    """Report a parameter that moves along a stale gradient in at least half of its moves."""
    trace = facts.trace
    for co_learner in facts.co_learners:
        if co_learner.trace.process == trace.process:
            return Skip("several threads add to the same gradients")

    history = _GradientHistory(trace)
    any_stale_move = False
    for node, stale_moves in history.stale_moves.most_common():
        # A gradient that piles up does no harm if no optimizer ever applies it.
        if not history.can_be_harmed(node):
            continue
        any_stale_move = True
        if stale_moves >= max(2, history.moves[node] / 2):
            return _stale_gradient_fault(trace, history, node)

    updates = max(history.moves.values(), default=0)
    if updates < 2 or any_stale_move:  # A few stale moves are neither a fault nor a pass.
        return Skip("too few updates were seen")
    return Pass(
        measured=f"each of {updates:,} gradient steps used new gradients only",
        evidence={"updates": updates},
    )


class _GradientHistory:
    """Follows each parameter's `.grad` through a trace, and counts the moves on stale gradients."""

    def __init__(self, trace: Trace) -> None:
        self.moves: Counter[int] = Counter()
        self.stale_moves: Counter[int] = Counter()
        self.culprits: dict[int, Backward] = {}
        """For each parameter, the backward pass behind its latest stale move."""

        self._optimized: set[int] = set()
        """The parameters that any optimizer holds."""
        for step in trace.optimizer_steps:
            self._optimized.update(step.gradient_sizes)
        self._differentiated: set[int] = set()
        """The parameters that any backward pass reached."""
        self._just_stepped: set[int] = set()
        """Those whose optimizer has stepped since the last move."""
        self._used: set[int] = set()
        """Those that have moved since their last backward pass."""
        self._stale: dict[int, Backward] = {}
        """Those whose gradient is stale, each with the pass that added to it."""

        events: list[Backward | Move | OptimizerStep]
        events = [*trace.backwards, *trace.moves, *trace.optimizer_steps]
        for event in sorted(events, key=lambda event: event.time):
            if isinstance(event, Backward):
                self._add_backward(event)
            elif isinstance(event, Move):
                self._add_move(event)
            else:
                self._add_optimizer_step(event)

    def can_be_harmed(self, node: int) -> bool:
        """Tell whether an optimizer uses the parameter's gradient, directly or in a shared model.

        If no optimizer holds any of the parameters that get gradients, the script is taken to hand
        all those gradients to a shared model, as A3C does.
        """
        trained_directly = self._optimized & self._differentiated
        return node in trained_directly or not trained_directly

    def _add_backward(self, backward: Backward) -> None:
        for node in backward.gradient_sizes:
            was_cleared = not backward.prior_gradient_sizes.get(node)
            if was_cleared:
                self._stale.pop(node, None)
            elif node in self._used:
                self._stale[node] = backward
            self._used.discard(node)
            self._differentiated.add(node)

    def _add_optimizer_step(self, step: OptimizerStep) -> None:
        for node, size in step.gradient_sizes.items():
            self._just_stepped.add(node)
            if not size:  # It was cleared between the backward pass and the step.
                self._stale.pop(node, None)

    def _add_move(self, move: Move) -> None:
        moved = move.along_gradient.keys()
        self.moves.update(moved)
        # What an optimizer holds may also move for other reasons, as in a soft update.
        not_stepped = self._optimized - self._just_stepped
        moved_by_gradient = moved - not_stepped
        self._just_stepped.clear()
        self._used.update(moved_by_gradient)
        for node in moved_by_gradient & self._stale.keys():
            self.stale_moves[node] += 1
            self.culprits[node] = self._stale.pop(node)


def _stale_gradient_fault(trace: Trace, history: _GradientHistory, node: int) -> Fault:
    """Describe one parameter's stale moves, and point to the backward pass and the next step."""
    stale_moves = history.stale_moves[node]
    moves = history.moves[node]
    backward = history.culprits[node]
    later_steps = [step for step in trace.optimizer_steps if step.time > backward.time]
    stepping_sites = []  # Where this very parameter is stepped.
    for step in later_steps:
        if node in step.gradient_sizes:
            stepping_sites.append(step.site)
    sites = [backward.site]
    if later_steps:
        sites.append(later_steps[0].site)
    return Fault(
        message="gradients that were already applied are applied again",
        measured=f"in {stale_moves} of {moves} updates, `.grad` still held the previous update's "
        "gradient",
        evidence={"stale_updates": stale_moves, "updates": moves},
        sites=sites,
        edits=[training.clear_gradients(backward.site, stepping_sites)],
    )


RULE = Rule(
    name="stale-gradients",
    family="Gradients",
    tier="general",
    needs=(needs.gradients,),
    summary="Gradients pile up across optimizer steps",
    verified="no gradient is applied twice",
    measures="Each parameter's `.grad` before every backward pass, and whether its weights have "
    "moved since that gradient was made.",
    why="`backward()` adds to `.grad`. Unless it is cleared after a step, every update repeats "
    "all the earlier ones, and new experience counts for less and less. Adding up several passes "
    "before one step is fine.",
    fix="Call `optimizer.zero_grad()` before `backward()`. In A3C, call `zero_grad()` on the "
    "worker's own model too.",
    bad="loss.backward()\noptimizer.step()",
    good="optimizer.zero_grad()\nloss.backward()\noptimizer.step()",
    check=check,
)
