"""Decides where the arithmetic runs: on which device, in which learner and on how many threads.

The *fused* learner is Numba's, and the *autograd* learner torch's. A *trunk* is the convolutions or
the user's network in front of the actor and the critic. A *rank* is a process of `torchrun`.
"""

import os
import re
import socket
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from importlib import import_module
from types import ModuleType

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
from upslope.portable.wording import counted

SMALL_NETWORK = 250_000
"""Below this many parameters, one operation is too short to be worth a GPU or a second thread."""

MAX_FUSED_THREADS = 8
"""Each has its own copy of the weights and the gradient, which more threads would not repay."""


def require_device(config: RunConfig) -> None:
    """Refuse a GPU that the user has named, if it does not exist or the settings cannot use it."""
    if config.device in ("auto", "cpu"):
        return
    cuda = re.fullmatch(r"cuda(?::(?P<index>0|[1-9][0-9]{0,3}))?", config.device)
    if cuda is None:
        raise InputError(f"There is no device {config.device!r}. Use auto, cpu, cuda or cuda:N.")
    if config.backend == "fused":
        raise InputError("The fused learner runs on the CPU. Leave backend or device at 'auto'.")
    if isinstance(config.algorithm, A3C):
        raise InputError("A3C shares its model in the CPU's memory. Leave device at 'auto'.")
    require_extra("torch", "A GPU")
    from upslope.backends.torch.gpu_detection import gpu_count

    gpus = counted(gpu_count(), "GPU")
    if int(cuda["index"] or 0) >= gpu_count():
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
    """Say whether the settings rule out the fused learner.

    A device of `auto` counts as the CPU here, so the answer may change once it is resolved.
    """
    on_gpu = config.device not in ("auto", "cpu")
    return bool(
        config.backend == "autograd" or config.network or config.algorithm.recurrent or on_gpu
    )


def resolve_device(
    config: RunConfig, encoder: Encoder, trunk: Trunk | None, is_heavy: bool, ranks: Ranks
) -> RunConfig:
    """Resolve `device` and `backend`. A network `is_heavy` if it reads images, or is large."""
    _require_backend(config)
    device = _choose_device(config, encoder, trunk, is_heavy, ranks)
    config = config.replace(device=device)
    return config.replace(backend="autograd" if needs_autograd(config) else "fused")


def _require_backend(config: RunConfig) -> None:
    """Refuse settings that the chosen learner cannot run, or that need a missing torch."""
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


def _choose_device(
    config: RunConfig, encoder: Encoder, trunk: Trunk | None, is_heavy: bool, ranks: Ranks
) -> str:
    """Return the device to train on, and make its GPU, if any, the current one.

    If the user has named a GPU, or the network runs only on one, a failure on that GPU is an error.
    Otherwise, under `auto`, a heavy network gets a GPU only if it works there on every rank, and
    falls back on the CPU if it does not.
    """
    device = config.device
    allows_gpu = config.backend != "fused" and not isinstance(config.algorithm, A3C)
    may_have_gpu = allows_gpu and device != "cpu"
    needs_gpu = trunk is not None and _needs_a_gpu(trunk, may_have_one=may_have_gpu)
    if needs_gpu and device == "auto":
        device = "cuda"
    would_gain_from_gpu = device == "auto" and is_heavy and allows_gpu
    wants_any_gpu = device == "cuda" or would_gain_from_gpu

    if ranks.count > 1:
        device = _take_own_gpu(device, wants_any_gpu, ranks)
    elif wants_any_gpu and not needs_gpu:
        # A network that runs only on a GPU is not moved, as it may hold tensors on the first GPU.
        _take_turns_with_other_jobs()

    if device not in ("auto", "cpu"):
        from upslope.backends.torch.gpu_detection import try_on_gpu

        try_on_gpu(encoder, trunk, device)  # Raises `InputError` if the network fails there.
    # `gather` waits for all the ranks, so even one whose device is decided has to call it.
    works_by_rank = ranks.gather(would_gain_from_gpu and _runs_on_a_gpu(encoder, trunk))
    if device != "auto":
        return device
    return "cuda" if all(works_by_rank) else "cpu"


def _needs_a_gpu(trunk: Trunk, may_have_one: bool) -> bool:
    """Say whether the network runs only on a GPU. If the run may not have one, refuse it."""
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
    """Make a GPU of this rank's own the current one, if the run may use one.

    Returns the device without its number, so that the recorded settings suit every rank.
    """
    from upslope.backends.torch.gpu_detection import gpu_count, use_gpu

    kind, _, number = device.partition(":")
    index = None
    if number:
        index = int(number)
    elif wants_gpu:
        # A cluster may show each rank only its own GPU, whose index is then 0 on every rank.
        index = local_rank() % max(1, gpu_count())

    # A GPU is identified by its machine, the GPUs that the rank can see, and its index among those.
    own_gpu = None
    if kind == "cuda":
        own_gpu = (socket.gethostname(), os.environ.get("CUDA_VISIBLE_DEVICES"), index)
    gpus_of_ranks = [gpu for gpu in ranks.gather(own_gpu) if gpu is not None]
    if len(set(gpus_of_ranks)) < len(gpus_of_ranks):
        raise InputError(
            f"With device {device}, several ranks would share one GPU. Use cuda, which gives each "
            "rank its own, and choose among the GPUs with CUDA_VISIBLE_DEVICES."
        )
    if index is not None:
        use_gpu(index)
    return kind


def _has_gpu_support() -> bool:
    """Say whether torch may find a GPU.

    Importing torch is slow, so a CPU-only build is recognized by its version, without an import.
    """
    if "torch" in sys.modules:
        return True
    version = versions().get("torch")
    return version is not None and not version.endswith("+cpu")


def _runs_on_a_gpu(encoder: Encoder, trunk: Trunk | None) -> bool:
    """Say whether there is a GPU for each rank here, and the network works on it."""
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
    """Yield the number of threads that the learner has.

    With `one_thread`, torch and every BLAS library are held to a single one until the exit.
    """
    if backend == "autograd":
        import_module("torch")  # Its threads can be counted or limited only once it is loaded.
    if one_thread:
        with _one_torch_thread(), threadpool_limits(1, user_api="blas"):
            yield 1
    elif backend == "autograd":
        yield sys.modules["torch"].get_num_threads()
    else:
        yield min(cores(), MAX_FUSED_THREADS)


@contextmanager
def _one_torch_thread() -> Iterator[None]:
    """Hold torch to one thread, from whenever it is imported. An env may do that at any time."""
    with ExitStack() as on_exit:

        def limit(torch: ModuleType) -> None:
            on_exit.callback(torch.set_num_threads, torch.get_num_threads())
            torch.set_num_threads(1)

        cancel_hook = after_import("torch", limit)
        on_exit.callback(cancel_hook)
        yield


@contextmanager
def explaining_failures(device: str, state: State) -> Iterator[None]:
    """Turn a lack of memory, or a GPU's failure, into an error that says what to do."""
    try:
        yield
    except (MemoryError, RuntimeError) as error:
        steps = counted(state.step, "step")
        if ran_out_of_memory(error):
            raise RunError(
                f"The memory ran out on {device} after {steps}. Lower horizon, or free some."
            ) from error
        is_gpu_failure = device != "cpu" and re.search("CUDA|cuDNN|CUBLAS", str(error))
        if not is_gpu_failure:
            raise
        raise RunError(
            f"The GPU failed after {steps}: {describe(error):.300}. It is of no more use to this "
            "process, so go on in a new one."
        ) from error
