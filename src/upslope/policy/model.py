"""The actor-critic model: its parameters in one NumPy vector, and the agent that acts with it.

A *trunk* is a torch module in front of the actor and the critic. A *memory* is a recurrent policy's
LSTM state, `[batch, memory size]`. For any other policy, that size is 0.
"""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.spaces import Space

from upslope.arrays import Array, aligned_zeros
from upslope.errors import InputError
from upslope.policy.architecture import Architecture
from upslope.policy.distributions import Distribution
from upslope.policy.masks import masked
from upslope.policy.memory import GATES, LSTM_NAMES, dtype_with_memory, lstm_step, with_memory
from upslope.policy.normalization import Moments
from upslope.policy.observation_encoder import Encoder

INITIAL_RAW_LOG_STD = -0.7
"""A Gaussian's deviation then starts at 0.5. At 1, a third of the samples are clipped to the
bounds, and a mean far beyond a bound, where no gradient brings it back, can score best."""

_FULL_NOISE_AXES = 3
_LEAST_FIRST_RAW_LOG_STD = -1.6
"""See `Network.limit_first_noise`. The deviation is then about 0.2."""

INITIAL_FORGET_BIAS = 1.0
"""The LSTM then starts out keeping most of its cell state from one step to the next."""

_HIDDEN_GAIN = math.sqrt(2)
_VALUE_GAIN = 1.0
_ACTION_GAIN = 0.01
"""The actor's last weights are small, so the first policy is nearly the same in every state."""

MakeNetwork = Callable[[Space[Any]], Any]
"""A user's `network`: it takes the observation space and builds a `torch.nn.Module`."""


class Trunk(Protocol):
    """A torch module in front of both MLPs: the convolutions for images, or a user's network.

    Its arrays are named as in a policy file.
    """

    size: int
    """The number of features that it returns."""
    gives_outputs: bool
    """Whether those are the actor's outputs and then the value, so that no layer follows."""
    parameter_count: int
    """The number of its trained parameters."""
    frozen_count: int
    """The number of its parameters that need no gradient."""

    def share(self, vector: Array) -> None:
        """Move the trained parameters into `vector`, and keep views of it."""

    def run(self, features: Array) -> Array:
        """Return its outputs, `[batch, size]`, for a batch of encoded observations."""

    def unflatten(self, vector: Array) -> dict[str, Array]:
        """Return the trained parameters that such a vector holds. No device is touched."""

    def untrained(self, *, frozen: bool) -> dict[str, Array]:
        """Return copies of the frozen parameters, or else of the buffers."""

    def arrays(self) -> dict[str, Array]:
        """Return every parameter and buffer."""

    def load(self, arrays: Mapping[str, Array]) -> None:
        """Set every parameter and buffer to the array of its name."""


