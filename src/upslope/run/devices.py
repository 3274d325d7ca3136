"""Where the arithmetic runs: the device, the learner and the threads."""

import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from typing import Any

from threadpoolctl import threadpool_limits

from upslope.algorithm.state import State
from upslope.config.algorithms import A3C
from upslope.config.file import versions
from upslope.config.run import RunConfig
from upslope.errors import InputError, RunError, describe, log
from upslope.extras import require_extra
from upslope.parallel.processes import cores, job_number, ran_out_of_memory
from upslope.parallel.ranks import Ranks, local_rank, local_ranks
from upslope.policy.model import Trunk
from upslope.policy.observation_encoder import Encoder
from upslope.portable.import_hooks import after_import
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
    require_extra("torch", "A GPU")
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
    if config.algorithm.recurrent:
        require_extra("torch", "Training a recurrent policy")
    if config.backend == "autograd":
        require_extra("torch", "The autograd learner")
    device = config.device
    allows_gpu = config.backend != "fused" and not isinstance(config.algorithm, A3C)
    needs_gpu = trunk is not None and _needs_a_gpu(trunk, allows_gpu and device != "cpu")
    if needs_gpu and device == "auto":
        device = "cuda"
    wants_gpu = device == "cuda" or (device == "auto" and heavy and allows_gpu)
    if ranks.count > 1:
        device = _take_own_gpu(device, wants_gpu, ranks)
    elif wants_gpu and not needs_gpu:  # Such a network may already hold tensors on the first GPU.
        _take_turns_with_other_jobs()
    if device not in ("auto", "cpu"):
        from upslope.backends.torch.gpu_detection import try_on_gpu

        try_on_gpu(encoder, trunk, device)
    usable = ranks.gather(device == "auto" and wants_gpu and _runs_on_a_gpu(encoder, trunk))
    if device == "auto":
        device = "cuda" if all(usable) else "cpu"
    config = config.replace(device=device)
    return config.replace(backend="autograd" if needs_autograd(config) else "fused")


def _needs_a_gpu(trunk: Trunk, may_have_one: bool) -> bool:
    """Return whether the network runs only on a GPU. If the run may not have one, refuse it."""
    from upslope.backends.torch.gpu_detection import cpu_failure

    failure = cpu_failure(trunk)
    if failure is not None and not may_have_one:
        raise InputError(
            f"The network runs only on a GPU, and these settings train on the CPU: {failure:.300}. "
            "Let it follow its input's device."
        )
    return failure is not None


def _take_turns_with_other_jobs() -> None:
    """Spread the runs of `tune` and `--seeds` over the GPUs."""
    number = job_number()
    if number is not None and _has_gpu_support():
        from upslope.backends.torch.gpu_detection import gpu_count, use_gpu

        use_gpu(number % max(1, gpu_count()))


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


def _has_gpu_support() -> bool:
    """Return False without torch, and for a CPU build, which would only cost time to import."""
    if "torch" in sys.modules:
        return True
    version = versions().get("torch")
    return version is not None and not version.endswith("+cpu")


def _runs_on_a_gpu(encoder: Encoder, trunk: Trunk | None) -> bool:
    if not _has_gpu_support():
        return False
    from upslope.backends.torch.gpu_detection import gpu_count, try_on_gpu

    if local_ranks() > gpu_count():
        return False
    try:
        try_on_gpu(encoder, trunk, "cuda")
    except InputError as error:
        log.warning("%s Training on the CPU.", error)
        return False
    return True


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
        if ran_out_of_memory(error):
            raise RunError(
                f"The memory ran out on {device} after {steps}. Lower horizon, or free some."
            ) from error
        if device == "cpu" or not re.search("CUDA|cuDNN|CUBLAS", str(error)):
            raise
        raise RunError(
            f"The GPU failed after {steps}: {describe(error):.300}. It is of no more use to this "
            "process, so go on in a new one."
        ) from error
