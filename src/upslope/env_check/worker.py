"""The work of `check`. It sends each result at once, so that a hang or a crash loses little."""

import os
import sys
import time
import warnings
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import psutil

from upslope.config.algorithms import PPO
from upslope.config.run import RunConfig, Wrapper
from upslope.env_check.drivers import driver_for
from upslope.env_experiments.episode import PlayedEpisode
from upslope.env_experiments.results import Skip
from upslope.env_experiments.rules import AFTER_TRAINING, ENV_RULES
from upslope.env_experiments.runner import OUT_OF_TIME, run_rules
from upslope.env_experiments.subject import (
    HangError,
    OutOfTimeError,
    Policy,
    Subject,
    raise_after,
)
from upslope.env_experiments.survey import Survey, Training
from upslope.envs.lookup import EnvLike, check_options, find_env
from upslope.envs.validation import require_env
from upslope.errors import Error, InputError, describe, refusing
from upslope.policy import policy as public
from upslope.policy.model import Agent
from upslope.report.learning import summarized
from upslope.stats import welch_interval
from upslope.storage.logs import Returns

Send = Callable[[str, Any], None]

ENOUGH_STEPS = 100_000
"""A training that has clearly learned stops here, at the length of a default run."""
ALONE = {"envs": 1, "horizon": PPO().envs * PPO().horizon, "env_workers": 0}
"""The settings for an env that allows one instance only."""
_NOT_MADE = (
    "The env hangs while it is imported or made. If its file trains when it is imported, move that "
    "under `if __name__ == '__main__':`."
)
_MOST_STEPS = 2_000_000
_SCORED_EPISODES = 100
_SCORED_STEPS = 10_000
_FIRST_SEED = 2**20
"""Of the scored episodes. The survey's seeds are below it."""


@dataclass(frozen=True)
class Request:
    env: EnvLike
    options: dict[str, Any]
    wrappers: Sequence[Wrapper]
    seconds: float
    train: bool


@dataclass(frozen=True)
class Scores:
    """Of the same seeds."""

    random: list[float]
    trained: list[float] | None = None
    are_cut: bool = False
    """Whether any episode was stopped before its end."""


def examine(request: Request, send: Send) -> None:
    """Each message is a kind and its content: a rule's "result", a "note", or a new value for a
    field of the parent's record. An env that `train` would refuse raises InputError."""
    end = time.monotonic() + request.seconds

    def share(part: float) -> float:
        return part * (end - time.monotonic())

    warnings.simplefilter("ignore")
    nothing = os.open(os.devnull, os.O_WRONLY)
    for output in 1, 2:  # Envs print at every step, and so do their C libraries.
        os.dup2(nothing, output)
    sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__
    raise_after(request.seconds)
    try:
        check_options(request.env, request.options)
        source = find_env(request.env, request.options, scoring=True, wrappers=request.wrappers)
        with refusing(f"The env {source.label} could not be made"):
            env = source.make(1)
            require_env(env, source.label)
    except HangError as error:
        send("failure", _NOT_MADE)
        send("crash", describe(error).removeprefix("HangError: "))
        return
    close = getattr(env, "close", lambda: None)
    try:
        driver = driver_for(env, source.label, lambda: source.make(1))
        subject = Subject(driver, patience=max(request.seconds / 4, 1))
        if resource := subject.snapshot.resource:
            send("note", f"The env holds {resource}, so it was only replayed, and never copied.")
        # A quick env needs far less than these shares of the time, and the training gets the rest.
        for_survey, for_rules = (0.17, 0.35) if request.train else (0.45, 0.9)
        survey = Survey(subject, share(for_survey))
        send("observed", {"env_steps": subject.steps})
        for each in run_rules(survey, ENV_RULES, share(for_rules)):
            send("result", each)
            send("crash", subject.crash)
        played = survey.random
        if request.train and not subject.hangs:
            played = _play(subject, None, _SCORED_EPISODES, share(0.1))
        whole = [each for each in played if not each.error]
        send("scores", Scores([e.total for e in whole], are_cut=not all(e.ended for e in whole)))
        send("observed", {"env_steps": subject.steps})
        if request.train and not subject.hangs:
            _train_and_judge(survey, request, played, end, send)
    finally:
        raise_after(1)
        try:
            close()
        except (HangError, Exception) as error:
            send("note", f"The env could not be closed: {describe(error)}.")
        raise_after(0)
        kill_children(os.getpid())


