"""SOAP (Vyas et al., 2024): Adam, run in the eigenbasis of each layer's gradients.

Adam scales each weight's step on its own. But a layer's inputs are strongly correlated, so most of
its gradient points in a few directions, and the others are learned slowly. SOAP first rotates the
gradient G, `[inputs, outputs]`, so that those directions lie along the axes:

    L += G Gᵀ        Q_L = the eigenvectors of L
    R += Gᵀ G        Q_R = the eigenvectors of R
    W −= lr × (Q_L Adam(Q_Lᵀ G Q_R) Q_Rᵀ + weight_decay × W)

Only the actor's and the critic's layers are rotated. Any other parameter gets Adam's plain step.
It is written in NumPy, and serves both learners. On matrices this small, `dot` is faster than `@`.

One rate does not suit every actor: the more axes an action has, the further a step moves the
policy. So the actor gets only a *share* of the rate, which `pace` fits to the KL divergence.
"""

from typing import NamedTuple

import numpy as np

from upslope.algorithm.learner import Adam
from upslope.arrays import Array, aligned_zeros
from upslope.policy.architecture import Architecture

MAX_SIDE = 257
"""A longer side of a layer is not rotated, since the cost grows with the cube of its length. This
allows 256 units and their bias."""

REFRESH_STEPS = 40
"""The steps between two computations of the eigenvectors. At first they are closer together."""

_PACE_FACTOR = 1.2
_KL_TOLERANCE = 1.5
_LEAST_SHARE = 0.05
"""The actor's share changes by the first factor, if the KL misses its aim by the second."""

_COVARIANCE_DECAY = 0.99
"""The share of L and R that is kept for each step."""

_NEGLIGIBLE_GRADIENT = np.float32(1e-15)
"""Added to each gradient, so that no moment decays into subnormal numbers, which are slow."""


class Side:
    """The inputs or the outputs of one layer, with the basis into which they are rotated."""

    def __init__(self, size: int) -> None:
        self.covariance = np.zeros((size, size), np.float32)
        self.basis = np.eye(size, dtype=np.float32)
        """Each column is an eigenvector of the covariance, as of the last refresh."""

    def refresh(self, first_moment: Array, second_moment: Array, decay: float) -> None:
        """Compute a new basis, and carry Adam's moments over to it. Their rows are this side.

        The first moment is rotated exactly. The second is taken for the variances of independent
        numbers, so it is mixed by the squares of the rotation's entries.
        """
        new_basis = np.linalg.eigh(self.covariance).eigenvectors
        rotation = new_basis.T @ self.basis
        first_moment[:] = rotation @ first_moment
        second_moment[:] = rotation**2 @ second_moment
        self.basis[:] = new_basis
        self.covariance *= decay


class _Layer(NamedTuple):
    """One layer's views of the optimizer's vectors, `[inputs + 1, outputs]`, and its two sides."""

    weights: Array
    direction: Array
    first_moment: Array
    second_moment: Array
    inputs: Side | None
    outputs: Side | None


