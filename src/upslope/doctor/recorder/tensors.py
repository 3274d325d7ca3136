"""Turns torch calls into the nodes of a graph, with their values and, later, their gradients.

Hidden activations would fill any trace, and tell little. A layer counts as hidden from the first
time that another layer reads from it, and only what follows the last layers keeps its values. So
does a layer as narrow as a continuous action: it may be an actor's last, which a critic reads.
"""

from __future__ import annotations

import weakref
import zlib
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.hooks import unserializable_hook

from . import parameters
from .events import Arguments, LayerCall, NetworkInput, OpEvent, Recurrence, Span
from .recording import Recording, as_array, fingerprints, packed

MAX_OUTPUT = 2**17
MAX_OTHER = 2**13
NARROW_INPUT = 256
WIDE_INPUT_BYTES = 24 * 2**20
_WEIGHT_EVENTS = 3000
"""A sample of a layer's weights is kept at most once in this many events."""

_LAYERS = {"linear", "conv1d", "conv2d", "conv3d", "embedding"}
_RECURRENT = {
    *("lstm", "gru", "rnn_tanh", "rnn_relu"),
    *("lstm_cell", "gru_cell", "rnn_tanh_cell", "rnn_relu_cell"),
}
_MAX_MEMORIES = 256
_PRODUCTS = {"matmul", "mm", "mv", "addmm"}
_MOVES = {
    *("getitem", "gather", "index_select", "take", "take_along_dim", "masked_select", "select"),
    *("cat", "concat", "concatenate", "stack", "vstack", "hstack", "narrow", "flip", "repeat"),
    *("t", "T", "transpose", "swapaxes", "permute", "unbind", "split", "chunk", "diag", "diagonal"),
}
_CHOICES = {"sample", "multinomial", "bernoulli", "normal", "softmax", "log_softmax"}
_PADDINGS = {"pad_sequence", "pack_padded_sequence", "pad_packed_sequence"}
_EXITS = {"item", "numpy", "tolist", "float", "int", "index", "array"}
_SYNONYMS = {
    **dict.fromkeys(["radd", "iadd"], "add"),
    **dict.fromkeys(["isub", "subtract"], "sub"),
    **dict.fromkeys(["rmul", "imul", "multiply"], "mul"),
    **dict.fromkeys(["truediv", "itruediv", "idiv", "divide", "true_divide"], "div"),
    **{"clip": "clamp", "minimum": "min", "maximum": "max", "negative": "neg"},
}
_NONE: frozenset[Any] = frozenset()


class Call(NamedTuple):
    name: str
    function: Any
    args: Any
    kwargs: dict[str, Any]
    site: tuple[str, int] | None
    made: tuple[str, int] | None
    """Where the torch module that made this call was built."""


class Tag(NamedTuple):
    tensor: Any
    node: int
    layers: frozenset[Any]
    """The nearest layers that the tensor comes from."""
    filling: bool
    """It is a buffer, whose value is worth keeping only once something reads it whole."""
    weight: Any = None
    """The tag of the parameter that it is made from, as a noisy layer's weight is."""


def of(recording: Recording) -> Tensors:
    if recording.tensors is None:
        recording.tensors = Tensors(recording)
    tensors: Tensors = recording.tensors
    return tensors


def within(values: Any) -> list[Tensor]:
    found: list[Tensor] = []
    for value in values:
        if isinstance(value, Tensor):
            found.append(value)
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], float):
            found += within(value)
    return found


