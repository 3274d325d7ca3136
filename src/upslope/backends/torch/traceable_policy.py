"""A whole policy as one torch module, which the ONNX exporter can trace.

It repeats in tensor operations what `Policy` does in NumPy: encoding the observation, running the
actor, applying the masks, and turning the likeliest action into the env's. A *leaf* is a plain
space: the whole space, or one within a Dict or a Tuple. The *trunk* is the module in front of the
actor: convolutions, or a user's network.
"""

import math
from copy import deepcopy
from typing import cast

import numpy as np
import torch
from gymnasium.spaces import Box
from numpy.typing import ArrayLike
from torch import Tensor, nn

from upslope.backends.torch import lstm
from upslope.backends.torch.learner import Layer, actor_outputs
from upslope.backends.torch.trunks import TorchTrunk
from upslope.policy.action_bounds import first_choices, holds_integers, integer_bounds
from upslope.policy.distributions import (
    Categorical,
    Circular,
    Continuous,
    Joint,
    Squashed,
    parts_of,
)
from upslope.policy.episode_state import StateLayout
from upslope.policy.masks import MASKED, Choices, mask_leaves
from upslope.policy.model import Agent
from upslope.policy.observation_encoder import FEATURE_LIMIT, OneHot, Part, Pixels, scale_of
from upslope.policy.observation_layout import Leaf


class TraceablePolicy(nn.Module):
    """`Policy.act` as one torch module, or for a recurrent policy, `Policy.step`."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self._agent = agent
        self.state_layout = StateLayout(agent) if agent.network.lstm else None
        """None unless the policy is recurrent."""
        self.trunk = deepcopy(cast(TorchTrunk | None, agent.network.trunk))
        # The trained parameters are views of one flat vector. Give each a tensor of its own.
        for parameter in self.parameters():
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)

    def forward(self, inputs: list[Tensor], mask: Tensor | None) -> list[Tensor]:
        """Return the likeliest legal actions, as one batch for each leaf of the action space.

        `inputs` has one batch for each leaf of the observation space. For a recurrent policy, the
        state is one more item at the end of `inputs`, and the next state one more in the result.
        """
        layout = self.state_layout
        if layout is None:
            return self._actions(self._features(inputs), inputs, mask)

        *leaves, state = inputs
        if layout.has_frames:
            leaves = layout.stacked(state, [leaf.double() for leaf in leaves], torch)
        features = self._features(leaves)
        memory = state[:, : layout.memory_size].float()
        lstm_parameters = [torch.tensor(array) for array in self._agent.network.lstm]
        hidden, cell = lstm.step(lstm_parameters, features, memory)
        next_memory = torch.cat([hidden, cell], dim=1).to(state.dtype)
        actions = self._actions(torch.cat([features, hidden], dim=1), leaves, mask)
        return [*actions, layout.next_states(state, next_memory, leaves, torch)]

    def _features(self, leaves: list[Tensor]) -> Tensor:
        """Encode the observation's leaves, and run any trunk on them. Return `[batch, feature]`."""
        images = []
        vectors = []
        for part, leaf in zip(self._agent.encoder.parts, leaves, strict=True):
            if isinstance(part, Pixels):
                images.append(_encode_image(part, leaf))
            else:
                vectors.append(_encode_numbers(part, _flatten(leaf)))
        # With only images, the vector is `[batch, 0]`.
        vector = torch.cat(vectors, dim=1) if vectors else _flatten(images[0])[:, :0]
        if self.trunk is None:
            return vector
        features: Tensor = self.trunk(vector, *images)
        return features

    def _actions(self, inputs: Tensor, leaves: list[Tensor], mask: Tensor | None) -> list[Tensor]:
        """Run the actor on its inputs, and return each leaf of the likeliest legal action.

        `leaves` are the leaves of the observation. If they hold a mask, it applies as well as
        `mask`.
        """
        actor = []
        for layer in self._agent.network.actor:
            actor.append(Layer(weights=torch.tensor(layer[:-1]), bias=torch.tensor(layer[-1])))
        outputs = actor_outputs(actor, inputs)

        distribution = self._agent.distribution
        discrete, continuous = parts_of(distribution)
        part_actions = []
        if discrete is not None:
            logits = outputs[:, : discrete.size]
            for legal in mask, self._mask_in(leaves):
                if legal is not None:
                    logits = torch.where(legal, logits, MASKED)
            part_actions.append(_likeliest_choices(discrete, logits))
        if continuous is not None:
            part_actions.append(_likeliest_numbers(continuous, outputs[:, -continuous.size :]))

        if not isinstance(distribution, Joint):
            return [_to_env(distribution.space, part_actions[0])]
        actions = []
        for leaf, values in distribution.by_leaf(part_actions):
            actions.append(_to_env(leaf, values))
        return actions

    def _mask_in(self, leaves: list[Tensor]) -> Tensor | None:
        """Return the mask that the observation's leaves hold, or None if they hold none."""
        agent = self._agent
        frames = agent.origin.frames
        pieces = []
        for index in mask_leaves(agent.encoder.layout, Choices(agent.distribution.space), frames):
            piece = leaves[index]
            if frames > 1:
                piece = piece[:, -1]  # The newest frame's mask is the one that applies.
            pieces.append(_flatten(piece).bool())
        if not pieces:
            return None
        return torch.cat(pieces, dim=1)


