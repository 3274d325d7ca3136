"""The autograd learner: PPO's loss in plain torch, for any network on any device."""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from upslope.algorithm.learner import Acted, Adam, Diagnostics, Learner, clip_factor
from upslope.algorithm.rollout import Batch, Rollout
from upslope.arrays import Array
from upslope.backends.torch import lstm
from upslope.backends.torch.distributions import in_torch
from upslope.backends.torch.trunks import DeviceRows, TorchTrunk, columns_on
from upslope.config.algorithms import PPO
from upslope.policy.masks import MASKED
from upslope.policy.model import Agent

CHUNK_PIXELS = 2**23
"""A pass takes only so many pixels. As float32 activations, a large batch would fill the memory."""

Layers = Sequence[tuple[Tensor, Tensor]]
"""An MLP's weights, `[inputs, outputs]`, and biases."""


class AutogradLearner(Learner):
    """On the CPU, its tensors are views of NumPy's vectors. On a GPU they are copies, which
    `finish_update` writes back."""

    def __init__(self, agent: Agent, adam: Adam, settings: PPO, device: str = "cpu") -> None:
        self._agent, self._adam, self._settings = agent, adam, settings
        self._device, network = torch.device(device), agent.network
        self._adam_arrays = adam.parameters, adam.first_moment, adam.second_moment
        self._adam_tensors = list(map(self._tensor, self._adam_arrays))
        on_cpu = device == "cpu"
        self.parameters = self._tensor(network.parameters) if on_cpu else self._adam_tensors[0]
        self.gradient = torch.zeros_like(self.parameters)

        views = network.architecture.split(self.parameters)
        self._actor, self._critic = (
            [(Parameter(layer[:-1]), Parameter(layer[-1])) for layer in layers]
            for layers in (views.actor, views.critic)
        )
        raw_log_std = Parameter(views.raw_log_std)
        self._lstm: list[Tensor] = [Parameter(view) for view in views.lstm]
        self._leaves = [
            *(leaf for pair in self._actor + self._critic for leaf in pair),
            raw_log_std,
            *self._lstm,
        ]
        self._distribution = in_torch(agent.distribution, raw_log_std)
        self._trunk = cast(TorchTrunk | None, network.trunk)
        if self._trunk is not None:
            self._trunk.attach(views.trunk)
        pixels = sum(math.prod(image.shape) for image in agent.encoder.images.values())
        self._chunk = max(1, CHUNK_PIXELS // pixels) if pixels else sys.maxsize

    @torch.inference_mode()
    def act(self, features: Array, masks: Array, noise: Array) -> Acted:
        inputs, state = self._inputs(features)
        agent, outputs = self._agent, self._outputs(inputs, masks)
        with np.errstate(all="ignore"):  # The collector reports outputs that are not finite.
            actions = agent.distribution.sample(
                outputs.cpu().numpy(), agent.network.raw_log_std, noise
            )
        log_probs = self._distribution.log_prob(outputs, self._tensor(actions)).cpu().numpy()
        return actions, log_probs, torch.cat(state, dim=1).cpu().numpy() if state else None

    @torch.inference_mode()
    def values(self, features: Array) -> Array:
        values = np.zeros(len(features), np.float32)
        if self._critic:
            for start in range(0, len(features), self._chunk):
                rows = slice(start, start + self._chunk)
                inputs, _ = self._inputs(features[rows])
                values[rows] = mlp(self._critic, inputs)[:, 0].cpu()
        return values

    @torch.inference_mode()
    def log_probs(self, batch: Batch) -> Array:
        inputs, _ = self._inputs(batch.features, batch.starts)
        outputs = self._outputs(inputs, batch.masks)
        return self._distribution.log_prob(outputs, self._tensor(batch.actions)).cpu().numpy()

    def compute_gradients(self, batch: Batch) -> Diagnostics:
        self.gradient.zero_()
        means = []
        for chunk in batch.chunks(self._chunk):
            gradient, diagnostics = self._gradient_of_loss(chunk)
            self.gradient.add_(gradient, alpha=chunk.size / batch.size)
            means.append(diagnostics * (chunk.size / batch.size))
        return Diagnostics(*sum(means[1:], means[0]).tolist())

    @torch.enable_grad()
    def _gradient_of_loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        settings = self._settings
        inputs, _ = self._inputs(batch.features, batch.starts)
        old_log_probs, advantages = (
            self._tensor(batch.old_log_probs),
            self._tensor(batch.advantages),
        )

        outputs = self._outputs(inputs, batch.masks)
        log_probs = self._distribution.log_prob(outputs, self._tensor(batch.actions))
        policy_loss = clipped_surrogate(log_probs, old_log_probs, advantages, settings.clip)
        entropy = self._distribution.entropy(outputs).mean()
        critic_loss = torch.zeros_like(policy_loss)
        if self._critic:
            critic_loss = value_loss(mlp(self._critic, inputs)[:, 0], self._tensor(batch.returns))
        loss = policy_loss + settings.value_weight * critic_loss - settings.entropy * entropy

        own, trunk = len(self._leaves), self._trunk
        leaves = [*self._leaves, *(trunk.trained if trunk else ())]
        gradients = torch.autograd.grad(loss, leaves, materialize_grads=True)
        pieces = [gradient.reshape(-1) for gradient in gradients[:own]]
        pieces += trunk.flatten(gradients[own:]) if trunk else []
        kl = approximate_kl(log_probs, old_log_probs)
        clipped = clip_fraction(log_probs, old_log_probs, settings.clip)
        diagnostics = torch.stack([policy_loss, critic_loss, entropy, kl, clipped]).detach()
        return torch.cat(pieces), diagnostics

    def apply_gradients(self, lr: float) -> float:
        norm = float(torch.linalg.vector_norm(self.gradient))
        if not math.isfinite(norm):
            return norm
        self.gradient *= clip_factor(norm, self._settings.max_grad_norm)
        parameters, first_moment, second_moment = self._adam_tensors
        # Adam, written out. `torch.optim.Adam` keeps its own state, which A3C could not share.
        self._adam.steps += 1
        (beta1, beta2), step = self._adam.betas, int(self._adam.steps[0])
        first_moment.lerp_(self.gradient, 1 - beta1)
        second_moment.mul_(beta2).addcmul_(self.gradient, self.gradient, value=1 - beta2)
        denominator = (second_moment.sqrt() / (1 - beta2**step) ** 0.5).add_(self._adam.epsilon)
        parameters.addcdiv_(first_moment, denominator, value=-lr / (1 - beta1**step))
        return norm

    def to_device(self, rollout: Rollout) -> Rollout:
        rows = (rollout.valid.cumsum() - 1).reshape(rollout.valid.shape).view(DeviceRows)
        rows.columns = columns_on(rollout.flatten(rollout.features), self._device)
        return replace(rollout, features=rows)

    def finish_update(self) -> None:
        if self._device.type != "cpu":
            for array, tensor in zip(self._adam_arrays, self._adam_tensors, strict=True):
                array[:] = tensor.cpu().numpy()

    def _inputs(
        self, features: Array, starts: Array | None = None
    ) -> tuple[Tensor, tuple[Tensor, ...]]:
        """What the actor and the critic read. After a single step of an LSTM, its state too."""
        if self._trunk is None:
            [units] = columns_on(features, self._device, slice(1))
        else:
            units = self._trunk.read(features)
        if not self._lstm:
            return units, ()
        [memory] = columns_on(features, self._device, slice(-1, None))
        if starts is None:
            state = lstm.step(self._lstm, units, memory)
            return torch.cat([units, state[0]], dim=1), state
        return torch.cat([units, lstm.unroll(self._lstm, units, memory, starts)], dim=1), ()

    def _outputs(self, inputs: Tensor, masks: Array) -> Tensor:
        outputs = mlp(self._actor, inputs)
        if np.count_nonzero(masks) == masks.size:
            return outputs
        illegal = np.zeros(outputs.shape, bool)
        illegal[:, : masks.shape[1]] = ~masks  # The logits come first.
        return outputs.masked_fill(self._tensor(illegal), MASKED)

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._device)


