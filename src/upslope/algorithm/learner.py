"""The interface to a backend, which does the network's arithmetic."""

from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from upslope.algorithm.rollout import Batch, Rollout
from upslope.arrays import Array
from upslope.config.algorithms import GePPO


@dataclass
class Adam:
    """Adam's state, in vectors that are laid out like the network's parameters."""

    parameters: Array
    """The vector that it updates: the network's own, or in A3C the shared one."""
    first_moment: Array
    second_moment: Array
    steps: Array
    """One number, in an array so that A3C can share it."""
    betas = (0.9, 0.999)
    epsilon = 1e-5


FLOOR_WEIGHT = 0.1
"""The loss for each unit by which a Gaussian's log σ is below `log(std_floor)`.

With standardized advantages, the policy loss pulls on log σ with a slope near 1 where that noise
decides the return, as in a task that needs precision. Such a σ passes the floor. Where the noise
costs little, the slope is under this weight, and σ stays large enough to find and mend mistakes."""


def clip_factor(norm: float, max_norm: float) -> float:
    """Return the factor that clips a gradient of this norm, as in torch's `clip_grad_norm_`."""
    return min(1.0, max_norm / (norm + 1e-6))


class Diagnostics(NamedTuple):
    """Means over a minibatch, before its gradient step."""

    policy_loss: float
    value_loss: float
    entropy: float
    approx_kl: float
    clip_fraction: float


Acted = tuple[Array, Array, Array | None]
"""Actions, their log-probabilities, and a recurrent policy's next memory."""


class Actor(Protocol):
    """The part of a backend that chooses actions. Its arrays are `[env, ...]`."""

    def start_rollout(self) -> None:
        """Get ready to act. Call this before `act`, whenever the agent may have changed."""
        return

    def act(self, features: Array, masks: Array, noise: Array) -> Acted:
        """Sample a legal action for each env, with the distribution's `noise`."""


class Learner(Actor, Protocol):
    """An actor that also computes the loss, and takes gradient steps on it."""

    parameters: Any
    """The network's weights in one vector, which is an array or a tensor on the device."""
    gradient: Any
    """The loss's gradient, in a vector like `parameters`."""

    def use(self, settings: GePPO) -> None:
        """Compute the loss and clip the gradient by these settings from now on."""

    def values(self, features: Array) -> Array:
        """Return the critic's value of each observation, or zeros if there is no critic."""

    def log_probs(self, batch: Batch) -> Array:
        """Return the log-probabilities of the batch's actions, under the policy as it is now."""

    def compute_gradients(self, batch: Batch) -> Diagnostics:
        """Set `gradient` to that of the loss, whose weights come from the settings.

        loss = policy_loss + value_weight × value_loss − entropy weight × entropy
               + FLOOR_WEIGHT × Σ max(0, log std_floor − log σ)
        """

    def apply_gradients(self, lr: float) -> float:
        """Clip `gradient` and take one step of Adam or of SOAP.

        Returns the norm before clipping. If that is not finite, nothing is changed.
        """

    def to_device(self, rollout: Rollout) -> Rollout:
        """Send the features to a GPU once, and not with every minibatch."""
        return rollout

    def all_gather(self, numbers: Array) -> Array:
        """Join these numbers with those of any processes that share the gradient steps."""
        return numbers

    def finish_update(self) -> None:
        """Give the agent the new parameters. Call this after an update's last step."""
        return
