"""Where the arithmetic runs: the device, the learner and the threads."""

import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from importlib.metadata import version
from typing import Any

from threadpoolctl import threadpool_limits

from upslope.algorithm.state import State
from upslope.config.algorithms import A3C
from upslope.config.run import RunConfig
from upslope.errors import InputError, RunError, describe
from upslope.import_hooks import after_import
from upslope.policy.model import Trunk
from upslope.policy.observation_encoder import Encoder
from upslope.processes import cores
from upslope.ranks import Ranks, local_rank, local_ranks
from upslope.text import counted

SMALL_NETWORK = 250_000
"""Below this many parameters, one operation is too short to be worth a GPU or a second thread."""

MAX_FUSED_THREADS = 8
"""Each has its own copy of the weights and the gradient, which more threads would not repay."""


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
    from upslope.backends.torch.gpu_detection import gpu_count

    gpus = counted(gpu_count(), "GPU")
    if int(cuda[1] or 0) >= gpu_count():
        raise InputError(
            f"There is no device {config.device!r}: torch sees {gpus}. "
            "Leave device at 'auto', or to resume, set it to 'cpu' in settings.toml."
        )
    if local_ranks() > gpu_count():
        raise InputError(
            f"{local_ranks()} ranks cannot share {gpus}. Start one for each GPU, or leave "
            "device at 'auto'."
        )


def needs_autograd(config: RunConfig) -> bool:
    """Whether the settings rule out the fused learner. A device of `auto` may yet do so."""
    on_gpu = config.device not in ("auto", "cpu")
    return bool(
        config.backend == "autograd" or config.network or config.algorithm.recurrent or on_gpu
    )


def resolve_device(
    config: RunConfig, encoder: Encoder, trunk: Trunk | None, heavy: bool, ranks: Ranks
) -> RunConfig:
    """Resolve `device` and `backend`. A `heavy` network reads images, or is large."""
    if config.backend == "fused" and config.network:
        raise InputError(
            "The fused learner cannot run a network of your own. Leave backend at 'auto'."
        )
    if config.backend == "fused" and config.algorithm.recurrent:
        raise InputError("The fused learner has no recurrent policy. Leave backend at 'auto'.")
    device, backend = config.device, config.backend
    wants_gpu = heavy and backend != "fused" and not isinstance(config.algorithm, A3C)
    if ranks.count > 1:
        device = _take_own_gpu(device, wants_gpu, ranks)
    usable = ranks.gather(device == "auto" and wants_gpu and _runs_on_a_gpu(encoder, trunk))
    if device == "auto":
        device = "cuda" if all(usable) else "cpu"
    config = config.replace(device=device)
    return config.replace(backend="autograd" if needs_autograd(config) else "fused")


def _take_own_gpu(device: str, wants_gpu: bool, ranks: Ranks) -> str:
    """Make a GPU of this rank's own the current one, if the run may use one. Its name is then
    `cuda` on every rank, so that the recorded settings suit them all."""
    from upslope.backends.torch.gpu_detection import gpu_count, use_gpu

    kind, _, number = device.partition(":")
    if kind == "cpu" or (kind == "auto" and not wants_gpu):
        index = None
    else:  # A cluster may show each rank only its own GPU.
        index = int(number) if number else local_rank() % max(1, gpu_count())
    machine = socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES")
    taken = [gpu for gpu in ranks.gather(kind == "cuda" and (machine, index)) if gpu]
    if len(set(taken)) < len(taken):
        raise InputError(
            f"With device {device}, several ranks would share one GPU. Use cuda, which gives each "
            "rank its own, and choose among the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if index is not None:
        use_gpu(index)
    return kind


def _runs_on_a_gpu(encoder: Encoder, trunk: Trunk | None) -> bool:
    if "torch" not in sys.modules and version("torch").endswith("+cpu"):
        return False  # This build has no GPU support, so importing it would only cost time.
    from upslope.backends.torch.gpu_detection import gpu_count, runs_on_a_gpu

    return local_ranks() <= gpu_count() and runs_on_a_gpu(encoder, trunk)


@contextmanager
def limited_threads(backend: str, one_thread: bool) -> Iterator[int]:
    """With `one_thread`, limits torch and every BLAS. Yields the threads that the learner has."""
    if backend == "autograd":
        import_module("torch")
    with ExitStack() as stack:

        def limit(torch: Any) -> None:
            stack.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)

        if one_thread:
            stack.callback(after_import("torch", limit))  # An env may import it at any time.
            stack.enter_context(threadpool_limits(1, user_api="blas"))
            yield 1
        elif backend == "autograd":
            yield sys.modules["torch"].get_num_threads()
        else:
            yield min(cores(), MAX_FUSED_THREADS)


@contextmanager
def explaining_failures(device: str, state: State) -> Iterator[None]:
    """Turns a lack of memory, or a GPU's failure, into an error that says what to do."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        steps = counted(state.step, "step")
        if isinstance(error, MemoryError) or type(error).__name__ == "OutOfMemoryError":
            raise RunError(
                f"The memory ran out on {device} after {steps}. Lower horizon, or free some."
            ) from error
        if device == "cpu" or not re.search("CUDA|cuDNN|CUBLAS", str(error)):
            raise
        raise RunError(
            f"The GPU failed after {steps}: {describe(error):.300}. It is of no more use to this "
            "process, so go on in a new one."
        ) from error
