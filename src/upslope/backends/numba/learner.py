"""The default learner: PPO's loss, its gradient and Adam's step, fused into Numba kernels."""

import math

import numpy as np

from upslope.algorithm.learner import Adam, Diagnostics, Learner, clip_factor
from upslope.algorithm.rollout import Batch
from upslope.arrays import Array, aligned_zeros
from upslope.backends.numba import distributions, kernel, passes
from upslope.backends.numba.actor import FusedActor, Workspace, as_bytes
from upslope.backends.numba.distributions import Head
from upslope.backends.numba.intrinsics import at
from upslope.backends.numba.program import Program
from upslope.config.algorithms import PPO
from upslope.policy.model import Agent

_NEGLIGIBLE = np.float32(1e-30)
_NO_NOISE = np.empty((0, 0), np.float32)


class FusedLearner(FusedActor, Learner):
    def __init__(self, agent: Agent, adam: Adam, settings: PPO, threads: int = 1) -> None:
        super().__init__(Program(agent), agent.distribution, agent.network.parameters, threads)
        self._adam, self._settings = adam, settings
        # Each thread's gradient, and its part for the log-stds. The first thread's gets the sum.
        gradients = [aligned_zeros(len(self.parameters)) for _ in self.workspaces]
        self._gradients = {
            workspace: (gradient, agent.network.architecture.split(gradient).raw_log_std)
            for workspace, gradient in zip(self.workspaces, gradients, strict=True)
        }
        self.gradient = gradients[0]

    def values(self, features: Array) -> Array:
        values = np.zeros(len(features), np.float32)
        program, given = self.program, as_bytes(features)

        def part(own: Workspace, start: int, stop: int) -> None:
            own.load()
            _values(
                program.critic, own.memory, program.offsets, own.values, given, values, start, stop
            )

        if program.values is not None and len(values):
            self.in_threads(part, len(values))
        return values

    def log_probs(self, batch: Batch) -> Array:
        self.start_rollout()
        return self._act(batch.features, batch.masks, _NO_NOISE, _floats(batch.actions))

    def compute_gradients(self, batch: Batch) -> Diagnostics:
        settings, program, size = self._settings, self.program, batch.size
        samples = as_bytes(batch.features), batch.masks, _floats(batch.actions)
        targets = batch.old_log_probs, batch.advantages, batch.returns
        weights = settings.clip, settings.entropy, settings.value_weight, 1 / size

        def part(own: Workspace, start: int, stop: int) -> tuple[Array, tuple[float, ...]]:
            gradient, of_log_stds = self._gradients[own]
            own.load(transposed=True)
            network = program.forward, program.backward, own.memory, program.offsets, program.places
            ends = own.head, own.output_gradient, own.values, own.value_gradient
            return gradient, _gradient(
                *network, *ends, *samples, *targets, *weights, gradient, of_log_stds, start, stop
            )

        (_, means), *others = self.in_threads(part, size)
        for gradient, shares in others:
            self.gradient += gradient
            means = tuple(mean + share for mean, share in zip(means, shares, strict=True))
        return Diagnostics(*means)

    def apply_gradients(self, lr: float) -> float:
        """`adam.parameters` is the network's own vector, except in A3C. It changes in place."""
        adam, norm = self._adam, _norm(self.gradient)
        if math.isfinite(norm):
            adam.steps[0] += 1
            vectors = adam.parameters, self.gradient, adam.first_moment, adam.second_moment
            scale = clip_factor(norm, self._settings.max_grad_norm)
            _adam_step(*vectors, int(adam.steps[0]), scale, lr, adam.betas, adam.epsilon)
        return norm


def _floats(actions: Array) -> Array:
    return np.ascontiguousarray(actions, np.float32)


