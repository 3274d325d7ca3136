"""The training has learned, and the evaluation does not show it.

The check compares three mean returns: of the first training episodes, of the last ones before the
final evaluation, and of that evaluation. The training must clearly have gained, and the evaluation
must lose most of the gain. For a Q network, it first asks whether the evaluation still explores.

A step's *place* stands for the calls that led to it, and so tells one evaluation from another.
"""

from typing import NamedTuple

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.exploration import choices
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.play import Play, episode_returns
from upslope.doctor.analysis.sites import sites_of
from upslope.doctor.analysis.steps import ObservedStep
from upslope.doctor.analysis.trace import Array, Site
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.portable.wording import counted

_EPISODES = thresholds.MIN_ROWS
"""How many episodes stand for the start of the training, and how many for its end."""
_LEAVES_TORCH = "exit"
"""The name of the op that is recorded where a value leaves torch, as through `item()`."""


class _Evaluation(NamedTuple):
    steps: list[ObservedStep]
    returns: list[float]
    """Of the episodes that end among those steps."""

    @property
    def score(self) -> float:
        return float(np.mean(self.returns))


class _Exploration(NamedTuple):
    """How many of an evaluation's actions were random."""

    share: float
    steps: int
    site: Site | None


def check(facts: Facts) -> Result:
    """Compare the final evaluation with the training that came before it."""
    play = facts.play
    if fault := _find_exploration(facts):
        return fault
    if any(step.is_reward_rescaled for step in facts.whole_trace.env_steps):
        return Skip("a wrapper changes the rewards, so returns may not be comparable")

    evaluated_until = max(steps[-1].time for steps in play.evaluations.values())
    training = [step for step in play.training if step.time < evaluated_until]
    training_returns = np.array(episode_returns(training))
    evaluation = None
    if len(training_returns) >= 2 * _EPISODES:
        evaluation = _find_best_evaluation(play, after=training[-1].time)
    if evaluation is None:
        return Skip("no whole evaluation was seen after enough episodes of training")

    early = training_returns[:_EPISODES]
    late = training_returns[-_EPISODES:]
    gain_error = np.sqrt((early.var() + late.var()) / _EPISODES)
    if late.mean() - early.mean() <= thresholds.TREND_SIGMAS * gain_error:
        return Skip("the training's returns had not risen before the evaluation")

    first = float(early.mean())
    reached = float(late.mean())
    evidence = {"evaluation": evaluation.score, "training": reached, "first": first}
    measured = (
        f"training went from {first:,.4g} to {reached:,.4g}, and the evaluation's "
        f"{counted(len(evaluation.returns), 'episode')} then averaged {evaluation.score:,.4g}"
    )
    if _keeps_the_gain(evaluation, early, late) or _is_cut_short(evaluation.steps, training):
        return Pass(measured=measured, evidence=evidence)
    return Fault(
        message="the evaluation loses what the training gained",
        measured=measured,
        evidence=evidence,
        sites=_locate_choice(play, evaluation.steps),
        severity="warning",
        around=True,  # The report also shows the neighbouring lines.
        caused_by=("untrained-evaluated", "evaluation-scale"),
        only_if_unexplained=True,  # It is not reported if one of those rules finds a fault.
    )


def _steps_by_evaluation(play: Play, after: float = -np.inf) -> list[list[ObservedStep]]:
    """Return each evaluation's steps after a time, including any that no network chose."""
    steps_by_place: dict[int, list[ObservedStep]] = {}
    for place in set(play.evaluations):
        steps_by_place[place] = []
    for step in play.steps:
        if step.place in steps_by_place and step.time > after:
            steps_by_place[step.place].append(step)
    return list(steps_by_place.values())


def _find_exploration(facts: Facts) -> Fault | None:
    """Return a fault if a Q network's evaluation still takes many random actions.

    A script may evaluate in several places. Only the evaluation with the fewest random actions is
    judged, since a script that has a greedy one presumably explores in the others on purpose.
    """
    explorations = []
    for steps in _steps_by_evaluation(facts.play):
        if randomness := choices(facts, steps):
            share = float(randomness.random.mean())  # This estimates ε, and can pass 1 by chance.
            explorations.append(_Exploration(share, len(randomness.random), steps[0].site))
    if not explorations:
        return None
    greediest = min(explorations, key=lambda exploration: exploration.share)
    if greediest.share < thresholds.EXPLORING or greediest.steps < thresholds.MIN_CHOICES / 2:
        return None
    return Fault(
        message="the evaluation still explores",
        measured=f"about {min(greediest.share, 1):.0%} of its {greediest.steps:,} actions were "
        "random, and not the network's best",
        evidence={"random": greediest.share, "steps": greediest.steps},
        sites=[greediest.site],
        severity="warning",
        fix="Take the action of highest value while evaluating.",
        around=True,
    )


def _find_best_evaluation(play: Play, after: int) -> _Evaluation | None:
    """Return the evaluation with the highest score after a given time, if any ended an episode.

    The others may be of something to compare with, such as an untrained agent.
    """
    evaluations = []
    for steps in _steps_by_evaluation(play, after):
        if returns := episode_returns(steps):
            evaluations.append(_Evaluation(steps, returns))
    return max(evaluations, key=lambda evaluation: evaluation.score, default=None)


def _keeps_the_gain(evaluation: _Evaluation, early: Array, late: Array) -> bool:
    """Tell whether an evaluation falls short of the late returns by only part of the gain.

    A shortfall that chance could explain also counts. Its standard error is
    σ √(1 / n_late + 1 / n_evaluation), where σ is the deviation of the late returns.
    """
    gain = float(late.mean()) - float(early.mean())
    shortfall = float(late.mean()) - evaluation.score
    error = late.std() * np.sqrt(1 / len(late) + 1 / len(evaluation.returns))
    return bool(shortfall < max(thresholds.LOST_GAIN * gain, thresholds.TREND_SIGMAS * error))


def _is_cut_short(evaluation: list[ObservedStep], training: list[ObservedStep]) -> bool:
    """Tell whether an evaluation's time limit is shorter than the longest episode of training.

    Such an evaluation may earn less only because its episodes are stopped sooner.
    """
    limits = []
    for step in evaluation:
        if not step.terminated and (step.truncated or step.reset_after):
            limits.append(step.age)  # Its age is how many steps of its episode came before it.
    if not limits:
        return False
    return max(limits) < max(step.age for step in training)


def _locate_choice(play: Play, steps: list[ObservedStep]) -> list[Site | None]:
    """List the line of the first step that a network chose, and the line that made the choice."""
    chosen = steps[0]
    for step in steps:
        if step.row >= 0:  # A network's input is known for it.
            chosen = step
            break
    last_layers = play.graph.heads | play.graph.actors
    choosing_ops = play.graph.ops_after(last_layers, "argmax", "max", "sample", _LEAVES_TORCH)
    ops_before_step = [op for op in choosing_ops if op.time < chosen.time]
    return [chosen.site, *sites_of(ops_before_step[-1:])]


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
