"""The ONNX model of an agent. See docs/export.md."""

import logging
import math
import warnings
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, cast

import numpy as np
import onnx
import torch
from gymnasium.spaces import Box
from onnx import helper, numpy_helper
from torch import Tensor, nn

from upslope.arrays import Array
from upslope.backends.torch import lstm
from upslope.backends.torch.learner import mlp
from upslope.backends.torch.trunks import TorchTrunk
from upslope.errors import InputError, describe
from upslope.policy.action_layout import ActionLayout
from upslope.policy.distributions import (
    Categorical,
    Circular,
    Gaussian,
    Joint,
    Squashed,
    holds_integers,
    integer_bounds,
    parts_of,
)
from upslope.policy.episode_state import StateLayout
from upslope.policy.masks import MASKED, Choices, mask_leaves
from upslope.policy.model import Agent
from upslope.policy.observation_encoder import FEATURE_LIMIT, OneHot, Part, Pixels, scale_of
from upslope.policy.observation_layout import Leaf, Path

OPSET = 18
OBSERVATION, MASK, ACTION = "observation", "mask", "action"
STATE, NEXT_STATE = "state", "next_state"
_LEGAL = "legal"


def onnx_model(agent: Agent, masked: bool) -> onnx.ModelProto:
    """`masked` adds an optional input, if some actions are discrete."""
    policy, leaves = TraceablePolicy(agent).eval(), agent.encoder.layout.leaves
    names = [_name(OBSERVATION, path) for path in leaves]
    outputs = [_name(ACTION, path) for path in ActionLayout(agent.distribution.space).leaves]
    kinds: list[tuple[Any, Any]] = [(leaf.shape or (), leaf.dtype) for leaf in leaves.values()]
    if (states := policy.states) is not None:
        kinds = [(shape[1:] if states.stacks else shape, dtype) for shape, dtype in kinds]
        kinds.append(((states.size,), states.dtype))
        names.append(STATE)
        outputs.append(NEXT_STATE)
    for name, count in Counter(names + outputs).items():
        if count > 1:
            raise InputError(f"Two parts of a space would both be {name}. Rename a key with a dot.")
    # A batch of one would be taken for a fixed size.
    examples = [torch.from_numpy(np.zeros((2, *shape), dtype)) for shape, dtype in kinds]
    choices = Choices(agent.distribution.space).size
    mask = torch.ones(1, choices, dtype=torch.bool) if masked and choices else None
    batch = torch.export.Dim("batch")
    try:
        with _quietly():
            program = torch.onnx.export(
                policy,
                (examples, mask),
                input_names=names + [_LEGAL] * (mask is not None),
                output_names=outputs,
                dynamic_shapes=([{0: batch}] * len(examples), None),
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = describe(error.__cause__ or error).strip().partition("\n")[0]
        raise InputError(
            "The network cannot be exported. Its forward should use only tensor operations, and "
            f"not branch on their values or on the batch size. PyTorch says: {cause:.300}"
        ) from error
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    del model.graph.value_info[:]  # It has the exporter's own names for the batch's size.
    for value in *model.graph.input[: len(names)], *model.graph.output:
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    if mask is not None:
        _let_mask_be_absent(model.graph, mask.numpy())
    for part in model.graph, *model.graph.node:
        del part.metadata_props[:]  # Stack traces, with this computer's paths.
    return model


def signature(model: onnx.ModelProto) -> dict[str, dict[str, str]]:
    """The type and the shape of each input and output, by name."""

    def described(value: onnx.ValueInfoProto) -> str:
        optional = value.type.HasField("optional_type")
        tensor = (value.type.optional_type.elem_type if optional else value.type).tensor_type
        shape = ", ".join(size.dim_param or str(size.dim_value) for size in tensor.shape.dim)
        kind = helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        return f"{kind}[{shape}]{', optional' if optional else ''}"

    ends = {"inputs": model.graph.input, "outputs": model.graph.output}
    return {role: {value.name: described(value) for value in ends[role]} for role in ends}


def _let_mask_be_absent(graph: onnx.GraphProto, all_legal: Array) -> None:
    """Replace the last input with an optional one. It broadcasts, so one row serves a batch."""
    kind = helper.make_tensor_type_proto(onnx.TensorProto.BOOL, ["batch_or_1", all_legal.size])
    graph.input[-1].CopyFrom(helper.make_value_info(MASK, helper.make_optional_type_proto(kind)))

    def branch(name: str, operator: str, *inputs: str, **attributes: Any) -> onnx.GraphProto:
        node = helper.make_node(operator, inputs, [name], **attributes)
        return helper.make_graph([node], name, [], [helper.make_value_info(name, kind)])

    branches: dict[str, Any] = {
        "then_branch": branch("given", "OptionalGetElement", MASK),
        "else_branch": branch("absent", "Constant", value=numpy_helper.from_array(all_legal)),
    }
    graph.node.insert(0, helper.make_node("OptionalHasElement", [MASK], ["has_mask"]))
    graph.node.insert(1, helper.make_node("If", ["has_mask"], [_LEGAL], **branches))


@contextmanager
def _quietly() -> Iterator[None]:
    """The exporter warns of its own deprecations, and of packages that a policy does not need."""
    level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(level)


def _name(role: str, path: Path) -> str:
    return ".".join(map(str, (role, *path)))


class TraceablePolicy(nn.Module):
    """`Policy.act` as one torch module, or for a recurrent policy, `Policy.step`. It takes each
    leaf of the observations and any state, and a mask. It returns each leaf of the actions, and any
    next state."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self._agent = agent
        self.states = StateLayout(agent) if agent.network.lstm else None
        self.trunk = deepcopy(cast(TorchTrunk | None, agent.network.trunk))
        for parameter in self.parameters():  # Each is a view of the one flat vector.
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)

    def forward(self, inputs: list[Tensor], mask: Tensor | None) -> list[Tensor]:
        if self.states is None:
            return self._actions(self._features(inputs), inputs, mask)
        *leaves, state = inputs
        if self.states.stacks:
            leaves = self.states.stacked(state, [leaf.double() for leaf in leaves], torch)
        features, memory = self._features(leaves), state[:, : self.states.memory_size].float()
        hidden, cell = lstm.step(
            list(map(torch.tensor, self._agent.network.lstm)), features, memory
        )
        memory = torch.cat([hidden, cell], dim=1).to(state.dtype)
        actions = self._actions(torch.cat([features, hidden], dim=1), leaves, mask)
        return [*actions, self.states.following(state, memory, leaves, torch)]

    def _features(self, leaves: list[Tensor]) -> Tensor:
        pairs = list(zip(self._agent.encoder.parts, leaves, strict=True))
        images = [_scaled(part, leaf) for part, leaf in pairs if isinstance(part, Pixels)]
        vectors = [_vector(part, _rows(leaf)) for part, leaf in pairs if part.size]
        vector = torch.cat(vectors, dim=1) if vectors else _rows(images[0])[:, :0]
        return vector if self.trunk is None else self.trunk(vector, *images)

    def _actions(self, units: Tensor, leaves: list[Tensor], mask: Tensor | None) -> list[Tensor]:
        distribution, layers = self._agent.distribution, self._agent.network.actor
        actor = [(torch.tensor(layer[:-1]), torch.tensor(layer[-1])) for layer in layers]
        outputs, parts = mlp(actor, units), []
        discrete, continuous = parts_of(distribution)
        if discrete is not None:
            logits = outputs[:, : discrete.size]
            for legal in filter(torch.is_tensor, (mask, self._carried_mask(leaves))):
                logits = torch.where(legal, logits, MASKED)
            parts.append(_choices(discrete, logits))
        if continuous is not None:
            parts.append(_within_bounds(continuous, outputs[:, -continuous.size :]))
        if isinstance(distribution, Joint):
            return [_as_leaf(leaf, values) for leaf, values in distribution.by_leaf(parts)]
        return [_as_leaf(distribution.space, parts[0])]

    def _carried_mask(self, leaves: list[Tensor]) -> Tensor | None:
        agent, frames = self._agent, self._agent.origin.frames
        indices = mask_leaves(agent.encoder.layout, Choices(agent.distribution.space), frames)
        newest = [leaves[index][:, -1] if frames > 1 else leaves[index] for index in indices]
        return torch.cat([_rows(part).bool() for part in newest], dim=1) if newest else None


def _scaled(part: Pixels, images: Tensor) -> Tensor:
    centre, scale = map(torch.tensor, part.scaling)
    return (images.float() - centre) * scale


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
    return logits[:, torch.tensor(grid)].argmax(dim=-1)


def _within_bounds(distribution: Gaussian | Circular, outputs: Tensor) -> Tensor:
    units, bounds, space = outputs.double(), distribution.bounds, distribution.space
    if isinstance(distribution, Squashed):
        units = units.tanh()
    elif isinstance(distribution, Circular):
        units = torch.atan2(outputs[:, 1::2], outputs[:, 0::2]).double() / _exact(math.pi)
    actions = _exact(bounds.centre) + _exact(bounds.radius) * units
    return actions.maximum(_exact(space.low)).minimum(_exact(space.high))


def _as_leaf(leaf: Leaf, values: Tensor) -> Tensor:
    """`[batch, size]` of choices or of numbers, as the env takes them."""
    if not isinstance(leaf, Box):
        values = values + torch.tensor(np.ravel(getattr(leaf, "start", 0)).astype(np.int64))
    elif holds_integers(leaf):
        low, high = map(_exact, integer_bounds(leaf))
        values = values.round().maximum(low).minimum(high)
    like = torch.from_numpy(np.zeros(1, leaf.dtype))
    return values.reshape(-1, *(leaf.shape or ())).to(like.dtype)


def _rows(leaf: Tensor) -> Tensor:
    return leaf.unsqueeze(1).flatten(1)


def _exact(numbers: object) -> Tensor:
    return torch.tensor(np.array(numbers, np.float64).ravel())
