"""Neither random play nor a short training sees the reward vary."""

from __future__ import annotations

from .. import source
from ..results import Fault, Page, Pass, Result, Skip
from ..survey import Survey


def check(survey: Survey) -> Result:
    training = survey.training
    episodes = [e for e in survey.random + (training.episodes if training else []) if e.rewards]
    # A constant reward still tells something where episodes differ in length.
    returns = {round(each.total, 9) for each in episodes if each.ended}
    rewards = {reward for each in episodes for reward in each.rewards}
    steps = sum(map(len, episodes))
    evidence = {"distinct_returns": len(returns), "distinct_rewards": len(rewards), "steps": steps}
    if len(returns) > 1 or (len(rewards) > 1 and sum(each.ended for each in episodes) < 2):
        return Pass(f"it varied within {steps:,} steps", evidence)
    if training is None:
        return Skip(
            f"{steps:,} random steps saw one return, and only training can tell if that lasts"
        )
    if training.reward_varied:
        return Pass(f"it varied within {training.steps:,} steps of training", evidence)
    same = f"episode earned {returns.pop():g}" if returns else f"step paid {rewards.pop():g}"
    return Fault(
        "the agent never sees a reward that it could learn from",
        f"every {same}, in {steps:,} steps of play and {training.steps:,} of training",
        {**evidence, "training_steps": training.steps},
        source.origin(survey.subject, episodes[0], 1, source.REWARD),
        severity="warning",
        caused_by=("action-ignored", "action-scale", "never-ends"),
    )


PAGE = Page(
    summary="Neither random play nor a short training sees the reward vary",
    verified="the reward varies",
    measures="The returns of random play and of the short training, in `upslope check`. In the "
    "doctor, those of the script's own training, over 20,000 steps or a whole run of 5,000. It is "
    "a warning.",
    why="A policy gradient moves toward the actions that did better than others. If all do the "
    "same, it is zero. Either the reward is too sparse for exploration to find, or the line that "
    "pays it is never reached.",
    fix="Check that the reward can be earned, by playing an episode by hand. If it can, pay for "
    "progress too, or start some episodes near the goal.",
    bad="reward = float(distance == 0)",
    good="reward = previous_distance - distance",
)
