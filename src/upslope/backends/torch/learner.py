"""The autograd learner: PPO's loss in plain torch, for any network on any device.

The actor and the critic are MLPs. In front of them may stand an LSTM, and in front of that a
*trunk*: convolutions, or a user's network. A *row* is one sample of a batch.
"""

import math
import sys
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple, cast

import numpy as np
import torch
from torch import Tensor
from torch.nn import Parameter

from upslope.algorithm.learner import FLOOR_WEIGHT, Acted, Adam, Diagnostics, Learner, clip_factor
from upslope.algorithm.rollout import Batch, Rollout
from upslope.algorithm.soap import Soap
from upslope.arrays import Array
from upslope.backends.torch import lstm
from upslope.backends.torch.distributions import bounded_log_std, in_torch
from upslope.backends.torch.trunks import DeviceRows, TorchTrunk, columns_on
from upslope.config.algorithms import GePPO
from upslope.policy.masks import MASKED
from upslope.policy.model import Agent

CHUNK_PIXELS = 2**23
"""The most pixels that go through the network at once. A larger batch is cut into chunks, because
its float32 activations could fill the memory."""

# A step's features are a record of the feature vector, any images, and any memory of an LSTM.
_VECTOR_FIELD = slice(1)
_MEMORY_FIELD = slice(-1, None)


class Layer(NamedTuple):
    """One dense layer of an MLP."""

    weights: Tensor
    """`[inputs, outputs]`."""
    bias: Tensor


