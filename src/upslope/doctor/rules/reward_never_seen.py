"""The script's own training never sees the reward vary. The page is with the experiment."""

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Skip

NEEDS = (needs.env,)


def check(facts: Facts) -> Result:
    steps = facts.play.training
    rewards = {step.reward for step in steps}
    lengths = {step.age for step in steps if step.terminated or step.truncated or step.reset}
    if len(rewards) > 1 or (len(lengths) > 1 and any(rewards)):
        return Pass(f"it varied within {len(steps):,} steps of training", {"steps": len(steps)})
    shaped = facts.audit and not (
        facts.audit.exact and isinstance(facts.audit.fit.model.rewards, str)
    )
    is_long = len(steps) >= (
        thresholds.LONG_SEARCH / 4 if facts.play.ended else thresholds.LONG_SEARCH
    )
    if shaped or not is_long:
        return Skip(
            f"the env's reward did not vary in {len(steps):,} steps, but the script may shape it "
            "or find it later"
        )
    return Fault(
        "the agent never sees a reward that it could learn from",
        f"each of {len(steps):,} training steps paid {steps[0].reward:g}, and no episode earned "
        "more than another",
        {"training_steps": len(steps)},
        [*facts.landmarks.env_result(facts.run.asides.env, "step"), steps[0].site],
        severity="warning",
        around=True,
        caused_by=(
            "action-ignored",
            "action-scale",
            "exploration-schedule",
            "greedy-action",
            "stale-observation",
        ),
    )
