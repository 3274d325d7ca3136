"""Runs a recurrent policy's LSTM: for one step in acting, and over sequences in learning."""

from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from torch import Tensor

from upslope.arrays import Array

_FREE_PADDING = 2048
"""A group may have this many padded steps more than real ones, which keeps the calls few."""


def step(lstm: list[Tensor], inputs: Tensor, memory: Tensor) -> tuple[Tensor, Tensor]:
    """The hidden state and the cell state after each row, from the memory before it."""
    return torch.lstm_cell(_input_layer(lstm, inputs), memory.chunk(2, dim=1), *lstm[2:])


def unroll(lstm: list[Tensor], inputs: Tensor, memory: Tensor, starts: Array) -> Tensor:
    """The hidden state after each row. The rows are sequences, end to end, and each sequence
    begins with the memory that its first row had in acting.

    Sequences are padded to one length, since torch's fast kernel takes no others. The padding
    follows a sequence's last step and is dropped, so it changes no output and no gradient.
    """
    inputs = _input_layer(lstm, inputs)
    firsts = np.union1d([0], np.flatnonzero(starts))
    lengths = np.diff(firsts, append=len(starts))
    places, outputs, done = np.empty(len(starts), np.int64), [], 0

    def on_device(rows: Array) -> Tensor:
        return torch.from_numpy(rows).to(inputs.device)

    for group in _groups(lengths):
        times = np.arange(lengths[group].max())[:, None]
        real = times < lengths[group]
        rows = firsts[group] + times * real  # [time, sequence]
        padded = inputs.index_select(0, on_device(rows.ravel())).view(*rows.shape, -1)
        state = [part.contiguous() for part in memory[None, on_device(rows[0])].chunk(2, dim=2)]
        with without_cudnn():
            hidden, *_ = torch.lstm(padded, state, lstm[2:], True, 1, 0.0, True, False, False)
        outputs.append(hidden.flatten(0, 1))
        places[rows[real]] = done + np.flatnonzero(real)
        done += rows.size
    return torch.cat(outputs).index_select(0, on_device(places))


def _input_layer(lstm: list[Tensor], inputs: Tensor) -> Tensor:
    return torch.nn.functional.linear(inputs, *lstm[:2]).tanh()


def _groups(lengths: Array) -> Iterator[Array]:
    """Sequences to pad together. One long one among many short ones would otherwise take time and
    memory that grow with the square of the batch."""
    order = np.argsort(-lengths, kind="stable")
    while len(order):
        steps = lengths[order].cumsum()
        padding = lengths[order[0]] * np.arange(1, len(order) + 1) - steps
        group, order = np.split(order, [np.count_nonzero(padding <= steps + _FREE_PADDING)])
        yield group


@contextmanager
def without_cudnn() -> Iterator[None]:
    """cuDNN's recurrent layers want their weights in a buffer of their own, and have no backward
    pass in evaluation mode. `cudnn.flags` would also reset the user's other flags, and raises once
    they have set `fp32_precision`."""
    enabled, torch.backends.cudnn.enabled = torch.backends.cudnn.enabled, False
    try:
        yield
    finally:
        torch.backends.cudnn.enabled = enabled
