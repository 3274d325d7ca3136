"""Finds a script whose own training never sees the reward vary.

The rule also has an experiment on the env, in `env_experiments/rules/`, which holds its
explanation. This check reads only the steps that the script took.
"""

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.steps import ObservedStep
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Skip

NEEDS = (needs.env,)

_CAUSES = (
    "action-ignored",
    "action-scale",
    "exploration-schedule",
    "greedy-action",
    "stale-observation",
)
"""The rules whose faults would explain this one."""


def check(facts: Facts) -> Result:
    """Report a long stretch of training in which no step or episode earned more than another."""
    steps = facts.play.training
    if _earnings_vary(steps):
        return Pass(
            measured=f"it varied within {len(steps):,} steps of training",
            evidence={"steps": len(steps)},
        )

    # A script that has ended cannot find the reward later, so a shorter search counts.
    long_search = thresholds.LONG_SEARCH / 4 if facts.play.ended else thresholds.LONG_SEARCH
    if _may_shape_rewards(facts) or len(steps) < long_search:
        return Skip(
            f"the env's reward did not vary in {len(steps):,} steps, but the script may shape it "
            "or find it later"
        )
    reward_sites = facts.landmarks.env_result(facts.whole_trace.asides.env, "step")
    return Fault(
        message="the agent never sees a reward that it could learn from",
        measured=f"each of {len(steps):,} training steps paid {steps[0].reward:g}, and no episode "
        "earned more than another",
        evidence={"training_steps": len(steps)},
        sites=[*reward_sites, steps[0].site],
        severity="warning",
        around=True,  # The report also shows the lines around the sites.
        caused_by=_CAUSES,
    )


def _earnings_vary(steps: list[ObservedStep]) -> bool:
    """Tell whether the rewards differ, or a constant one is paid in episodes of unequal length."""
    rewards = set()
    episode_lengths = set()
    for step in steps:
        rewards.add(step.reward)
        if step.done or step.reset_after:
            episode_lengths.add(step.age + 1)
    return len(rewards) > 1 or (any(rewards) and len(episode_lengths) > 1)


def _may_shape_rewards(facts: Facts) -> bool:
    """Tell whether the loss fits no model of the returns, or only one with the script's rewards."""
    audit = facts.audit
    if audit is None:
        return False
    return not audit.exact or audit.fit.model.has_stored_rewards
