"""The actor-critic model: its parameters in one NumPy vector, and the agent that acts."""

import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from itertools import pairwise
from typing import Any, NamedTuple, Protocol

import numpy as np
from gymnasium.spaces import Space

from upslope.arrays import Array, aligned_zeros
from upslope.policy.distributions import Distribution
from upslope.policy.masks import masked
from upslope.policy.memory import NAMES, dtype_with_memory, lstm_shapes, lstm_step, with_memory
from upslope.policy.normalization import Moments
from upslope.policy.observation_encoder import Encoder
from upslope.policy.observation_layout import sides_of

INITIAL_RAW_LOG_STD = -0.7
"""A Gaussian's deviation then starts at 0.5. At 1, a third of the samples are clipped to the
bounds, and a mean far beyond a bound, where no gradient brings it back, can score best."""

INITIAL_FORGET_BIAS = 1.0
"""The LSTM then starts out keeping most of its cell state from one step to the next."""

_CONVOLUTIONS = [(16, 20), (32, 9), (32, 4)]
"""Each one's channels, and about the side that it reduces an image to."""

MakeNetwork = Callable[[Space[Any]], Any]
"""A user's `network`: it takes the observation space and builds a `torch.nn.Module`."""


class Trunk(Protocol):
    """A torch module in front of both MLPs: the convolutions for images, or a user's network.
    Its arrays are named as in a policy file."""

    size: int
    """The features that it returns."""
    parameter_count: int
    """Of the trained ones."""
    frozen_count: int

    def share(self, vector: Array) -> None:
        """Move the trained parameters into `vector`, and keep views of it."""

    def run(self, features: Array) -> Array: ...

    def unflatten(self, vector: Array) -> dict[str, Array]:
        """The trained parameters that such a vector holds. No device is touched."""

    def untrained(self, *, frozen: bool) -> dict[str, Array]:
        """Copies of the frozen parameters, or else of the buffers."""

    def arrays(self) -> dict[str, Array]: ...

    def load(self, arrays: Mapping[str, Array]) -> None: ...


class Convolution(NamedTuple):
    channels: int
    kernel: tuple[int, int]
    stride: tuple[int, int]
    sides: tuple[int, int]
    """Of its output."""


