"""Trains a policy to act as a rule does, and its critic to predict what that earns.

A policy that saw only the rule's own episodes would be lost after its first mistake. So after the
first *lesson*, the policy plays, and the rule only *labels* each state with what it would do. After
each lesson, the policy is fitted to all labels so far (DAgger: Ross, Gordon and Bagnell, 2011).

No new loss is needed. With the labels as its actions, advantages of 1 and a probability ratio of 1,
PPO's policy loss has the gradient of the labels' negative log-likelihood.
"""

import math
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from upslope.algorithm.collector import EnvCollector
from upslope.algorithm.learner import Learner
from upslope.algorithm.local_runner import LocalRunner
from upslope.algorithm.loop import estimate_advantages
from upslope.algorithm.rollout import Rollout, joined, minibatches
from upslope.algorithm.state import State
from upslope.arrays import Array
from upslope.config.algorithms import GePPO
from upslope.envs.frame_stack import FrameStack
from upslope.envs.interface import Envs, Step
from upslope.errors import Error, RunError
from upslope.evaluation.players import FunctionPlayer
from upslope.policy.distributions import Circular, Distribution, parts_of
from upslope.policy.masks import masked
from upslope.policy.observation_layout import columns

LESSON_STEPS = 4096
FEWEST_LESSONS = 6
MOST_LESSONS = 24
SHARE_OF_RUN = 0.25
"""Between those two limits, the lessons have this share of the run's own steps."""
MAX_BYTES = 2**29
"""The lessons are made shorter if their observations would take more memory than this."""

RANDOM_CHOICES = 0.02
ACTION_NOISE = 0.2
"""This share of the labels' choices is made random, and this deviation is added to their numbers.
A policy that imitated them exactly would never try anything else, and so could never improve."""

_STRAYING = 0.1
"""The share of random actions while the observations are measured, which widens their range."""
_BATCH_SIZE = 256
_GRADIENT_STEPS = 500
"""The policy gets about this many after each lesson, and four times as many after the last."""
_LR = 3e-3


class Likeness(NamedTuple):
    """How near a policy's likeliest actions are to the rule's, in states that it has not met."""

    same_choices: float | None
    """The share of the steps in which its discrete choices are the rule's."""
    distance: float | None
    """The root mean square difference of its continuous actions, as a share of their range."""

    def __str__(self) -> str:
        clauses = []
        if self.same_choices is not None:
            clauses.append(f"makes the rule's choice in {self.same_choices:.1%} of its own steps")
        if self.distance is not None:
            clauses.append(f"differs from the rule's numbers by {self.distance:.1%} of their range")
        return "the policy " + ", and ".join(clauses)


def imitate(
    rule: FunctionPlayer,
    envs: Envs,
    state: State,
    learner: Learner,
    settings: GePPO,
    run_steps: int,
) -> Likeness:
    """Fit the state's agent to a rule, and return how alike the two are."""
    lesson_count = round(SHARE_OF_RUN * run_steps / LESSON_STEPS)
    lesson_count = min(max(lesson_count, FEWEST_LESSONS), MOST_LESSONS)
    affordable_steps = MAX_BYTES // (lesson_count * state.agent.feature_dtype.itemsize)
    horizon = math.ceil(min(LESSON_STEPS, affordable_steps) / envs.count)
    settings = settings.replace(horizon=horizon, minibatches=1, entropy=0, clip=math.inf)
    learner.use(settings)
    classroom = _Classroom(envs, rule, state)
    collector = EnvCollector(LocalRunner(cast(Envs, classroom), state.agent, learner), settings)

    def play_lesson(rule_share: float) -> Rollout:
        """Play a rollout in which the rule takes this share of the actions, and label it."""
        classroom.rule_share = rule_share
        try:
            rollout, statistics = collector.collect(state)
        except Error as error:
            raise classroom.rule_error or error from None
        state.merge(statistics)
        return replace(rollout, actions=classroom.take_labels())

    # First only measure the observations, over whole episodes. Their statistics then stay fixed.
    for _ in range(MOST_LESSONS):
        play_lesson(rule_share=1 - _STRAYING)
        if state.episodes >= envs.count:
            break
    state.agent.encoder.refresh()
    state.agent.encoder.freeze()

    lessons = play_lesson(rule_share=1)
    for _ in range(lesson_count - 1):
        _fit(lessons, _GRADIENT_STEPS, state, learner, settings)
        lessons = joined(lessons, play_lesson(rule_share=0))
    _fit(lessons, 4 * _GRADIENT_STEPS, state, learner, settings)
    return _likeness_on(play_lesson(rule_share=0), state)


def _fit(
    lessons: Rollout, gradient_steps: int, state: State, learner: Learner, settings: GePPO
) -> None:
    """Fit the policy to the labels and the critic to the returns, with a falling learning rate."""
    lessons = learner.to_device(lessons)
    parts = math.ceil(np.count_nonzero(lessons.valid) / _BATCH_SIZE)
    epochs = math.ceil(gradient_steps / parts)
    scale = state.reward_scale() if settings.normalize_rewards else 1.0
    ones = np.ones(lessons.valid.shape)
    steps_left = epochs * parts
    for _ in range(epochs):
        _, returns, _ = estimate_advantages(lessons, scale, learner, settings)
        blurred = replace(lessons, actions=_blurred(lessons, state))
        for batch in minibatches(blurred, ones, returns, 1, parts, state.rng, settings.recurrent):
            learner.compute_gradients(batch._replace(old_log_probs=learner.log_probs(batch)))
            norm = learner.apply_gradients(_LR * steps_left / (epochs * parts))
            if not math.isfinite(norm):
                raise RunError(
                    "The loss of imitating the rule is not finite. Check that the network gives "
                    "finite outputs, and that the rewards and the actions are of a moderate size."
                )
            steps_left -= 1
    learner.finish_update()


