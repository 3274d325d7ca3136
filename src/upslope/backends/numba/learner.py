"""The default learner: PPO's loss, its gradient and Adam's step, fused into Numba kernels.

The loss's gradient at the network's outputs is derived by hand, in `_differentiate_loss`. The
backward pass of the network's program carries it from there to the weights.

A *row* is one sample of a batch. The kernels take the rows a *chunk* at a time: as many as the
network's memory has room for. Each thread has such a memory, in its *workspace*. A *place* is an
offset into that memory. `at(array, i)` is a pointer to the i-th number of the flattened array.
"""

import math
from typing import NamedTuple

import numpy as np

from upslope.algorithm.learner import FLOOR_WEIGHT, Adam, Diagnostics, Learner, clip_factor
from upslope.algorithm.rollout import Batch
from upslope.algorithm.soap import Soap
from upslope.arrays import Array, aligned_zeros
from upslope.backends.numba import distributions, kernel, passes
from upslope.backends.numba.actor import FusedActor, Workspace, as_bytes
from upslope.backends.numba.distributions import Head
from upslope.backends.numba.pointers import at
from upslope.backends.numba.program import GRADIENT
from upslope.backends.numba.translation import translate
from upslope.config.algorithms import GePPO
from upslope.policy.distributions import LOG_STD_LIMIT
from upslope.policy.model import Agent

_NEGLIGIBLE_MOMENT = np.float32(1e-30)
_NO_NOISE = np.empty((0, 0), np.float32)


class _Network(NamedTuple):
    """What one thread needs to run the network forward and backward."""

    forward: Array
    backward: Array
    offsets: Array
    parameter_places: Array
    memory: Array
    output_gradient: Array
    """`[chunk, output]`. This and the next two are views of `memory`."""
    values: Array
    """`[chunk, padded width]`, with the value first. Without a critic, it has no rows."""
    value_gradient: Array
    gradient: Array
    """`[parameter]`: this thread's share of the loss's gradient."""
    log_std_gradient: Array
    """The view of `gradient` that belongs to the raw log-stds."""


class _Samples(NamedTuple):
    """A minibatch as the kernel reads it. Each array but the first is `[row, ...]`."""

    feature_bytes: Array
    masks: Array
    actions: Array
    old_log_probs: Array
    advantages: Array
    returns: Array


class _Loss(NamedTuple):
    """The loss's settings."""

    clip: float
    entropy_weight: float
    value_weight: float
    std_floor: float
    row_weight: float
    """One over the size of the whole minibatch, which turns sums over rows into means."""


class FusedLearner(FusedActor, Learner):
    """Trains an MLP, with convolutions for any images, on the CPU and without torch."""

    def __init__(self, agent: Agent, adam: Adam, settings: GePPO, threads: int = 1) -> None:
        super().__init__(translate(agent), agent.distribution, agent.network.parameters, threads)
        self._adam = adam
        self._settings = settings
        self._networks: dict[Workspace, _Network] = {}
        for workspace in self.workspaces:
            self._networks[workspace] = self._network_in(workspace)
        # The other threads' gradients are added to the first thread's.
        self.gradient = self._networks[self.workspaces[0]].gradient

    def use(self, settings: GePPO) -> None:
        self._settings = settings

    def _network_in(self, workspace: Workspace) -> _Network:
        """Gather the arrays with which one thread learns, and give it a gradient of its own."""
        gradient = aligned_zeros(len(self.parameters))
        return _Network(
            forward=self.program.forward,
            backward=self.program.backward,
            offsets=self.program.offsets,
            parameter_places=self.program.parameter_places,
            memory=workspace.memory,
            output_gradient=workspace.output_gradient,
            values=workspace.values,
            value_gradient=workspace.value_gradient,
            gradient=gradient,
            log_std_gradient=self.program.architecture.split(gradient).raw_log_std,
        )

    def values(self, features: Array) -> Array:
        """Return the critic's value of each row, or zeros if there is no critic."""
        values = np.zeros(len(features), np.float32)
        if self.program.values is None or len(features) == 0:
            return values
        feature_bytes = as_bytes(features)

        def evaluate_rows(workspace: Workspace, start: int, stop: int) -> None:
            workspace.load()
            network = self._networks[workspace]
            _fill_values(self.program.critic, network, feature_bytes, values, start, stop)

        self.in_threads(evaluate_rows, len(values))
        return values

    def log_probs(self, batch: Batch) -> Array:
        """Return the log-probabilities of the batch's actions under the current policy."""
        self.start_rollout()
        actions = np.ascontiguousarray(batch.actions, np.float32)
        return self._run_actor(batch.features, batch.masks, _NO_NOISE, actions)

    def compute_gradients(self, batch: Batch) -> Diagnostics:
        """Set `gradient` to that of the loss on this minibatch, and return the loss's terms."""
        settings = self._settings
        loss = _Loss(
            clip=settings.clip,
            entropy_weight=settings.entropy,
            value_weight=settings.value_weight,
            std_floor=settings.std_floor,
            row_weight=1 / batch.size,
        )
        samples = _Samples(
            as_bytes(batch.features),
            batch.masks,
            np.ascontiguousarray(batch.actions, np.float32),
            batch.old_log_probs,
            batch.advantages,
            batch.returns,
        )

        def learn_from_rows(workspace: Workspace, start: int, stop: int) -> tuple[float, ...]:
            workspace.load(for_backward=True)
            network = self._networks[workspace]
            return _fill_gradient(network, workspace.head, samples, loss, start, stop)

        shares = self.in_threads(learn_from_rows, batch.size)
        # Each thread has its share of the gradient and of each mean. Add them to the first's.
        means = list(shares[0])
        for thread in range(1, len(shares)):
            self.gradient += self._networks[self.workspaces[thread]].gradient
            for index, share in enumerate(shares[thread]):
                means[index] += share
        return Diagnostics(*means)

    def apply_gradients(self, lr: float) -> float:
        """Clip `gradient`, take the optimizer's step, and return the norm before clipping.

        If that norm is not finite, nothing is changed. The step changes `adam.parameters` in place,
        which is the network's own vector except in A3C.
        """
        norm = _norm(self.gradient)
        if not math.isfinite(norm):
            return norm
        adam = self._adam
        gradient_scale = clip_factor(norm, self._settings.max_grad_norm)
        if isinstance(adam, Soap):
            adam.step(gradient_scale * self.gradient, lr, self._settings.weight_decay)
            return norm
        adam.steps[0] += 1
        _adam_step(
            adam.parameters,
            self.gradient,
            adam.first_moment,
            adam.second_moment,
            int(adam.steps[0]),
            gradient_scale,
            lr,
            adam.betas,
            adam.epsilon,
        )
        return norm


