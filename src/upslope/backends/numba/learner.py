"""The default learner: PPO's loss, its gradient and Adam's step, fused into Numba kernels."""

import math

import numpy as np

from upslope.algorithm.learner import Acted, Adam, Diagnostics, Learner, clip_factor
from upslope.algorithm.rollout import Batch
from upslope.arrays import Array, aligned_zeros
from upslope.backends.numba import kernel
from upslope.backends.numba.distributions import head_for
from upslope.backends.numba.mlp import CHUNK, Mlp
from upslope.config.algorithms import PPO
from upslope.policy.model import Agent, mlp_size

_NEGLIGIBLE = np.float32(1e-30)


class FusedLearner(Learner):
    def __init__(self, agent: Agent, adam: Adam, settings: PPO) -> None:
        self._adam, self._settings = adam, settings
        self.parameters = agent.network.parameters
        self.gradient = aligned_zeros(len(self.parameters))
        shape = agent.network.architecture
        # Both vectors hold the actor, the critic and the log-std, in that order.
        cuts = [mlp_size(shape.actor_widths), shape.size - shape.log_stds]
        actor, critic, raw_log_std = np.split(self.parameters, cuts)
        actor_grad, critic_grad, raw_log_std_grad = np.split(self.gradient, cuts)
        self._actor = Mlp(shape.actor_widths, actor, actor_grad)
        self._critic = Mlp(shape.critic_widths, critic, critic_grad) if shape.critic else None
        # The action distribution, such as a softmax.
        self._head = head_for(agent.distribution, raw_log_std, raw_log_std_grad, settings.entropy)

    def act(self, features: Array, masks: Array, rng: np.random.Generator) -> Acted:
        return *self._head.sample(self._actor(features), masks, rng), None

    def values(self, features: Array) -> Array:
        if self._critic is None:
            return np.zeros(len(features), np.float32)
        return self._critic(features)[:, 0]

    def log_probs(self, batch: Batch) -> Array:
        return self._head.forward(self._actor(batch.features), batch.masks, batch.actions)

    def compute_gradients(self, batch: Batch) -> Diagnostics:
        """Sets `self.gradient` to the gradient of the minibatch's mean of

        clipped surrogate + value_weight × (V − G)² − entropy weight × entropy
        """
        settings, inverse_size = self._settings, 1 / batch.size
        sums = []
        self.gradient.fill(0)
        for start in range(0, batch.size, CHUNK):  # Few enough rows to stay in the CPU's cache.
            chunk = batch.slice(start, start + CHUNK)
            outputs = self._actor.forward(chunk.features)
            log_probs = self._head.forward(outputs, chunk.masks, chunk.actions)
            log_prob_grads, policy_loss, kl, clipped = _clipped_surrogate(
                log_probs, chunk.old_log_probs, chunk.advantages, settings.clip
            )
            # Through the action distribution, which adds the entropy bonus, and then the MLP.
            output_gradient, entropy = self._head.backward(log_prob_grads, inverse_size)
            self._actor.backward(output_gradient)

            value_loss = 0.0
            if self._critic is not None:
                values = self._critic.forward(chunk.features)
                weight = inverse_size * settings.value_weight
                value_gradient, value_loss = _squared_error(values, chunk.returns, weight)
                self._critic.backward(value_gradient)
            sums.append((policy_loss, value_loss, float(entropy), kl, clipped))
        return Diagnostics._make([inverse_size * sum(column) for column in zip(*sums, strict=True)])

    def apply_gradients(self, lr: float) -> float:
        """`adam.parameters` is the network's own vector, except in A3C. It changes in place."""
        adam, norm = self._adam, _norm(self.gradient)
        if math.isfinite(norm):
            adam.steps[0] += 1
            vectors = adam.parameters, self.gradient, adam.first_moment, adam.second_moment
            scale = clip_factor(norm, self._settings.max_grad_norm)
            _adam_step(*vectors, int(adam.steps[0]), scale, lr, adam.betas, adam.epsilon)
        return norm


@kernel
def _clipped_surrogate(
    log_probs: Array, old_log_probs: Array, advantages: Array, clip: float
) -> tuple[Array, float, float, int]:
    """With ρ = π(a|s) / π_old(a|s), a sample's loss is L = −min(ρ A, clamp(ρ, 1 ± clip) A).

    ∂L/∂log π is −ρ A, or 0 where the clamped term is the smaller. Returns that for each
    sample, and the sums of L, of the approximate KL and of the ratios outside the clip range.
    """
    log_prob_grads, loss, kl, clipped = np.empty_like(advantages), 0.0, 0.0, 0
    for row in range(len(log_prob_grads)):
        log_ratio = np.float64(log_probs[row] - old_log_probs[row])
        ratio = math.exp(log_ratio)
        plain = ratio * advantages[row]
        clamped = min(max(ratio, 1 - clip), 1 + clip) * advantages[row]
        log_prob_grads[row] = 0.0 if clamped < plain else -plain
        loss -= min(plain, clamped)
        kl += ratio - 1 - log_ratio
        clipped += abs(ratio - 1) > clip
    return log_prob_grads, loss, kl, clipped


@kernel
def _squared_error(values: Array, returns: Array, weight: float) -> tuple[Array, float]:
    """`weight × ∂(V − G)²/∂V` for each sample, and Σ (V − G)²."""
    gradient, loss = np.empty_like(values), 0.0
    for row in range(len(values)):
        error = values[row, 0] - returns[row]
        loss += error * error
        gradient[row, 0] = weight * 2 * error
    return gradient, loss


@kernel
def _norm(gradient: Array) -> float:
    total = np.float32(0)
    for index in range(len(gradient)):
        total += gradient[index] * gradient[index]
    return math.sqrt(total)


@kernel
def _adam_step(
    parameters: Array,
    gradient: Array,
    first_moment: Array,
    second_moment: Array,
    step: int,
    gradient_scale: float,
    lr: float,
    betas: tuple[float, float],
    epsilon: float,
) -> None:
    """Adam (Kingma and Ba, 2015), with `step` counted from 1:

    m += (1 − β₁)(g − m);    v += (1 − β₂)(g² − v);    θ −= lr m̂ / (√v̂ + ε)
    """
    scale, floor = np.float32(gradient_scale), np.float32(epsilon)
    first_rate, second_rate = np.float32(1 - betas[0]), np.float32(1 - betas[1])
    step_size = np.float32(lr / (1 - betas[0] ** step))
    correction = np.float32(1 / (1 - betas[1] ** step))
    for index in range(len(parameters)):
        g = scale * gradient[index]
        m = first_moment[index] + first_rate * (g - first_moment[index])
        v = second_moment[index] + second_rate * (g * g - second_moment[index])
        parameters[index] -= step_size * m / (np.sqrt(correction * v) + floor)
        # The moments of a weight with no gradient decay into subnormals, which are slow.
        first_moment[index] = np.float32(0) if abs(m) < _NEGLIGIBLE else m
        second_moment[index] = np.float32(0) if v < _NEGLIGIBLE else v
