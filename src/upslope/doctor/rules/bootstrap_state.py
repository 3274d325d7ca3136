"""The bootstrap uses the wrong state or action.

A return that is cut short *bootstraps*: a value stands in for the rest of the episode. The *audit*
finds the model of the returns that explains the script's loss, and lists that model's mistakes as
pairs of a part and a choice. For example, ("cut", "zero") puts zero after a rollout that is cut
in the middle of an episode. The check looks there for the mistakes that concern the bootstrap.
"""

from collections.abc import Callable
from dataclasses import dataclass

from upslope.doctor.analysis.audit import Audit
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.rollouts import CUT
from upslope.doctor.analysis.sites import bootstrap_sites
from upslope.doctor.analysis.trace import Site
from upslope.doctor.edits import returns
from upslope.doctor.edits.edit import Edits
from upslope.doctor.rules import needs
from upslope.doctor.rules.audited import (
    describe_mistaken_fit,
    exact_audits,
    pass_on_fit,
    skip_if_unfit,
)
from upslope.doctor.rules.rule import Fault, Result, Rule, Severity, Skip
from upslope.portable.wording import counted


@dataclass(frozen=True)
class _Mistake:
    """How to report one mistaken way to bootstrap."""

    message: str
    severity: Severity = "error"
    fix: str | None = None
    """Advice for a policy gradient, in place of the rule's usual advice."""
    offer_edits: Callable[[list[Site | None]], Edits] | None = None
    """Offers a repair, given the lines that bootstrap."""


_STATE_LEFT = "each step bootstraps from the state that it left"
_REPLAY_FIX = (
    "Value the state that this row's step reached: `target(next_states).max(dim=1).values`, or "
    "the smaller of the critics at `actor(next_states)`."
)
_DISCOUNT_FIX = (
    "Start the running sum from the last value, so that the loop discounts it once for each step."
)
_FROM_LAST_STATE = _Mistake(
    "every step bootstraps from the rollout's last state",
    fix="Bootstrap each step from its own next state. For n-step returns, start the running sum "
    "from the last value.",
)

# If a model makes several of these mistakes, the first is reported. The parts are the value after a
# step "inside" a rollout, at its "cut" or at a time "limit", how the "bootstrap" is discounted, and
# how a Q target makes one number of the next state's "values".
_MISTAKES = {
    ("inside", "own"): _Mistake(_STATE_LEFT, offer_edits=returns.bootstrap_from_next),
    ("inside", "last"): _FROM_LAST_STATE,
    ("inside", "last or zero"): _FROM_LAST_STATE,
    ("cut", "own"): _Mistake(
        "an unfinished rollout bootstraps from the last state acted in",
        offer_edits=returns.bootstrap_from_next,
    ),
    ("cut", "first"): _Mistake(
        "an unfinished rollout bootstraps from its first state",
        offer_edits=returns.bootstrap_from_next,
    ),
    ("limit", "own"): _Mistake(
        "a time limit bootstraps from the last state acted in",
        offer_edits=returns.bootstrap_from_next,
    ),
    ("limit", "next"): _Mistake("a time limit bootstraps from the next episode's first state"),
    ("cut", "zero"): _Mistake(
        "an unfinished rollout is treated as if its episode had ended",
        severity="warning",
        fix="Unless the episode has ended, start the sum from the critic's value of the "
        "observation that the last `step` returned.",
    ),
    ("cut", "dropped"): _Mistake(
        "a rollout's last step, and its reward, count for nothing",
        severity="warning",
        fix="Ask the critic for the value of the state after the last step, and let the sum run "
        "over all the steps.",
    ),
    ("bootstrap", "discounted once"): _Mistake(
        "the bootstrap is discounted once for every row, however far that row is from the "
        "rollout's end",
        fix=_DISCOUNT_FIX,
    ),
    ("bootstrap", "not discounted"): _Mistake(
        "the bootstrap is added to every row without its discount", fix=_DISCOUNT_FIX
    ),
    ("values", "the action taken"): _Mistake(
        "the next state is valued at the action that was already taken"
    ),
    ("values", "the batch's best value"): _Mistake(
        "every target uses the best value in the whole batch", offer_edits=returns.take_best_value
    ),
    ("values", "the best action's index"): _Mistake(
        "the target uses the best action's index, and not its value",
        offer_edits=returns.take_best_value,
    ),
    ("values", "an unscaled state"): _Mistake("the next state is not scaled as the state is"),
    ("values", "nothing"): _Mistake(
        "each target is its reward alone, with nothing for what follows", severity="warning"
    ),
    ("values", "the mean over the actions"): _Mistake(
        "the next state's value is a plain mean over the actions",
        offer_edits=returns.take_best_value,
    ),
    ("values", "the worst action"): _Mistake(
        "the next state is valued at its worst action", offer_edits=returns.take_best_value
    ),
    ("values", "the larger of two critics"): _Mistake(
        "the target takes the larger of the twin critics",
        severity="warning",
        offer_edits=returns.take_best_value,
    ),
    ("values", "the action for the state left"): _Mistake(
        "the next action is chosen for the state that was left"
    ),
    ("values", "another row's state"): _Mistake(
        "each target bootstraps from a state that its step did not reach"
    ),
}