class Network:
    """The actor, the critic, and any LSTM and trunk in front of them.

    `parameters` owns every trained number. The layers here, the Numba kernels and torch's tensors
    on the CPU are all views of it. A layer is `[inputs + 1, outputs]`, with the bias last.
    """

    def __init__(self, architecture: Architecture, trunk: Trunk | None = None) -> None:
        self.architecture = architecture
        self.trunk = trunk
        size = architecture.size
        if trunk is not None:
            size += trunk.parameter_count
        self.parameters = aligned_zeros(size)

        views = architecture.split(self.parameters)
        self.actor = views.actor
        self.critic = views.critic
        self.raw_log_std = views.raw_log_std
        self.lstm = views.lstm
        if trunk is not None:
            trunk.share(views.trunk)

    def initialize(self, rng: np.random.Generator) -> None:
        """Draw orthogonal weights for all but the trunk. The biases stay at zero."""
        _initialize_mlp(self.actor, _ACTION_GAIN, rng)
        _initialize_mlp(self.critic, _VALUE_GAIN, rng)
        self.raw_log_std[:] = INITIAL_RAW_LOG_STD
        if self.lstm:
            _initialize_lstm(self.lstm, rng)

    def limit_first_noise(self) -> None:
        """Narrow a new Gaussian with many axes, so that its whole variance is that of three.

        Much noise in every joint throws a body about. A fast learner then settles on whatever gait
        bears that best, such as sliding on its knees.
        """
        axes = len(self.raw_log_std)
        if axes > _FULL_NOISE_AXES:
            narrowed = INITIAL_RAW_LOG_STD + math.log(_FULL_NOISE_AXES / axes) / 2
            self.raw_log_std[:] = max(narrowed, _LEAST_FIRST_RAW_LOG_STD)

    def actor_outputs(self, features: Array, memory: Array) -> tuple[Array, Array]:
        """Run the actor on a batch. Return its outputs, `[batch, output]`, and the next memory."""
        units = features
        if self.trunk is not None:
            units = self.trunk.run(features)
        if not self.architecture.has_mlps:
            return units[:, :-1], memory
        with np.errstate(under="ignore"):
            if self.lstm:
                memory = lstm_step(self.lstm, units, memory)
                hidden_state = memory[:, : self.architecture.lstm]
                units = np.hstack([units, hidden_state])
            # In each layer, `[:-1]` is the weights and `[-1]` is the bias.
            for layer in self.actor[:-1]:
                units = np.tanh(units @ layer[:-1] + layer[-1])
            last_layer = self.actor[-1]
            outputs = units @ last_layer[:-1] + last_layer[-1]
        return outputs, memory

    def unflatten(self, vector: Array) -> dict[str, Array]:
        """Return views of a parameter vector, with the names and the shapes of a policy file.

        For the MLPs, those are the `state_dict` of `nn.Sequential(Linear, Tanh, Linear, ...)`, in
        which the linear layers have the even numbers. `raw_log_std` is named `spread`.
        """
        views = self.architecture.split(vector)
        arrays = {"spread": views.raw_log_std}
        for name, layers in ("actor", views.actor), ("critic", views.critic):
            for index, layer in enumerate(layers):
                arrays[f"{name}.{2 * index}.weight"] = layer[:-1].T
                arrays[f"{name}.{2 * index}.bias"] = layer[-1]
        if views.lstm:
            for name, array in zip(LSTM_NAMES, views.lstm, strict=True):
                arrays[f"lstm.{name}"] = array
        if self.trunk is not None:
            arrays |= self.trunk.unflatten(views.trunk)
        return arrays

    def untrained(self, *, frozen: bool) -> dict[str, Array]:
        """Return copies of the trunk's frozen parameters, or else of its buffers."""
        if self.trunk is None:
            return {}
        return self.trunk.untrained(frozen=frozen)

    def arrays(self) -> dict[str, Array]:
        """Return every parameter and buffer, trained or not, by its name in a policy file."""
        arrays = self.unflatten(self.parameters)
        if self.trunk is not None:
            arrays |= self.trunk.arrays()
        return arrays

    def load(self, arrays: Mapping[str, Array]) -> None:
        """Set the parameters from arrays that are named as in a policy file.

        An MLP or LSTM parameter that has no array keeps its value. Nothing is checked here, so the
        caller should first compare the names and the shapes with `mismatches`.
        """
        for name, view in self.unflatten(self.parameters).items():
            if name in arrays:
                view[...] = arrays[name]
        if self.trunk is not None:
            self.trunk.load(arrays)


def _initialize_mlp(layers: list[Array], last_gain: float, rng: np.random.Generator) -> None:
    """Draw orthogonal weights for each layer. `last_gain` scales the weights of the last layer."""
    for layer in layers:
        gain = last_gain if layer is layers[-1] else _HIDDEN_GAIN
        weights = layer[:-1]
        weights[:] = gain * _orthogonal(weights.shape, rng)


def _initialize_lstm(lstm: list[Array], rng: np.random.Generator) -> None:
    """Draw orthogonal weights for the layer before the LSTM and for each gate."""
    layer_weights, _, input_weights, hidden_weights, input_bias, _ = lstm
    layer_weights[:] = _HIDDEN_GAIN * _orthogonal(layer_weights.shape, rng)
    for weights in input_weights, hidden_weights:
        for gate in np.split(weights, GATES):
            gate[:] = _orthogonal(gate.shape, rng)
    _, forget_bias, _, _ = np.split(input_bias, GATES)
    forget_bias[:] = INITIAL_FORGET_BIAS


def _orthogonal(shape: tuple[int, ...], rng: np.random.Generator) -> Array:
    """Return a uniformly random matrix with orthonormal rows or columns (Saxe et al., 2014)."""
    rows, columns = shape
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(r.diagonal())  # The factorization's choice of signs would bias the draw.
    if rows < columns:
        return q.T
    return q


def mismatches(first: Mapping[str, Array], second: Mapping[str, Array]) -> list[str]:
    """Return, in sorted order, the names that only one side has, or whose shapes differ."""
    names = []
    for name in sorted({*first, *second}):
        if name not in first or name not in second or first[name].shape != second[name].shape:
            names.append(name)
    return names


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where an agent was trained, and what was done to that env's observations."""

    env: str | None = None
    """None if the env had no name."""
    env_options: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[str, ...] = ()
    """Their names, as a run's settings record them."""
    frames: int = 1
    """How many observations are stacked into one."""
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """For Atari: the emulator's options that make an observation."""