def mlp(layers: Layers, units: Tensor) -> Tensor:
    for weight, bias in layers[:-1]:
        units = torch.addmm(bias, units, weight).tanh()
    weight, bias = layers[-1]
    return torch.addmm(bias, units, weight)


# The losses. Every argument is `[sample]`, which is asserted, because `[sample, 1]` against
# `[sample]` broadcasts without an error. Targets are detached here, so no caller can forget to.


def clipped_surrogate(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float
) -> Tensor:
    """PPO's policy loss (Schulman et al., 2017).

        ρ = π(a|s) / π_old(a|s)
        L = −mean(min(ρ A, clamp(ρ, 1 − clip, 1 + clip) A))

    On fresh data ρ = 1 and ∇ρ = ∇log π, so the gradient is that of REINFORCE and A2C.
    """
    _assert_vectors(log_probs, old_log_probs, advantages)
    ratios = (log_probs - old_log_probs.detach()).exp()
    advantages = advantages.detach()
    clamped = ratios.clamp(1 - clip, 1 + clip)
    return -torch.minimum(ratios * advantages, clamped * advantages).mean()


def value_loss(values: Tensor, returns: Tensor) -> Tensor:
    """`mean((V − G)²)`."""
    _assert_vectors(values, returns)
    return (values - returns.detach()).square().mean()


def approximate_kl(log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    """`mean(ρ − 1 − log ρ)`: an unbiased estimate of KL(π_old ‖ π) that is never negative."""
    _assert_vectors(log_probs, old_log_probs)
    log_ratios = (log_probs - old_log_probs).detach()
    return (log_ratios.expm1() - log_ratios).mean()


def clip_fraction(log_probs: Tensor, old_log_probs: Tensor, clip: float) -> Tensor:
    """The share of samples with `|ρ − 1| > clip`."""
    _assert_vectors(log_probs, old_log_probs)
    return ((log_probs - old_log_probs).detach().expm1().abs() > clip).float().mean()


def _assert_vectors(first: Tensor, *others: Tensor) -> None:
    assert first.ndim == 1
    assert all(other.shape == first.shape for other in others)