def kill_children(pid: int) -> None:
    """Those that an env has started and not closed."""
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()


def _play(
    subject: Subject, policy: Policy | None, count: int, seconds: float
) -> list[PlayedEpisode]:
    episodes: list[PlayedEpisode] = []
    subject.deadline = time.monotonic() + seconds
    with suppress(OutOfTimeError):
        plays_on = _goes_by_history(subject)
        while len(episodes) < count and (
            len(episodes) < 10 or sum(map(len, episodes)) < _SCORED_STEPS
        ):
            rewind = not (plays_on and episodes and episodes[-1].ended)
            episodes.append(subject.play(_FIRST_SEED + len(episodes), policy, rewind=rewind))
    return episodes


def _goes_by_history(subject: Subject) -> bool:
    """Say whether only playing on gives a new start, as with a cursor into a data set."""
    with_other_seed = subject.play(_FIRST_SEED + 1, steps=0)
    first = subject.play(_FIRST_SEED, steps=0)
    if subject.renews or not first.matches(with_other_seed):
        return False
    whole = subject.play(_FIRST_SEED)
    following = subject.play(_FIRST_SEED, steps=0, rewind=False)
    return whole.ended and not first.matches(following)


def _train_and_judge(
    survey: Survey, request: Request, played: list[PlayedEpisode], end: float, send: Send
) -> None:
    subject = survey.subject
    baseline = summarized([each.total for each in played if not each.error])
    until = end - max(0.15 * request.seconds, 0.5)
    try:
        raise_after(max(end - time.monotonic(), 0.1))
        try:
            agent, training = _train(request, PPO(), baseline, until)
        except InputError as error:
            # One copy may be all that it allows. If the cause is another, it recurs.
            subject.rewind(0)
            vars(subject.env)["close"] = lambda: None  # It is still needed after the training.
            alone = PPO.model_validate(ALONE)
            only = replace(request, env=lambda: subject.env, options={}, wrappers=())
            agent, training = _train(only, alone, baseline, until)
            send("is_alone", True)
            send("note", f"PPO trained on one copy of the env, since more failed: {error}")
    except HangError as error:
        send("note", "The training was skipped: it did not finish an update in the time given.")
        if subject.is_inside(error):
            send("crash", subject.describe(error))
        return
    except Error as error:
        send("crash", subject.crash or describe(error))
        return
    finally:
        raise_after(0)
    policy = public.Policy(agent, np.random.SeedSequence(0))
    episodes = _play(
        subject,
        lambda observation, mask: policy.act(observation, mask, deterministic=False),
        len(played),
        0.8 * (end - time.monotonic()),
    )
    pairs = [pair for pair in zip(played, episodes, strict=False) if not any(e.error for e in pair)]
    if pairs:
        random, trained = ([each.total for each in side] for side in zip(*pairs, strict=True))
        send("scores", Scores(random, trained, not all(e.ended for pair in pairs for e in pair)))
    send("observed", {"env_steps": subject.steps, "training_steps": training.steps})
    send("crash", subject.crash)
    survey.training = training._replace(episodes=episodes)
    for name, result in run_rules(survey, AFTER_TRAINING, max(end - time.monotonic(), 1)):
        if result != Skip(OUT_OF_TIME):
            send("result", (name, result))


def _train(
    request: Request, settings: PPO, baseline: Returns | None, until: float
) -> tuple[Agent, Training]:
    """With the default settings, but a learning rate that does not decay."""
    from upslope.envs.recipe import Recipe
    from upslope.run.setup import set_up
    from upslope.run.trainer import run_training

    returns, started = set[float](), time.monotonic()
    config = RunConfig(
        algorithm=settings.replace(lr_final=settings.lr),
        steps=_MOST_STEPS,
    )
    with set_up(config, Recipe(request.env, request.options, tuple(request.wrappers))) as setup:
        state = setup.state

        def go_on(_: object) -> bool:
            nonlocal started
            returns.update(round(total, 9) for total, *_ in state.recent if len(returns) < 2)
            recent = summarized([episode.total for episode in state.recent])
            has_learned = baseline and recent and welch_interval(recent, baseline).is_above_zero
            started, last = time.monotonic(), started
            has_time = started + (started - last) < until
            return has_time and not (has_learned and state.step >= ENOUGH_STEPS)

        run_training(setup, on_update=go_on)
    varied = len(returns) > 1 if returns else bool(state.notes.get("varied"))
    return state.agent, Training(state.step, varied, state.episodes, [])
