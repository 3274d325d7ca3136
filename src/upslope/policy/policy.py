"""The trained policy, as users hold it."""

import math
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from upslope.arrays import Array
from upslope.errors import InputError
from upslope.policy.agent import Agent
from upslope.policy.distributions import Categorical
from upslope.policy.file import write_agent


class Policy:
    """Raw observations in, env actions out. It owns its observation statistics and action scaling.

    Each method takes one observation or a batch. No row's answer depends on the other rows. A
    `mask`, for Discrete actions, has a true entry for each legal action, counted from zero; a batch
    may share one.
    """

    def __init__(self, agent: Agent, seed: np.random.SeedSequence | None = None) -> None:
        self._agent = agent
        self._rng = np.random.default_rng(seed)

    def __repr__(self) -> str:
        return f"Policy({self._agent.encoder.space} -> {self._agent.distribution.space})"

    @torch.inference_mode()
    def act(self, obs: ArrayLike, mask: ArrayLike | None = None, deterministic: bool = True) -> Any:
        """The likeliest action, or a random one from the policy if not `deterministic`."""
        distribution = self._agent.distribution
        outputs, single = self._outputs(obs, mask)
        if deterministic:
            samples = distribution.mode(outputs)
        else:
            noise = torch.from_numpy(distribution.noise(self._rng, len(outputs)))
            samples = distribution.sample(outputs, self._agent.network.spread.cpu(), noise)
        actions = distribution.decode(samples.numpy())
        if not single:
            return actions
        return int(actions[0]) if isinstance(distribution, Categorical) else actions[0, ...]

    @torch.inference_mode()
    def probabilities(self, obs: ArrayLike, mask: ArrayLike | None = None) -> Array:
        """The probability of each Discrete action: `[actions]`, or `[batch, actions]`."""
        self._require_discrete("Probabilities")
        outputs, single = self._outputs(obs, mask)
        probabilities = outputs.double().softmax(dim=-1).numpy()
        return probabilities[0] if single else probabilities

    def save(self, path: str | PathLike[str]) -> None:
        """Write one file, which `upslope.load` opens without the env."""
        path = Path(path).expanduser()
        if path.is_dir():
            raise InputError(f"{path} is a folder. Name a file, such as policy.safetensors.")
        write_agent(self._agent, path)

    def _outputs(self, obs: ArrayLike, mask: ArrayLike | None) -> tuple[Tensor, bool]:
        """The actor's outputs, `[batch, size]`, and whether `obs` was a single observation."""
        encoder, network = self._agent.encoder, self._agent.network
        observations, shape = _numbers(obs, "observation"), encoder.shape
        single = observations.shape == shape
        if not single and (observations.ndim == 0 or observations.shape[1:] != shape):
            raise InputError(
                f"The policy takes an observation of shape {shape}, or a batch of them, and was "
                f"given shape {observations.shape}."
            )
        features = encoder.encode(observations[None] if single else observations)
        outputs = network.actor(torch.from_numpy(features).to(network.flat.device)).cpu()
        if mask is not None:
            outputs = outputs.masked_fill(~self._legal(mask, outputs), -math.inf)
        return outputs, single

    def _legal(self, mask: ArrayLike, outputs: Tensor) -> Tensor:
        self._require_discrete("Masks")
        legal = torch.from_numpy(_numbers(mask, "mask") != 0)
        if legal.shape not in (outputs.shape, outputs.shape[1:]):
            raise InputError(
                f"The mask has shape {tuple(legal.shape)}. It needs one entry for each of the "
                f"{outputs.shape[1]} actions, once or for each observation."
            )
        if not legal.any(dim=-1).all():
            raise InputError("The mask leaves no legal action. Mark at least one with 1 or True.")
        return legal

    def _require_discrete(self, subject: str) -> None:
        if not isinstance(self._agent.distribution, Categorical):
            raise InputError(
                f"{subject} are for Discrete actions, and this policy acts in "
                f"{self._agent.distribution.space}. Use act(obs)."
            )


def agent_of(policy: Policy) -> Agent:
    """For the rest of the package. An agent is no part of the public interface."""
    if not isinstance(policy, Policy):
        raise InputError(f"{policy!r:.100} is not a policy. Use run.policy or upslope.load(path).")
    return policy._agent


def _numbers(given: ArrayLike, role: str) -> Array:
    try:
        numbers = np.asarray(given, np.float64)
    except (TypeError, ValueError):
        hint = " env.reset() returns (observation, info)." if isinstance(given, tuple) else ""
        raise InputError(f"The {role} is not an array of numbers: {given!r:.100}.{hint}") from None
    if not np.isfinite(numbers).all():
        raise InputError(f"The {role} holds NaN or infinity: {given!r:.100}.")
    return numbers
