"""Something that `step` changes survives `reset`, and alters the next episode."""

from __future__ import annotations

import numpy as np

from ...portable.env_conventions import layers_of
from ...portable.wording import counted, listed
from .. import source, thresholds
from ..call_trace import trace
from ..episode import PlayedEpisode
from ..excuses import ScriptUse, excuse_if_script_sets_attributes
from ..leftovers import leftovers
from ..results import Fault, Page, Pass, Result, Site, Skip
from ..survey import Survey
from ..variables import Variable


def check(survey: Survey) -> Result:
    survivors = [] if survey.unreadable else [each for each in leftovers(survey) if each.survives]
    has_new_envs = survey.subject.renews or not survey.unreadable
    decay = has_new_envs and not survivors and (_length_decay(survey) or _reward_decay(survey))
    if decay:
        return Fault(
            "something survives `reset`, inside an object that cannot be read",
            decay[0].lower() + decay[1:],
            {"episodes": len(survey.consecutive)},
            _sites(survey, None),
        )
    if survey.unreadable:
        return survey.unreadable
    # A cursor into a data set moves whatever the agent does, and a curriculum only at an ending.
    unmeant = [
        each
        for each in survivors
        if not survey.is_clock(each.variable)
        and survey.changes(each.variable, survey.recorded, last_step=False)
    ]
    decay = _length_decay(survey, bool(unmeant)) if survivors else None
    decay = decay or (_reward_decay(survey) if unmeant else None)
    culprits = survivors if decay else unmeant
    names = [each.variable.name for each in culprits or survivors]
    evidence = {"attributes": names, "changed_by_step": len(survey.stepped)}
    if not culprits:
        carried = names and f"; {listed(names)} carried over as a cursor or a curriculum does"
        return Pass(
            f"each of the {counted(len(survey.stepped), 'attribute')} that `step` changes was left "
            f"as an episode had left it, and none spoiled the next{carried or ''}",
            evidence,
        )
    return Fault(
        f"{listed(names)} {'survive' if names[1:] else 'survives'} `reset`",
        f"given the `{names[0]}` that an episode left behind, a new env played the same seed and "
        f"actions differently{f'. {decay}' if decay else ''}",
        {"attribute": names[0], **evidence},
        _sites(survey, culprits[0].variable),
        severity="error" if decay else "warning",
        fix=f"Set {listed(names)} in `reset`, to a new copy of its starting value. If it is meant "
        "to carry over, make sure that the observation shows it.",
    )


def excuse(fault: Fault, use: ScriptUse) -> Skip | None:
    """Set the fault aside if it may come from an attribute that the script sets between calls."""
    return excuse_if_script_sets_attributes(fault, use)


def _later(survey: Survey) -> list[PlayedEpisode]:
    """The second half of the episodes that followed one another."""
    return survey.consecutive[(len(survey.consecutive) + 1) // 2 :]


def _length_decay(survey: Survey, counts_shrinking: bool = False) -> str | None:
    """Episodes that only shrink may be a curriculum that gets harder."""
    later, new = _later(survey), [each for each in survey.random if not each.error]
    if not later or not new:
        return None
    if later[-1].error and len(new) == len(survey.random):
        return "In later episodes, the env raises"
    before, after = (float(np.mean([len(e) for e in group])) for group in (new, later))
    single, was_single = (np.mean([len(e) == 1 for e in group]) for group in (later, new))
    at_once = single > thresholds.NEARLY_ALL and single - was_single > thresholds.SHORTENED
    shrunk = counts_shrinking and after < thresholds.SHORTENED * before
    if len(later) >= thresholds.MIN_TRIALS and (at_once or shrunk):
        return f"Episodes last {before:.3g} steps on a new env, and {after:.3g} later on"
    longest = max(map(len, new))
    unended = not later[-1].ended and len(later[-1]) > thresholds.LENGTHENED * longest
    if unended and all(each.ended for each in new):
        return f"Episodes end within {counted(longest, 'step')} on a new env, and later do not end"
    return None


def _reward_decay(survey: Survey) -> str | None:
    later = _later(survey)
    paid = {reward for each in later for reward in each.rewards}
    if len(paid) != 1:
        return None
    share = np.mean([set(each.rewards) != paid for each in survey.random])
    if share * len(later) < 2 * thresholds.MIN_TRIALS:
        return None
    return (
        f"Later on, every step pays {paid.pop():g}, unlike in {share:.0%} of a new env's episodes"
    )


def _sites(survey: Survey, variable: Variable | None) -> list[Site]:
    """A line of `reset` that names the attribute, as one that makes an alias does. Or else, all of
    `reset`, where the line is missing."""
    name, episode = variable.path[-1] if variable else "", survey.recorded[0]
    resets = [c for c in trace(survey.subject, episode, 0) if c.code.co_name == "reset"]
    wrappers = layers_of(survey.subject.env)[:-1]
    if variable and any(variable.root is each for each in wrappers):
        methods = [getattr(each, "__code__", None) for each in vars(type(variable.root)).values()]
        if not any(call.code in methods for call in resets):
            calls = trace(survey.subject, episode, 1)
            return [site for call in calls for site in source.mentions(call, name)][:1]
    for call in resets[-1:]:
        body = [call.site(statement) for statement, _ in call.statements()]
        return [*source.mentions(call, name)[:1], call.header, *body]
    return []


PAGE = Page(
    summary="Something that `step` changes survives `reset`, and alters the next episode",
    verified="an episode does not depend on the one before it",
    measures="A new env is given one attribute as an episode left it, and is then reset and played "
    "with the same seed and actions. It is an error if episodes that follow one another "
    "degenerate: they shrink, stop ending, stop paying or raise. Counters that nothing reads pass. "
    "So do, short of that, a cursor that moves whatever the agent does, and a curriculum that "
    "changes only at an episode's end.",
    why="Each episode starts from the remains of the last. Often all but the first end at once, so "
    "the agent has nothing to learn from. `self.position = self.start` does it too, since `step` "
    "then changes both.",
    fix="In `reset`, set everything that `step` changes, and copy any list or array.",
    bad="self.position = self.start",
    good="self.position = self.start.copy()\nself.steps = 0",
)