class AgentSnapshot(NamedTuple):
    """A copy of all that training changes in an agent."""

    parameters: Array
    moments: list[Moments | None]
    """The statistics of each part of the encoder, or None for a part that is not normalized."""


@dataclass(frozen=True, kw_only=True)
class Agent:
    """Everything that is needed to act: an observation encoder, a network and a distribution.

    Training changes an agent, a policy file stores one, and `Policy` wraps one for users.
    """

    encoder: Encoder
    network: Network
    distribution: Distribution
    origin: Origin = field(default_factory=Origin)
    make_network: MakeNetwork | None = None
    """What built the trunk, if that is the user's own."""

    def snapshot(self) -> AgentSnapshot:
        """Return a copy of the parameters, with the observation statistics that are in use."""
        moments = [part.moments for part in self.encoder.parts]
        return AgentSnapshot(self.network.parameters.copy(), moments)

    @cached_property
    def feature_dtype(self) -> np.dtype[Any]:
        """The type of what a learner reads for one step: the features, and any memory."""
        memory_size = self.network.architecture.memory_size
        if memory_size == 0:
            return self.encoder.dtype
        return dtype_with_memory(self.encoder.dtype, memory_size)

    def features(self, observations: Array, memory: Array | None) -> Array:
        """Encode a batch of observations as the features that a learner reads.

        For a recurrent policy, `memory` is the LSTM's state from before these observations, and it
        becomes the last field of the features. For any other policy, it is None.
        """
        encoded = self.encoder.encode(observations)
        if memory is None:
            return encoded
        return with_memory(encoded, memory, self.feature_dtype)

    def initial_memory(self, count: int) -> Array:
        """Return the memory with which `count` episodes start."""
        return np.zeros((count, self.network.architecture.memory_size), np.float32)

    def outputs(self, observations: Array, masks: Array, memory: Array) -> tuple[Array, Array]:
        """Return the distribution's parameters, with the masks applied, and the next memory.

        `observations` is a batch from `Layout.pack`.
        """
        features = self.encoder.encode(observations)
        outputs, next_memory = self.network.actor_outputs(features, memory)
        return masked(outputs, masks), next_memory

    def act(
        self, observations: Array, masks: Array, memory: Array, rng: np.random.Generator | None
    ) -> tuple[Array, Array]:
        """Return actions for the env, and the next memory. With no `rng`, take the likeliest."""
        outputs, next_memory = self.outputs(observations, masks, memory)
        if rng is None:
            actions = self.distribution.mode(outputs)
        else:
            noise = self.distribution.noise(rng, len(outputs))
            actions = self.distribution.sample(outputs, self.network.raw_log_std, noise)
        return self.distribution.to_env(actions), next_memory


def architecture_for(
    encoder: Encoder,
    trunk: Trunk | None,
    distribution: Distribution,
    hidden: tuple[int, ...],
    critic: bool,
    lstm: int = 0,
) -> Architecture:
    """Return the sizes of the layers that turn features into the distribution's parameters.

    The features are the trunk's outputs, or the encoder's outputs if there is no trunk. `hidden`
    has the widths of the hidden layers, and `lstm` is the width of the LSTM, or 0 for none.
    Raises `InputError` if the trunk gives the outputs itself, and they do not fit.
    """
    has_mlps = True
    if trunk is not None and trunk.gives_outputs:
        _check_own_outputs(trunk.size - 1, distribution, lstm)
        has_mlps = False
    return Architecture(
        features=encoder.size if trunk is None else trunk.size,
        hidden=hidden if has_mlps else (),
        has_mlps=has_mlps,
        outputs=distribution.size,
        log_stds=distribution.log_stds,
        critic=critic,
        lstm=lstm,
    )


def _check_own_outputs(count: int, distribution: Distribution, lstm: int) -> None:
    if count != distribution.size:
        raise InputError(
            f"The network gives {count} outputs beside its value, and the action space "
            f"{distribution.space!s:.200} needs {distribution.size}: a logit for each discrete "
            "choice, and then a mean for each axis of a Box, or two numbers if it is circular."
        )
    if lstm:
        raise InputError(
            "The network gives its own outputs, so no LSTM can follow it. Leave recurrent out and "
            "use frames, or return only features."
        )