def _blurred(lessons: Rollout, state: State) -> Array:
    """Return the labels, with some choices drawn at random and with noise on the numbers."""
    rng = state.rng
    discrete, continuous = parts_of(state.agent.distribution)
    labels = lessons.actions.reshape(lessons.valid.size, -1).copy()
    choices, numbers = _choices_and_numbers(labels, state.agent.distribution)
    if discrete is not None:
        rows = np.flatnonzero(rng.random(len(labels)) < RANDOM_CHOICES)
        masks = lessons.masks.reshape(len(labels), -1)[rows]
        even_logits = masked(np.zeros(masks.shape, np.float32), masks)
        choices[rows] = discrete.sample(even_logits, np.empty(0), discrete.noise(rng, len(rows)))
    if continuous is not None:
        numbers += ACTION_NOISE * rng.standard_normal(numbers.shape, np.float32)
    return labels.reshape(lessons.actions.shape)


def _choices_and_numbers(actions: Array, distribution: Distribution) -> tuple[Array, Array]:
    """Return views of the discrete and the continuous columns of `[batch, column]`."""
    discrete, _ = parts_of(distribution)
    groups = 0 if discrete is None else len(discrete.grid)
    return actions[:, :groups], actions[:, groups:]


def _likeness_on(lesson: Rollout, state: State) -> Likeness:
    """Compare the policy's likeliest actions with the labels of a lesson that it has played."""
    agent = state.agent
    distribution = agent.distribution
    features = lesson.flatten(lesson.features)
    memory = agent.initial_memory(len(features))
    if agent.network.lstm:
        *encoded, memory = columns(features)
        features = np.empty(len(features), agent.encoder.dtype)
        for column, values in zip(columns(features), encoded, strict=True):
            column[...] = values
    outputs, _ = agent.network.actor_outputs(features, memory)
    likeliest = distribution.mode(masked(outputs, lesson.flatten(lesson.masks)))
    as_played = distribution.from_env(distribution.to_env(likeliest))
    differences = as_played - lesson.flatten(lesson.actions)

    choices, numbers = _choices_and_numbers(differences, distribution)
    same_choices = float(np.mean(~choices.any(axis=1))) if choices.size else None
    if not numbers.size:
        return Likeness(same_choices, distance=None)
    if distribution.name == Circular.name:
        numbers = np.angle(np.exp(1j * numbers)) / math.pi
    return Likeness(same_choices, distance=math.sqrt(np.mean(numbers**2)) / 2)


class _Classroom:
    """Stands in for the envs. At each step it asks the rule, which may also take the action."""

    def __init__(self, envs: Envs, rule: FunctionPlayer, state: State) -> None:
        self._envs = envs
        self._state = state
        self._observations = state.open_episodes.observations
        self._labels: list[Array] = []
        self.rule_share = 1.0
        """The chance that the env gets the rule's action, and not the policy's."""
        self.rule_error: Error | None = None
        """What the rule did wrong, if it has ended the lesson."""

        # A rule may keep state, as a PID controller does, so each env has its own.
        self._rules = [rule]
        for _ in range(envs.count - 1):
            self._rules.append(rule.copy())
        for env_rule in self._rules:
            env_rule.fitted(envs.envs if isinstance(envs, FrameStack) else envs)
            env_rule.start_episode()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._envs, name)

    def step(self, actions: Array) -> Step:
        """Label the state of each env, and step it with the rule's action or with this one."""
        rule_actions, errors = self._ask_rules(fallback=actions)
        self._labels.append(self._state.agent.distribution.from_env(rule_actions))
        follows_rule = self._state.rng.random(len(actions)) < self.rule_share
        actions = actions.copy()
        actions[follows_rule] = rule_actions[follows_rule]

        step = self._envs.step(actions)
        for index, error in errors.items():
            # A vector env may spend a step on a reset, and no rule has to know a final state.
            if step.valid[index]:
                self.rule_error = error
                raise error
        self._observations = step.observations
        for index in np.flatnonzero(step.terminated | step.truncated | ~step.valid).tolist():
            self._rules[index].start_episode()
        return step

    def take_labels(self) -> Array:
        """Return the labels since the last call, `[time, env, ...]`."""
        labels = np.array(self._labels)
        self._labels = []
        return labels

    def _ask_rules(self, fallback: Array) -> tuple[Array, dict[int, Error]]:
        """Return each env's action by the rule, and by the env's index, the rule's errors."""
        observations = self._observations
        if isinstance(self._envs, FrameStack):
            observations = self._envs.newest_frames(observations)
        actions = fallback.copy()
        errors = {}
        for index, rule in enumerate(self._rules):
            try:
                actions[index : index + 1] = rule.action_in(observations, self._envs.masks, index)
            except Error as error:
                errors[index] = error
        return actions, errors
