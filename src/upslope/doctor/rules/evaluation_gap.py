"""The training has learned, and the evaluation does not show it."""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.exploration import choices
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.play import episode_returns
from upslope.doctor.analysis.steps import Step
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.text import counted


def check(facts: Facts) -> Result:
    play = facts.play
    places = {step.place for steps in play.evaluations.values() for step in steps}

    if fault := _still_exploring(facts, places):
        return fault
    if any(step.is_reward_rescaled for step in facts.run.env_steps):
        return Skip("a wrapper changes the rewards, so returns may not be comparable")
    last = max((steps[-1] for steps in play.evaluations.values()), key=lambda step: step.time)
    earlier = [step for step in play.training if step.time < last.time]
    since = earlier[-1].time if earlier else 0
    # Of several evaluations in a row, the others may be of a reference.
    rounds = [[s for s in play.steps if s.place == place and s.time > since] for place in places]
    scored = [(returns, steps) for steps in rounds if (returns := episode_returns(steps))]
    learned = np.array(episode_returns(earlier))
    start, trained = learned[: thresholds.MIN_ROWS], learned[-thresholds.MIN_ROWS :]
    if not scored or len(learned) < 2 * thresholds.MIN_ROWS:
        return Skip("no whole evaluation was seen after enough episodes of training")
    chance = np.sqrt((start.var() + trained.var()) / len(start))
    if trained.mean() - start.mean() <= thresholds.TREND_SIGMAS * chance:
        return Skip("the training's returns had not risen before the evaluation")
    returns, steps = max(scored, key=lambda pair: float(np.mean(pair[0])))
    score, reached, first = float(np.mean(returns)), float(trained.mean()), float(start.mean())
    evidence = {"evaluation": score, "training": reached, "first": first}
    measured = (
        f"training went from {first:,.4g} to {reached:,.4g}, and the evaluation's "
        f"{counted(len(returns), 'episode')} then averaged {score:,.4g}"
    )
    error = trained.std() * np.sqrt(1 / len(trained) + 1 / len(returns))
    if reached - score < max(
        thresholds.LOST_GAIN * (reached - first), thresholds.TREND_SIGMAS * error
    ) or _is_cut_short(steps, earlier):
        return Pass(measured, evidence)
    chosen = next((step for step in steps if step.row >= 0), steps[0])
    ops = (
        op
        for op in play.graph.on(
            play.graph.heads | play.graph.actors, "argmax", "max", "sample", "exit"
        )
        if op.time < chosen.time
    )
    return Fault(
        "the evaluation loses what the training gained",
        measured,
        evidence,
        [chosen.site, *(op.site for op in list(ops)[-1:])],
        severity="warning",
        around=True,
        caused_by=("untrained-evaluated", "evaluation-scale"),
        only_if_unexplained=True,
    )


def _still_exploring(facts: Facts, places: set[int]) -> Fault | None:
    """Beside an evaluation that is greedy, one that explores is meant to."""
    rounds = [[step for step in facts.play.steps if step.place == place] for place in places]
    found = [(each.random, steps[0]) for steps in rounds if (each := choices(facts, steps))]
    shares = [(float(random.mean()), len(random), step) for random, step in found]
    share, count, step = min(shares, key=lambda each: each[0], default=(0, 0, None))
    if step is None or share < thresholds.EXPLORING or count < thresholds.MIN_CHOICES / 2:
        return None
    return Fault(
        "the evaluation still explores",
        f"about {min(share, 1):.0%} of its {count:,} actions were random, and not the network's "
        "best",
        {"random": share, "steps": count},
        [step.site],
        severity="warning",
        fix="Take the action of highest value while evaluating.",
        around=True,
    )


def _is_cut_short(steps: list[Step], training: list[Step]) -> bool:
    """Whether its time limit is shorter than the episodes of training."""
    limits = [step.age for step in steps if not step.terminated and (step.truncated or step.reset)]
    return bool(limits) and max(limits) < max(step.age for step in training)


RULE = Rule(
    name="evaluation-gap",
    family="Evaluation",
    tier="progress",
    needs=(needs.evaluation,),
    summary="The training has learned, and the evaluation does not show it",
    verified="the evaluation keeps what the training gained",
    measures="The returns of the last evaluation, against those of the training just before it and "
    "at its start. It must lose most of the gain, and more than chance would. For a Q network, "
    "also whether a quarter of the evaluation's actions are random.",
    why="The two play differently. A policy that was trained by sampling may get stuck when it "
    "always takes its likeliest action, an ε-greedy one may still be exploring, or the env may be "
    "built with other settings.",
    fix="Evaluate once exactly as the training plays, and then change one thing at a time: how the "
    "action is chosen, the env's arguments, and its wrappers.",
    bad="action = model.predict(observation, deterministic=True)[0]  # Walks into a wall for ever",
    good="action = model.predict(observation, deterministic=False)[0]",
    check=check,
)
