"""Where the arithmetic runs: the device, the learner and the threads."""

import copy
import logging
import os
import re
import socket
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np
import torch
from threadpoolctl import threadpool_limits

from upslope.config.algorithms import A3C
from upslope.config.run import RunConfig
from upslope.errors import InputError, describe
from upslope.policy.encoder import Encoder
from upslope.policy.network import Trunk
from upslope.ranks import Ranks, local_rank, local_ranks
from upslope.text import counted

SMALL_NETWORK = 250_000
"""Below this many parameters, one operation is too short to be worth a GPU or a second thread."""


def require_device(config: RunConfig) -> None:
    if config.device in ("auto", "cpu"):
        return
    cuda = re.fullmatch(r"cuda(?::(0|[1-9][0-9]{0,3}))?", config.device)
    if cuda is None:
        raise InputError(f"There is no device {config.device!r}. Use auto, cpu, cuda or cuda:N.")
    if config.backend == "fused":
        raise InputError("The fused learner runs on the CPU. Leave backend or device at 'auto'.")
    if isinstance(config.algorithm, A3C):
        raise InputError("A3C shares its model in the CPU's memory. Leave device at 'auto'.")
    gpus = counted(torch.cuda.device_count(), "GPU")
    if int(cuda[1] or 0) >= torch.cuda.device_count():
        raise InputError(
            f"There is no device {config.device!r}: torch sees {gpus}. "
            "Leave device at 'auto', or to resume, set it to 'cpu' in settings.toml."
        )
    if local_ranks() > torch.cuda.device_count():
        raise InputError(
            f"{local_ranks()} ranks cannot share {gpus}. Start one for each GPU, or leave "
            "device at 'auto'."
        )


def placed(
    config: RunConfig, encoder: Encoder, trunk: Trunk | None, heavy: bool, ranks: Ranks
) -> RunConfig:
    """Resolve `device` and `backend`. A `heavy` network reads images, or is large."""
    if config.backend == "fused" and trunk is not None:
        raise InputError(
            "The fused learner has no convolutions for images, and cannot run a network of your "
            "own. Leave backend at 'auto'."
        )
    device, backend = config.device, config.backend
    gains = heavy and backend != "fused" and not isinstance(config.algorithm, A3C)
    if ranks.count > 1:
        device = _take_own_gpu(device, gains, ranks)
    usable = ranks.gather(device == "auto" and gains and _runs_on_a_gpu(encoder, trunk))
    if device == "auto":
        device = "cuda" if all(usable) else "cpu"
    if backend == "auto":
        backend = "fused" if trunk is None and device == "cpu" else "autograd"
    return config.replace(device=device, backend=backend)


def _take_own_gpu(device: str, gains: bool, ranks: Ranks) -> str:
    """Make a GPU of this rank's own the current one, if the run may use one. Its name is then
    `cuda` on every rank, so that the recorded settings suit them all."""
    kind, _, number = device.partition(":")
    if kind == "cpu" or (kind == "auto" and not gains):
        index = None
    else:  # A cluster may show each rank only its own GPU.
        index = int(number) if number else local_rank() % max(1, torch.cuda.device_count())
    machine = socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")
    taken = [gpu for gpu in ranks.gather(kind == "cuda" and (machine, index)) if gpu]
    if len(set(taken)) < len(taken):
        raise InputError(
            f"With device {device}, several ranks would share one GPU. Use cuda, which gives each "
            "rank its own, and choose among the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if index is not None and torch.cuda.is_available():
        torch.cuda.set_device(index)
    return kind


def _runs_on_a_gpu(encoder: Encoder, trunk: Trunk | None) -> bool:
    """A GPU may be full or too old, and a user's network may hold tensors that do not move."""
    if not torch.cuda.is_available() or local_ranks() > torch.cuda.device_count():
        return False
    try:
        blank = encoder.tensors(np.zeros(3, encoder.dtype), torch.device("cuda"))
        with torch.no_grad():
            features = blank[0] if trunk is None else copy.deepcopy(trunk).to("cuda")(*blank)
        features.sum().item()
    except Exception as error:
        logging.getLogger("upslope").warning(
            "Training on the CPU, since the network failed on the GPU: %.300s", describe(error)
        )
        return False
    return True


@contextmanager
def one_thread() -> Iterator[None]:
    """Keep torch, and every BLAS that is loaded by now, to one thread."""
    threads = torch.get_num_threads()
    torch.set_num_threads(1)
    try:
        with threadpool_limits(1, user_api="blas"):
            yield
    finally:
        torch.set_num_threads(threads)
