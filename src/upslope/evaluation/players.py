"""Who plays in an evaluation: a trained agent, random actions, or the user's own function."""

import inspect
from collections.abc import Callable
from copy import deepcopy
from typing import Any, Protocol

import numpy as np
from gymnasium.spaces import Space

from upslope.arrays import Array
from upslope.envs.frame_stack import FrameStack
from upslope.envs.imports import import_named
from upslope.envs.interface import Envs
from upslope.errors import InputError, RunError, describe, did_you_mean, refusing
from upslope.evaluation.baseline_io import ActionReader, unpack_observation
from upslope.evaluation.sb3_baseline import Sb3Baseline
from upslope.policy.action_layout import ActionLayout
from upslope.policy.file import spaces_match
from upslope.policy.model import Agent
from upslope.policy.observation_layout import Layout, top_of
from upslope.policy.policy import Policy, agent_of
from upslope.policy.sb3 import is_sb3_model
from upslope.portable.random_actions import RandomActions

RANDOM = "random"

Act = Callable[[Array, Array], Array]
"""Takes a batch of observations and their action masks, and returns the actions."""


class Player(Protocol):
    """Anything that can play episodes: a policy or a baseline."""

    side_by_side: bool
    """Whether it can play several episodes at once."""

    def fitted(self, envs: Envs) -> Envs:
        """Prepare to play these envs, and return them with any wrapper that the player needs.

        Raises `InputError` if the player cannot play them.
        """

    def start(self, envs: Envs, rng: np.random.Generator, env_indices: range) -> Act:
        """Begin one episode in each env at `env_indices`, and return the function that acts.

        That function returns an action for every env. For the other envs, any legal action will do.
        """


def player_for(policy: Any, deterministic: bool = True) -> Player:
    """Return the player for a `Policy`, `"random"`, a function, or anything that has `act`."""
    if isinstance(policy, Policy):
        return AgentPlayer(agent_of(policy), deterministic)
    if isinstance(policy, str) and _means_random(policy):
        return RandomPlayer()
    if is_sb3_model(policy):
        return FunctionPlayer(Sb3Baseline(policy, deterministic))
    # A class was given in the place of an instance, as in `--baseline file.py:Controller`.
    if isinstance(policy, type) and hasattr(policy, "act"):
        with refusing(f"{policy.__name__} cannot be made with no arguments, so give an instance"):
            policy = policy()
    if not _takes_one_observation(getattr(policy, "act", policy)):
        raise InputError(
            f"{policy!r:.100} is not a policy. Use run.policy or upslope.load(path); or for a "
            'baseline, "random", a function of the observation, or an object with an act method. '
            "Whatever a baseline reads of the env has to be in the observation."
        )
    return FunctionPlayer(policy)


def find_baseline(name: str) -> Player:
    """Return the player that `random`, `file.py:name` or `module:name` stands for."""
    if _means_random(name):
        return RandomPlayer()
    if ":" not in name:
        raise InputError(
            f"There is no baseline {name!r}. Give random, or a function of the observation, as in "
            "file.py:heuristic."
        )
    named = import_named(name.strip())
    if not hasattr(named.module, named.member):
        location = name.rpartition(":")[0]
        advice = did_you_mean(named.member, vars(named.module))
        raise InputError(f"{location} has no {named.member!r}.{advice}")
    return player_for(getattr(named.module, named.member))


def _means_random(name: str) -> bool:
    return name.strip().casefold() == RANDOM


class AgentPlayer:
    """Plays a trained agent's likeliest actions, or else samples them."""

    side_by_side = True

    def __init__(self, agent: Agent, deterministic: bool = True) -> None:
        self._agent = agent
        self._deterministic = deterministic

    def fitted(self, envs: Envs) -> Envs:
        """Stack the envs' frames as in training, and refuse envs whose spaces do not fit."""
        origin = self._agent.origin
        # An env with preprocessing of its own, which is Atari's, stacks its frames itself.
        needs_stacks = origin.frames > 1 and not origin.preprocessing
        has_stacks = spaces_match(self._agent.encoder.space, envs.observation_space, bounds=False)
        if needs_stacks and not has_stacks:
            envs = FrameStack(envs, origin.frames)
        check_spaces(self._agent, envs)
        return envs

    def start(self, envs: Envs, rng: np.random.Generator, env_indices: range) -> Act:
        """Return a function that acts in all the envs, and carries a recurrent policy's memory."""
        memory = self._agent.initial_memory(envs.count)
        sampling_rng = None if self._deterministic else rng

        def act(observations: Array, masks: Array) -> Array:
            nonlocal memory
            actions, memory = self._agent.act(observations, masks, memory, sampling_rng)
            return actions

        return act


