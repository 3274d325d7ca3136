"""The reference learner: the losses in plain torch, on any device."""

import math
import sys

import numpy as np
import torch
from torch import Tensor
from torch.optim.adam import adam as adam_step

from upslope.arrays import Array
from upslope.learners.protocol import (
    ADAM_BETAS,
    ADAM_EPSILON,
    NORM_EPSILON,
    Adam,
    Batch,
    Diagnostics,
    Objective,
)
from upslope.objectives import losses
from upslope.policy.agent import Agent
from upslope.policy.held import Features, Held

CHUNK_PIXELS = 2**23
"""A pass takes only so many pixels. As float32 activations, a large batch would fill the memory."""


class AutogradLearner:
    def __init__(self, agent: Agent, adam: Adam, objective: Objective) -> None:
        self._agent, self._network = agent, agent.network
        self._distribution = agent.distribution
        self._adam = adam
        self._objective = objective
        self.gradient = torch.zeros_like(agent.network.flat)
        pixels = sum(math.prod(image.shape) for image in agent.encoder.images.values())
        self._chunk = max(1, CHUNK_PIXELS // pixels) if pixels else sys.maxsize

    @torch.inference_mode()
    def act(self, features: Array, masks: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        outputs = self._agent.outputs(self._agent.inputs(features), masks)
        samples = self._distribution.sample(outputs, self._network.spread, rng)
        log_probs = self._distribution.log_prob(outputs, self._network.spread, samples)
        return samples.cpu().numpy(), log_probs.cpu().numpy()

    def hold(self, features: Array) -> Held:
        return Held.of(features, self._network.flat.device)

    @torch.inference_mode()
    def values(self, features: Features) -> Array:
        values = np.zeros(len(features), np.float32)
        if self._network.critic is not None:
            for start in range(0, len(features), self._chunk):
                rows = slice(start, start + self._chunk)
                values[rows] = self._network.critic(self._agent.inputs(features[rows]))[:, 0].cpu()
        return values

    def differentiate(self, batch: Batch) -> Diagnostics:
        if batch.size <= self._chunk:
            self.gradient, means = self._differentiate(batch)
            return Diagnostics(*means.tolist())
        self.gradient, totals = torch.zeros_like(self.gradient), []
        for start in range(0, batch.size, self._chunk):
            chunk = batch.part(start, start + self._chunk)
            gradient, means = self._differentiate(chunk)
            self.gradient.add_(gradient, alpha=chunk.size / batch.size)
            totals.append(means * (chunk.size / batch.size))
        return Diagnostics(*torch.stack(totals).sum(dim=0).tolist())

    @torch.enable_grad()
    def _differentiate(self, batch: Batch) -> tuple[Tensor, Tensor]:
        network, objective = self._network, self._objective
        features, masks, *rest = batch
        samples, old_log_probs, advantages, returns = map(self._tensor, rest)

        inputs = self._agent.inputs(features)
        outputs = self._agent.outputs(inputs, masks)
        log_probs = self._distribution.log_prob(outputs, network.spread, samples)
        policy_loss = losses.clipped_surrogate(log_probs, old_log_probs, advantages, objective.clip)
        entropy = self._distribution.entropy(outputs, network.spread).mean()
        if network.critic is None:
            value_loss = torch.zeros_like(policy_loss)
        else:
            value_loss = losses.value_loss(network.critic(inputs)[:, 0], returns)
        loss = (
            policy_loss + objective.value_weight * value_loss - objective.entropy_weight * entropy
        )

        gradients = torch.autograd.grad(loss, network.parts, materialize_grads=True)
        kl = losses.approximate_kl(log_probs, old_log_probs)
        clipped = losses.clip_fraction(log_probs, old_log_probs, objective.clip)
        means = torch.stack([policy_loss, value_loss, entropy, kl, clipped]).detach()
        return network.flattened(gradients), means

    def descend(self, lr: float) -> float:
        norm = float(torch.linalg.vector_norm(self.gradient))
        if not math.isfinite(norm):
            return norm
        self.gradient *= min(1.0, self._objective.max_grad_norm / (norm + NORM_EPSILON))
        # torch's own Adam, as a function: the class would keep the state to itself, and building
        # it imports torch's compiler, which takes seconds.
        adam_step(
            [self._adam.parameters],
            [self.gradient],
            [self._adam.first_moment],
            [self._adam.second_moment],
            max_exp_avg_sqs=[],
            state_steps=[torch.tensor(self._adam.steps[0], device="cpu")],
            foreach=False,
            amsgrad=False,
            beta1=ADAM_BETAS[0],
            beta2=ADAM_BETAS[1],
            lr=lr,
            weight_decay=0.0,
            eps=ADAM_EPSILON,
            maximize=False,
        )
        self._adam.steps += 1
        return norm

    def _tensor(self, array: Array) -> Tensor:
        return torch.from_numpy(array).to(self._network.flat.device)