@kernel()
def _fill_gradient(
    network: _Network, head: Head, samples: _Samples, loss: _Loss, start: int, stop: int
) -> tuple[float, ...]:
    """Set `network.gradient` to the share of the loss's gradient that comes from these rows.

    Return those rows' share of each mean in `Diagnostics`, in the order of its fields.
    """
    gradient = at(network.gradient, 0)
    for index in range(len(network.gradient)):
        gradient[index] = 0

    features = at(samples.feature_bytes, 0)
    sums = (0.0, 0.0, 0.0, 0.0, 0.0)
    chunk = len(head.outputs)
    for first in range(start, stop, chunk):
        rows = min(chunk, stop - first)
        passes.run(network.forward, network.memory, network.offsets, features, first, rows)
        masks = at(samples.masks, first * samples.masks.shape[1])
        actions = at(samples.actions, first * samples.actions.shape[1])
        distributions.evaluate(head, masks, actions, rows)
        sums = _differentiate_loss(network, head, samples, loss, first, rows, sums)
        passes.run(network.backward, network.memory, network.offsets, features, first, rows)

    _differentiate_floor(network, head, loss.std_floor, share=(stop - start) * loss.row_weight)

    # The backward passes have summed the weights' gradients in the memory. Move them out.
    # Row `GRADIENT` of `parameter_places` says where in the memory each parameter's sum is.
    memory = at(network.memory, 0)
    places = at(network.parameter_places, GRADIENT * len(network.gradient))
    for index in range(len(network.gradient)):
        gradient[index] += memory[places[index]]
        memory[places[index]] = 0

    policy_loss, value_loss, entropy, kl, clipped = sums
    weight = loss.row_weight
    return (
        weight * policy_loss,
        weight * value_loss,
        weight * entropy,
        weight * kl,
        weight * clipped,
    )


@kernel(inline=True)
def _differentiate_loss(
    network: _Network,
    head: Head,
    samples: _Samples,
    loss: _Loss,
    first: int,
    rows: int,
    sums: tuple[float, float, float, float, float],
) -> tuple[float, float, float, float, float]:
    """Write the loss's gradient at the actor's and the critic's outputs, for one chunk of rows.

    With the ratio ρ = π(a|s) / π_old(a|s), the advantage A, the value V, the return G and the
    entropy H, a row's loss is (Schulman et al., 2017)

        L = −min(ρ A, clamp(ρ, 1 ± clip) A) + value_weight × (V − G)² − entropy_weight × H

        ∂L/∂log π = −ρ A, or 0 where the clamped product is the smaller
        ∂L/∂V = value_weight × 2 (V − G)
        ∂L/∂H = −entropy_weight

    Return `sums`, with each row's `Diagnostics` added.
    """
    policy_loss, value_loss, entropies, kl, clipped = sums
    entropy_bonus = loss.row_weight * loss.entropy_weight
    for row in range(rows):
        log_prob, entropy = distributions.results_of(head, row)  # Pointers, with the value at 0.
        advantage = at(samples.advantages, first)[row]
        # Rounded to float32 as the old one was, so that an unchanged policy has a ratio of 1.
        log_ratio = np.float64(np.float32(log_prob[0]) - at(samples.old_log_probs, first)[row])
        ratio = math.exp(log_ratio)
        clamped = _clamp_ratio(ratio, loss.clip)
        if clamped * advantage < ratio * advantage:
            policy_loss -= clamped * advantage
            log_prob_slope = 0.0
        else:
            policy_loss -= ratio * advantage
            log_prob_slope = -loss.row_weight * ratio * advantage
        _chain_to_actor(network, head, row, log_prob_slope, entropy_bonus)
        entropies += entropy[0]
        kl += ratio - 1 - log_ratio
        clipped += abs(ratio - 1) > loss.clip

        if len(network.values):  # There is a critic.
            start = row * network.values.shape[1]
            error = at(network.values, start)[0] - at(samples.returns, first)[row]
            at(network.value_gradient, start)[0] = loss.row_weight * loss.value_weight * 2 * error
            value_loss += error * error
    return policy_loss, value_loss, entropies, kl, clipped


