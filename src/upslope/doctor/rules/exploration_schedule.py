"""The share of random actions stays near all, or falls to none at once."""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.exploration import Choices, action_bounds, choices, noise
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.sites import action_sites
from upslope.doctor.analysis.trace import Array, Site
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip


def check(facts: Facts) -> Result:
    if facts.replay and facts.replay.actions == 1:
        return _swamped(facts)
    found = choices(facts)
    if found is None:
        return Skip("the actions could not be compared with the network's values")
    learning = found.times > facts.trace.backwards[0].time
    if learning.sum() < thresholds.MIN_CHOICES:
        return Skip("too few actions were seen after learning began")
    shares = facts.play.share_of_run(found.times[learning])
    random = found.random[learning]
    last = min(1.0, float(random[-len(random) // 3 :].mean()))
    if (
        shares is not None
        and shares[-1] >= thresholds.SEEN_OF_RUN
        and last > thresholds.MOSTLY_RANDOM
    ):
        final, error = _at_the_end(shares, random)
        if final - 2 * error > thresholds.MOSTLY_RANDOM:
            return _too_slow(
                facts, last, float(shares[-1]), min(final, 1), is_rising=final > last + 2 * error
            )
    if fault := _too_fast(facts, found, last):
        return fault
    if last > thresholds.MOSTLY_RANDOM and (
        shares is None
        or _at_the_end(shares, random)[0] > thresholds.MOSTLY_RANDOM
        or shares[-1] < thresholds.SEEN_OF_RUN
    ):
        return Skip(
            f"{last:.0%} of the actions are still random, and too little of the run was seen to "
            "tell how that ends"
        )
    first = min(1.0, float(found.random[: thresholds.MIN_CHOICES].mean()))
    return Pass(
        f"the share of random actions went from about {first:.0%} to {last:.0%}",
        {"first": first, "last": last},
    )


def _swamped(facts: Facts) -> Result:
    found, bounds = noise(facts), action_bounds(facts)
    if found is None or bounds is None:
        return Skip("too few actions could be compared with the actor's output")
    late = np.array([step.action for step in facts.play.training[-2 * thresholds.MIN_CHOICES :]])
    jump = float(
        (np.abs(np.diff(late.clip(*bounds), axis=0)).mean(axis=0) / np.ptp(bounds, axis=0)).min()
    )
    shares = facts.play.share_of_run(facts.steps.times[-1:])
    measured = f"from step to step, the action changes by {jump:.2g} of its range"
    if jump < thresholds.SWAMPING_NOISE or facts.play.improves:
        return Pass(measured, {"jump": jump})
    if (
        shares is None
        or shares[0] < 3 * thresholds.SEEN_OF_RUN
        or facts.graph.named.keys() & {"rsample", "sample"}
    ):
        return Skip("the actions are as noisy as random ones, but may become less so")
    sites = action_sites(facts)
    return Fault(
        "the noise drowns the actor's actions",
        f"after {shares[0]:.0%} of the run, {measured}, which is more than uniform ones do",
        {"jump": jump},
        sites,
        severity="warning",
        fix="Lower the noise's deviation to about a tenth of the actions' range.",
        around=True,
    )


def _at_the_end(shares: Array, random: Array) -> tuple[float, float]:
    """A straight line's value at the end of the run, and its standard error. It falls faster than
    the exponential through the same points."""
    centred = shares - shares.mean()
    spread, ahead = float(centred @ centred) or np.nan, 1 - shares.mean()
    slope = centred @ random / spread
    variance = np.var(random - slope * centred) + 1 / len(random)
    return float(random.mean() + slope * ahead), float(
        np.sqrt(variance * (1 / len(random) + ahead**2 / spread))
    )


def _sites(facts: Facts, condition_first: bool = False) -> list[Site | None]:
    found = facts.definitions.of_a_chance([*action_sites(facts), facts.play.training[-1].site])
    made = [each.built_at for each in facts.trace.optimizer_steps[:1]]
    return [*(found[::-1] if condition_first else found), *made]


def _too_slow(facts: Facts, last: float, seen: float, final: float, is_rising: bool) -> Fault:
    # It should fall below 0.1 within a third of the run.
    factor = 3 * np.log(0.1) / np.log(final) if final < thresholds.NEARLY_ALL else None
    return Fault(
        "most actions are still random when the run ends",
        f"{last:.0%} are random after {seen:.0%} of the run, and at that rate of decay {final:.0%} "
        "will be at its end",
        {"last": last, "share_of_run": seen, "final": final},
        _sites(facts, is_rising),
        severity="warning",
        fix=f"Let ε decay about {factor:.0f} times as fast."
        if factor
        else "Let ε fall to about 0.05 within the first third of the run. See that the decay is "
        "applied, and which way its comparison points.",
        around=True,
    )


def _too_fast(facts: Facts, found: Choices, last: float) -> Fault | None:
    play, floor = facts.play, float(found.random[-len(found.random) // 2 :].mean())
    taped = next(
        (index for index, step in enumerate(play.training) if not step.is_taped), len(play.training)
    )
    early = found.random[:taped]
    shares = play.share_of_run(found.times[-1:])
    length = (
        len(play.training) / shares[0] if shares is not None and shares[0] else thresholds.USUAL_RUN
    )
    above = float((early - floor).sum())
    is_settled = early[-len(early) // 4 :].mean() < floor + thresholds.RARELY_RANDOM
    falls = (
        early[: thresholds.MIN_ROWS].mean() > floor + thresholds.CLEAR_FALL
        and floor < thresholds.HIGHEST_FLOOR
    )
    is_brief = above < min(thresholds.FEW_RANDOM_STEPS, thresholds.BRIEF_SHARE * length)
    if (
        play.improves
        or not found.random.any()
        or not (is_settled and is_brief and (falls or floor < thresholds.HARDLY_RANDOM))
    ):
        return None
    wanted = float(f"{length / 10:.1g}")
    return Fault(
        "exploration stops before anything has been learned",
        f"after about {max(above, 0):,.0f} random steps, only {last:.1%} of the actions are "
        "random, and the returns are not rising",
        {"random_steps": above, "last": last},
        _sites(facts),
        severity="warning",
        fix=f"Let ε fall from 1 to about 0.05 over some {wanted:,.0f} steps. A decay that is meant "
        "for each episode may be running at each step.",
        around=True,
    )


RULE = Rule(
    name="exploration-schedule",
    family="Settings",
    tier="value-based",
    needs=(needs.replay,),
    summary="The share of random actions stays near all, or falls to none at once",
    verified="exploration neither lasts to the end nor stops at once",
    measures="The share of training actions that are not the network's best, as the run goes on. "
    "It is extrapolated to the end of the script's loop, and must clearly stay above a half; or it "
    "must reach its floor within 300 random steps, with returns that do not rise.",
    why="While most actions are random, the returns are those of random play, and the memory holds "
    "only the states that random play reaches. If exploration ends at once, the network repeats "
    "whatever its first weights preferred.",
    fix="Let ε fall from 1 to about 0.05 over the first tenth to third of the run.",
    bad="epsilon = max(0.05, 1 - step / 1_000_000)  # In a run of 20,000 steps",
    good="epsilon = max(0.05, 1 - step / 4_000)",
    check=check,
)
