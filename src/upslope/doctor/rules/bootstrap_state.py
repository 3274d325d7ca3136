"""The bootstrap uses the wrong state."""

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.rollouts import CUT
from upslope.doctor.analysis.sites import bootstrap_sites
from upslope.doctor.edits import returns
from upslope.doctor.rules import needs
from upslope.doctor.rules.audited import exact_audits, passed, residuals, unfit
from upslope.doctor.rules.rule import Fault, Result, Rule, Skip
from upslope.text import counted

_MISTAKES = {
    ("inside", "own"): "each step bootstraps from the state that it left",
    ("inside", "last"): "every step bootstraps from the rollout's last state",
    ("inside", "last or zero"): "every step bootstraps from the rollout's last state",
    ("cut", "own"): "an unfinished rollout bootstraps from the last state acted in",
    ("cut", "first"): "an unfinished rollout bootstraps from its first state",
    ("limit", "own"): "a time limit bootstraps from the last state acted in",
    ("limit", "next"): "a time limit bootstraps from the next episode's first state",
    ("cut", "zero"): "an unfinished rollout is treated as if its episode had ended",
    ("cut", "dropped"): "a rollout's last step, and its reward, count for nothing",
    ("bootstrap", "discounted once"): "the bootstrap is discounted once for every row, however far "
    "that row is from the rollout's end",
    ("bootstrap", "not discounted"): "the bootstrap is added to every row without its discount",
    ("values", "the action taken"): "the next state is valued at the action that was already taken",
    ("values", "the batch's best value"): "every target uses the best value in the whole batch",
    (
        "values",
        "the best action's index",
    ): "the target uses the best action's index, and not its value",
    ("values", "an unscaled state"): "the next state is not scaled as the state is",
    ("values", "nothing"): "each target is its reward alone, with nothing for what follows",
    (
        "values",
        "the mean over the actions",
    ): "the next state's value is a plain mean over the actions",
    ("values", "the worst action"): "the next state is valued at its worst action",
    ("values", "the larger of two critics"): "the target takes the larger of the twin critics",
    (
        "values",
        "the action for the state left",
    ): "the next action is chosen for the state that was left",
    (
        "values",
        "another row's state",
    ): "each target bootstraps from a state that its step did not reach",
}
_REDUCTIONS = (
    "the batch's best value",
    "the best action's index",
    "the mean over the actions",
    "the worst action",
    "the larger of two critics",
)
_MILD = "nothing", "zero", "dropped", "the larger of two critics"
_FIXES = {
    "zero": "Unless the episode has ended, start the sum from the critic's value of the "
    "observation that the last `step` returned.",
    "dropped": "Ask the critic for the value of the state after the last step, and let the sum "
    "run over all the steps.",
    "last": "Bootstrap each step from its own next state. For n-step returns, start the running "
    "sum from the last value.",
    "replay": (
        "Value the state that this row's step reached: `target(next_states).max(dim=1).values`, or "
        "the smaller of the critics at `actor(next_states)`."
    ),
    "discount": "Start the running sum from the last value, so that the loop discounts it once "
    "for each step.",
}


def check(facts: Facts) -> Result:
    for subject, audit in exact_audits(facts):
        for mistake, message in _MISTAKES.items():
            if mistake in audit.faults.items():
                sites = bootstrap_sites(facts, audit)
                edit = (
                    returns.take_best_value
                    if mistake[1] in _REDUCTIONS
                    else returns.bootstrap_from_next
                )
                return Fault(
                    _MISTAKES["inside", "own"] if facts.replay and mistake[1] == "own" else message,
                    *residuals(subject, audit),
                    sites,
                    severity="warning" if mistake[1] in _MILD else "error",
                    fix=_FIXES.get(
                        "replay"
                        if facts.replay
                        else "discount"
                        if mistake[0] == "bootstrap"
                        else mistake[1].removesuffix(" or zero")
                    ),
                    around=True,
                    caused_by=("unused-critic", "stale-observation"),
                    edits=[edit(sites)] * (mistake[1] in (*_REDUCTIONS, "own", "first")),
                )
    policy = facts.audit
    if unfit(facts) or policy is None:
        return passed(facts)
    cuts = policy.covers(CUT)
    if not cuts or not policy.fit.uses_critic:
        applies = CUT in policy.rollouts.ends
        return Skip("no rollout was seen to bootstrap in the middle of an episode", applies)
    if facts.replay:
        return passed(facts, f", with the next state valued by {policy.fit.model.values}")
    return passed(facts, f" and {counted(cuts, 'unfinished rollout')}", rollouts=cuts)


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
