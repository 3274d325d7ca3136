"""Runs a recurrent policy's LSTM: for one step in acting, and over sequences in learning.

`lstm` is its six parameters: the weights and the bias of a tanh layer in front of it, and then the
four of a `torch.nn.LSTM`. A *row* is one step. Its *memory* is the hidden state and the cell state
from before that step, side by side, so a batch of them is `[row, 2 × width]`.
"""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from upslope.arrays import Array

_FREE_PADDING = 2048
"""In a group of sequences that are padded to one length, the padded steps may outnumber the real
steps by this many. That makes for fewer groups, and so for fewer calls of torch."""

_TORCH_LSTM_PARAMETERS = slice(2, None)
"""The part of `lstm` that follows the tanh layer's weights and bias."""


def step(lstm: list[Tensor], inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    """Return the hidden state and the cell state after each row, from the memory before it."""
    units = _input_layer(lstm, inputs)
    hidden_and_cell = memory.chunk(2, dim=1)
    return torch.lstm_cell(units, hidden_and_cell, *lstm[_TORCH_LSTM_PARAMETERS])


def unroll(lstm: list[Tensor], inputs: Tensor, memory: Tensor, starts: Array) -> Tensor:
    """Return the hidden state after each row, `[row, width]`, with gradients through time.

    The rows are sequences, end to end, and `starts` is true where a new one begins. Each sequence
    begins with the memory that its first row had in acting.

    Sequences are padded to one length, since torch's fast kernel takes no others. The padding
    follows a sequence's last step and is dropped, so it changes no output and no gradient.
    """
    device = inputs.device
    inputs = _input_layer(lstm, inputs)
    first_rows = np.union1d([0], np.flatnonzero(starts))  # Row 0 always begins a sequence.
    lengths = np.diff(first_rows, append=len(starts))

    padded_outputs = []
    padded_row_count = 0
    # For each row, the index of its hidden state in the padded outputs of all groups, end to end.
    output_indices = np.empty(len(starts), np.int64)
    for group in _group_by_length(lengths):  # A group is the indices of some sequences.
        times = np.arange(lengths[group].max())[:, None]
        is_real = times < lengths[group]  # [time, sequence]
        # The row to read at each `[time, sequence]`. The padding repeats a sequence's first row.
        rows = first_rows[group] + np.where(is_real, times, 0)
        padded_inputs = inputs.index_select(0, torch.from_numpy(rows.ravel()).to(device))
        first_memory = memory[torch.from_numpy(rows[0]).to(device)]
        hidden = _run_sequences(lstm, padded_inputs.view(*rows.shape, -1), first_memory)
        padded_outputs.append(hidden.flatten(0, 1))
        output_indices[rows[is_real]] = padded_row_count + np.flatnonzero(is_real)
        padded_row_count += rows.size
    return torch.cat(padded_outputs).index_select(0, torch.from_numpy(output_indices).to(device))


def _input_layer(lstm: list[Tensor], inputs: Tensor) -> Tensor:
    """Apply the tanh layer that stands in front of the LSTM."""
    weights, bias = lstm[:2]
    return torch.nn.functional.linear(inputs, weights, bias).tanh()


def _run_sequences(lstm: list[Tensor], inputs: Tensor, first_memory: Tensor) -> Tensor:
    """Return the hidden states, `[time, sequence, width]`, for inputs of that same shape."""
    first_hidden, first_cell = first_memory[None].chunk(2, dim=2)
    with without_cudnn():
        hidden, _, _ = torch.lstm(
            inputs,
            [first_hidden.contiguous(), first_cell.contiguous()],
            lstm[_TORCH_LSTM_PARAMETERS],
            has_biases=True,
            num_layers=1,
            dropout=0.0,
            train=True,
            bidirectional=False,
            batch_first=False,
        )
    return hidden


def _group_by_length(lengths: Array) -> Iterator[Array]:
    """Yield the indices of sequences to pad together, longest first.

    A group takes in shorter and shorter sequences, until it would be mostly padding. Were they all
    one group, one long sequence among many short ones would take time and memory that grow with the
    square of the batch.
    """
    waiting = np.argsort(-lengths, kind="stable")
    while len(waiting):
        longest = lengths[waiting[0]]
        # For each possible size of the next group, count its real steps and its padded steps.
        possible_sizes = np.arange(1, len(waiting) + 1)
        real_steps = lengths[waiting].cumsum()
        padded_steps = longest * possible_sizes - real_steps
        size = np.count_nonzero(padded_steps <= real_steps + _FREE_PADDING)
        yield waiting[:size]
        waiting = waiting[size:]


@contextmanager
def without_cudnn() -> Iterator[None]:
    """Switch cuDNN off within, for a recurrent layer.

    cuDNN's recurrent layers want their weights in a buffer of their own, and have no backward pass
    in evaluation mode. torch's own context manager, `cudnn.flags`, is not used: it would also reset
    the user's other cuDNN flags, and it raises an error if the user has set `fp32_precision`.
    """
    was_enabled = torch.backends.cudnn.enabled
    torch.backends.cudnn.enabled = False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = was_enabled