class Tensors:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._parameters = parameters.of(recording)
        self._tags: dict[int, Tag] = {}
        self._hidden: set[Any] = set()
        self._widths: dict[Any, int] = {}
        self._weights_kept: dict[Any, int] = {}
        self._wide_bytes = 0
        self._recurrent = False
        self.span: Span | None = None
        """Of the call that is being recorded."""

    def known(self, tensor: Tensor) -> Tag | None:
        tag = self._tags.get(id(tensor))
        return tag if tag is not None and tag.tensor() is tensor else None

    def tag(self, tensor: Tensor, site: Any, made: Any = None, whole: bool = True) -> Tag:
        """A tensor that no recorded call made is a parameter, or came from outside torch."""
        tag = self.known(tensor)
        if tag is not None:
            return self.add("buffer", tensor, [tag], site, {}) if tag.filling and whole else tag
        if _is_parameter(tensor):
            return self._keep(tensor, self._parameters.node(tensor, made or site), _NONE)
        return self.add("source", tensor, [], site, {})

    def record(self, call: Call, result: Any) -> None:
        name = call.name.strip("_")
        name = _SYNONYMS.get(name, name)
        inputs = within([*call.args, *call.kwargs.values()])
        if name == "setitem":
            result = call.args[0]
        outputs = within([result])
        if not outputs:
            tag = self.known(inputs[0]) if name in _EXITS and inputs else None
            if tag is not None and tag.layers:
                self._recording.add(
                    OpEvent(name="exit", parents=(tag.node,), site=call.site, span=self.span)
                )
            return
        if inputs and result is inputs[0]:
            in_place = call.name.endswith("_") or call.kwargs.get("inplace")
            if not in_place or _is_parameter(result):
                return
        if name in _LAYERS or name in _PRODUCTS:
            for tensor in filter(_is_parameter, inputs):  # As after `randn(...).requires_grad_()`.
                tag = self.known(tensor)
                if tag is not None and not tag.layers:
                    del self._tags[id(tensor)]
        whole = name not in ("setitem", "getitem")
        parents = [self.tag(tensor, call.site, call.made, whole) for tensor in inputs]
        details: dict[str, Any] = {"module_site": call.made, "arguments": _arguments(name, call)}
        layers = None
        read = _layer_input(name, call, inputs)
        if read is not None:
            details["layer_call"] = layer_call = self._layer(name, read, inputs, parents, call)
            layers = frozenset([layer_call.layer])
            self._widths[layer_call.layer] = outputs[0].shape[-1] if outputs[0].ndim else 1
            if name in _RECURRENT:
                self._recurrent = True
                memory = _memory(name, call, outputs)
        elif name == "relu" and outputs[0].ndim:
            details["alive_units"] = packed(_alive(as_array(outputs[0])))
        moved = self._moves(name, call, parents, outputs)
        moved_rows = not moved and self._recurrent and _row_moves(name, call, parents, outputs)
        for position, output in enumerate(outputs):
            if moved:
                details = {**details, "taken": packed(as_array(moved[position]))}
            elif moved_rows and position < len(moved_rows):
                details = {**details, "rows_taken": packed(as_array(moved_rows[position]))}
            elif name in _RECURRENT:
                details["layer_call"] = layer_call._replace(
                    recurrence=memory._replace(output=position)
                )
            self.add(name, output, parents, call.site, details, layers)

    def add(
        self,
        name: str,
        tensor: Tensor,
        parents: list[Tag],
        site: Any,
        details: dict[str, Any],
        layers: frozenset[Any] | None = None,
    ) -> Tag:
        if layers is None:
            layers = _NONE
            if tensor.is_floating_point() and name != "sample":
                layers = layers.union(*(parent.layers for parent in parents))
        hidden = bool(layers) and layers <= self._hidden
        if name in _CHOICES and any(parent.layers for parent in parents):
            self._recording.samples = True
        widest = 2 * self._recording.envs.action_size if self._recording.envs else 0
        is_wide = hidden and any(self._widths[layer] > widest for layer in layers)
        limit = (
            0 if is_wide or name == "setitem" else MAX_OTHER if hidden or not layers else MAX_OUTPUT
        )
        small = tensor.numel() <= limit
        value = packed(as_array(tensor)) if small else None
        nodes = tuple(parent.node for parent in parents)
        live = tensor.requires_grad
        event = OpEvent(
            name=name,
            parents=nodes,
            site=site,
            span=self.span,
            shape=tuple(tensor.shape),
            requires_grad=live,
            packed=value,
            **details,
        )
        node = self._recording.add(event)
        if live and not hidden:
            hook = partial(_keep_gradient, self._parameters.gradients, node, small)
            tensor.register_hook(unserializable_hook(hook))  # type: ignore[no-untyped-call]
        weights = (
            each.weight or each for each in parents if each.weight or _is_parameter(each.tensor())
        )
        weight = None if layers else next(weights, None)
        return self._keep(tensor, node, layers, name == "setitem", weight)

    def _keep(
        self,
        tensor: Tensor,
        node: int,
        layers: frozenset[Any],
        filling: bool = False,
        weight: Any = None,
    ) -> Tag:
        tag = self._tags[id(tensor)] = Tag(weakref.ref(tensor), node, layers, filling, weight)
        return tag

    def _layer(
        self, name: str, read: Any, inputs: list[Tensor], parents: list[Tag], call: Call
    ) -> LayerCall:
        self._parameters.notice_changes()
        weights = [tag.node for tensor, tag in zip(inputs, parents) if _is_parameter(tensor)]
        made_from = [tag.weight for tag in parents[1:2] if tag.weight and not weights]
        weights += [tag.node for tag in made_from]
        layer = weights[0] if weights else hash(call.made)
        candidates = [*(tag.tensor() for tag in made_from), *inputs]
        candidates = [each for each in candidates if _is_parameter(each)] or inputs[1:2]
        samples = self._parameters.samples(candidates[0])
        kept = network_input = None
        if self._recording.count >= self._weights_kept.get(layer, 0):
            self._weights_kept[layer] = self._recording.count + _WEIGHT_EVENTS
            kept = packed(samples)
        for parent in parents:
            self._hidden |= parent.layers
        tag = self.known(read) if isinstance(read, Tensor) else None
        if tag is None or not tag.layers:
            network_input = self._network_input(name, as_array(read))
        return LayerCall(
            layer=layer,
            checksum=zlib.crc32(samples.tobytes()),
            weights=kept,
            network_input=network_input,
        )

    def _network_input(self, name: str, array: Any) -> NetworkInput:
        indices = name in ("embedding", "getitem")
        axes = 0 if indices else int(name[4]) + 1 if name.startswith("conv") else 1
        rows = array.reshape(-1, *array.shape[array.ndim - axes :] or (1,))
        flat = rows.reshape(len(rows), -1)
        values = None
        if flat.shape[1] <= NARROW_INPUT and flat.size <= MAX_OUTPUT:
            values = packed(rows.astype(np.float32))
        elif self._wide_bytes < WIDE_INPUT_BYTES:
            values = packed(rows[:1].astype(np.float32))
            self._wide_bytes += 4 * flat.shape[1]
        return NetworkInput(states=fingerprints(flat), is_indices=indices, values=values)

    def _moves(self, name: str, call: Call, parents: list[Tag], outputs: list[Tensor]) -> Any:
        """Where each output element was in the inputs: the same call, made on their positions."""
        if name not in _MOVES or not outputs[0].requires_grad or not call.args:
            return None
        if all(parent.layers <= self._hidden for parent in parents):
            return None
        positions, start = [], 0
        for tensor in within(call.args[:1]):
            stop = start + tensor.numel()
            positions.append(torch.arange(start, stop, device=tensor.device).view(tensor.shape))
            start = stop
        if start > MAX_OUTPUT:
            return None
        first = positions[0] if isinstance(call.args[0], Tensor) else positions
        return within([call.function(first, *call.args[1:], **call.kwargs)])


