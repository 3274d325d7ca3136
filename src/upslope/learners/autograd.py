"""The reference learner: the losses in plain torch, on any device."""

import math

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
from upslope.policy.network import flattened


class AutogradLearner:
    def __init__(self, agent: Agent, adam: Adam, objective: Objective) -> None:
        self._network = network = agent.network
        self._distribution = agent.distribution
        self._adam = adam
        self._objective = objective
        self.gradient = torch.zeros_like(network.flat)

    @torch.inference_mode()
    def act(self, features: Array, rng: np.random.Generator) -> tuple[Array, Array]:
        outputs, spread = self._network.actor(self._tensor(features)), self._network.spread
        noise = self._tensor(self._distribution.noise(rng, len(features)))
        samples = self._distribution.sample(outputs, spread, noise)
        log_probs = self._distribution.log_prob(outputs, spread, samples)
        return samples.cpu().numpy(), log_probs.cpu().numpy()

    @torch.inference_mode()
    def values(self, features: Array) -> Array:
        if self._network.critic is None:
            return np.zeros(len(features), np.float32)
        values: Tensor = self._network.critic(self._tensor(features))
        return values[:, 0].cpu().numpy()

    @torch.enable_grad()
    def differentiate(self, batch: Batch) -> Diagnostics:
        network, objective = self._network, self._objective
        features, samples, old_log_probs, advantages, returns = map(self._tensor, batch)

        outputs = network.actor(features)
        log_probs = self._distribution.log_prob(outputs, network.spread, samples)
        policy_loss = losses.clipped_surrogate(log_probs, old_log_probs, advantages, objective.clip)
        entropy = self._distribution.entropy(outputs, network.spread).mean()
        if network.critic is None:
            value_loss = torch.zeros_like(policy_loss)
        else:
            value_loss = losses.value_loss(network.critic(features)[:, 0], returns)
        loss = (
            policy_loss + objective.value_weight * value_loss - objective.entropy_weight * entropy
        )

        gradients = torch.autograd.grad(loss, network.parts, materialize_grads=True)
        self.gradient = flattened(gradients)
        kl = losses.approximate_kl(log_probs, old_log_probs)
        clipped = losses.clip_fraction(log_probs, old_log_probs, objective.clip)
        return Diagnostics(*torch.stack([policy_loss, value_loss, entropy, kl, clipped]).tolist())

    def descend(self, lr: float) -> float:
        norm = float(torch.linalg.vector_norm(self.gradient))
        if not math.isfinite(norm):
            return norm
        self.gradient *= min(1.0, self._objective.max_grad_norm / (norm + NORM_EPSILON))
        # torch's own Adam, as a function: the class would keep the state to itself, and building
        # it imports torch's compiler, which takes seconds.
        adam_step(
            [self._network.flat],
            [self.gradient],
            [self._adam.first_moment],
            [self._adam.second_moment],
            max_exp_avg_sqs=[],
            state_steps=[torch.tensor(self._adam.steps, dtype=torch.float64)],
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
