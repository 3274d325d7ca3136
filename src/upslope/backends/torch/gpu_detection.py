"""Finds out which GPUs there are, and whether a network runs on one.

A *trunk* is the torch module in front of the actor and the critic, if a policy has one.
"""

import copy
from typing import cast

import numpy as np
import torch

from upslope.backends.torch.trunks import TRIAL_BATCH, TorchTrunk, columns_on
from upslope.errors import InputError, describe
from upslope.policy.model import Trunk
from upslope.policy.observation_encoder import Encoder


def gpu_count() -> int:
    """Return the number of GPUs that torch can use."""
    if not torch.cuda.is_available():
        return 0
    return torch.cuda.device_count()


def use_gpu(index: int) -> None:
    """Make this GPU the one that "cuda" stands for. Where there is none, do nothing."""
    if torch.cuda.is_available():
        torch.cuda.set_device(index)


def cpu_failure(trunk: Trunk) -> str | None:
    """Return why the network cannot run on the CPU, or None if it can."""
    return cast(TorchTrunk, trunk).cpu_failure


def try_on_gpu(encoder: Encoder, trunk: Trunk | None, name: str) -> None:
    """Run a copy of the trunk, or else a small sum, on the GPU of that name.

    Raises `InputError` if that fails: a GPU may be full or too old, and a user's network may hold
    tensors that do not move.
    """
    blank_features = np.zeros(TRIAL_BATCH, encoder.dtype)
    device = torch.device(name)
    try:
        if isinstance(trunk, TorchTrunk):
            trial = copy.deepcopy(trunk)
            trial.attach(torch.zeros(trial.parameter_count, dtype=torch.float32, device=device))
            trial.run(blank_features)
        else:
            vector = columns_on(blank_features, device)[0]
            vector.sum().item()  # The result is not needed. This raises if the GPU cannot compute.
    except Exception as error:
        raise InputError(f"The network failed on {name}: {describe(error):.300}.") from error
