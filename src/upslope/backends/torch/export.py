"""Exports an agent as an ONNX model. See docs/policies.md.

The model has an input for each *leaf* of the observation, and an output for each of the action.
A leaf is a plain space: the whole space, or one within a Dict or a Tuple.
"""

import logging
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np
import onnx
import torch
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper
from torch import Tensor

from upslope.arrays import Array
from upslope.backends.torch.traceable_policy import TraceablePolicy
from upslope.errors import InputError, describe
from upslope.policy.action_layout import ActionLayout
from upslope.policy.episode_state import StateLayout
from upslope.policy.masks import Choices
from upslope.policy.model import Agent
from upslope.policy.observation_layout import Path

OPSET = 18

# The names of the model's inputs and outputs
OBSERVATION = "observation"
MASK = "mask"
STATE = "state"
ACTION = "action"
NEXT_STATE = "next_state"

_LEGAL = "legal"
"""The mask as the traced policy reads it: the `MASK` input, or all true where that is absent."""

_EXAMPLE_BATCH = 2
"""The size of the batch that is traced. Given a batch of 1, the exporter would fix that size."""


def onnx_model(agent: Agent, masked: bool) -> onnx.ModelProto:
    """Return the model that takes a batch of observations to the agent's likeliest actions.

    `masked` adds an optional input for a mask, if some actions are discrete. A recurrent policy
    also takes a state, and gives the next.
    """
    policy = TraceablePolicy(agent).eval()
    input_names = [_name(OBSERVATION, path) for path in agent.encoder.layout.leaves]
    output_names = [_name(ACTION, path) for path in ActionLayout(agent.distribution.space).leaves]
    if policy.state_layout is not None:
        input_names.append(STATE)
        output_names.append(NEXT_STATE)
    for name, count in Counter(input_names + output_names).items():
        if count > 1:
            raise InputError(f"Two parts of a space would both be {name}. Rename a key with a dot.")

    examples = _example_inputs(agent, policy.state_layout)
    choice_count = Choices(agent.distribution.space).size
    all_legal = None
    if masked and choice_count:
        all_legal = torch.ones(1, choice_count, dtype=torch.bool)
    model = _trace(policy, examples, all_legal, input_names, output_names)

    graph = model.graph
    # Name the first axis "batch" throughout. The shapes of the intermediate values are dropped,
    # because they use the exporter's own names for that axis.
    del graph.value_info[:]
    inputs_without_mask = graph.input[: len(input_names)]
    for value in *inputs_without_mask, *graph.output:
        value.type.tensor_type.shape.dim[0].dim_param = "batch"
    if all_legal is not None:
        _let_mask_be_absent(graph, all_legal.numpy())
    for part in graph, *graph.node:
        del part.metadata_props[:]  # These hold stack traces, which show this computer's paths.
    return model


def _name(role: str, path: Path) -> str:
    """Name the input or output for the leaf at this path, as in "observation.camera.0"."""
    return ".".join(str(word) for word in (role, *path))


def _example_inputs(agent: Agent, state_layout: StateLayout | None) -> list[Tensor]:
    """Return a batch of zeros for each leaf of the observation, and last for any state."""
    examples = []
    for leaf in agent.encoder.layout.leaves.values():
        shape = leaf.shape or ()
        if state_layout is not None and state_layout.has_frames:
            shape = shape[1:]  # The input is one frame. The earlier ones are in the state.
        examples.append(_example_batch(shape, leaf.dtype))
    if state_layout is not None:
        examples.append(_example_batch((state_layout.size,), state_layout.dtype))
    return examples


def _example_batch(shape: tuple[int, ...], dtype: DTypeLike | None) -> Tensor:
    """Return a batch of zeros, each of this shape and NumPy type."""
    return torch.from_numpy(np.zeros((_EXAMPLE_BATCH, *shape), dtype))


def _trace(
    policy: TraceablePolicy,
    examples: list[Tensor],
    mask: Tensor | None,
    input_names: list[str],
    output_names: list[str],
) -> onnx.ModelProto:
    """Run torch's exporter on these examples, whose batch may have any size in the model.

    Any mask becomes one more input, after the others. Raises `InputError` if the exporter fails.
    """
    if mask is not None:
        input_names = [*input_names, _LEGAL]
    free_axes = {0: torch.export.Dim("batch")}
    try:
        with _quietly():
            program = torch.onnx.export(
                policy,
                (examples, mask),
                input_names=input_names,
                output_names=output_names,
                dynamic_shapes=([free_axes] * len(examples), None),  # None is for the mask.
                opset_version=OPSET,
                dynamo=True,
                verbose=False,
            )
    except torch.onnx.OnnxExporterError as error:
        cause = describe(error.__cause__ or error).strip()
        first_line, _, _ = cause.partition("\n")
        raise InputError(
            "The network cannot be exported. Its forward should use only tensor operations, and "
            f"not branch on their values or on the batch size. PyTorch says: {first_line:.300}"
        ) from error
    assert program is not None
    model: onnx.ModelProto = program.model_proto
    return model


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence logs and warnings within.

    The exporter warns of its own deprecations, and of packages that a policy does not need.
    """
    disabled_level = logging.root.manager.disable
    logging.disable(logging.CRITICAL)
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(disabled_level)


def _let_mask_be_absent(graph: onnx.GraphProto, all_legal: Array) -> None:
    """Replace the graph's last input, `_LEGAL`, with an optional one. The graph then starts with

        legal = mask if mask is given else all_legal

    The mask broadcasts, so one row serves a batch.
    """
    shape: list[str | int] = ["batch_or_1", all_legal.size]
    mask_type = helper.make_tensor_type_proto(onnx.TensorProto.BOOL, shape)
    optional_input = helper.make_value_info(MASK, helper.make_optional_type_proto(mask_type))
    graph.input[-1].CopyFrom(optional_input)

    given = helper.make_node("OptionalGetElement", [MASK], ["given"])
    absent = helper.make_node("Constant", [], ["absent"], value=numpy_helper.from_array(all_legal))
    branches: dict[str, Any] = {
        "then_branch": _branch(given, mask_type),
        "else_branch": _branch(absent, mask_type),
    }
    graph.node.insert(0, helper.make_node("OptionalHasElement", [MASK], ["has_mask"]))
    graph.node.insert(1, helper.make_node("If", ["has_mask"], [_LEGAL], **branches))


def _branch(node: onnx.NodeProto, output_type: onnx.TypeProto) -> onnx.GraphProto:
    """Return a branch for an `If` node: a graph of this one node, named after its output."""
    name = node.output[0]
    return helper.make_graph([node], name, [], [helper.make_value_info(name, output_type)])


def signature(model: onnx.ModelProto) -> dict[str, dict[str, str]]:
    """Return the type and the shape of each of a model's "inputs" and "outputs", by name."""
    return {
        "inputs": _types_by_name(model.graph.input),
        "outputs": _types_by_name(model.graph.output),
    }


def _types_by_name(values: Iterable[onnx.ValueInfoProto]) -> dict[str, str]:
    return {value.name: _describe_type(value.type) for value in values}


def _describe_type(value_type: onnx.TypeProto) -> str:
    """Write a type as text, such as "float32[batch, 4]" or "bool[batch_or_1, 2], optional"."""
    if value_type.HasField("optional_type"):
        return _describe_type(value_type.optional_type.elem_type) + ", optional"
    tensor = value_type.tensor_type
    shape = ", ".join(axis.dim_param or str(axis.dim_value) for axis in tensor.shape.dim)
    return f"{helper.tensor_dtype_to_np_dtype(tensor.elem_type)}[{shape}]"