class AutogradLearner(Learner):
    """Trains any policy, with the gradients that autograd finds.

    On the CPU, its tensors are views of NumPy's vectors. On a GPU they are copies, which
    `finish_update` writes back.
    """

    def __init__(self, agent: Agent, adam: Adam, settings: GePPO, device: str = "cpu") -> None:
        self._agent = agent
        self._architecture = agent.network.architecture
        self._adam = adam
        self._settings = settings
        self._device = torch.device(device)
        self._adam_parameters = self._tensor(adam.parameters)
        self._first_moment = self._tensor(adam.first_moment)
        self._second_moment = self._tensor(adam.second_moment)
        if device == "cpu":
            # Usually the network and Adam have the same vector of parameters. In A3C, Adam steps a
            # vector that all workers share, while each worker's network has a copy of its own.
            self.parameters = self._tensor(agent.network.parameters)
        else:
            self.parameters = self._adam_parameters
        self.gradient = torch.zeros_like(self.parameters)

        views = agent.network.architecture.split(self.parameters)
        self._actor = _trainable_layers(views.actor)
        self._critic = _trainable_layers(views.critic)
        self._raw_log_std = Parameter(views.raw_log_std)
        self._lstm: list[Tensor] = [Parameter(view) for view in views.lstm]
        self._trained: list[Tensor] = []
        """Every parameter but the trunk's, in the order of the parameter vector."""
        for layer in self._actor + self._critic:
            self._trained += [layer.weights, layer.bias]
        self._trained += [self._raw_log_std, *self._lstm]

        self._distribution = in_torch(agent.distribution, self._raw_log_std)
        self._trunk = cast(TorchTrunk | None, agent.network.trunk)
        if self._trunk is not None:
            self._trunk.attach(views.trunk)
        self._chunk_rows = sys.maxsize
        """The most rows that one pass takes."""
        if agent.encoder.images:
            self._chunk_rows = max(1, CHUNK_PIXELS // agent.encoder.pixel_count)

    def use(self, settings: GePPO) -> None:
        self._settings = settings

    @torch.inference_mode()
    def act(self, features: Array, masks: Array, noise: Array) -> Acted:
        """Sample a legal action for each row.

        Return the actions, their log-probabilities, and a recurrent policy's next memory.
        """
        inputs = self._run_trunk(features)
        next_memory = None
        if self._lstm:
            hidden, cell = lstm.step(self._lstm, inputs, self._memory_in(features))
            inputs = torch.cat([inputs, hidden], dim=1)
            next_memory = torch.cat([hidden, cell], dim=1).cpu().numpy()
        outputs = self._actor_outputs(inputs, masks)

        raw_log_std = self._agent.network.raw_log_std
        with np.errstate(all="ignore"):  # The collector reports outputs that are not finite.
            actions = self._agent.distribution.sample(outputs.cpu().numpy(), raw_log_std, noise)
        log_probs = self._distribution.log_prob(outputs, self._tensor(actions))
        return actions, log_probs.cpu().numpy(), next_memory

    @torch.inference_mode()
    def values(self, features: Array) -> Array:
        """Return the critic's value of each row, or zeros if there is no critic."""
        values = np.zeros(len(features), np.float32)
        if not self._architecture.critic:
            return values
        for start in range(0, len(features), self._chunk_rows):
            rows = slice(start, start + self._chunk_rows)
            inputs = self._mlp_inputs(features[rows])
            values[rows] = self._critic_values(inputs).cpu()
        return values

    @torch.inference_mode()
    def log_probs(self, batch: Batch) -> Array:
        """Return the log-probabilities of the batch's actions under the current policy."""
        log_probs = []
        for chunk in batch.chunks(self._chunk_rows):
            inputs = self._mlp_inputs(chunk.features, chunk.starts)
            outputs = self._actor_outputs(inputs, chunk.masks)
            log_probs.append(self._distribution.log_prob(outputs, self._tensor(chunk.actions)))
        return torch.cat(log_probs).cpu().numpy()

    @torch.enable_grad()
    def compute_gradients(self, batch: Batch) -> Diagnostics:
        """Set `gradient` to that of the loss on this minibatch, and return the loss's terms.

        A batch with too many pixels is taken in chunks, each weighted by its share of the rows.
        """
        self.gradient.zero_()
        weighted_diagnostics = []
        for chunk in batch.chunks(self._chunk_rows):
            share = chunk.size / batch.size
            loss, diagnostics = self._loss(chunk)
            self.gradient.add_(self._gradient_of(loss), alpha=share)
            weighted_diagnostics.append(diagnostics * share)
        means = sum(weighted_diagnostics[1:], start=weighted_diagnostics[0])
        return Diagnostics(*means.tolist())

    def _loss(self, batch: Batch) -> tuple[Tensor, Tensor]:
        """Return PPO's loss on a batch, and a vector of the numbers in `Diagnostics`."""
        settings = self._settings
        old_log_probs = self._tensor(batch.old_log_probs)
        advantages = self._tensor(batch.advantages)

        inputs = self._mlp_inputs(batch.features, batch.starts)
        outputs = self._actor_outputs(inputs, batch.masks)
        log_probs = self._distribution.log_prob(outputs, self._tensor(batch.actions))
        policy_loss = clipped_surrogate(log_probs, old_log_probs, advantages, settings.clip)
        entropy = self._distribution.entropy(outputs).mean()
        critic_loss = torch.zeros_like(policy_loss)
        if self._architecture.critic:
            values = self._critic_values(inputs)
            critic_loss = value_loss(values, self._tensor(batch.returns))
        loss = policy_loss + settings.value_weight * critic_loss - settings.entropy * entropy
        if settings.std_floor and len(self._raw_log_std):
            loss = loss + floor_loss(self._raw_log_std, settings.std_floor)

        kl = approximate_kl(log_probs, old_log_probs)
        clipped = clip_fraction(log_probs, old_log_probs, settings.clip)
        return loss, torch.stack([policy_loss, critic_loss, entropy, kl, clipped]).detach()

    def _gradient_of(self, loss: Tensor) -> Tensor:
        """Return the loss's gradient as one vector, laid out like `parameters`."""
        trained = list(self._trained)
        if self._trunk is not None:
            trained += self._trunk.trained
        # A parameter that the loss does not depend on gets zeros.
        gradients = torch.autograd.grad(loss, trained, materialize_grads=True)

        trunk_start = len(self._trained)
        pieces = [gradient.reshape(-1) for gradient in gradients[:trunk_start]]
        if self._trunk is not None:
            pieces += self._trunk.flatten(gradients[trunk_start:])
        return torch.cat(pieces)

    def apply_gradients(self, lr: float) -> float:
        """Clip `gradient`, take the optimizer's step, and return the norm before clipping.

        If that norm is not finite, nothing is changed. Adam's step t is (Kingma and Ba, 2015):

            m += (1 − β₁)(g − m)        m̂ = m / (1 − β₁ᵗ)
            v += (1 − β₂)(g² − v)       v̂ = v / (1 − β₂ᵗ)
            θ −= lr m̂ / (√v̂ + ε)

        It is written out because `torch.optim.Adam` keeps its own state, which A3C could not share.
        """
        norm = float(torch.linalg.vector_norm(self.gradient))
        if not math.isfinite(norm):
            return norm
        self.gradient *= clip_factor(norm, self._settings.max_grad_norm)
        if isinstance(self._adam, Soap):
            self._adam.step(self.gradient.cpu().numpy(), lr, self._settings.weight_decay)
            if self._device.type != "cpu":
                self.parameters.copy_(torch.from_numpy(self._adam.parameters))
            return norm

        self._adam.steps += 1
        step = int(self._adam.steps[0])
        beta1, beta2 = self._adam.betas
        self._first_moment.lerp_(self.gradient, 1 - beta1)
        self._second_moment.mul_(beta2).addcmul_(self.gradient, self.gradient, value=1 - beta2)
        denominator = self._second_moment.sqrt() / (1 - beta2**step) ** 0.5
        denominator.add_(self._adam.epsilon)
        step_size = lr / (1 - beta1**step)
        self._adam_parameters.addcdiv_(self._first_moment, denominator, value=-step_size)
        return norm

    def to_device(self, rollout: Rollout) -> Rollout:
        """Send the features of the rollout's valid steps to the device, once for a whole update.

        In the rollout that is returned, each step's features are replaced by the number of their
        row on the device. So making minibatches moves only those numbers.
        """
        row_numbers = rollout.valid.cumsum() - 1
        rows = row_numbers.reshape(rollout.valid.shape).view(DeviceRows)
        rows.columns = columns_on(rollout.flatten(rollout.features), self._device)
        return replace(rollout, features=rows)

    def finish_update(self) -> None:
        """Copy the parameters and Adam's moments back from a GPU."""
        if self._device.type == "cpu":
            return
        self._adam.parameters[:] = self._adam_parameters.cpu().numpy()
        if isinstance(self._adam, Soap):  # Its moments have stayed on the CPU.
            return
        self._adam.first_moment[:] = self._first_moment.cpu().numpy()
        self._adam.second_moment[:] = self._second_moment.cpu().numpy()

    def _mlp_inputs(self, features: Array, starts: Array | None = None) -> Tensor:
        """Return what the actor and the critic read: the trunk's outputs, beside any LSTM's.

        `starts` matters only to an LSTM. If it is given, the rows are sequences laid end to end,
        and it is true at the first row of each. Otherwise the LSTM takes a single step for each
        row, from the state that is stored in that row's features.
        """
        units = self._run_trunk(features)
        if not self._lstm:
            return units
        memory = self._memory_in(features)
        if starts is None:
            hidden, _ = lstm.step(self._lstm, units, memory)
        else:
            hidden = lstm.unroll(self._lstm, units, memory, starts)
        return torch.cat([units, hidden], dim=1)

    def _run_trunk(self, features: Array) -> Tensor:
        """Return the trunk's outputs, or the feature vector itself if there is no trunk."""
        if self._trunk is not None:
            return self._trunk.read(features)
        [vector] = columns_on(features, self._device, _VECTOR_FIELD)
        return vector

    def _memory_in(self, features: Array) -> Tensor:
        """Return the LSTM's state from before each row's step."""
        [memory] = columns_on(features, self._device, _MEMORY_FIELD)
        return memory

    def _critic_values(self, inputs: Tensor) -> Tensor:
        """Run the critic, or take the value that the user's network gave. Returns `[batch]`."""
        if not self._architecture.has_mlps:
            return inputs[:, -1]
        return mlp(self._critic, inputs)[:, 0]

    def _actor_outputs(self, inputs: Tensor, masks: Array) -> Tensor:
        """Run the actor, and set the logits of illegal choices to `MASKED`."""
        outputs = actor_outputs(self._actor, inputs)
        all_are_legal = np.count_nonzero(masks) == masks.size
        if all_are_legal:
            return outputs
        illegal = np.zeros(outputs.shape, bool)
        illegal[:, : masks.shape[1]] = ~masks  # The logits come first.
        return outputs.masked_fill(self._tensor(illegal), MASKED)

    def _tensor(self, array: Array) -> Tensor:
        """Return the array on the learner's device: a view on the CPU, and a copy on a GPU."""
        return torch.from_numpy(array).to(self._device)


def _trainable_layers(matrices: list[Tensor]) -> list[Layer]:
    """Return layers that are views of these `[inputs + 1, outputs]`, whose last row is the bias."""
    return [Layer(Parameter(matrix[:-1]), Parameter(matrix[-1])) for matrix in matrices]


def actor_outputs(layers: Sequence[Layer], inputs: Tensor) -> Tensor:
    """Run the actor. With no layers, `inputs` are a network's own outputs, and then its value."""
    if not layers:
        return inputs[:, :-1].contiguous()
    return mlp(layers, inputs)


def mlp(layers: Sequence[Layer], units: Tensor) -> Tensor:
    """Run `[batch, inputs]` through dense layers, with a tanh after each but the last."""
    for weights, bias in layers[:-1]:
        units = torch.addmm(bias, units, weights).tanh()
    weights, bias = layers[-1]
    return torch.addmm(bias, units, weights)


def floor_loss(raw_log_std: Tensor, std_floor: float) -> Tensor:
    """Return `FLOOR_WEIGHT × Σ max(0, log std_floor − log σ)`, over the action's axes."""
    log_std = bounded_log_std(raw_log_std)
    return FLOOR_WEIGHT * (math.log(std_floor) - log_std).relu().sum()


# The losses. Every argument is `[sample]`, which is asserted, because `[sample, 1]` against
# `[sample]` broadcasts without an error. Targets are detached here, so no caller can forget to.


def clipped_surrogate(
    log_probs: Tensor, old_log_probs: Tensor, advantages: Tensor, clip: float
) -> Tensor:
    """Return PPO's policy loss (Schulman et al., 2017).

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
    """Return the critic's loss, `mean((V − G)²)`."""
    _assert_vectors(values, returns)
    return (values - returns.detach()).square().mean()


def approximate_kl(log_probs: Tensor, old_log_probs: Tensor) -> Tensor:
    """Return `mean(ρ − 1 − log ρ)`, with `ρ = π(a|s) / π_old(a|s)`.

    That is an unbiased estimate of KL(π_old ‖ π), and is never negative.
    """
    _assert_vectors(log_probs, old_log_probs)
    log_ratios = (log_probs - old_log_probs).detach()
    return (log_ratios.expm1() - log_ratios).mean()


def clip_fraction(log_probs: Tensor, old_log_probs: Tensor, clip: float) -> Tensor:
    """Return the share of samples with `|ρ − 1| > clip`, where `ρ = π(a|s) / π_old(a|s)`."""
    _assert_vectors(log_probs, old_log_probs)
    log_ratios = (log_probs - old_log_probs).detach()
    is_clipped = log_ratios.expm1().abs() > clip
    return is_clipped.float().mean()


def _assert_vectors(first: Tensor, *others: Tensor) -> None:
    """Assert that all are vectors of one length."""
    assert first.ndim == 1
    for other in others:
        assert other.shape == first.shape
