"""Who plays in an evaluation: a trained agent, random actions, or the user's own function."""

import inspect
import warnings
from collections.abc import Callable
from contextlib import suppress
from typing import Any, Protocol

import numpy as np
from gymnasium.spaces import Box, Discrete, MultiBinary

from upslope.arrays import Array
from upslope.envs.frame_stack import FrameStack
from upslope.envs.imports import import_named
from upslope.envs.interface import Envs
from upslope.errors import InputError, RunError, describe, did_you_mean, refusing
from upslope.policy.action_layout import ActionLayout
from upslope.policy.distributions import Categorical, Distribution, Joint, distribution_for
from upslope.policy.file import alike
from upslope.policy.masks import Choices
from upslope.policy.model import Agent
from upslope.policy.observation_layout import Layout, at, columns, nest, place_of, top_of
from upslope.policy.policy import Policy, agent_of

RANDOM = "random"

Act = Callable[[Array, Array], Array]
"""From a batch of observations and their masks to the actions."""


class Player(Protocol):
    side_by_side: bool
    """Whether it can play several episodes at once."""

    def fitted(self, envs: Envs) -> Envs:
        """The envs as it plays them. It refuses those that it cannot play."""

    def start(self, envs: Envs, rng: np.random.Generator, rows: range) -> Act:
        """Begins one episode in each of those envs. Any others need only some legal action."""


def player_for(policy: Any, deterministic: bool = True) -> Player:
    if isinstance(policy, Policy):
        return AgentPlayer(agent_of(policy), deterministic)
    if isinstance(policy, str) and policy.strip().casefold() == RANDOM:
        return RandomPlayer()
    if isinstance(policy, type) and hasattr(policy, "act"):
        with refusing(f"{policy.__name__} cannot be made with no arguments, so give an instance"):
            policy = policy()
    if not callable(getattr(policy, "act", policy)):
        raise InputError(
            f"{policy!r:.100} is not a policy. Use run.policy or upslope.load(path); or for a "
            'baseline, "random", a function of the observation, or an object with an act method.'
        )
    return FunctionPlayer(policy)


def find_baseline(name: str) -> Player:
    """`random`, `file.py:name` or `module:name`."""
    if name.strip().casefold() == RANDOM:
        return RandomPlayer()
    if ":" not in name:
        raise InputError(
            f"There is no baseline {name!r}. Give random, or a function of the observation, as in "
            "file.py:heuristic."
        )
    named = import_named(name.strip())
    if not hasattr(named.module, named.member):
        advice = did_you_mean(named.member, vars(named.module))
        raise InputError(f"{name.rpartition(':')[0]} has no {named.member!r}.{advice}")
    return player_for(getattr(named.module, named.member))


class AgentPlayer:
    side_by_side = True

    def __init__(self, agent: Agent, deterministic: bool = True) -> None:
        self.agent, self._deterministic = agent, deterministic

    def fitted(self, envs: Envs) -> Envs:
        agent = self.agent
        stacked = alike(agent.encoder.space, envs.observation_space, bounds=False)
        if agent.origin.frames > 1 and not stacked and not agent.origin.preprocessing:
            envs = FrameStack(envs, agent.origin.frames)
        check_spaces(agent, envs)
        return envs

    def start(self, envs: Envs, rng: np.random.Generator, rows: range) -> Act:
        memory, noise = self.agent.initial_memory(envs.count), None if self._deterministic else rng

        def act(observations: Array, masks: Array) -> Array:
            nonlocal memory
            actions, memory = self.agent.act(observations, masks, memory, noise)
            return actions

        return act


def check_spaces(agent: Agent, envs: Envs) -> None:
    """Refuse an env that does not fit the agent. The bounds of an action have to match, since they
    set its scale. Those of an observation matter only for an image."""
    for role, own, given, bounds in [
        ("observation", agent.encoder.space, envs.observation_space, False),
        ("action", agent.distribution.space, envs.action_space, True),
    ]:
        if not alike(own, given, bounds=bounds):
            wrappers = ", ".join(agent.origin.wrappers)
            raise InputError(
                f"The policy's {role} space is {own!s:.200}, but that of {envs.label} is "
                f"{given!s:.200}. Use an env with the spaces that it was trained on."
                + f" It was trained with the wrappers {wrappers}."
                * bool(wrappers)
            )
    leaves = list(Layout(envs.observation_space).leaves.values())
    for index, image in agent.encoder.images.items():
        if (top := top_of(leaves[index])) != image.top:
            raise InputError(
                f"The policy reads pixels from 0 to {image.top:g}, but those of {envs.label} run "
                f"to {top:g}. Scale them with a gymnasium.ObservationWrapper."
            )


class RandomPlayer:
    side_by_side = True

    def fitted(self, envs: Envs) -> Envs:
        self._distribution = distribution_for(envs.action_space, "auto")
        return envs

    def start(self, envs: Envs, rng: np.random.Generator, rows: range) -> Act:
        return lambda _, masks: random_actions(self._distribution, masks, rng)


