"""Turns torch calls into the nodes of a graph, with their values and, later, their gradients.

A *node* is the position in the trace of the event that made a tensor. A tensor's *tag* holds its
node for as long as it lives. A *layer* is known by the node of its weight.

A layer counts as *hidden* from the first time that another layer reads from it. Hidden
activations are not kept, since they would fill any trace and tell little. The exception is a layer
as narrow as a continuous action, which may be an actor's last layer that a critic reads.
"""

from __future__ import annotations

import weakref
from functools import partial
from typing import Any, NamedTuple

from torch import Tensor
from torch.nn.parameter import is_lazy
from torch.utils.hooks import unserializable_hook

from .calls import TorchCall, is_parameter, notable_arguments, tensors_among
from .events import LayerCall, OpEvent, Packed, Site, Span
from .layers import FEEDFORWARD_CALLS, PRODUCT_CALLS, Layers, alive_units, data_read_by_layer
from .parameters import parameters_of
from .rearranging import REARRANGING_CALLS, element_origins, row_origins
from .recording import Recording, as_array, packed

_MAX_OUTPUT_ELEMENTS = 2**17
"""The largest tensor whose values are kept, if it comes from a network's last layer."""
_MAX_OTHER_ELEMENTS = 2**13
"""The largest of the other tensors whose values are kept."""

_SAMPLING_CALLS = {"sample", "multinomial", "bernoulli", "normal", "softmax", "log_softmax"}
_EXIT_CALLS = {"item", "numpy", "tolist", "float", "int", "index", "array"}
"""The calls by which a value leaves torch."""
_TRANSFERRING_CALLS = {"to", "cpu", "cuda"}
_TIED_OFFSET = 2**40
"""Added to a weight's node, it gives a second layer a number that no event has."""
_NO_LAYERS: frozenset[int] = frozenset()


class Tag(NamedTuple):
    """What the recorder knows of a living tensor."""

    tensor: weakref.ref[Tensor]
    node: int
    layers: frozenset[int] = _NO_LAYERS
    """The nearest layers that the tensor comes from."""
    is_being_filled: bool = False
    """Whether it was last changed by `tensor[index] = ...`. The values of such a *buffer* are kept
    only once a call reads the whole of it."""
    made_from: Tag | None = None
    """The parameter from which it is made with no layer between, as a noisy layer's weight is."""


def tensors_of(recording: Recording) -> Tensors:
    """Return the recording's `Tensors`, which is made at the first call."""
    if recording.tensors is None:
        recording.tensors = Tensors(recording)
    return recording.tensors