def convolutions_for(shape: tuple[int, ...]) -> Iterator[Convolution]:
    """The strides follow from the image's size, so every size ends in about 4 × 4 cells. Each
    kernel is chosen to leave no edge pixel out."""
    sides = np.array(sides_of(shape))
    for channels, target in _CONVOLUTIONS:
        stride = np.maximum(1, sides // target)
        kernel = stride + np.where(sides % stride, sides % stride, stride)
        sides = (sides - kernel) // stride + 1
        yield Convolution(channels, *(tuple(pair.tolist()) for pair in (kernel, stride, sides)))


class Views(NamedTuple):
    """The parts of a parameter vector. A layer is `[inputs + 1, outputs]`, with the bias last."""

    actor: list[Any]
    critic: list[Any]
    raw_log_std: Any
    lstm: list[Any]
    trunk: Any


@dataclass(frozen=True, kw_only=True)
class Architecture:
    """The sizes of everything but the trunk."""

    features: int
    hidden: tuple[int, ...]
    outputs: int
    log_stds: int
    critic: bool
    lstm: int = 0
    """Its width, or 0 for none. The MLPs read its output beside the features."""

    @property
    def memory_size(self) -> int:
        return 2 * self.lstm

    @property
    def lstm_size(self) -> int:
        return sum(map(math.prod, lstm_shapes(self.features, self.lstm)))

    @property
    def actor_widths(self) -> tuple[int, ...]:
        return (self.features + self.lstm, *self.hidden, self.outputs)

    @property
    def critic_widths(self) -> tuple[int, ...]:
        return (self.features + self.lstm, *self.hidden, 1) if self.critic else ()

    @property
    def size(self) -> int:
        """The number of parameters."""
        mlps = mlp_size(self.actor_widths) + mlp_size(self.critic_widths)
        return mlps + self.log_stds + self.lstm_size

    def split(self, vector: Any) -> Views:
        """Works on an array or a tensor."""
        mlps: tuple[list[Any], list[Any]] = [], []
        start = 0
        for layers, widths in zip(mlps, (self.actor_widths, self.critic_widths), strict=True):
            for inputs, outputs in pairwise(widths):
                stop = start + (inputs + 1) * outputs
                layers.append(vector[start:stop].reshape(inputs + 1, outputs))
                start = stop
        others = []
        for shape in (self.log_stds,), *lstm_shapes(self.features, self.lstm):
            others.append(vector[start : start + math.prod(shape)].reshape(shape))
            start += math.prod(shape)
        return Views(*mlps, others[0], others[1:], vector[start:])


def mlp_size(widths: tuple[int, ...]) -> int:
    return sum((inputs + 1) * outputs for inputs, outputs in pairwise(widths))


class Network:
    """`parameters` owns every trained number. The layers here, the Numba kernels and torch's
    tensors on the CPU are all views of it."""

    def __init__(self, architecture: Architecture, trunk: Trunk | None = None) -> None:
        self.architecture, self.trunk = architecture, trunk
        self.parameters = aligned_zeros(architecture.size + (trunk.parameter_count if trunk else 0))
        views = architecture.split(self.parameters)
        self.actor, self.critic, self.raw_log_std, self.lstm, of_trunk = views
        if trunk is not None:
            trunk.share(of_trunk)

    def initialize(self, rng: np.random.Generator) -> None:
        """Orthogonal weights and zero biases. The actor's last weights are small, so that the
        first policy is nearly the same in every state."""
        for layers, last_gain in (self.actor, 0.01), (self.critic, 1.0):
            for layer in layers:
                gain = last_gain if layer is layers[-1] else math.sqrt(2)
                layer[:-1] = gain * _orthogonal(len(layer) - 1, layer.shape[1], rng)
        self.raw_log_std[:] = INITIAL_RAW_LOG_STD
        if self.lstm:
            first, _, *weights, bias, _ = self.lstm
            first[:] = math.sqrt(2) * _orthogonal(len(first), first.shape[1], rng)
            for gate in (gate for weight in weights for gate in np.split(weight, 4)):
                gate[:] = _orthogonal(len(gate), gate.shape[1], rng)
            np.split(bias, 4)[1][:] = INITIAL_FORGET_BIAS

    def actor_outputs(self, features: Array, memory: Array) -> tuple[Array, Array]:
        """The outputs, and the next memory. Without an LSTM, a memory is `[batch, 0]`."""
        units = features if self.trunk is None else self.trunk.run(features)
        with np.errstate(under="ignore"):
            if self.lstm:
                memory = lstm_step(self.lstm, units, memory)
                units = np.hstack([units, memory[:, : self.architecture.lstm]])
            for layer in self.actor:
                units = units @ layer[:-1] + layer[-1]
                if layer is not self.actor[-1]:
                    units = np.tanh(units)
        return units, memory

    def unflatten(self, vector: Array) -> dict[str, Array]:
        """Views of a parameter vector, with the names and the shapes of a policy file. Those are
        the `state_dict` of `nn.Sequential(Linear, Tanh, ...)`, and `spread` for `raw_log_std`."""
        views = self.architecture.split(vector)
        arrays = {"spread": views.raw_log_std}
        for name, layers in ("actor", views.actor), ("critic", views.critic):
            for index, layer in enumerate(layers):
                arrays[f"{name}.{2 * index}.weight"] = layer[:-1].T
                arrays[f"{name}.{2 * index}.bias"] = layer[-1]
        arrays |= {f"lstm.{name}": array for name, array in zip(NAMES, views.lstm, strict=False)}
        return arrays | (self.trunk.unflatten(views.trunk) if self.trunk else {})

    def untrained(self, *, frozen: bool) -> dict[str, Array]:
        return self.trunk.untrained(frozen=frozen) if self.trunk else {}

    def arrays(self) -> dict[str, Array]:
        return self.unflatten(self.parameters) | (self.trunk.arrays() if self.trunk else {})

    def load(self, arrays: Mapping[str, Array]) -> None:
        """Check for `mismatches` first. A layer that `arrays` lacks is left as it is."""
        for name, view in self.unflatten(self.parameters).items():
            view[...] = arrays.get(name, view)
        if self.trunk is not None:
            self.trunk.load(arrays)


def mismatches(first: Mapping[str, Array], second: Mapping[str, Array]) -> list[str]:
    """The names that only one side has, or whose shapes differ."""
    shapes = [{(name, array.shape) for name, array in side.items()} for side in (first, second)]
    return sorted({name for name, _ in shapes[0] ^ shapes[1]})


def _orthogonal(rows: int, columns: int, rng: np.random.Generator) -> Array:
    """A uniformly random matrix with orthonormal rows or columns (Saxe et al., 2014)."""
    q, r = np.linalg.qr(rng.standard_normal((max(rows, columns), min(rows, columns))))
    q *= np.sign(r.diagonal())
    return q if rows >= columns else q.T


@dataclass(frozen=True, kw_only=True)
class Origin:
    """Where an agent was trained, and what was done to that env's observations."""

    env: str | None = None
    """None if the env had no name."""
    env_options: dict[str, Any] = field(default_factory=dict)
    wrappers: tuple[str, ...] = ()
    """Their names, as a run's settings record them."""
    frames: int = 1
    preprocessing: dict[str, Any] = field(default_factory=dict)
    """For Atari: the emulator's options that make an observation."""


class Snapshot(NamedTuple):
    """A copy of all that training changes in an agent."""

    parameters: Array
    moments: list[Moments | None]
    """For each part of the encoder."""


@dataclass(frozen=True, kw_only=True)
class Agent:
    """What training changes, a policy file stores, and `Policy` offers to users."""

    encoder: Encoder
    network: Network
    distribution: Distribution
    origin: Origin = field(default_factory=Origin)
    make_network: MakeNetwork | None = None
    """What built the trunk, if that is the user's own."""

    def snapshot(self) -> Snapshot:
        moments = [part.moments for part in self.encoder.parts]
        return Snapshot(self.network.parameters.copy(), moments)

    @cached_property
    def feature_dtype(self) -> np.dtype[Any]:
        """Of what a learner reads for one step."""
        size = self.network.architecture.memory_size
        return dtype_with_memory(self.encoder.dtype, size) if size else self.encoder.dtype

    def features(self, observations: Array, memory: Array | None) -> Array:
        """The encoded observations, and for a recurrent policy, the memory that meets them."""
        encoded = self.encoder.encode(observations)
        return encoded if memory is None else with_memory(encoded, memory, self.feature_dtype)

    def initial_memory(self, count: int) -> Array:
        return np.zeros((count, self.network.architecture.memory_size), np.float32)

    def outputs(self, observations: Array, masks: Array, memory: Array) -> tuple[Array, Array]:
        """The distribution's parameters for a batch from `Layout.pack`, with the masks applied,
        and the next memory."""
        outputs, memory = self.network.actor_outputs(self.encoder.encode(observations), memory)
        return masked(outputs, masks), memory

    def act(
        self, observations: Array, masks: Array, memory: Array, rng: np.random.Generator | None
    ) -> tuple[Array, Array]:
        """Actions for the env, the likeliest if there is no `rng`, and the next memory."""
        outputs, memory = self.outputs(observations, masks, memory)
        if rng is None:
            actions = self.distribution.mode(outputs)
        else:
            noise = self.distribution.noise(rng, len(outputs))
            actions = self.distribution.sample(outputs, self.network.raw_log_std, noise)
        return self.distribution.to_env(actions), memory


def architecture_for(
    encoder: Encoder,
    trunk: Trunk | None,
    distribution: Distribution,
    hidden: tuple[int, ...],
    critic: bool,
    lstm: int = 0,
) -> Architecture:
    return Architecture(
        features=encoder.size if trunk is None else trunk.size,
        hidden=hidden,
        outputs=distribution.size,
        log_stds=distribution.log_stds,
        critic=critic,
        lstm=lstm,
    )
