"""A Box's bounds are far wider than the actions that matter."""

from __future__ import annotations

from typing import Any, Callable

import numpy as np

from ...portable.spaces import Array, flattened
from .. import source, thresholds
from ..episode import PlayedEpisode, same
from ..excuses import ScriptUse
from ..results import Fault, Page, Pass, Result, Skip
from ..survey import Survey

_TRIALS = 40
_STEPS = 10
_MAX_DIMENSIONS = 16
_SMALLEST = 1e-3
"""The search for the actions that matter ends at this size."""
_UNUSED_BOUNDS = 0.1
"""A script whose actions stay within this share of the bounds does not scale them to the bounds."""


def check(survey: Survey) -> Result:
    actions = survey.subject.actions
    if not actions.is_continuous:
        return Skip("the actions are not a Box", applies=False)
    reach = np.maximum(np.abs(actions.low), np.abs(actions.high))
    wide = (
        actions.bounded
        & (actions.high - actions.low >= thresholds.WIDE_BOUND)
        & (reach >= thresholds.WIDE_BOUND)
    )
    bound = float(reach[wide].max(initial=0))
    if not wide.any():
        measured = f"no finite bound reaches {thresholds.WIDE_BOUND}"
        return Pass(measured, {"bound": float(reach[actions.bounded].max(initial=0))})
    if survey.unrepeatable:
        return survey.unrepeatable
    singles = [np.arange(wide.size).reshape(wide.shape) == at for at in np.flatnonzero(wide)]
    for part in [wide, *singles[:_MAX_DIMENSIONS] * (len(singles) > 1)]:
        found = _saturates(survey, part, float(reach[part].max()))
        if found:
            break
    found = found or _ends_at_once(survey, wide, bound) or _ruinous(survey, wide, bound)
    if not found:
        return Pass(f"actions of up to {bound:g} did not overwhelm the env", {"bound": bound})
    measured, bound, size = found
    return Fault(
        f"the action's bounds reach {bound:g}, but the actions that matter are below {size:g}",
        measured,
        {"bound": bound, "useful": size},
        source.declaration(survey.subject, "action_space"),
        severity="warning",
        fix=f"Narrow the bounds to the actions that matter, about {size:g} or less.",
    )


def excuse(fault: Fault, use: ScriptUse) -> Skip | None:
    """Set the fault aside if the script's own actions stay far inside the wide bounds."""
    largest = max(np.abs(flattened(None, action)).max() for action in use.actions)
    if largest < _UNUSED_BOUNDS * fault.evidence["bound"]:
        return Skip("the script does not scale its actions to the bounds", applies=False)
    return None


def _play(survey: Survey, seed: int, part: Array, factor: float, steps: int) -> PlayedEpisode:
    """Random play, with some dimensions shrunk toward zero, or toward the bound nearest to it."""
    subject, actions = survey.subject, survey.subject.actions
    draw, centre = subject.random_policy(seed), np.clip(0, actions.low, actions.high)

    def shrunk(observation: Any, mask: Array) -> Array:
        action = draw(observation, mask)
        return np.where(part, centre + factor * (action - centre), action).astype(action.dtype)

    return subject.play(seed, shrunk, steps=steps)


def _first_below(bound: float, share: Callable[[float], float]) -> float | None:
    """The largest factor, by powers of ten, at which a symptom of the full bounds has faded."""
    factor = 0.1
    while factor * bound >= _SMALLEST:
        if share(factor) < thresholds.DENSE:
            return factor
        factor /= 10
    return None


def _saturates(survey: Survey, part: Array, bound: float) -> tuple[str, float, float] | None:
    def share(factor: float) -> float:
        pairs = (
            [_play(survey, seed, part, each, 2) for each in (factor, factor / 2)]
            for seed in range(_TRIALS)
        )
        return float(np.mean([_alike(*pair) for pair in pairs]))

    full = share(1)
    factor = full >= thresholds.NEARLY_ALL and _first_below(bound, share)
    if not factor:
        return None
    return (
        f"halving a random action changed nothing in {full:.0%} of the trials",
        bound,
        factor * bound,
    )


def _alike(one: PlayedEpisode, other: PlayedEpisode) -> bool:
    """An env may clip an action and yet charge for all of it, so the reward counts only in an
    episode of one step, where nothing else can."""
    if one.ended and len(one) == 1:
        return one.matches(other)
    return all(map(same, one.observations, other.observations))


def _ends_at_once(survey: Survey, part: Array, bound: float) -> tuple[str, float, float] | None:
    def share(factor: float) -> float:
        episodes = (_play(survey, seed, part, factor, 2) for seed in range(_TRIALS))
        return float(np.mean([each.terminated or bool(each.error) for each in episodes]))

    full = share(1)
    factor = full >= thresholds.NEARLY_ALL and _first_below(bound, share)
    if not factor or (factor == 0.1 and bound < thresholds.VERY_WIDE_BOUND):
        return None
    measured = f"{full:.0%} of the episodes with random actions ended within two steps"
    return f"{measured}, and most with smaller actions did not", bound, factor * bound


def _ruinous(survey: Survey, part: Array, bound: float) -> tuple[str, float, float] | None:
    def rewards(factor: float) -> Array:
        episodes = [_play(survey, seed, part, factor, _STEPS) for seed in range(_TRIALS // 2)]
        return np.array([reward for each in episodes for reward in each.rewards] or [-np.inf])

    if bound < thresholds.VERY_WIDE_BOUND:
        return None
    factors = [10.0**-power for power in range(int(np.log10(bound / _SMALLEST)) + 1)]
    paid = {factor: rewards(factor) for factor in [*factors, 0]}
    best = max(paid, key=lambda factor: paid[factor].mean())
    usual = np.abs(paid[best]).mean()
    losses = {factor: (paid[best].mean() - paid[factor].mean()) / usual for factor in factors}
    tenth = thresholds.RUINOUS_AT_A_TENTH
    hundredth = thresholds.RUINOUS_AT_A_HUNDREDTH
    if not usual or losses[0.1] < tenth or losses[0.01] < hundredth:
        return None
    harmless = next((factor for factor in factors if losses[factor] < hundredth), factors[-1])
    measured = (
        f"a step pays {paid[1].mean():.3g} with random actions, and {paid[best].mean():.3g} with "
        "far smaller ones"
    )
    return measured, bound, 10 * harmless * bound


PAGE = Page(
    summary="A Box's bounds are far wider than the actions that matter, or than those tried",
    verified="the action's bounds fit the actions that matter",
    measures="Where a bound is 10 or more, random actions are shrunk by powers of ten. It is a "
    "warning if those of the full size nearly always saturate, end the episode at once, or cost "
    "many times more than doing nothing, while much smaller ones do not. In a script, it is also a "
    "warning if the training actions cover less than a tenth of wide bounds and the returns do not "
    "rise, or if a tanh or a sigmoid keeps them to about half of any bounds.",
    why="Most libraries scale a policy's output and its noise to the bounds. Nearly every action "
    "is then far too large, and the useful ones are a sliver that exploration never finds.",
    fix="Declare the bounds that matter, or use −1 to 1 and scale the action inside `step`.",
    bad="self.action_space = Box(-1e6, 1e6, (1,))",
    good="self.action_space = Box(-2, 2, (1,))",
)
