"""Finds an env in which no action changes what follows, or one dimension of the action is dead.

The experiment replays the survey's episodes with the same random numbers and other actions. If each
replay matches its original, the actions have no effect. It then does the same for each dimension of
the action, with the others as they were.

A reward is *dense* if it differs between episodes at most steps, and so would show any effect.
"""

from __future__ import annotations

from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np

from ...portable.spaces import flattened
from ...portable.wording import counted
from .. import source, thresholds
from ..episode import PlayedEpisode
from ..results import Fault, Page, Pass, Result, Skip
from ..subject import OutOfTimeError, Subject
from ..survey import SHORT_EPISODE, Survey

# The replays stop at whichever of these comes first.
_MAX_STEPS = 4_000
_MAX_EPISODES = 40

_QUICK_TRY_STEPS = 3
"""Most envs show an effect at once, so the first replay is this short."""
_MAX_DIMENSIONS = 64
_ACTIONS_COMPARED = 50
"""This many of each episode's actions are compared, to see whether the policy had any choice."""
_STATE_TRIALS = 3
_OTHER_ACTIONS = 10**6
"""Added to an episode's seed, this gives the seed of a policy that acts differently."""
_CHANCE_TO_HOLD_ACTION = 0.9
_EXPLAINED_BY = ("action-scale", "stale-observation", "observation-space")


class _Pair(NamedTuple):
    """An episode, and its replay with the same random numbers and other actions."""

    original: PlayedEpisode
    replay: PlayedEpisode


def check(survey: Survey) -> Result:
    """Look for actions that have no effect at all, and then for dimensions that have none."""
    actions = survey.subject.actions
    if actions.is_continuous and np.all(actions.low == actions.high):
        return _single_action_fault(survey.subject)
    if survey.unrepeatable:
        return survey.unrepeatable
    if _count_distinct_actions(survey) < 2:
        return Skip("only one action was seen to be legal")

    is_dense = _has_dense_reward(survey)
    pairs = _replay_until_different(survey, only_rewards_count=is_dense)
    same_rewards = all(original.pays_like(replay) for original, replay in pairs)
    if _all_match(pairs) or (is_dense and same_rewards):
        are_too_few = len(pairs) < _MAX_EPISODES and _count_steps(pairs) < thresholds.MIN_STEPS
        if are_too_few:
            raise OutOfTimeError(pairs[0].original)
        return _no_effect_fault(survey, pairs, is_dense)

    dimensions = _free_dimensions(survey.subject)
    dead_dimensions = [dimension for dimension in dimensions if _is_dead(survey, dimension)]
    if dead_dimensions:
        return _dead_dimensions_fault(survey, dead_dimensions)

    measured = "with the same random numbers, other actions changed the episode"
    if dimensions:
        measured += f", and so did each of their {len(dimensions)} dimensions"
    return Pass(measured, {"episodes": len(pairs), "steps": _count_steps(pairs)})


def _single_action_fault(subject: Subject) -> Fault:
    """Describe a Box whose lower and upper bounds are equal."""
    bound = np.ravel(subject.actions.low)[0]
    return Fault(
        "the action space holds a single action",
        f"its lower and upper bounds are both {bound:g}",
        {"bound": bound},
        source.declaration(subject, "action_space"),
        fix="Give the Box a `high` above its `low`.",
    )


def _no_effect_fault(survey: Survey, pairs: list[_Pair], is_dense: bool) -> Fault:
    """Describe replays whose other actions changed no reward, and perhaps no observation either."""
    if _all_match(pairs):
        message = "no action changes what follows"
        unchanged = "observations, rewards and endings"
    else:
        message = "no action changes the reward"
        unchanged = "rewards and endings"
    steps = _count_steps(pairs)
    sites = source.where_the_action_goes(survey.subject, list(pairs))
    # If the actions do change the env's attributes, they may lead to a sparse reward that play has
    # not yet found.
    is_certain = is_dense or not _actions_move_state(survey)
    return Fault(
        message,
        f"{counted(len(pairs), 'episode')}, played again with the same random numbers and other "
        f"actions, had the same {unchanged} in all {steps:,} steps",
        {"episodes": len(pairs), "steps": steps},
        sites,
        severity="error" if is_certain else "warning",
        caused_by=_EXPLAINED_BY,
        only_if_unexplained=True,
    )


def _dead_dimensions_fault(survey: Survey, dimensions: list[int]) -> Fault:
    """Describe the dimensions of the action that change nothing, and blame a line for the first."""
    message = f"`action[{dimensions[0]}]` changes nothing"
    if len(dimensions) > 1:
        message += f", and nor do {len(dimensions) - 1} more of its dimensions"
    pairs = _replay_until_different(survey, dimensions[0])
    return Fault(
        message,
        "episodes played again with the same random numbers, and other values in that dimension "
        "alone, had the same observations, rewards and endings",
        {"dimensions": dimensions},
        source.where_the_action_goes(survey.subject, list(pairs)),
        severity="warning",
        fix="Use that dimension in `step`, or take it out of the action space.",
        caused_by=_EXPLAINED_BY,
        only_if_unexplained=True,
    )


def _count_distinct_actions(survey: Survey) -> int:
    """Count the different actions that random play took in the first steps of its episodes."""
    distinct_actions = set()
    for episode in survey.recorded:
        for action in episode.actions[:_ACTIONS_COMPARED]:
            distinct_actions.add(flattened(None, action).tobytes())
    return len(distinct_actions)