@kernel()
def _gradient(
    forward: Array,
    backward: Array,
    memory: Array,
    offsets: Array,
    places: Array,
    head: Head,
    output_gradient: Array,
    values: Array,
    value_gradient: Array,
    features: Array,
    masks: Array,
    actions: Array,
    old_log_probs: Array,
    advantages: Array,
    returns: Array,
    clip: float,
    entropy_weight: float,
    value_weight: float,
    scale: float,
    gradient: Array,
    log_std_gradient: Array,
    start: int,
    stop: int,
) -> tuple[float, ...]:
    """Sets `gradient` to that of `scale` times the sum, over these rows, of

        −min(ρ A, clamp(ρ, 1 ± clip) A) + value_weight × (V − G)² − entropy_weight × H

    With ρ = π(a|s) / π_old(a|s), the first term's derivative with respect to log π is −ρ A, or 0
    where the clamped one is the smaller. Returns the `Diagnostics`, summed and scaled likewise.
    """
    chunk, width, log_stds = len(head.outputs), head.results.shape[2], len(log_std_gradient)
    outputs, of_log_stds = width - 1 - log_stds, at(log_std_gradient, 0)
    policy_loss = value_loss = entropies = kl = clipped = 0.0
    for index in range(len(gradient)):
        at(gradient, 0)[index] = 0
    while start < stop:
        samples = chunk if start + chunk < stop else stop - start
        passes.run(forward, memory, offsets, at(features, 0), start, samples)
        legal, taken = at(masks, start * masks.shape[1]), at(actions, start * actions.shape[1])
        distributions.evaluate(head, legal, taken, samples)
        for row in range(samples):
            log_prob = at(head.results, 2 * row * width)
            entropy, advantage = at(log_prob, width), at(advantages, start)[row]
            log_ratio = np.float64(np.float32(log_prob[0]) - at(old_log_probs, start)[row])
            ratio = math.exp(log_ratio)
            clamped = 1 - clip if ratio < 1 - clip else 1 + clip if ratio > 1 + clip else ratio
            is_cut = clamped * advantage < ratio * advantage
            slope, bonus = 0.0 if is_cut else -scale * ratio * advantage, scale * entropy_weight
            of_outputs = at(output_gradient, row * output_gradient.shape[1])
            for i in range(width - 1):
                total = slope * log_prob[1 + i] - bonus * entropy[1 + i]
                if i < outputs:
                    of_outputs[i] = total
                else:
                    of_log_stds[i - outputs] += total
            policy_loss -= (clamped if is_cut else ratio) * advantage
            entropies += entropy[0]
            kl += ratio - 1 - log_ratio
            clipped += abs(ratio - 1) > clip
            if len(values):
                error = at(values, row * values.shape[1])[0] - at(returns, start)[row]
                at(value_gradient, row * values.shape[1])[0] = scale * value_weight * 2 * error
                value_loss += error * error
        passes.run(backward, memory, offsets, at(features, 0), start, samples)
        start += samples

    sums, own = at(memory, 0), at(places, 2 * len(gradient))
    for index in range(len(gradient)):
        at(gradient, 0)[index] += sums[own[index]]
        sums[own[index]] = 0
    return scale * policy_loss, scale * value_loss, scale * entropies, scale * kl, scale * clipped


@kernel()
def _values(
    operations: Array,
    memory: Array,
    offsets: Array,
    outputs: Array,
    features: Array,
    values: Array,
    start: int,
    stop: int,
) -> None:
    while start < stop:
        samples = len(outputs) if start + len(outputs) < stop else stop - start
        passes.run(operations, memory, offsets, at(features, 0), start, samples)
        for row in range(samples):
            at(values, start)[row] = at(outputs, row * outputs.shape[1])[0]
        start += samples


@kernel(fastmath="contract reassoc nsz")
def _norm(gradient: Array) -> float:
    total = np.float32(0)
    for index in range(len(gradient)):
        total += gradient[index] * gradient[index]
    return math.sqrt(total)


@kernel(fastmath="contract")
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