class Tensors:
    """The graph of one thread's tensors."""

    def __init__(self, recording: Recording) -> None:
        self.span: Span | None = None
        """The expression of the call that is being recorded. Each new event gets it."""
        self._recording = recording
        self._parameters = parameters_of(recording)
        self._layers = Layers(recording)
        self._embeddings: set[int] = set()
        self._tags: dict[int, Tag] = {}
        """By the tensor's `id`, which a later tensor may get again."""

    def known_tag(self, tensor: Tensor) -> Tag | None:
        """Return a tensor's tag, or None if it is not in the graph."""
        tag = self._tags.get(id(tensor))
        if tag is not None and tag.tensor() is tensor:
            return tag
        return None

    def tag_input(
        self,
        tensor: Tensor,
        site: Site | None,
        module_site: Site | None = None,
        is_read_whole: bool = True,
    ) -> Tag:
        """Return the tag of a call's input, and first add the tensor to the graph if need be.

        A tensor that no recorded call made is a parameter, or else came from outside torch.
        """
        tag = self.known_tag(tensor)
        if tag is not None:
            if tag.is_being_filled and is_read_whole:
                return self.add(OpEvent(name="buffer", site=site), tensor, [tag])
            return tag
        if original := self._tag_behind_alias(tensor):
            return self.add(OpEvent(name="view", site=site), tensor, [original])
        if not is_parameter(tensor):
            return self.add(OpEvent(name="source", site=site), tensor, [])
        node = self._parameters.node_of(tensor, module_site or site)
        tag = self._tags[id(tensor)] = Tag(weakref.ref(tensor), node)
        return tag

    def _tag_behind_alias(self, tensor: Tensor) -> Tag | None:
        """Return the tag of `x` for `torch.FloatTensor(x)`, a call that torch shows to no tape."""
        if tensor.grad_fn is None or tensor.grad_fn.name() != "AliasBackward0":
            return None
        original = tensor._base  # If `x` is itself a view, this is the tensor that it shows.
        if original is None or original.numel() != tensor.numel() or not tensor.is_contiguous():
            return None
        return self.known_tag(original)

    def record(self, call: TorchCall, result: Any) -> None:
        """Add each tensor that a call made or changed to the graph."""
        if call.name == "setitem":  # `tensor[index] = ...` returns nothing, and changes the tensor.
            result = call.args[0]
        outputs = tensors_among([result])
        if not outputs:
            self._record_exit(call)
            return
        # A call that returns its input unchanged, as `x.float()` may, adds nothing to the graph.
        # Nor does one that changes a parameter in place, since `parameters.py` follows those.
        returns_its_input = bool(call.inputs) and result is call.inputs[0]
        if returns_its_input and (not call.may_work_in_place or is_parameter(result)):
            return
        if any(tensor.is_meta or is_lazy(tensor) for tensor in (*call.inputs, *outputs)):
            return  # It has no values yet, as while `from_pretrained` lays out a model.
        if _only_transfers(call, result):
            if tag := self.known_tag(call.inputs[0]):
                self._tags[id(result)] = tag._replace(tensor=weakref.ref(result))
            return
        if call.name in FEEDFORWARD_CALLS or call.name in PRODUCT_CALLS:
            self._untag_weights(call)
        is_read_whole = call.name not in ("setitem", "getitem")
        parents = []
        for tensor in call.inputs:
            parents.append(self.tag_input(tensor, call.site, call.module_site, is_read_whole))
        self._record_outputs(call, parents, outputs)

    def _record_exit(self, call: TorchCall) -> None:
        """Note it if the call takes a network's output out of torch, as `item()` does."""
        if call.name not in _EXIT_CALLS or not call.inputs:
            return
        tag = self.known_tag(call.inputs[0])
        if tag is not None and tag.layers:
            event = OpEvent(name="exit", site=call.site, parents=(tag.node,), span=self.span)
            self._recording.add(event)

    def _untag_weights(self, call: TorchCall) -> None:
        """Have the weights of a layer's call tagged anew, as parameters.

        A weight made by `randn(...).requires_grad_()` still has the tag of the result of `randn`.
        """
        for tensor in call.inputs:
            if is_parameter(tensor):
                tag = self.known_tag(tensor)
                if tag is not None and not tag.layers:
                    del self._tags[id(tensor)]

    def _record_outputs(self, call: TorchCall, parents: list[Tag], outputs: list[Tensor]) -> None:
        """Add an event for each output, with all that the analysis needs of this kind of call."""
        arguments = notable_arguments(call)
        layer_call = self._describe_layer_call(call, parents, outputs)
        elements_taken = self._elements_taken(call, parents, outputs)
        rows_taken: list[Tensor] = []
        if not elements_taken and self._layers.has_recurrent and _layers_behind(parents):
            rows_taken = row_origins(call, outputs)
        for position, output in enumerate(outputs):
            event = OpEvent(
                name=call.name,
                site=call.site,
                module_site=call.module_site,
                arguments=arguments,
                layer_call=layer_call,
            )
            # At most one of these details applies to a call.
            if elements_taken:
                event.taken = packed(as_array(elements_taken[position]))
            elif position < len(rows_taken):
                event.rows_taken = packed(as_array(rows_taken[position]))
            elif layer_call and layer_call.recurrence:
                recurrence = layer_call.recurrence._replace(output=position)
                event.layer_call = layer_call._replace(recurrence=recurrence)
            elif call.name == "relu" and output.ndim:
                event.alive_units = alive_units(as_array(output))
            self.add(event, output, parents)

    def _describe_layer_call(
        self, call: TorchCall, parents: list[Tag], outputs: list[Tensor]
    ) -> LayerCall | None:
        """Describe a call that applies weights to data, or return None for any other call.

        The layers whose outputs it reads count as hidden from now on.
        """
        data = data_read_by_layer(call)
        if data is None:
            return None
        self._parameters.notice_changes()
        self._recording.flush_if_due()  # A large network may make few events in a long time.
        layer, weight = _layer_and_weight(call, parents)
        if call.name == "embedding":
            self._embeddings.add(layer)
        elif layer in self._embeddings:  # A language model's last layer shares its first's weight.
            layer += _TIED_OFFSET
        weight_sample = self._parameters.sample_weight_in_use(weight)
        self._layers.hidden |= _layers_behind(parents)
        if isinstance(data, Tensor):
            tag = self.known_tag(data)
            if tag is not None and tag.layers:
                data = None  # The layer is not the network's first.
        return self._layers.describe_call(call, outputs, layer, weight_sample, data)

    def _elements_taken(
        self, call: TorchCall, parents: list[Tag], outputs: list[Tensor]
    ) -> list[Tensor]:
        """Return where each output's elements came from, if the call rearranges a network's output
        on its way to a loss. Otherwise the list is empty."""
        if call.name not in REARRANGING_CALLS or not outputs[0].requires_grad or not call.args:
            return []
        comes_from_no_last_layer = _layers_behind(parents) <= self._layers.hidden
        if comes_from_no_last_layer:
            return []
        return element_origins(call, self._recording.scaled_to_batch(_MAX_OUTPUT_ELEMENTS))

    def add(self, event: OpEvent, tensor: Tensor, parents: list[Tag]) -> Tag:
        """Complete an event with a tensor's parents, shape and values, and add it to the trace.

        Returns the tensor's new tag.
        """
        layers = _nearest_layers(event, tensor, parents)
        is_hidden = bool(layers) and layers <= self._layers.hidden
        is_being_filled = event.name == "setitem"
        max_elements = 0 if is_being_filled else self._max_elements(layers, is_hidden)
        keeps_values = tensor.numel() <= max_elements
        if event.name in _SAMPLING_CALLS and _layers_behind(parents):
            self._recording.has_sampled = True

        event.parents = tuple([parent.node for parent in parents])
        event.span = self.span
        event.shape = tuple(tensor.shape)
        event.requires_grad = tensor.requires_grad
        if keeps_values:
            event.packed = packed(as_array(tensor))
        node = self._recording.add(event)

        if event.requires_grad and not is_hidden:
            hook = partial(_keep_gradient, self._parameters.node_gradients, node, keeps_values)
            tensor.register_hook(unserializable_hook(hook))  # type: ignore[no-untyped-call]
        made_from = None if layers else _parameter_behind(parents)
        tag = Tag(weakref.ref(tensor), node, layers, is_being_filled, made_from)
        self._tags[id(tensor)] = tag
        return tag

    def _max_elements(self, layers: frozenset[int], is_hidden: bool) -> int:
        """Return the size up to which the values of a tensor from these layers are kept."""
        if is_hidden and self._layers.any_wider_than_an_actor(layers):
            return 0
        if is_hidden or not layers:
            return self._recording.scaled_to_batch(_MAX_OTHER_ELEMENTS)
        return self._recording.scaled_to_batch(_MAX_OUTPUT_ELEMENTS)


