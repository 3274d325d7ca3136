"""Reward size makes the value loss swamp the rest."""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.play import episode_returns
from upslope.doctor.analysis.sites import return_sites
from upslope.doctor.analysis.trace import Backward, Op, Site
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip


def check(facts: Facts) -> Result:
    graph = facts.graph
    critic = facts.replay.network if facts.replay else facts.critic
    errors, ratios, sites = [], [], list[Site | None]()
    for backward in facts.trace.backwards[:200]:
        for op in backward.reached:
            gap = (
                _error(op)
                if op.live_layers & critic and not op.live_layers & facts.policy
                else None
            )
            if gap is not None:
                errors.append(gap)
                sites += [op.site, *(parent.site for parent in op.parents)]
        pulls = [_pull(backward, heads) for heads in (facts.critic, facts.policy)]
        ratios += [pulls[0] / pulls[1]] if all(pulls) else []
    if not errors:
        return Skip("no critic's loss was found")
    error = float(np.nanmedian(errors))
    shared = graph.body(facts.critic) & graph.body(facts.policy)
    ratio = float(np.median(ratios)) if ratios and shared else 0.0
    if error > thresholds.HUGE_CRITIC_ERROR or (
        error > thresholds.LARGE_CRITIC_ERROR and ratio > thresholds.SWAMPING
    ):
        largest = float(np.abs(facts.steps.column("reward", float)).max())
        swamps = (
            f", and its gradient is {ratio:,.0f} times the policy's"
            if ratio > thresholds.SWAMPING
            else ""
        )
        audit = facts.audit
        # Where a library computes the loss, only the env can be changed.
        is_library = bool(facts.steps) and sites[0] == facts.steps[0].site
        made = facts.landmarks.env_result(facts.run.asides.env, "step") * is_library
        return Fault(
            "the returns are far too large for the critic",
            f"rewards reach {largest:,.4g}, the critic is typically off by {error:,.0f}{swamps}",
            {"largest_reward": largest, "critic_error": error, "gradient_ratio": ratio},
            [*made, *sites[:3], *(return_sites(facts, audit) if audit else [])],
            severity="warning",
            around=True,
            caused_by=("broadcast", "step-too-large", "unscaled-input"),
        )
    return _too_small(facts) or Pass(
        f"the critic is typically off by {error:.3g}", {"critic_error": error}
    )


def _too_small(facts: Facts) -> Fault | None:
    audit, play = facts.audit, facts.play
    if not (audit and audit.exact and audit.fit.uses_critic and audit.fit.model.rewards == "env"):
        return None
    returns = np.abs(episode_returns(play.training)) * audit.fit.scale
    if (
        len(returns) < thresholds.MIN_REPEATS
        or not 0 < returns.max() < thresholds.TINY_RETURN
        or play.improves
    ):
        return None
    factor = float(f"{1 / returns.max():.1g}")
    return Fault(
        "the returns are far too small for the critic",
        f"none of {len(returns):,} episodes earned more than {returns.max():.2g} either way, which "
        "is less than a new network's outputs",
        {"largest_return": float(returns.max()), "factor": factor},
        [
            *facts.landmarks.env_result(facts.run.asides.env, "step"),
            facts.steps[0].site,
        ],
        severity="warning",
        fix=f"Multiply the rewards by about {factor:,g}.",
        around=True,
    )


def _error(op: Op) -> float | None:
    """The root mean square of what a loss squares."""
    values = [parent.value for parent in op.parents if parent.value is not None]
    if op.name in ("pow", "square") and values:
        return float(np.sqrt(np.mean(values[0].astype(float) ** 2)))
    if op.name.endswith("_loss") and len(values) == 2 and values[0].size == values[1].size:
        return float(np.sqrt(np.mean((values[0].ravel() - values[1].ravel()).astype(float) ** 2)))
    return None


def _pull(backward: Backward, heads: set[int]) -> float:
    calls = [op for op in backward.reached if op.applies_any(heads)]
    return float(sum(np.abs(g).sum() for op in calls if (g := backward.gradient(op)) is not None))


RULE = Rule(
    name="reward-scale",
    family="Numerics",
    tier="returns",
    needs=(needs.values, needs.gradients),
    summary="The rewards are far too large or too small for the critic",
    verified="the critic's errors are of a size that it can learn",
    measures="The critic's error in the env's units, and, where it shares layers with the policy, "
    "the two gradients that flow into them. The limits are an error of 500, or of 30 with a "
    "gradient 100 times the policy's. Returns that stay below 0.03 and do not rise are too small.",
    why="A critic starts near zero and moves by about the learning rate in each step, so it takes "
    "very long to reach returns in the thousands. Meanwhile its squared error owns any shared "
    "layers, and the advantages are just the raw returns.",
    fix="Divide the rewards by a constant, so that returns are about 1 to 10.",
    bad="rewards.append(reward)",
    good="rewards.append(reward / 1000)",
    check=check,
)