def _row_moves(name: str, call: Call, parents: list[Tag], outputs: list[Tensor]) -> Any:
    """As `_moves`, for whole rows of activations, which recurrent policies slice and stack."""
    tensors = within(call.args[:1])
    pads = name in _PADDINGS
    if not (pads or name in _MOVES) or not any(parent.layers for parent in parents) or not tensors:
        return None
    outputs = outputs[:1] if pads else outputs  # The other one holds lengths.
    if any(not each.ndim or not each.numel() for each in [*tensors, *outputs]):
        return None
    positions, start = [], 1  # Padding is 0.
    for tensor in tensors:
        stop = start + tensor.numel() // tensor.shape[-1]
        column = torch.arange(start, stop, device=tensor.device).view(*tensor.shape[:-1], 1)
        positions.append(column.expand(tensor.shape))
        start = stop
    first = positions[0] if isinstance(call.args[0], Tensor) else positions
    rest = [0.0 if isinstance(each, float) else each for each in call.args[1:]]
    moved = within([call.function(first, *rest, **call.kwargs)])[: len(outputs)]
    whole = all(torch.equal(each[..., 0], each[..., -1]) for each in moved)
    return [each[..., 0] - 1 for each in moved] if whole else None


def _memory(name: str, call: Call, outputs: list[Tensor]) -> Recurrence:
    """The fingerprints of the hidden state that a recurrent layer took, and of the one it left."""
    cell, hidden = name.endswith("_cell"), within(call.args[1:2])
    if not hidden or not hidden[0].is_floating_point():  # A packed sequence.
        return Recurrence()
    batch_first = not cell and bool(call.args[-1])
    pair = [as_array(each if cell else each[-1]) for each in (hidden[0], outputs[0 if cell else 1])]
    if len(pair[0]) <= _MAX_MEMORIES:
        before, after = (tuple(fingerprints(each)) for each in pair)
        return Recurrence(batch_first=batch_first, memory_before=before, memory_after=after)
    return Recurrence(batch_first=batch_first)