def check_spaces(agent: Agent, envs: Envs) -> None:
    """Refuse an env that does not fit the agent.

    The bounds of the action spaces have to match, since they set the actions' scale. The bounds of
    the observation spaces matter only for an image, whose pixels are divided by the upper bound.
    """
    if not spaces_match(agent.encoder.space, envs.observation_space, bounds=False):
        raise _misfit(agent, envs, "observation", agent.encoder.space, envs.observation_space)
    if not spaces_match(agent.distribution.space, envs.action_space, bounds=True):
        raise _misfit(agent, envs, "action", agent.distribution.space, envs.action_space)
    part_spaces = list(Layout(envs.observation_space).leaves.values())
    for index, image in agent.encoder.images.items():
        brightest = top_of(part_spaces[index])
        if brightest != image.top:
            raise InputError(
                f"The policy reads pixels from 0 to {image.top:g}, but those of {envs.label} run "
                f"to {brightest:g}. Scale them with a gymnasium.ObservationWrapper."
            )


def _misfit(
    agent: Agent, envs: Envs, role: str, policy_space: Space[Any], env_space: Space[Any]
) -> InputError:
    """Return the error for an env whose observation or action space is not the policy's."""
    message = (
        f"The policy's {role} space is {policy_space!s:.200}, but that of {envs.label} is "
        f"{env_space!s:.200}. Use an env with the spaces that it was trained on."
    )
    if agent.origin.wrappers:
        message += f" It was trained with the wrappers {', '.join(agent.origin.wrappers)}."
    return InputError(message)


class RandomPlayer:
    """Plays random legal actions."""

    side_by_side = True

    def fitted(self, envs: Envs) -> Envs:
        self._random_batches = RandomBatches(envs.action_space)
        return envs

    def start(self, envs: Envs, rng: np.random.Generator, env_indices: range) -> Act:
        """Return a function that draws an action for each env, whatever the env shows."""
        return lambda _, masks: self._random_batches.draw(masks, rng)


class RandomBatches:
    """Draws a random legal action for each of several envs."""

    def __init__(self, action_space: Space[Any]) -> None:
        self._layout = ActionLayout(action_space)
        self._random_actions = RandomActions(action_space)

    def draw(self, masks: Array, rng: np.random.Generator) -> Array:
        """Return the actions as `Envs.step` takes them. `masks` is `[env, choice]`."""
        actions = [self._random_actions.draw(rng, mask) for mask in masks]
        return self._layout.pack(actions)


class FunctionPlayer:
    """Plays a user's function of one observation, or an object whose `act` is one.

    It plays one episode at a time, since it may keep state, as a PID controller does.
    """

    side_by_side = False

    def __init__(self, baseline: Any) -> None:
        self._baseline = baseline
        self._function = getattr(baseline, "act", baseline)
        self._reset = getattr(baseline, "reset", None)
        self.label = getattr(baseline, "__name__", type(baseline).__name__)
        self._takes_mask = _takes_mask(self._function)
        self._action_reader = ActionReader(self.label)

    def fitted(self, envs: Envs) -> Envs:
        self._observation_layout = Layout(envs.observation_space)
        self._action_reader.fit(envs.action_space)
        self._random_batches = RandomBatches(envs.action_space)
        return envs

    def start(self, envs: Envs, rng: np.random.Generator, env_indices: range) -> Act:
        """Reset the baseline, and return a function that has it act in the one env given."""
        self.start_episode()
        [index] = env_indices

        def act(observations: Array, masks: Array) -> Array:
            action = self.action_in(observations, masks, index)
            if envs.count == 1:
                return action
            # It is a vector env, whose other copies have to be stepped too.
            others = self._random_batches.draw(masks, rng).astype(action.dtype)
            return np.concatenate([others[:index], action, others[index + 1 :]])

        return act

    def copy(self) -> "FunctionPlayer":
        """Return a player with its own copy of the baseline, for an episode beside this one's."""
        with refusing(f"{self.label} cannot be copied, and each env needs its own"):
            return FunctionPlayer(deepcopy(self._baseline))

    def start_episode(self) -> None:
        """Reset the baseline, if it can be."""
        if callable(self._reset):
            self._reset()

    def action_in(self, observations: Array, masks: Array, index: int) -> Array:
        """Return the baseline's action for one env, checked, as a batch of one."""
        return self._action_reader.read(self._ask(observations, masks, index), masks[index])

    def _ask(self, observations: Array, masks: Array, index: int) -> Any:
        """Call the baseline with one env's observation, and with its mask if it takes that."""
        try:
            observation = unpack_observation(self._observation_layout, observations, index)
            if self._takes_mask:
                return self._function(observation, mask=masks[index].copy())
            return self._function(observation)
        except Exception as error:
            # Unpacked again, since the baseline may have changed its copy.
            given = unpack_observation(self._observation_layout, observations, index)
            raise RunError(
                f"{self.label} raised {describe(error)}. It was given {given!r:.300}"
            ) from error


def _takes_one_observation(function: Any) -> bool:
    """Say whether a function can be called with one argument, apart from any `mask`."""
    keywords = {"mask": None} if _takes_mask(function) else {}
    try:
        inspect.signature(function).bind(None, **keywords)
    except TypeError:  # It needs other arguments, or cannot be called at all.
        return False
    except ValueError:  # It has no signature.
        return True
    return True


def _takes_mask(function: Callable[..., Any]) -> bool:
    """Say whether a function has a parameter named `mask`."""
    try:
        return "mask" in inspect.signature(function).parameters
    except (TypeError, ValueError):  # It has no signature.
        return False
