"""The ONNX model of an agent. See docs/export.md."""

import logging
import math
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from copy import deepcopy
from typing import Any, cast

import numpy as np
import onnx
import torch
from onnx import helper, numpy_helper
from torch import Tensor, nn

from upslope.arrays import Array
from upslope.backends.torch.learner import mlp
from upslope.backends.torch.trunks import TorchTrunk
from upslope.errors import InputError, describe
from upslope.policy.distributions import Categorical, Circular, Gaussian, Squashed
from upslope.policy.masks import MASKED, mask_leaf
from upslope.policy.model import Agent
from upslope.policy.observation_encoder import FEATURE_LIMIT, OneHot, Part, Pixels, scale_of

OPSET = 18
OBSERVATION, MASK, ACTION = "observation", "mask", "action"
_LEGAL = "legal"


def onnx_model(agent: Agent, masked: bool) -> onnx.ModelProto:
    """`masked` adds an optional input, if the actions are discrete."""
    leaves = agent.encoder.layout.leaves
    names = [".".join(map(str, (OBSERVATION, *path))) for path in leaves]
    # A batch of one would be taken for a fixed size.
    examples = [
        torch.from_numpy(np.zeros((2, *(leaf.shape or ())), leaf.dtype)) for leaf in leaves.values()
    ]
    mask = None
    if masked and isinstance(agent.distribution, Categorical):
        mask = torch.ones(1, agent.distribution.size, dtype=torch.bool)
    batch = torch.export.Dim("batch")
    try:
        with _quietly():
            program = torch.onnx.export(
                TraceablePolicy(agent).eval(),
                (examples, mask),
                input_names=names + [_LEGAL] * (mask is not None),
                output_names=[ACTION],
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


class TraceablePolicy(nn.Module):
    """`Policy.act` as one torch module. It takes each leaf of the observations, and a mask."""

    def __init__(self, agent: Agent) -> None:
        super().__init__()
        self._agent = agent
        self.trunk = deepcopy(cast(TorchTrunk | None, agent.network.trunk))
        for parameter in self.parameters():  # Each is a view of the one flat vector.
            parameter.data = parameter.data.clone(memory_format=torch.contiguous_format)

    def forward(self, leaves: list[Tensor], mask: Tensor | None) -> Tensor:
        encoder, distribution = self._agent.encoder, self._agent.distribution
        pairs = list(zip(encoder.parts, leaves, strict=True))
        images = [_scaled(part, leaf) for part, leaf in pairs if isinstance(part, Pixels)]
        vectors = [_vector(part, _rows(leaf)) for part, leaf in pairs if part.size]
        vector = torch.cat(vectors, dim=1) if vectors else _rows(images[0])[:, :0]
        layers = self._agent.network.actor
        actor = [(torch.tensor(layer[:-1]), torch.tensor(layer[-1])) for layer in layers]
        outputs = mlp(actor, vector if self.trunk is None else self.trunk(vector, *images))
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
    starts = np.ravel(getattr(distribution.space, "start", 0)).astype(np.int64)
    return logits[:, torch.tensor(grid)].argmax(dim=-1) + torch.tensor(starts)


def _within_bounds(distribution: Gaussian | Circular, outputs: Tensor) -> Tensor:
    units, bounds, space = outputs.double(), distribution.bounds, distribution.space
    if isinstance(distribution, Squashed):
        units = units.tanh()
    elif isinstance(distribution, Circular):
        units = torch.atan2(outputs[:, 1::2], outputs[:, 0::2]).double() / _exact(math.pi)
    actions = _exact(bounds.centre) + _exact(bounds.radius) * units
    return actions.maximum(_exact(space.low)).minimum(_exact(space.high))


def _rows(leaf: Tensor) -> Tensor:
    return leaf.unsqueeze(1).flatten(1)


def _exact(numbers: object) -> Tensor:
    return torch.tensor(np.array(numbers, np.float64).ravel())
