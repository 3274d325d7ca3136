"""The trained policy, as users hold it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np

from upslope.arrays import Array, require_finite
from upslope.errors import InputError
from upslope.files import make_parent
from upslope.policy.action_layout import ActionLayout
from upslope.policy.distributions import Categorical, parts_of
from upslope.policy.episode_state import StateLayout
from upslope.policy.file import store, write_stored
from upslope.policy.masks import Choices, mask_in, mask_leaves
from upslope.policy.model import Agent
from upslope.policy.observation_layout import Layout, at, columns, nest
from upslope.text import counted


class Policy:
    """Raw observations in, env actions out. It owns its observation statistics and action scaling.

    Each method takes one observation or a batch. No row's answer depends on the other rows. A
    `mask`, for discrete actions, has a true entry for each legal action, counted from zero; a batch
    may share one. An `action_mask` in a Dict observation applies too.
    """

    def __init__(self, agent: Agent, seed: np.random.SeedSequence | None = None) -> None:
        self._agent = agent
        self._rng = np.random.default_rng(seed)
        self._actions = ActionLayout(agent.distribution.space)
        self._choices, self._states = Choices(agent.distribution.space), StateLayout(agent)
        self._mask_leaves = mask_leaves(agent.encoder.layout, self._choices, agent.origin.frames)

    def __repr__(self) -> str:
        return f"Policy({self._agent.encoder.space} -> {self._agent.distribution.space})"

    def act(self, obs: Any, mask: Any = None, deterministic: bool = True) -> Any:
        """The likeliest action, or a random one from the policy if not `deterministic`."""
        agent = self._without_memory("act")
        with _explained():
            observations, single = _batch(agent.encoder.layout, obs, agent.origin.frames)
            memory = agent.initial_memory(len(observations))
            return self._act(observations, mask, memory, deterministic, single)[0]

    def initial_state(self) -> Array:
        """The state for an episode's first `step`: a vector of zeros, which may be empty."""
        return np.zeros(self._states.size, self._states.dtype)

    def step(
        self, obs: Any, state: Any, mask: Any = None, deterministic: bool = True
    ) -> tuple[Any, Array]:
        """As `act`, for any policy: returns the action, and the state for the next step.

        The state holds the recurrent memory and any stacked frames, so `obs` is the env's own
        observation. A batch has a row of `state` for each. The given state is left as it is.
        """
        layout, encoder = self._states, self._agent.encoder
        with _explained():
            observations, single = _batch(layout.observations, obs)
            count, stacks = len(observations), []
            states = _states(state, layout, count, single)
            if layout.stacks:
                stacks = layout.stacked(states, columns(observations), np)
                observations = np.empty(count, encoder.layout.dtype)
                observations[...] = encoder.layout.pack(nest(encoder.space, iter(stacks)), (count,))
            memory = states[:, : layout.memory_size].astype(np.float32)
            action, memory = self._act(observations, mask, memory, deterministic, single)
        states = layout.following(states, memory, stacks, np)
        return action, states[0] if single else states

    def probabilities(self, obs: Any, mask: Any = None) -> Array:
        """Each discrete action's probability, laid out like a mask: `[actions]`, or
        `[batch, actions]`."""
        agent, discrete = self._without_memory("probabilities"), self._discrete("Probabilities")
        with _explained():
            observations, single = _batch(agent.encoder.layout, obs, agent.origin.frames)
            masks, memory = self._masks(observations, mask), agent.initial_memory(len(observations))
            outputs, _ = agent.outputs(observations, masks, memory)
        probabilities = discrete.probabilities(outputs[:, : discrete.size].astype(np.float64))
        return probabilities[0] if single else probabilities

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file, which `upslope.load` opens without the env."""
        path = Path(path).expanduser()
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file, such as policy.safetensors.")
        write_stored(store(self._agent), make_parent(path))

    def _act(
        self, observations: Array, mask: Any, memory: Array, deterministic: bool, single: bool
    ) -> tuple[Any, Array]:
        masks, rng = self._masks(observations, mask), None if deterministic else self._rng
        actions, memory = self._agent.act(observations, masks, memory, rng)
        return self._actions.each(actions)[0] if single else self._actions.batched(actions), memory

    def _masks(self, observations: Array, mask: Any) -> Array:
        agent, choices, count = self._agent, self._choices, len(observations)
        masks = np.ones((count, choices.size), bool)
        if mask is None and choices.size == 0:
            return masks
        self._discrete("Masks")
        if self._mask_leaves:
            masks &= choices.legal(mask_in(observations, self._mask_leaves, agent.origin.frames))
        if mask is not None:
            rows = [mask]
            with suppress(TypeError, ValueError):
                if len(each := choices.by_row(mask)) == count:
                    rows = [choices.read(row) for row in each]
            numbers = np.array([choices.read(row) for row in rows], float).reshape(-1, choices.size)
            # A negative entry is refused. In a mask that is added to logits, it means the opposite.
            masks &= choices.legal(np.where(require_finite(numbers, "the mask") > 0, 1, numbers))
        return choices.legal(masks)

    def _discrete(self, subject: str) -> Categorical:
        discrete, _ = parts_of(self._agent.distribution)
        if discrete is None:
            raise InputError(
                f"{subject} are for Discrete actions, and this policy acts in "
                f"{self._agent.distribution.space}. Use act(obs)."
            )
        return discrete

    def _without_memory(self, method: str) -> Agent:
        if self._agent.network.lstm:
            raise InputError(
                f"This policy is recurrent, and {method} would give it no memory. Start each "
                "episode with state = policy.initial_state(), and then call "
                "action, state = policy.step(obs, state)."
            )
        return self._agent


def agent_of(policy: Policy) -> Agent:
    """For the rest of the package. An agent is no part of the public interface."""
    if not isinstance(policy, Policy):
        raise InputError(f"{policy!r:.100} is not a policy. Use run.policy or upslope.load(path).")
    return policy._agent


@contextmanager
def _explained() -> Iterator[None]:
    """Turns a failure to read the input into an error for the user."""
    torch = sys.modules.get("torch")
    try:
        with torch.no_grad() if torch else nullcontext():  # NumPy can then read any CPU tensor.
            yield
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"The policy cannot act on this: {error}.") from error


def _states(state: Any, layout: StateLayout, count: int, single: bool) -> Array:
    """`[count, size]`. One state never serves a batch, since that may be a stack by mistake."""
    states = np.asarray(state, layout.dtype)
    if state is None or states.shape[-1:] != (layout.size,):
        raise ValueError(
            f"the state should be {counted(layout.size, 'number')}, from initial_state() or from "
            f"this policy's last step, and is {state!r:.80}"
        )
    if layout.size and states.shape[:-1] != (() if single else (count,)):
        given = "one observation" if single else f"a batch of {counted(count, 'observation')}"
        raise ValueError(
            f"it was given {given}, and a state of shape {states.shape}. Give one observation, not "
            "a stack of frames, with one state; or a batch with np.stack of a state for each"
        )
    return require_finite(np.broadcast_to(states, (count, layout.size)), "the state")


def _batch(layout: Layout, obs: Any, frames: int = 1) -> tuple[Array, bool]:
    """`obs` as a batch, and whether it was a single observation. A batch of Dict or Tuple
    observations is a list of them, or one whose leaves are batches, as vector envs give."""
    paired = isinstance(obs, tuple) and len(obs) == 2 and isinstance(obs[1], dict)
    if paired and not any(path[0] == 1 and path[1:] for path in layout.leaves if path):
        raise ValueError("it is a pair. env.reset() returns (observation, info)")
    if layout.nested and isinstance(obs, list | np.ndarray):
        with suppress(ValueError):
            return np.array([layout.pack(one) for one in obs], layout.dtype), False
    path, leaf = next(iter(layout.leaves.items()))
    given, shape = np.shape(at(obs, path)), leaf.shape or ()
    single = given == shape
    if not single and (not given or given[1:] != shape):
        if frames > 1 and shape[1:] in (given, given[1:]):
            raise ValueError(
                f"it was trained with frames={frames}, so it takes the last {frames} observations "
                f"as one stack of shape {shape}, oldest first, and was given shape {given}. "
                f"gymnasium.wrappers.FrameStackObservation(env, {frames}) makes such stacks. Or "
                "call step, which takes single observations"
            )
        raise ValueError(
            f"it takes an observation of shape {shape}, or a batch of them, and was given "
            f"shape {given}"
        )
    observations = np.empty(1 if single else given[0], layout.dtype)
    observations[...] = layout.pack(obs, () if single else given[:1])
    return observations, single
