"""The trained policy, as users hold it."""

import sys
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from upslope.arrays import Array, require_finite
from upslope.errors import InputError
from upslope.files import make_parent
from upslope.policy.distributions import Categorical
from upslope.policy.file import store, write_stored
from upslope.policy.masks import mask_in, mask_leaf
from upslope.policy.model import Agent
from upslope.policy.observation_layout import at


class Policy:
    """Raw observations in, env actions out. It owns its observation statistics and action scaling.

    Each method takes one observation or a batch. No row's answer depends on the other rows. A
    `mask`, for discrete actions, has a true entry for each legal action, counted from zero; a batch
    may share one. An `action_mask` in a Dict observation applies too.
    """

    def __init__(self, agent: Agent, seed: np.random.SeedSequence | None = None) -> None:
        self._agent = agent
        self._rng = np.random.default_rng(seed)

    def __repr__(self) -> str:
        return f"Policy({self._agent.encoder.space} -> {self._agent.distribution.space})"

    def act(self, obs: Any, mask: Any = None, deterministic: bool = True) -> Any:
        """The likeliest action, or a random one from the policy if not `deterministic`."""
        with _explained():
            observations, single = _batch(self._agent, obs)
            masks = self._masks(observations, mask)
            actions = self._agent.act(observations, masks, None if deterministic else self._rng)
        if not single:
            return actions
        discrete = isinstance(self._agent.distribution.space, Discrete)
        return int(actions[0]) if discrete else actions[0, ...]

    def probabilities(self, obs: Any, mask: Any = None) -> Array:
        """Each discrete action's probability, laid out like a mask: `[actions]`, or
        `[batch, actions]`."""
        agent, distribution = self._agent, self._categorical("Probabilities")
        with _explained():
            observations, single = _batch(agent, obs)
            outputs = agent.outputs(observations, self._masks(observations, mask))
        probabilities = distribution.probabilities(outputs.astype(np.float64))
        return probabilities[0] if single else probabilities

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file, which `upslope.load` opens without the env."""
        path = Path(path).expanduser()
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file, such as policy.safetensors.")
        write_stored(store(self._agent), make_parent(path))

    def _masks(self, observations: Array, mask: Any) -> Array:
        agent, count = self._agent, len(observations)
        if mask is None and not isinstance(agent.distribution, Categorical):
            return np.ones((count, 0), bool)
        choices = self._categorical("Masks").choices
        masks = np.ones((count, choices.size), bool)
        frames = agent.origin.frames
        if (leaf := mask_leaf(agent.encoder.layout, choices.size, frames)) is not None:
            masks &= choices.legal(mask_in(observations, leaf, frames))
        if mask is not None:
            rows = [mask]
            with suppress(TypeError, ValueError):
                if len(mask) == count:
                    rows = [choices.read(row) for row in mask]
            numbers = np.array([choices.read(row) for row in rows], float).reshape(-1, choices.size)
            # A negative entry is refused. In a mask that is added to logits, it means the opposite.
            masks &= choices.legal(np.where(require_finite(numbers, "the mask") > 0, 1, numbers))
        return choices.legal(masks)

    def _categorical(self, subject: str) -> Categorical:
        if not isinstance(self._agent.distribution, Categorical):
            raise InputError(
                f"{subject} are for Discrete actions, and this policy acts in "
                f"{self._agent.distribution.space}. Use act(obs)."
            )
        return self._agent.distribution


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


def _batch(agent: Agent, obs: Any) -> tuple[Array, bool]:
    """`obs` as a batch, and whether it was a single observation. A batch of Dict or Tuple
    observations is a list of them, or one whose leaves are batches, as vector envs give."""
    layout, frames = agent.encoder.layout, agent.origin.frames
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
                f"gymnasium.wrappers.FrameStackObservation(env, {frames}) makes such stacks"
            )
        raise ValueError(
            f"it takes an observation of shape {shape}, or a batch of them, and was given "
            f"shape {given}"
        )
    observations = np.empty(1 if single else given[0], layout.dtype)
    observations[...] = layout.pack(obs, () if single else given[:1])
    return observations, single
