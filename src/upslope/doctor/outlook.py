"""What can be said of a script apart from its faults: its returns, and what to try next."""

from collections.abc import Iterator
from typing import Any

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.movement import movements
from upslope.doctor.locations import Sources


def returns(facts: Facts) -> dict[str, Any]:
    trend = facts.play.trend
    if trend is None:
        return {}
    shares = facts.play.share_of_run(facts.play.steps.times[-1:])
    return {
        "episodes": trend.episodes,
        "first": trend.first,
        "last": trend.last,
        "trend": ("flat", "rising", "falling")[trend.sign],
        "share_of_run": None if shares is None else float(shares[0]),
    }


def unseen(facts: Facts, sources: Sources) -> Iterator[str]:
    ahead = facts.run.play_ahead
    if ahead and not facts.play.ended and not facts.play.evaluations:
        place = sources.locate([ahead], around=False)
        cell = f", cell {place.cell}, line " if place.cell else ":"
        yield (
            f"The script had not reached {place.file}{cell}{place.focus}, which also plays an env. "
            "If that is an evaluation, shorten the training or raise --seconds to have it checked."
        )


def first_step(facts: Facts) -> str:
    """For a script in which nothing was found."""
    trend = facts.play.trend
    for found in movements(facts)[:1]:
        reach = found.step * (found.planned or float("inf"))
        if 0 < reach < thresholds.SHORT_REACH:
            factor = float(f"{thresholds.USUAL_REACH / reach:.1g}")
            return (
                f"The run is very short: its {found.planned:,.0f} gradient steps can change the "
                f"weights by {reach:.0%} at most. Train about {factor:,.0f} times as long."
            )
    if trend and trend.sign > 0:
        return "It is learning, so let it train for longer."
    if trend and facts.play.ended:
        return "Try a third of the learning rate." if trend.sign else "Try a run ten times as long."
    return "Only its start was seen. For faults that show later, pass a large --updates."
