"""Finds a reward that neither random play nor a short training ever sees vary.

It plays nothing more, and counts the different returns of the episodes so far. Returns count, and
not rewards, since a constant reward still tells something where episodes differ in length.
"""

from __future__ import annotations

from .. import source
from ..episode import total_steps, with_steps
from ..results import Fault, Page, Pass, Result, Skip
from ..survey import Survey

_DECIMALS = 9
"""Returns are rounded to this many, since the same rewards in another order may sum differently."""


def check(survey: Survey) -> Result:
    """Look for two different returns, or where hardly any episode ends, two different rewards."""
    training = survey.training
    episodes = list(survey.random)
    if training:
        episodes += training.episodes
    episodes = with_steps(episodes)

    distinct_returns = set()
    distinct_rewards = set()
    num_ended = 0
    for episode in episodes:
        distinct_rewards.update(episode.rewards)
        if episode.ended:
            distinct_returns.add(round(episode.total, _DECIMALS))
            num_ended += 1
    steps = total_steps(episodes)
    evidence = {
        "distinct_returns": len(distinct_returns),
        "distinct_rewards": len(distinct_rewards),
        "steps": steps,
    }

    can_compare_returns = num_ended >= 2
    if len(distinct_returns) > 1 or (not can_compare_returns and len(distinct_rewards) > 1):
        return Pass(f"it varied within {steps:,} steps", evidence)
    if training is None:
        return Skip(
            f"{steps:,} random steps saw one return, and only training can tell if that lasts"
        )
    if training.reward_varied:
        return Pass(f"it varied within {training.steps:,} steps of training", evidence)

    if distinct_returns:
        always_the_same = f"every episode earned {distinct_returns.pop():g}"
    else:
        always_the_same = f"every step paid {distinct_rewards.pop():g}"
    return Fault(
        "the agent never sees a reward that it could learn from",
        f"{always_the_same}, in {steps:,} steps of play and {training.steps:,} of training",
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
