"""No action changes what follows."""

from __future__ import annotations

from contextlib import suppress
from typing import Any

import numpy as np

from ...portable.spaces import flattened
from ...portable.wording import counted
from .. import source, thresholds
from ..episode import PlayedEpisode
from ..results import Fault, Page, Pass, Result, Skip
from ..subject import OutOfTimeError, Subject
from ..survey import SHORT_EPISODE, Survey

_STEPS = 4_000
_EPISODES = 40
_MAX_DIMENSIONS = 64
_OTHER_SEED = 10**6
_EXPLAINED_BY = "action-scale", "stale-observation", "observation-space"


def check(survey: Survey) -> Result:
    subject, actions = survey.subject, survey.subject.actions
    if actions.is_continuous and np.all(actions.low == actions.high):
        return Fault(
            "the action space holds a single action",
            f"its lower and upper bounds are both {np.ravel(actions.low)[0]:g}",
            {"bound": np.ravel(actions.low)[0]},
            source.declaration(subject, "action_space"),
            fix="Give the Box a `high` above its `low`.",
        )
    choices = {flattened(None, each).tobytes() for e in survey.recorded for each in e.actions[:50]}
    if survey.unrepeatable or len(choices) < 2:
        return survey.unrepeatable or Skip("only one action was seen to be legal")
    is_dense = _is_dense(survey)
    pairs = _pairs(survey, None, until_paid=is_dense)
    steps = sum(len(other) for _, other in pairs)
    evidence = {"episodes": len(pairs), "steps": steps}
    unpaid = all(one.pays_like(other) for one, other in pairs)
    unseen = all(one.matches(other) for one, other in pairs)
    if unseen or (unpaid and is_dense):
        if steps < thresholds.MIN_STEPS and len(pairs) < _EPISODES:
            raise OutOfTimeError(pairs[0][0])
        what = "observations, rewards and endings" if unseen else "rewards and endings"
        return Fault(
            "no action changes what follows" if unseen else "no action changes the reward",
            f"{counted(len(pairs), 'episode')}, played again with the same random numbers and "
            f"other actions, had the same {what} in all {steps:,} steps",
            evidence,
            source.where_the_action_goes(subject, pairs),
            # A state that follows the actions may lead to a reward that play has not yet found.
            severity="error" if is_dense or not _moves_state(survey) else "warning",
            caused_by=_EXPLAINED_BY,
            only_if_unexplained=True,
        )
    dimensions = actions.low.size if 1 < actions.low.size <= _MAX_DIMENSIONS else 0
    free = [at for at in range(dimensions) if actions.high.flat[at] > actions.low.flat[at]]
    dead = [at for at in free if _is_dead(survey, at)]
    if dead:
        return Fault(
            f"`action[{dead[0]}]` changes nothing"
            + f", and nor do {len(dead) - 1} more of its dimensions" * (len(dead) > 1),
            "episodes played again with the same random numbers, and other values in that "
            "dimension alone, had the same observations, rewards and endings",
            {"dimensions": dead},
            source.where_the_action_goes(subject, _pairs(survey, dead[0], until_paid=False)),
            severity="warning",
            fix="Use that dimension in `step`, or take it out of the action space.",
            caused_by=_EXPLAINED_BY,
            only_if_unexplained=True,
        )
    each = f", and so did each of their {len(free)} dimensions" * bool(free)
    return Pass(f"with the same random numbers, other actions changed the episode{each}", evidence)


def _is_dense(survey: Survey) -> bool:
    """Whether the rewards differ between episodes at most steps, and not only over time."""
    pairs = zip(survey.random, survey.random[1:])
    differ = [a != b for one, other in pairs for a, b in zip(one.rewards, other.rewards)]
    return sum(differ) > thresholds.DENSE * len(differ)


def _moves_state(survey: Survey) -> bool:
    for episode in survey.recorded[:3]:
        policy = survey.subject.random_policy(episode.seed + _OTHER_SEED)
        other = survey.subject.play(
            episode.seed, policy, steps=SHORT_EPISODE, record=survey.variables
        )
        times = range(min(len(other.values), len(episode.values)))
        if any(other.key(v, t) != episode.key(v, t) for v in survey.stepped for t in times):
            return True
    return False


def _is_dead(survey: Survey, dimension: int) -> bool:
    pairs = _pairs(survey, dimension, until_paid=False)
    enough = len(pairs) == _EPISODES or sum(len(b) for _, b in pairs) >= thresholds.MIN_STEPS
    varied = any(
        np.ravel(a)[dimension] != np.ravel(b)[dimension]
        for one, other in pairs
        for a, b in zip(one.actions, other.actions)
    )
    return enough and varied and all(one.matches(other) for one, other in pairs)


def _pairs(
    survey: Survey, dimension: int | None, until_paid: bool
) -> list[tuple[PlayedEpisode, PlayedEpisode]]:
    """Episodes, each with its replay under other actions, until a replay differs. Effects may be
    delayed or rare, so the episodes with the most varied rewards are tried first, and whole."""
    eventful = sorted(survey.episodes, key=lambda each: -min(len({0, *each.rewards}), 3))[
        :_EPISODES
    ]
    pairs: list[tuple[PlayedEpisode, PlayedEpisode]] = []
    steps = 0
    with suppress(OutOfTimeError):
        for episode, limit in [
            (eventful[0], min(3, len(eventful[0]))),
            *((each, len(each)) for each in eventful),
        ]:
            other = _replay(survey.subject, episode, dimension, limit)
            differs = not (other.pays_like(episode) if until_paid else other.matches(episode))
            if differs or limit == len(episode):
                pairs.append((episode, other))
                steps += len(other)
            if differs or steps >= _STEPS:
                break
    if not pairs:
        raise OutOfTimeError(eventful[0])
    return pairs


def _replay(
    subject: Subject, episode: PlayedEpisode, dimension: int | None, steps: int
) -> PlayedEpisode:
    # Half of the replays hold their actions, for an env that ignores brief ones.
    draw = subject.random_policy(episode.seed + _OTHER_SEED, 0.9 * (episode.seed % 2))
    recorded = iter(episode.actions)

    def mixed(observation: Any, mask: Any) -> Any:
        action = np.array(next(recorded))
        action.flat[dimension or 0] = draw(observation, mask).flat[dimension or 0]
        return action

    return subject.play(episode.seed, draw if dimension is None else mixed, steps=steps)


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