def check(facts: Facts) -> Result:
    """Report a mistaken bootstrap in any model that fits, or pass if a right one was seen."""
    for subject, audit in exact_audits(facts):
        for part, choice in _MISTAKES:
            if audit.faults.get(part) == choice:
                return _report_mistake(facts, subject, audit, part, choice)

    if skip := skip_if_unfit(facts):
        return skip
    assert facts.audit is not None
    fit = facts.audit.fit
    cuts = facts.audit.covers(CUT)  # How many rollouts in the fit end in the middle of an episode.
    if not cuts or not fit.uses_critic:
        return Skip(
            "no rollout was seen to bootstrap in the middle of an episode",
            applies=CUT in facts.audit.rollouts.ends,
        )
    if facts.replay:
        return pass_on_fit(facts, f", with the next state valued by {fit.model.values}")
    return pass_on_fit(facts, f" and {counted(cuts, 'unfinished rollout')}", rollouts=cuts)


def _report_mistake(facts: Facts, subject: str, audit: Audit, part: str, choice: str) -> Fault:
    """Build the fault for one mistaken way to bootstrap.

    `part` and `choice` are the mistake's key in `_MISTAKES`, such as "cut" and "zero". `audit` is
    the fit that found it, and `subject` names the fitted numbers, such as "the critic's targets".
    """
    mistake = _MISTAKES[part, choice]
    message = mistake.message
    # A replayed step belongs to no rollout, so the messages that speak of one would mislead.
    if facts.replay and choice == "own":
        message = _STATE_LEFT
    sites = bootstrap_sites(facts, audit)
    edits = []
    if mistake.offer_edits:
        edits.append(mistake.offer_edits(sites))
    measured, evidence = describe_mistaken_fit(subject, audit)
    return Fault(
        message=message,
        measured=measured,
        evidence=evidence,
        sites=sites,
        severity=mistake.severity,
        fix=_REPLAY_FIX if facts.replay else mistake.fix,
        around=True,  # The report also shows the neighbouring lines.
        caused_by=("unused-critic", "stale-observation"),
        edits=edits,
    )


RULE = Rule(
    name="bootstrap-state",
    family="Returns",
    tier="returns",
    needs=(needs.values, needs.returns),
    summary="The bootstrap uses the wrong state or action",
    verified="unfinished returns bootstrap from the state reached",
    measures="The same fit as for `returns-misaligned`, with each of the critic's estimates that "
    "a script might put in place of the right one. For a Q target, also each way to make one "
    "number of the next state's values.",
    why="The value that stands in for the rest of an episode must be that of the state which the "
    "last action led to. Any other state's value says nothing about what that action achieved.",
    fix="Evaluate the critic on the observation that the last `step` returned, before any reset.",
    bad="total = 0 if done else values[-1]",
    good="total = 0 if done else critic(next_state).item()",
    check=check,
    checks_return_sum=True,
)
