"""The reward or the ending depends on something that is not in the observation."""

from __future__ import annotations

from ...portable.wording import counted, listed
from .. import source
from ..excuses import ScriptUse, excuse_if_script_sets_attributes
from ..leftovers import leftovers
from ..results import Fault, Page, Pass, Result, Skip
from ..subject import OutOfTimeError
from ..survey import Survey
from ..visibility import TRIALS, hidden_variables


def check(survey: Survey) -> Result:
    if survey.unreadable:
        return survey.unreadable
    if len(survey.starts) < TRIALS:
        raise OutOfTimeError(survey.recorded[0])
    if not survey.starts[0].observations[0].size:
        return Skip("the env returns no observation")
    survivors = [each.variable for each in leftovers(survey) if each.survives]
    hidden = [each for each in hidden_variables(survey) if each.variable.whole not in survivors]
    if not hidden:
        return Pass(
            f"of {counted(len(survey.variables), 'attribute')}, none both varied unseen between "
            "episodes and changed a reward or an ending",
            {"attributes": len(survey.variables)},
        )
    hidden.sort(key=lambda each: each.predicted)
    first, names = hidden[0], [each.variable.name for each in hidden]
    outcome = "reward" if first.changes_reward else "ending"
    return Fault(
        f"the {outcome} depends on {listed(names)}, which the observation does not show",
        f"starting with another `{names[0]}` left the first observation as it was in "
        f"{first.unchanged} of {first.trials} trials, and changed the {outcome} of the same "
        f"actions. The observation predicts {first.predicted:.0%} of its variance",
        {"attribute": names[0], "attributes": names, "predicted": first.predicted},
        source.origin(survey.subject, first.episode, 1, source.OBSERVATION),
        severity="warning",
        around=True,
        fix=f"Add {listed(names)} to the observation. If it is hidden on purpose, the agent needs "
        "memory: stacked frames, or a recurrent policy.",
        caused_by=("stale-observation", "observation-space"),
        only_if_unexplained=True,
    )


def excuse(fault: Fault, use: ScriptUse) -> Skip | None:
    """Set the fault aside if it may come from an attribute that the script sets between calls."""
    return excuse_if_script_sets_attributes(fault, use)


PAGE = Page(
    summary="The reward or the ending depends on something that the observation does not show",
    verified="what decides the reward is in the observation",
    measures="Each attribute that varies between episodes is held at another of its values while "
    "`reset` runs. It is hidden if the first observation stays the same, the same actions then "
    "earn or end differently, and no fit predicts it from the observation. Noise passes, also "
    "where it is drawn ahead, and so do a step counter and a cache. It is a warning, since some "
    "tasks hide things on purpose.",
    why="Situations that call for different actions look the same, so the best that an agent can "
    "do is to guess. Typical cases are a goal that moves between episodes, a velocity, and a key "
    "or a stock that the agent has picked up.",
    fix="Add the attribute to the observation, and to its space.",
    bad="return np.array([self.x, self.y])",
    good="return np.array([self.x, self.y, self.goal_x, self.goal_y])",
)