def _has_dense_reward(survey: Survey) -> bool:
    """Return whether the rewards differ between episodes at most steps, and not only over time."""
    differs = []
    for episode, next_episode in zip(survey.random, survey.random[1:]):
        for reward, other_reward in zip(episode.rewards, next_episode.rewards):
            differs.append(reward != other_reward)
    return sum(differs) > thresholds.DENSE * len(differs)


def _actions_move_state(survey: Survey) -> bool:
    """Return whether other actions change any of the env's attributes, observed or not."""
    subject = survey.subject
    for episode in survey.recorded[:_STATE_TRIALS]:
        policy = subject.random_policy(episode.seed + _OTHER_ACTIONS)
        replay = subject.play(episode.seed, policy, steps=SHORT_EPISODE, record=survey.variables)
        shared_times = range(min(len(replay.values), len(episode.values)))
        for variable in survey.stepped:  # Only those that `step` changes can differ.
            for time in shared_times:
                original_value = episode.key(variable, time)
                if replay.key(variable, time) != original_value:
                    return True
    return False


def _free_dimensions(subject: Subject) -> list[int]:
    """List the dimensions of the action that can vary, unless it has only one, or too many."""
    actions = subject.actions
    if not 1 < actions.low.size <= _MAX_DIMENSIONS:
        return []
    dimensions: list[int] = np.flatnonzero(actions.high > actions.low).tolist()
    return dimensions


def _is_dead(survey: Survey, dimension: int) -> bool:
    """Return whether enough replays, with other values in one dimension, all came out the same."""
    pairs = _replay_until_different(survey, dimension)
    are_enough = len(pairs) >= _MAX_EPISODES or _count_steps(pairs) >= thresholds.MIN_STEPS
    return are_enough and _was_varied(pairs, dimension) and _all_match(pairs)


def _was_varied(pairs: list[_Pair], dimension: int) -> bool:
    """Return whether any replay did give this dimension another value. A mask may forbid that."""
    for original, replay in pairs:
        for action, other_action in zip(original.actions, replay.actions):
            if np.ravel(action)[dimension] != np.ravel(other_action)[dimension]:
                return True
    return False


def _count_steps(pairs: list[_Pair]) -> int:
    return sum(len(pair.replay) for pair in pairs)


def _all_match(pairs: list[_Pair]) -> bool:
    return all(original.matches(replay) for original, replay in pairs)


def _replay_until_different(
    survey: Survey, dimension: int | None = None, only_rewards_count: bool = False
) -> list[_Pair]:
    """Replay episodes with other actions, until one differs or the budget is spent.

    With a `dimension`, only that part of each action is changed. With `only_rewards_count`, another
    observation is no difference. An effect may be late or rare, so after one quick try, episodes
    are replayed whole, starting with those whose rewards vary most.
    """
    episodes = sorted(survey.episodes, key=_variety_of_rewards, reverse=True)[:_MAX_EPISODES]
    tries = [(episodes[0], min(_QUICK_TRY_STEPS, len(episodes[0])))]
    for episode in episodes:
        tries.append((episode, len(episode)))

    pairs = []
    with suppress(OutOfTimeError):
        for episode, steps in tries:
            replay = _replay(survey.subject, episode, dimension, steps)
            is_same = replay.pays_like(episode) if only_rewards_count else replay.matches(episode)
            # A quick try that shows nothing is not kept, since its episode is replayed whole next.
            if not is_same or steps == len(episode):
                pairs.append(_Pair(episode, replay))
            if not is_same or _count_steps(pairs) >= _MAX_STEPS:
                break
    if not pairs:
        raise OutOfTimeError(episodes[0])
    return pairs


def _variety_of_rewards(episode: PlayedEpisode) -> int:
    """Count an episode's different rewards other than 0, up to two."""
    return min(len(set(episode.rewards) - {0}), 2)


def _replay(
    subject: Subject, episode: PlayedEpisode, dimension: int | None, steps: int
) -> PlayedEpisode:
    """Play an episode's seed again with new random actions, or with new values in one dimension."""
    chance_to_hold = 0.0
    if episode.seed % 2:  # Half of the replays hold their actions, as an env may ignore brief ones.
        chance_to_hold = _CHANCE_TO_HOLD_ACTION
    draw = subject.random_policy(episode.seed + _OTHER_ACTIONS, chance_to_hold)
    if dimension is None:
        return subject.play(episode.seed, draw, steps=steps)

    original_actions = iter(episode.actions)

    def redraw_dimension(observation: Any, mask: Any) -> Any:
        action = np.array(next(original_actions))
        action.flat[dimension] = draw(observation, mask).flat[dimension]
        return action

    return subject.play(episode.seed, redraw_dimension, steps=steps)


PAGE = Page(
    summary="No action changes what follows, or one dimension of the action is dead",
    verified="actions change what follows",
    measures="Whole episodes are played again with equal random numbers and other actions, and "
    "then with other values in one dimension at a time. An effect counts even if it comes late, or "
    "shows only in the reward. A dead dimension is a warning, and so is a state that follows the "
    "actions while a sparse reward does not.",
    why="An agent learns by comparing what its actions lead to. If all lead to the same, every "
    "policy is as good as any other. Often the action is overwritten, is rounded to zero, or is "
    "compared with values that it never has.",
    fix="Make `step` change the env's state by the action that it is given.",
    bad="move = MOVES[self.action_space.sample()]",
    good="move = MOVES[action]",
)