class Soap(Adam):
    """SOAP's state and its step. The moments of a rotated layer are kept in its bases."""

    betas = (0.9, 0.99)
    epsilon = 1e-7

    def __init__(self, parameters: Array, architecture: Architecture) -> None:
        size = len(parameters)
        super().__init__(parameters, aligned_zeros(size), aligned_zeros(size), steps=np.zeros(1))
        self._direction = aligned_zeros(size)
        """The gradient, which each stage of a step transforms in place."""
        self.actor_share = np.float32(1)
        """The share of the rate that every parameter but the critic's has."""
        self._is_paced = np.ones(size, bool)
        for layer in architecture.split(self._is_paced).critic:
            layer[:] = False
        self._layers: list[_Layer] = []
        self.sides: list[Side] = []

        layers_by_vector = []
        for vector in parameters, self._direction, self.first_moment, self.second_moment:
            views = architecture.split(vector)
            layers_by_vector.append(views.actor + views.critic)
        for weights, direction, first_moment, second_moment in zip(*layers_by_vector, strict=True):
            inputs = self._add_side(weights.shape[0])
            outputs = self._add_side(weights.shape[1])
            layer = _Layer(weights, direction, first_moment, second_moment, inputs, outputs)
            self._layers.append(layer)

    @property
    def rate_shares(self) -> Array:
        """Each parameter's share of the rate."""
        return np.where(self._is_paced, self.actor_share, np.float32(1))

    def _add_side(self, size: int) -> Side | None:
        """Return a new side of this length, or None if it is not worth rotating."""
        if size == 1 or size > MAX_SIDE:
            return None
        self.sides.append(Side(size))
        return self.sides[-1]

    @np.errstate(under="ignore")
    def step(self, gradient: Array, lr: float, weight_decay: float) -> None:
        """Change the parameters in place, by one step on a gradient that is already clipped."""
        self.steps[0] += 1
        step = int(self.steps[0])
        self._direction[:] = gradient
        for layer in self._layers:
            _add_to_covariances(layer)
            _rotate(layer)
        self._apply_adam(step)
        for layer in self._layers:
            _rotate_back(layer)
            layer.direction[:] += weight_decay * layer.weights
        self.parameters -= lr * self.rate_shares * self._direction

        is_early_refresh = step < REFRESH_STEPS and step.bit_count() == 1
        if is_early_refresh or step % REFRESH_STEPS == 0:
            self._refresh_bases(decay=_COVARIANCE_DECAY ** min(step, REFRESH_STEPS))

    def pace(self, kl: float, aim: float) -> None:
        """Slow the actor if an update's KL was well above the aim, and hasten it if well below."""
        share = self.actor_share
        if kl > aim * _KL_TOLERANCE:
            share /= np.float32(_PACE_FACTOR)
        elif kl < aim / _KL_TOLERANCE:
            share *= np.float32(_PACE_FACTOR)
        self.actor_share = np.float32(np.clip(share, _LEAST_SHARE, 1))

    def _apply_adam(self, step: int) -> None:
        """Add the rotated gradient to the moments, and replace it by `m̂ / (√v̂ + ε)`."""
        beta1, beta2 = self.betas
        gradient = self._direction + _NEGLIGIBLE_GRADIENT
        self.first_moment += (1 - beta1) * (gradient - self.first_moment)
        self.second_moment += (1 - beta2) * (gradient * gradient - self.second_moment)
        deviations = np.sqrt(self.second_moment / (1 - beta2**step))
        means = self.first_moment / (1 - beta1**step)
        np.divide(means, deviations + self.epsilon, out=self._direction)

    def _refresh_bases(self, decay: float) -> None:
        for layer in self._layers:
            if layer.inputs is not None:
                layer.inputs.refresh(layer.first_moment, layer.second_moment, decay)
            if layer.outputs is not None:
                layer.outputs.refresh(layer.first_moment.T, layer.second_moment.T, decay)


def _add_to_covariances(layer: _Layer) -> None:
    gradient = layer.direction
    if layer.inputs is not None:
        layer.inputs.covariance += gradient.dot(gradient.T)
    if layer.outputs is not None:
        layer.outputs.covariance += gradient.T.dot(gradient)


def _rotate(layer: _Layer) -> None:
    """Replace the layer's direction G by `Q_Lᵀ G Q_R`."""
    direction = layer.direction
    if layer.inputs is not None:
        direction = layer.inputs.basis.T.dot(direction)
    if layer.outputs is not None:
        direction = direction.dot(layer.outputs.basis)
    layer.direction[:] = direction


def _rotate_back(layer: _Layer) -> None:
    """Replace the layer's direction D by `Q_L D Q_Rᵀ`."""
    direction = layer.direction
    if layer.inputs is not None:
        direction = layer.inputs.basis.dot(direction)
    if layer.outputs is not None:
        direction = direction.dot(layer.outputs.basis.T)
    layer.direction[:] = direction
