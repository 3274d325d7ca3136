"""The work of `upslope check`, which runs in a process of its own.

It makes the env, surveys it with random play, and runs the env rules. It then trains briefly,
scores that against random play on the same seeds, and runs some of the rules again.

`raise_after(seconds)` sets an alarm that raises `HangError`, and `raise_after(0)` calls it off.
"""

import os
import sys
import time
import warnings
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
import psutil

from upslope.config.algorithms import Auto
from upslope.env_check.drivers import driver_for
from upslope.env_check.messages import (
    AllowsOneCopy,
    CheckScores,
    Crash,
    Failure,
    Note,
    Request,
    RuleResult,
    Send,
    StepCounts,
)
from upslope.env_check.training import ONE_COPY_SETTINGS, Trained, train_briefly
from upslope.env_experiments.episode import PlayedEpisode, without_errors
from upslope.env_experiments.results import Skip
from upslope.env_experiments.rules import AFTER_TRAINING, ENV_RULES
from upslope.env_experiments.runner import OUT_OF_TIME, run_rules
from upslope.env_experiments.subject import HangError, OutOfTimeError, Policy, Subject, raise_after
from upslope.env_experiments.survey import Survey
from upslope.envs.lookup import check_options, find_env
from upslope.envs.validation import require_env
from upslope.errors import Error, InputError, describe, refusing
from upslope.extras import MissingExtraError
from upslope.policy.policy import Policy as TrainedPolicy
from upslope.report.learning import summarized

# Each stage may take this share of the time that is then left. A quick env needs far less, and the
# training gets the rest.
_SURVEY_SHARE = 0.17
_RULES_SHARE = 0.35
_SURVEY_SHARE_WITHOUT_TRAINING = 0.45
_RULES_SHARE_WITHOUT_TRAINING = 0.9
_RANDOM_SCORE_SHARE = 0.1
_TRAINED_SCORE_SHARE = 0.8

# These are shares of the whole time limit.
_SHARE_AFTER_TRAINING = 0.15
"""This much is kept for scoring the trained policy, and for running rules again."""
_PATIENCE_SHARE = 0.25
"""One call of the env that takes longer than this counts as a hang."""

_MAX_SCORED_EPISODES = 100
_MIN_SCORED_EPISODES = 10
_ENOUGH_SCORED_STEPS = 10_000
_FIRST_SCORED_SEED = 2**20
"""The survey's seeds are all below this."""

_HANGS_WHEN_MADE = (
    "The env hangs while it is imported or made. If its file trains when it is imported, move that "
    "under `if __name__ == '__main__':`."
)


def examine(request: Request, send: Send) -> None:
    """Make and examine an env, `send` what is found, and close the env.

    Raises `InputError` for an env that `train` would refuse.
    """
    deadline = time.monotonic() + request.seconds
    _silence_output()
    raise_after(request.seconds)
    try:
        check_options(request.env, request.options)
        source = find_env(request.env, request.options, scoring=True, wrappers=request.wrappers)
        with refusing(f"The env {source.label} could not be made"):
            env = source.make(1)
            require_env(env, source.label)
    except HangError as error:
        send(Failure(_HANGS_WHEN_MADE))
        send(Crash(describe(error).removeprefix("HangError: ")))
        return

    # The method is looked up now, because `_Examination._train` may replace it by a no-op.
    close = getattr(env, "close", lambda: None)
    try:
        driver = driver_for(env, source.label, lambda: source.make(1))
        subject = Subject(driver, patience=max(_PATIENCE_SHARE * request.seconds, 1))
        _Examination(request, subject, deadline, send).run()
    finally:
        _clean_up(close, send)


def _silence_output() -> None:
    """Drop this process's warnings and output. Envs and their C libraries print at every step."""
    warnings.simplefilter("ignore")
    null_device = os.open(os.devnull, os.O_WRONLY)
    for descriptor in 1, 2:  # Standard output and standard error
        os.dup2(null_device, descriptor)
    sys.stdout = sys.__stdout__
    sys.stderr = sys.__stderr__


def _clean_up(close: Callable[[], Any], send: Send) -> None:
    """Give the env one second to close, and then kill any processes that it has left running."""
    raise_after(1)
    try:
        close()
    except (HangError, Exception) as error:
        send(Note(f"The env could not be closed: {describe(error)}."))
    raise_after(0)
    kill_children(os.getpid())


