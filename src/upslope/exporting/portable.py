"""`Policy.act` as one torch module, which can be traced. Training encodes and decodes in NumPy."""

import math
from copy import deepcopy

import numpy as np
import torch
from torch import Tensor, nn

from upslope.policy.agent import Agent
from upslope.policy.distributions import Categorical, Circular, Gaussian, Squashed
from upslope.policy.encoder import FEATURE_LIMIT, OneHot, Part, Pixels, scale_of
from upslope.policy.masks import MASKED, mask_leaf


class Portable(nn.Module):
    """It takes each leaf of the observations, `[batch, ...]`, and perhaps a mask."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self._agent = agent
        self.trunk, self.actor = deepcopy((agent.network.trunk, agent.network.actor))
        for parameter in self.parameters():  # Each is a view of the one flat vector.
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)

    def forward(self, leaves: list[Tensor], mask: Tensor | None) -> Tensor:
        encoder, distribution = self._agent.encoder, self._agent.distribution
        pairs = list(zip(encoder.parts, leaves, strict=True))
        images = [part.scaled(leaf.float()) for part, leaf in pairs if isinstance(part, Pixels)]
        vectors = [_vector(part, _rows(leaf)) for part, leaf in pairs if part.size]
        vector = torch.cat(vectors, dim=1) if vectors else _rows(images[0])[:, :0]
        outputs = self.actor(vector if self.trunk is None else self.trunk(vector, *images))
        if isinstance(distribution, Categorical):
            for legal in filter(torch.is_tensor, (mask, self._carried_mask(leaves))):
                outputs = torch.where(legal, outputs, MASKED)
            actions = _choices(distribution, outputs)
        else:
            actions = _within_bounds(distribution, outputs)
        like = torch.from_numpy(np.zeros(1, distribution.space.dtype))
        return actions.reshape(-1, *(distribution.space.shape or ())).to(like.dtype)

    def _carried_mask(self, leaves: list[Tensor]) -> Tensor | None:
        agent, frames = self._agent, self._agent.origin.frames
        leaf = mask_leaf(agent.encoder.layout, agent.distribution.size, frames)
        if leaf is None:
            return None
        return _rows(leaves[leaf][:, -1] if frames > 1 else leaves[leaf]).bool()


def _vector(part: Part, rows: Tensor) -> Tensor:
    if isinstance(part, OneHot):
        owners = np.repeat(np.arange(len(part.counts)), part.counts)
        values = np.arange(part.size) - part.offsets[owners] + part.starts[owners]
        return (rows.long()[:, torch.tensor(owners)] == torch.tensor(values)).float()
    if part.moments is None:
        return rows.float()
    scores = (rows.double() - _exact(part.moments.mean)) * _exact(scale_of(part.moments))
    return scores.float().clamp(-FEATURE_LIMIT, FEATURE_LIMIT)


def _choices(distribution: Categorical, logits: Tensor) -> Tensor:
    """A smaller group is filled up with copies of its last choice, which lose the tie."""
    counts, edges = distribution.choices.counts, distribution.choices.edges
    grid = edges[:-1, None] + np.minimum(np.arange(counts.max()), counts[:, None] - 1)
    starts = np.ravel(getattr(distribution.space, "start", 0)).astype(np.int64)
    return logits[:, torch.tensor(grid)].argmax(dim=-1) + torch.tensor(starts)


def _within_bounds(distribution: Gaussian | Circular, outputs: Tensor) -> Tensor:
    units, bounds, space = (
        distribution.mode(outputs).double(),
        distribution.bounds,
        distribution.space,
    )
    if isinstance(distribution, Squashed):
        units = units.tanh()
    elif isinstance(distribution, Circular):
        units = units / _exact(math.pi)
    actions = _exact(bounds.centre) + _exact(bounds.radius) * units
    return actions.maximum(_exact(space.low)).minimum(_exact(space.high))


def _rows(leaf: Tensor) -> Tensor:
    return leaf.unsqueeze(1).flatten(1)


def _exact(numbers: object) -> Tensor:
    return torch.tensor(np.array(numbers, np.float64).ravel())
