"""Finds out which GPUs there are, and whether a network runs on one."""

import copy

import numpy as np
import torch

from upslope.backends.torch.trunks import TorchTrunk, columns_on
from upslope.errors import describe, log
from upslope.policy.model import Trunk
from upslope.policy.observation_encoder import Encoder


def gpu_count() -> int:
    return torch.cuda.device_count() if torch.cuda.is_available() else 0


def use_gpu(index: int) -> None:
    if torch.cuda.is_available():
        torch.cuda.set_device(index)


def runs_on_a_gpu(encoder: Encoder, trunk: Trunk | None) -> bool:
    """A GPU may be full or too old, and a user's network may hold tensors that do not move."""
    blank, device = np.zeros(3, encoder.dtype), torch.device("cuda")
    try:
        if isinstance(trunk, TorchTrunk):
            trial = copy.deepcopy(trunk)
            trial.attach(torch.zeros(trial.parameter_count, dtype=torch.float32, device=device))
            trial.run(blank)
        else:
            columns_on(blank, device)[0].sum().item()
    except Exception as error:
        log.warning(
            "Training on the CPU, since the network failed on the GPU: %.300s", describe(error)
        )
        return False
    return True