def random_actions(distribution: Distribution, masks: Array, rng: np.random.Generator) -> Array:
    """Uniform over the legal actions, or over a Box. An axis without bounds is normal."""
    if isinstance(distribution, Joint):
        return distribution.assemble(
            [random_actions(part, masks, rng) for part in distribution.parts]
        )
    if isinstance(distribution, Categorical):
        return distribution.to_env(distribution.mode(np.where(masks, rng.random(masks.shape), -1)))
    bounds = distribution.bounds
    units = rng.uniform(-1, 1, (len(masks), *bounds.bounded.shape))
    if not bounds.bounded.all():
        units = np.where(bounds.bounded, units, rng.standard_normal(units.shape))
    return bounds.rescale(units)


class FunctionPlayer:
    """A function of one observation, or an object whose `act` is one. It plays one episode at a
    time, since it may keep state, as a PID controller does."""

    side_by_side = False

    def __init__(self, baseline: Any) -> None:
        self._act, self._reset = (
            getattr(baseline, "act", baseline),
            getattr(baseline, "reset", None),
        )
        self._label = getattr(baseline, "__name__", type(baseline).__name__)
        self._takes_mask = self._has_warned = False
        with suppress(TypeError, ValueError):  # It has no signature.
            self._takes_mask = "mask" in inspect.signature(self._act).parameters

    def fitted(self, envs: Envs) -> Envs:
        self._observations = Layout(envs.observation_space)
        self._actions, self._choices = ActionLayout(envs.action_space), Choices(envs.action_space)
        self._distribution = distribution_for(envs.action_space, "auto")
        return envs

    def start(self, envs: Envs, rng: np.random.Generator, rows: range) -> Act:
        if callable(self._reset):
            self._reset()

        [row] = rows

        def act(observations: Array, masks: Array) -> Array:
            more = {"mask": masks[row].copy()} if self._takes_mask else {}
            try:
                action = self._act(self._unpacked(observations, row), **more)
            except Exception as error:
                given = self._unpacked(observations, row)
                raise RunError(
                    f"{self._label} raised {describe(error)}. It was given {given!r:.300}"
                ) from error
            actions = self._packed(action, masks[row])
            if envs.count > 1:  # A vector env, whose other copies have to be stepped too.
                others = random_actions(self._distribution, masks, rng).astype(actions.dtype)
                actions = np.concatenate([others[:row], actions, others[row + 1 :]])
            return actions

        return act

    def _unpacked(self, observations: Array, row: int) -> Any:
        """With the types of its space, unless that would change the numbers that the env gave."""
        layout, parts = self._observations, []
        for leaf, column in zip(layout.leaves.values(), columns(observations), strict=True):
            given = column[row, ...]
            with np.errstate(all="ignore"):
                typed = given.astype(leaf.dtype)
            part = typed if (typed == given).all() else given.copy()
            parts.append(part.item() if isinstance(leaf, Discrete) else part)
        return nest(layout.space, iter(parts))

    def _packed(self, action: Any, mask: Array) -> Array:
        """NumPy would cut 1.7 to 1, and an env would index with −1, so each part is checked."""
        leaves, choices = [], []
        for path, leaf in self._actions.leaves.items():
            try:
                numbers = np.asarray(at(action, path), float).reshape(leaf.shape)
            except (TypeError, ValueError, RuntimeError):
                numbers = np.array(np.nan)
            is_whole = leaf.dtype.kind == "f" or (numbers == numbers.round()).all()
            if not (np.isfinite(numbers).all() and is_whole) or _is_outside(leaf, numbers):
                raise RunError(
                    f"{self._label} returned {action!r:.200}, but the action{place_of(path)} "
                    f"should be in {leaf!s:.200}."
                )
            if not isinstance(leaf, Box):
                choices += np.ravel(numbers - getattr(leaf, "start", 0)).astype(int).tolist()
            elif not self._has_warned and _is_past_bounds(leaf, numbers):
                self._has_warned = True
                warnings.warn(
                    f"{self._label} returned {action!r:.200}, which is outside {leaf!s:.200}. The "
                    "env gets it as it is, while a policy's actions stay within those bounds.",
                    stacklevel=1,
                )
            leaves.append(numbers[None])
        if choices and not mask[self._choices.edges[:-1] + choices].all():
            raise RunError(
                f"{self._label} returned {action!r:.200}, which the action mask forbids. To be "
                "given the mask, take an argument named mask."
            )
        return self._actions.join(leaves)


def _is_outside(leaf: Any, numbers: Array) -> bool:
    """Of a discrete space."""
    if isinstance(leaf, Box):
        return False
    count = 2 if isinstance(leaf, MultiBinary) else getattr(leaf, "nvec", None)
    indices = numbers - getattr(leaf, "start", 0)
    return bool(((indices < 0) | (indices >= (leaf.n if count is None else count))).any())


def _is_past_bounds(leaf: Box, numbers: Array) -> bool:
    rounded = numbers.astype(leaf.dtype) if leaf.dtype.kind == "f" else numbers
    return bool(((rounded < leaf.low) | (rounded > leaf.high)).any())
