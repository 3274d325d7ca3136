"""The observation does not follow the env's state. The rule for scripts has the explanation."""

from __future__ import annotations

import numpy as np

from ...portable.spaces import Array
from ...portable.wording import listed
from .. import source, thresholds
from ..episode import PlayedEpisode, same
from ..excuses import ScriptUse, excuse_if_script_sets_attributes
from ..leftovers import leftovers
from ..results import Fault, Pass, Result, Skip
from ..subject import OutOfTimeError
from ..survey import Survey
from ..variables import Variable
from ..visibility import TRIALS, hidden_variables, play_pinned, with_elements

_FIX = "Make the observation from the env's state as it is after the step."


def check(survey: Survey) -> Result:
    episodes = [each for each in survey.starts[::-1] if each.rewards]
    sizes = {each.size for episode in episodes for each in episode.observations}
    if survey.unreadable or len(sizes) != 1 or sizes == {0}:
        return survey.unreadable or Skip("the observations are not numbers of one shape")
    if len(episodes) < thresholds.MIN_TRIALS:
        raise OutOfTimeError(episodes[0])
    moves = np.any([(np.array(e.observations) != e.observations[0]).any(0) for e in episodes], 0)
    variables = [each for each in with_elements(survey.stepped) if survey.changes(each, episodes)]
    frozen = [each for each in variables if _is_frozen(survey, each, episodes, moves)]
    if not moves.any() and not frozen:
        frozen = [each.variable for each in hidden_variables(survey) if each.variable in variables]
    names = [each.name for each in frozen if each.index is None or each.whole not in frozen]
    if names:
        steps = sum(map(len, episodes))
        part = "the part of it that `reset` makes from that" if moves.any() else "the observation"
        return Fault(
            f"the observation does not follow {listed(names)}",
            f"`step` changes `{names[0]}`, but {part} stayed the same through {steps:,} steps",
            {"attribute": names[0], "attributes": names, "steps": steps},
            source.origin(survey.subject, episodes[0], 1, source.OBSERVATION),
            fix=_FIX,
            around=bool(moves.any()),
            caused_by=("observation-space",),
            only_if_unexplained=True,
        )
    fault = _lag(survey, variables, episodes) or _early_observation(survey)
    return fault or Pass(
        f"it followed each attribute that it shows, of {len(variables)} that `step` changes",
        {"attributes": len(variables)},
    )


def excuse(fault: Fault, use: ScriptUse) -> Skip | None:
    """Set the fault aside if it may come from an attribute that the script sets between calls."""
    return excuse_if_script_sets_attributes(fault, use)


def _unfollowed(survey: Survey, variable: Variable, times: list[tuple[PlayedEpisode, int]]) -> int:
    """In how many trials `reset` would have shown the variable's new value, where `step` did not.
    Zero if `step` ever did."""
    count = 0
    changed = ((e, t) for e, t in times if e.key(variable, t) != e.key(variable, 0))
    for _, (episode, time) in zip(range(2 * TRIALS), changed):
        value = episode.value(variable, time)
        pinned = value and play_pinned(survey.subject, episode.seed, variable, value, steps=0)
        start = episode.observations[0]
        if pinned and not pinned.error and pinned.observations[0].shape == start.shape:
            shown = pinned.observations[0] != start
            if not same(episode.observations[time][shown], start[shown]):
                return 0
            count += shown.any()
    return count


def _is_frozen(
    survey: Survey, variable: Variable, episodes: list[PlayedEpisode], moves: Array
) -> bool:
    times = [(each, (len(each.values) - 1) // part) for part in (1, 2) for each in episodes]
    if moves.all() or _unfollowed(survey, variable, times) < thresholds.MIN_TRIALS:
        return False
    # `reset` may have copied it into a constant, such as the starting price, while `step` shows it
    # in another way, such as the ratio to that.
    return not any(_step_shows(survey, variable, *each) for each in times[:TRIALS])


def _step_shows(survey: Survey, variable: Variable, episode: PlayedEpisode, time: int) -> bool:
    """Whether the first step's observation changes if the variable is set just before it."""
    value = episode.value(variable, time)

    def set_and_act(*_: object) -> object:
        if value is not None:
            variable.set(value.copy)
        return episode.actions[0]

    replay = survey.subject.play(episode.seed, set_and_act, steps=1, before=lambda: None)
    return bool(replay.rewards) and not same(replay.observations[1], episode.observations[1])


def _lag(survey: Survey, variables: list[Variable], episodes: list[PlayedEpisode]) -> Fault | None:
    """An observation that is made before the step is taken."""
    subject, times = survey.subject, [(each, 1) for each in episodes if len(each.values) > 1]
    moved = set()
    for episode in episodes[:TRIALS]:
        policy = subject.random_policy(episode.seed + len(episodes))
        other = subject.play(episode.seed, policy, steps=1, record=survey.variables)
        if other.rewards and not same(other.observations[1], episode.observations[1]):
            return None
        if len(other.values) > 1:
            moved |= {v for v in variables if other.key(v, 1) != episode.key(v, 1)}
    for variable in (each for each in variables if each in moved):
        count = _unfollowed(survey, variable, times)
        if count >= thresholds.MIN_TRIALS:
            return Fault(
                "the observation is one step behind",
                f"the first action changes `{variable.name}`, but in all {count} trials, that "
                "step's observation still showed its value from before",
                {"attribute": variable.name, "trials": count},
                source.origin(subject, episodes[0], 1, source.OBSERVATION, descend=False),
                severity="warning",
                fix=_FIX,
            )
    return None


def _early_observation(survey: Survey) -> Fault | None:
    """An observation that `reset` makes before it has set the state."""
    for each in leftovers(survey):
        later = zip(each.altered.observations[1:], each.control.observations[1:])
        if (
            not each.survives
            and each.altered.pays_like(each.control)
            and all(same(*o) for o in later)
        ):
            return Fault(
                "`reset` returns an observation from the previous episode",
                f"the first observation shows `{each.variable.name}` as it was before `reset`",
                {"attribute": each.variable.name},
                source.origin(survey.subject, each.control, 0, source.OBSERVATION, descend=False),
                fix="In `reset`, make the observation after setting the state.",
            )
    return None