def kill_children(pid: int) -> None:
    """Kill all the descendants of a process, such as a simulator that an env has started."""
    with suppress(psutil.Error):
        for child in psutil.Process(pid).children(recursive=True):
            with suppress(psutil.Error):
                child.kill()


class _Examination:
    """The stages of a check on one env, which share the time until `deadline`.

    The `Subject` holds the env, and plays its episodes. It counts their steps, and remembers
    whether the env has crashed or hung.
    """

    def __init__(self, request: Request, subject: Subject, deadline: float, send: Send) -> None:
        self._request = request
        self._subject = subject
        self._deadline = deadline
        self._send = send

    def run(self) -> None:
        """Run the rules, score random play, and if asked, train a policy and judge that too."""
        subject = self._subject
        resource = subject.snapshot.resource  # Such as "an open file", or None
        if resource:
            note = f"The env holds {resource}, so it was only replayed, and never copied."
            self._send(Note(note))
        survey = self._survey_and_run_rules()

        # For a comparison with a trained policy, random play is scored on the seeds that the policy
        # will get. Otherwise, the survey's random episodes are enough.
        random_episodes = survey.random
        if self._should_train():
            seconds = _RANDOM_SCORE_SHARE * self._seconds_left()
            random_episodes = _play_for_score(
                subject, policy=None, max_episodes=_MAX_SCORED_EPISODES, seconds=seconds
            )
        self._send(_score_random_play(random_episodes))
        self._send(StepCounts(subject.steps))

        if self._should_train():  # The env may have hung since this was last asked.
            trained = self._train_or_report_why_not(random_episodes)
            if trained is not None:
                self._judge_training(survey, trained, random_episodes)

    def _should_train(self) -> bool:
        return self._request.train and not self._subject.hangs

    def _seconds_left(self) -> float:
        return self._deadline - time.monotonic()

    def _send_any_crash(self) -> None:
        if self._subject.crash:
            self._send(Crash(self._subject.crash))

    def _survey_and_run_rules(self) -> Survey:
        """Survey the env with random play, run every rule on that, and return the survey."""
        if self._request.train:
            survey_share = _SURVEY_SHARE
            rules_share = _RULES_SHARE
        else:
            survey_share = _SURVEY_SHARE_WITHOUT_TRAINING
            rules_share = _RULES_SHARE_WITHOUT_TRAINING
        survey = Survey(self._subject, survey_share * self._seconds_left())
        self._send(StepCounts(self._subject.steps))
        for rule, result in run_rules(survey, ENV_RULES, rules_share * self._seconds_left()):
            self._send(RuleResult(rule, result))
            self._send_any_crash()
        return survey

    def _train_or_report_why_not(self, random_episodes: list[PlayedEpisode]) -> Trained | None:
        """Train within the time that is left. If that hangs or raises, say so and return None."""
        subject = self._subject
        try:
            raise_after(max(self._seconds_left(), 0.1))
            return self._train(random_episodes)
        except HangError as error:
            note = "The training was skipped: it did not finish an update in the time given."
            self._send(Note(note))
            was_in_env_code = subject.is_inside(error)
            if was_in_env_code:
                self._send(Crash(subject.describe(error)))
        except MissingExtraError as error:
            self._send(Note(f"The training was skipped. {error}"))
        except Error as error:
            self._send(Crash(subject.crash or describe(error)))
        finally:
            raise_after(0)
        return None

    def _train(self, random_episodes: list[PlayedEpisode]) -> Trained:
        """Train on new copies of the env, or if those cannot be made, on the one at hand."""
        subject = self._subject
        random_returns = summarized(_score_random_play(random_episodes).random)
        stop_at = self._deadline - max(_SHARE_AFTER_TRAINING * self._request.seconds, 0.5)
        try:
            return train_briefly(self._request, Auto(), random_returns, stop_at)
        except InputError as error:
            # Some envs allow only one instance at a time, so try again with the existing one. If
            # the error had another cause, the second attempt will raise it again.
            subject.rewind(seed=0)
            # The trainer closes its envs, but this one is still needed to score the trained policy.
            vars(subject.env)["close"] = lambda: None
            request = replace(self._request, env=lambda: subject.env, options={}, wrappers=())
            settings = Auto.model_validate(ONE_COPY_SETTINGS)
            trained = train_briefly(request, settings, random_returns, stop_at)
            self._send(AllowsOneCopy())
            self._send(Note(f"The training had one copy of the env, since more failed: {error}"))
            return trained

    def _judge_training(
        self, survey: Survey, trained: Trained, random_episodes: list[PlayedEpisode]
    ) -> None:
        """Score the trained policy, and run again the rules to which its episodes matter."""
        policy = TrainedPolicy(trained.agent, np.random.SeedSequence(0))

        def act(observation: Any, mask: Any) -> Any:
            return policy.act(observation, mask, deterministic=False)

        seconds = _TRAINED_SCORE_SHARE * self._seconds_left()
        episodes = _play_for_score(self._subject, act, len(random_episodes), seconds)
        scores = _score_pairs(random_episodes, episodes)
        if scores.trained:
            self._send(scores)
        self._send(StepCounts(self._subject.steps, trained.training.steps, trained.algorithm))
        self._send_any_crash()

        survey.training = trained.training._replace(episodes=episodes)
        for rule, result in run_rules(survey, AFTER_TRAINING, max(self._seconds_left(), 1)):
            # A rule that runs out of time now keeps its result from before the training.
            if result != Skip(OUT_OF_TIME):
                self._send(RuleResult(rule, result))