@kernel(inline=True)
def _differentiate_floor(network: _Network, head: Head, std_floor: float, share: float) -> None:
    """Add this thread's share of the gradient of `FLOOR_WEIGHT × max(0, log std_floor − log σ)`."""
    for axis in range(len(network.log_std_gradient)):
        bounded = math.tanh(head.raw_log_std[axis] / LOG_STD_LIMIT)  # log σ is the limit × this.
        if math.exp(LOG_STD_LIMIT * bounded) < std_floor:
            network.log_std_gradient[axis] -= share * FLOOR_WEIGHT * (1 - bounded * bounded)


@kernel(inline=True)
def _clamp_ratio(ratio: float, clip: float) -> float:
    """Return the ratio, limited to 1 ± clip. A NaN stays a NaN."""
    if ratio < 1 - clip:
        return 1 - clip
    if ratio > 1 + clip:
        return 1 + clip
    return ratio


@kernel(inline=True)
def _chain_to_actor(
    network: _Network, head: Head, row: int, log_prob_slope: float, entropy_bonus: float
) -> None:
    """Apply the chain rule for each parameter θ of one row's distribution:

        ∂L/∂θ = log_prob_slope × ∂log π/∂θ − entropy_bonus × ∂H/∂θ

    The parameters are the actor's outputs for this row, and then the raw log-stds. Each output gets
    its own derivative. The log-stds serve every row, so theirs are added up.
    """
    # Each of these two points to a value, which is followed by its derivative by each parameter.
    log_prob, entropy = distributions.results_of(head, row)
    log_prob_derivatives = at(log_prob, 1)
    entropy_derivatives = at(entropy, 1)
    numbers_per_result = head.results.shape[2]
    parameter_count = numbers_per_result - 1
    output_count = parameter_count - len(network.log_std_gradient)

    output_gradient = at(network.output_gradient, row * network.output_gradient.shape[1])
    log_std_gradient = at(network.log_std_gradient, 0)
    for index in range(parameter_count):
        through_log_prob = log_prob_slope * log_prob_derivatives[index]
        through_entropy = entropy_bonus * entropy_derivatives[index]
        slope = through_log_prob - through_entropy
        if index < output_count:
            output_gradient[index] = slope
        else:
            log_std_gradient[index - output_count] += slope


@kernel()
def _fill_values(
    critic: Array, network: _Network, features: Array, values: Array, start: int, stop: int
) -> None:
    """Run the critic's pass on the rows from `start` up to `stop`, and fill their `values`."""
    chunk, width = network.values.shape
    for first in range(start, stop, chunk):
        rows = min(chunk, stop - first)
        passes.run(critic, network.memory, network.offsets, at(features, 0), first, rows)
        for row in range(rows):
            at(values, first)[row] = at(network.values, row * width)[0]


@kernel(fastmath="contract reassoc nsz")
def _norm(gradient: Array) -> float:
    """Return the Euclidean norm. The sum may be reordered, so that it runs in vectors."""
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
    """Take one step of Adam (Kingma and Ba, 2015) in place, with `g = gradient_scale × gradient`.

    All arrays are `[parameter]`, and the `step` t counts from 1:

        m += (1 − β₁)(g − m)        m̂ = m / (1 − β₁ᵗ)
        v += (1 − β₂)(g² − v)       v̂ = v / (1 − β₂ᵗ)
        θ −= lr m̂ / (√v̂ + ε)
    """
    scale = np.float32(gradient_scale)
    floor = np.float32(epsilon)
    first_rate = np.float32(1 - betas[0])
    second_rate = np.float32(1 - betas[1])
    step_size = np.float32(lr / (1 - betas[0] ** step))
    second_correction = np.float32(1 / (1 - betas[1] ** step))
    for index in range(len(parameters)):
        g = scale * gradient[index]
        m = first_moment[index] + first_rate * (g - first_moment[index])
        v = second_moment[index] + second_rate * (g * g - second_moment[index])
        parameters[index] -= step_size * m / (np.sqrt(second_correction * v) + floor)
        # The moments of a weight with no gradient decay into subnormals, which are slow.
        first_moment[index] = np.float32(0) if abs(m) < _NEGLIGIBLE_MOMENT else m
        second_moment[index] = np.float32(0) if v < _NEGLIGIBLE_MOMENT else v
