"""Works out where the elements of a tensor came from, for a call that only moves them about.

The same call is made once more, on tensors that hold each element's own position. For example,
`values[[2, 0]]` is repeated as `arange(3)[[2, 0]]`, which gives `[2, 0]`. Where a call takes
several tensors, as `cat` does, the positions run on from one to the next.
"""

from __future__ import annotations

from typing import Any, Sequence

import torch
from torch import Tensor

from .calls import TorchCall, tensors_among

REARRANGING_CALLS = {
    "getitem", "gather", "index_select", "take", "take_along_dim", "masked_select", "select",
    "cat", "concat", "concatenate", "stack", "vstack", "hstack", "narrow", "flip", "repeat",
    "t", "T", "transpose", "swapaxes", "permute", "unbind", "split", "chunk", "diag", "diagonal",
}  # fmt: skip
_PADDING_CALLS = {"pad_sequence", "pack_padded_sequence", "pad_packed_sequence"}


def element_origins(call: TorchCall, max_elements: int) -> list[Tensor]:
    """Return, for each output of a rearranging call, the position that each element came from.

    The list is empty if the call was given more than `max_elements`.
    """
    positions = []
    start = 0
    for tensor in tensors_among(call.args[:1]):  # The first argument holds what is rearranged.
        stop = start + tensor.numel()
        positions.append(torch.arange(start, stop, device=tensor.device).view(tensor.shape))
        start = stop
    element_count = start
    if element_count > max_elements:
        return []
    return _repeat_on_positions(call, positions, call.args[1:])


def row_origins(call: TorchCall, outputs: list[Tensor]) -> list[Tensor]:
    """Return, for each output of a call, the position that each row came from, or -1 for padding.

    A row runs along the last axis. Recurrent policies slice, stack and pad rows of activations. The
    list is empty for any other call, and for one that breaks rows up.
    """
    if call.name in _PADDING_CALLS:
        outputs = outputs[:1]  # A second output holds lengths, and no rows.
    elif call.name not in REARRANGING_CALLS:
        return []
    inputs = tensors_among(call.args[:1])  # The first argument holds what is rearranged.
    if not inputs:
        return []
    for tensor in [*inputs, *outputs]:
        if not tensor.ndim or not tensor.numel():
            return []

    # A float among the other arguments is the value to pad with. It is set to 0, and the rows are
    # numbered from 1. Subtracting 1 at the end then gives positions from 0, and -1 for padding.
    other_args = list(call.args[1:])
    for position, argument in enumerate(other_args):
        if isinstance(argument, float):
            other_args[position] = 0.0
    moved = _repeat_on_positions(call, _row_numbers(inputs), other_args)

    origins = []
    for numbers in moved[: len(outputs)]:
        is_each_row_whole = torch.equal(numbers[..., 0], numbers[..., -1])
        if not is_each_row_whole:
            return []
        origins.append(numbers[..., 0] - 1)
    return origins


def _row_numbers(tensors: list[Tensor]) -> list[Tensor]:
    """Return tensors of the same shapes, in which each element is its row's number, from 1 on."""
    numbered = []
    start = 1
    for tensor in tensors:
        stop = start + tensor.numel() // tensor.shape[-1]
        column = torch.arange(start, stop, device=tensor.device).view(*tensor.shape[:-1], 1)
        numbered.append(column.expand(tensor.shape))
        start = stop
    return numbered


def _repeat_on_positions(
    call: TorchCall, positions: list[Tensor], other_args: Sequence[Any]
) -> list[Tensor]:
    """Make the call again with `positions` for its first argument: one tensor, or a list."""
    first_arg = positions[0] if isinstance(call.args[0], Tensor) else positions
    return tensors_among([call.function(first_arg, *other_args, **call.kwargs)])