def _score_random_play(episodes: list[PlayedEpisode]) -> CheckScores:
    """Return the scores of the episodes in which the env did not raise."""
    returns = []
    are_cut = False
    for episode in without_errors(episodes):
        returns.append(episode.total)
        if not episode.ended:
            are_cut = True
    return CheckScores(random=returns, are_cut=are_cut)


def _score_pairs(
    random_episodes: list[PlayedEpisode], trained_episodes: list[PlayedEpisode]
) -> CheckScores:
    """Return the scores of the seeds that both policies have played without an error."""
    random_returns = []
    trained_returns = []
    are_cut = False
    for random, trained in zip(random_episodes, trained_episodes, strict=False):
        if not random.error and not trained.error:
            random_returns.append(random.total)
            trained_returns.append(trained.total)
            if not random.ended or not trained.ended:
                are_cut = True
    return CheckScores(random_returns, trained_returns, are_cut)


def _play_for_score(
    subject: Subject, policy: Policy | None, max_episodes: int, seconds: float
) -> list[PlayedEpisode]:
    """Play and return episodes with the seeds `_FIRST_SCORED_SEED`, the next one, and so on.

    The actions are random if `policy` is None. Play stops after `max_episodes` or `seconds`, or
    once there are enough episodes and steps for a score.

    Before each episode the env is usually *rewound*, or put back as it was when it was new. That is
    left out where it would make every episode start alike, unless the last episode was cut short.
    """
    episodes: list[PlayedEpisode] = []
    steps = 0
    subject.deadline = time.monotonic() + seconds
    with suppress(OutOfTimeError):
        must_play_on = _starts_depend_only_on_history(subject)
        rewind = True
        while len(episodes) < max_episodes:
            episode = subject.play(_FIRST_SCORED_SEED + len(episodes), policy, rewind=rewind)
            episodes.append(episode)
            steps += len(episode)
            if len(episodes) >= _MIN_SCORED_EPISODES and steps >= _ENOUGH_SCORED_STEPS:
                break
            rewind = not (must_play_on and episode.ended)
    return episodes


def _starts_depend_only_on_history(subject: Subject) -> bool:
    """Return whether an episode's start depends on the episodes before it, and not on its seed.

    An example is an env whose `reset` moves on to the next entry of a data set. If it were rewound
    to its first state before each episode, every episode would start with the first entry.
    """
    start_of_other_seed = subject.play(_FIRST_SCORED_SEED + 1, steps=0)  # This only resets the env.
    start = subject.play(_FIRST_SCORED_SEED, steps=0)
    gets_new_instance_each_episode = subject.renews
    if gets_new_instance_each_episode or not start.matches(start_of_other_seed):
        return False
    whole_episode = subject.play(_FIRST_SCORED_SEED)
    next_start = subject.play(_FIRST_SCORED_SEED, steps=0, rewind=False)
    return whole_episode.ended and not start.matches(next_start)
