"""Returns are reversed, shifted, or not built from the env's rewards."""

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.return_models import rewards_of
from upslope.doctor.analysis.sites import (
    advantage_sites,
    return_sites,
    series_sites,
    storing_sum_sites,
)
from upslope.doctor.edits import returns
from upslope.doctor.rules import needs
from upslope.doctor.rules.audited import exact_audits, passed, residuals
from upslope.doctor.rules.rule import Fault, Result, Rule

_MISTAKES = {
    ("order", "episodes reversed"): "each episode's returns are in reverse order",
    ("order", "batch reversed"): "the returns are in reverse order",
    ("order", "from the past"): "each return sums the rewards before its step, and not after it",
    ("order", "rewards reversed"): "the rewards are summed in the wrong direction",
    ("order", "one late"): "each step gets the previous step's return",
    ("order", "one early"): "each step gets the next step's return",
    ("order", "across envs"): "returns are summed from one env into another",
    ("order", "by env"): "steps are laid out env by env, but their returns time by time",
    ("order", "by time"): "steps are laid out time by time, but their returns env by env",
    ("order", "shuffled"): "the returns are in another order than their steps",
    ("rewards", "previous"): "each action is stored with the previous step's reward",
    ("rewards", "next"): "each action is stored with the next step's reward",
    (
        "rewards",
        "total so far",
    ): "returns are built from the running score, and not from the rewards",
    ("rewards", "step number"): "returns are built from the step number, and not from the rewards",
    ("rewards", "whole numbers"): "the rewards lose their fractions, as in an array of integers",
    ("rewards", "none"): "the env's rewards never reach the loss",
    ("sums", "own reward"): "each step gets its own discounted reward, and none that follow",
}


def check(facts: Facts) -> Result:
    for subject, audit in exact_audits(facts):
        for mistake in audit.faults.items() & _MISTAKES.keys():
            stored = []
            if mistake[0] == "rewards":
                chosen = audit.fit.model.rewards
                stored = series_sites(audit, rewards_of(audit.rollouts, chosen))
            reversed_ = mistake[1] in ("episodes reversed", "batch reversed")
            summed = (storing_sum_sites if reversed_ else return_sites)(facts, audit)
            lagged = mistake[1] in ("previous", "next", "whole numbers", "none")
            return Fault(
                _MISTAKES[mistake],
                *residuals(subject, audit),
                [facts.steps[0].site] if lagged else stored or summed,
                fix="Store the reward that `step` returned for this action."
                if mistake[0] == "rewards"
                else None,
                around=lagged or not stored,
                caused_by=("stale-observation",),
                edits=[returns.store_reward(stored, facts.steps[0].site)]
                * (mistake[1] in ("total so far", "step number"))
                + [returns.sum_backward(summed)]
                * ("reversed" in mistake[1] or "past" in mistake[1]),
            )
        gamma = audit.fit.gamma
        if audit.fit.myopic and not audit.faults:
            return Fault(
                "each action is credited with its own reward, and with none that follow",
                f"{subject} fit a discount of {gamma:.2f}, to {audit.fit.residual:.0e}",
                {"gamma": gamma, "residual": audit.fit.residual},
                return_sites(facts, audit) if facts.replay else advantage_sites(facts),
                severity="warning",
                around=True,
            )
    unfitted = facts.audit
    if (
        unfitted
        and not facts.replay
        and not unfitted.exact
        and unfitted.sound_residual > thresholds.UNRELATED
    ):
        return Fault(
            "the advantages that your loss uses hardly follow the env's rewards",
            f"the nearest correct model misses them by {unfitted.sound_residual:.0%} of their "
            "spread",
            {"correct_residual": unfitted.sound_residual},
            return_sites(facts, unfitted),
            severity="warning",
            around=True,
            last_resort=True,
        )
    return passed(facts)


RULE = Rule(
    name="returns-misaligned",
    family="Returns",
    tier="returns",
    needs=(needs.returns,),
    summary="Returns are reversed, shifted, or not built from the env's rewards",
    verified="each step is weighted by the rewards that follow it",
    measures="The advantages that your loss uses and the critic's targets, fitted to the "
    "rewards that the env paid. If no correct model fits, the mistaken ones are tried. A reward "
    "that the script shapes and stores at each step counts as its own.",
    why="An action should be credited with what came after it. Given another step's return, or "
    "one made from something other than the rewards, it is pushed up or down for what it did not "
    "cause.",
    fix="Store each reward beside the action that earned it, sum from the last step backward, and "
    "put the sums back in forward order.",
    bad="for reward in reversed(rewards):\n"
    "    total = reward + gamma * total\n"
    "    returns.append(total)",
    good="for reward in reversed(rewards):\n"
    "    total = reward + gamma * total\n"
    "    returns.insert(0, total)",
    check=check,
    checks_return_sum=True,
)