def _is_parameter(tensor: Tensor | None) -> bool:
    if tensor is None:
        return False
    return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def _keep_gradient(gradients: dict[int, Any], node: int, small: bool, gradient: Any) -> None:
    if gradient is not None:
        gradients[node] = packed(as_array(gradient)) if small else None


def _layer_input(name: str, call: Call, inputs: list[Tensor]) -> Any:
    """What the call reads, if it applies weights to data."""
    if name in _LAYERS or name in _RECURRENT:
        return inputs[0]
    if name in _PRODUCTS and any(map(_is_parameter, inputs)):
        return next((tensor for tensor in inputs if not _is_parameter(tensor)), None)
    if name == "getitem" and _is_parameter(inputs[0]) and len(inputs[0]) > 4:  # A table.
        index = call.args[1]
        if isinstance(index, (int, np.integer, np.ndarray, list, Tensor)):
            return index
    return None


def _alive(activations: Any) -> Any:
    """Which units, or channels, are above zero for some row."""
    axis = activations.ndim - (3 if activations.ndim > 3 else 1)
    return activations.max(axis=tuple(set(range(activations.ndim)) - {axis}), initial=0) > 0


def _arguments(name: str, call: Call) -> Arguments | None:
    def argument(position: int, keyword: str) -> Any:
        value = call.args[position] if len(call.args) > position else call.kwargs.get(keyword)
        if value is None or (isinstance(value, Tensor) and value.numel() != 1):
            return None
        return float(as_array(value).item())

    if name == "clamp":
        return Arguments(bounds=(argument(1, "min"), argument(2, "max")))
    if name in ("softmax", "log_softmax"):
        return Arguments(dim=argument(1, "dim"))
    if "dropout" in name:
        return Arguments(dropout_share=argument(1, "p"))
    if name == "batch_norm":
        return Arguments(uses_batch_statistics=bool(argument(5, "training")))
    if name == "getitem" and isinstance(call.args[1], (np.ndarray, list)):
        return Arguments(array_index=packed(np.array([as_array(part) for part in call.args[1]])))
    return None