def _only_transfers(call: TorchCall, result: Any) -> bool:
    """Tell whether a call copies a tensor to another device. On one device, it would do nothing."""
    if call.name not in _TRANSFERRING_CALLS or not call.inputs:
        return False
    original = call.inputs[0]
    return bool(result.dtype == original.dtype) and not is_parameter(original)


def _nearest_layers(event: OpEvent, tensor: Tensor, parents: list[Tag]) -> frozenset[int]:
    """Return the nearest layers that a new tensor comes from. A choice of action has none."""
    if event.layer_call is not None:
        return frozenset([event.layer_call.layer])
    if event.name == "sample" or not tensor.is_floating_point():
        return _NO_LAYERS
    return _layers_behind(parents)


def _layers_behind(parents: list[Tag]) -> frozenset[int]:
    layers = _NO_LAYERS
    for parent in parents:
        layers |= parent.layers
    return layers


def _parameter_behind(parents: list[Tag]) -> Tag | None:
    """Return the first parameter that is among the parents, or that one of them is made from."""
    for parent in parents:
        if parent.made_from is not None:
            return parent.made_from
        if is_parameter(parent.tensor()):
            return parent
    return None


def _layer_and_weight(call: TorchCall, parents: list[Tag]) -> tuple[int, Tensor]:
    """Return the number that a call's layer is known by, and the tensor of its weights."""
    for tensor, tag in zip(call.inputs, parents):
        if is_parameter(tensor):
            return tag.node, tensor
    # No input is a parameter, so the weight, which follows the data, is computed for each call and
    # has a new node each time. The layer is then known by the parameter that the weight is made
    # from, or else by the line that built its module.
    computed_weight = call.inputs[1]
    made_from = parents[1].made_from
    if made_from is None:
        return hash(call.module_site), computed_weight
    parameter = made_from.tensor()
    if parameter is not None and is_parameter(parameter):
        return made_from.node, parameter
    return made_from.node, computed_weight


def _keep_gradient(
    gradients: dict[int, Packed | None], node: int, keeps_values: bool, gradient: Tensor | None
) -> None:
    """Note that a backward pass has reached a node. Torch calls this with the gradient."""
    if gradient is not None:
        gradients[node] = packed(as_array(gradient)) if keeps_values else None