def _encode_image(part: Pixels, images: Tensor) -> Tensor:
    """Standardize the pixels of a batch of images."""
    centre, scale = part.scaling
    return (images.float() - torch.tensor(centre)) * torch.tensor(scale)


def _encode_numbers(part: Part, numbers: Tensor) -> Tensor:
    """Turn one leaf's `[batch, number]` into its float32 features, as the part's `encode` does."""
    if isinstance(part, OneHot):
        # Feature i is 1 where the column `columns[i]` of the input equals `values[i]`. For
        # `MultiDiscrete([2, 3])`, the columns are [0, 0, 1, 1, 1] and the values [0, 1, 0, 1, 2].
        columns = np.repeat(np.arange(len(part.counts)), part.counts)
        values = np.arange(part.size) - part.offsets[columns] + part.starts[columns]
        return (numbers.long()[:, torch.tensor(columns)] == torch.tensor(values)).float()
    if part.moments is None:
        return numbers.float()
    centred = numbers.double() - _float64_vector(part.moments.mean)
    standardized = centred * _float64_vector(scale_of(part.moments))
    return standardized.float().clamp(-FEATURE_LIMIT, FEATURE_LIMIT)


def _likeliest_choices(distribution: Categorical, logits: Tensor) -> Tensor:
    """Return the choice with the largest logit in each group, as `[batch, group]`.

    A group is one independent choice: `MultiDiscrete([2, 3])` has two. All groups are brought to
    one size by repeating the last logit of the smaller ones. Those copies are never chosen, because
    `argmax` returns the first of equal values.
    """
    counts = distribution.choices.counts[:, None]
    group_starts = distribution.choices.edges[:-1, None]
    indices = group_starts + np.minimum(np.arange(counts.max()), counts - 1)  # [group, choice]
    return logits[:, torch.tensor(indices)].argmax(dim=-1)


def _likeliest_numbers(distribution: Continuous, outputs: Tensor) -> Tensor:
    """Return the distribution's mode, within the space's bounds, as float64 `[batch, axis]`."""
    # The mode is first found on the scale on which the bounds are ±1, and is then rescaled.
    if isinstance(distribution, Circular):
        angles = torch.atan2(outputs[:, 1::2], outputs[:, 0::2])
        mode = angles.double() / _float64_vector(math.pi)
    elif isinstance(distribution, Squashed):
        mode = outputs.double().tanh()
    else:
        mode = outputs.double()
    bounds = distribution.bounds
    actions = _float64_vector(bounds.centre) + _float64_vector(bounds.radius) * mode
    return _clip(actions, distribution.space.low, distribution.space.high)


def _to_env(leaf: Leaf, values: Tensor) -> Tensor:
    """Turn `[batch, size]` into a batch of actions that has this leaf's shape and type.

    Discrete choices are shifted to count from the leaf's `start`, and the numbers for a Box of
    integers are rounded.
    """
    if not isinstance(leaf, Box):
        values = values + torch.tensor(first_choices(leaf).astype(np.int64))
    elif holds_integers(leaf):
        low, high = integer_bounds(leaf)
        values = _clip(values.round(), low, high)
    torch_dtype = torch.from_numpy(np.zeros(1, leaf.dtype)).dtype
    return values.reshape(-1, *(leaf.shape or ())).to(torch_dtype)


def _clip(numbers: Tensor, low: ArrayLike, high: ArrayLike) -> Tensor:
    """Limit `[batch, axis]` to each axis's own bounds."""
    return numbers.maximum(_float64_vector(low)).minimum(_float64_vector(high))


def _flatten(batch: Tensor) -> Tensor:
    """Reshape `[batch, ...]`, or even `[batch]`, into `[batch, number]`."""
    return batch.unsqueeze(1).flatten(1)


def _float64_vector(numbers: ArrayLike) -> Tensor:
    """Return these numbers as a flat float64 constant of the model, so that none loses digits."""
    return torch.tensor(np.array(numbers, np.float64).ravel())
