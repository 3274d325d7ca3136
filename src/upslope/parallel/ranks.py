"""The processes that `torchrun` starts to train one run together. Each is called a *rank*.

Without `torchrun` there is one rank, and nothing here imports torch. Ranks talk through one of
torch's two backends: Gloo, which carries any tensor, and NCCL, which is faster but only for GPUs.
"""

import atexit
import os
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

from upslope.config.algorithms import A3C
from upslope.config.run import RunConfig
from upslope.errors import InputError, RunError, describe
from upslope.extras import require_extra
from upslope.portable.wording import counted

if TYPE_CHECKING:
    from torch import Tensor
    from torch.distributed import ProcessGroup

Value = TypeVar("Value")

_groups: dict[str, "ProcessGroup | None"] = {}
"""The process groups that Upslope has made, by backend. None stands for torch's default group."""


@dataclass(frozen=True)
class Ranks:
    """This process's place among the ranks, and its ways to talk to them.

    Every rank has to make the same calls, in the same order.
    """

    rank: int = 0
    count: int = 1

    @property
    def is_first(self) -> bool:
        """Whether this is the first rank, which alone reads and writes the run folder."""
        return self.rank == 0

    def gather(self, value: Value) -> list[Value]:
        """Give every rank this one's value, and return all their values, in the ranks' order."""
        if self.count == 1:
            return [value]
        import torch.distributed as distributed

        values: list[Any] = [None] * self.count
        with _explaining_a_lost_rank():
            distributed.all_gather_object(values, value, group=_groups["gloo"])
        return values

    def sum(self, tensor: "Tensor") -> None:
        """Replace the tensor's content with its sum over all the ranks."""
        import torch.distributed as distributed

        with _explaining_a_lost_rank():
            distributed.all_reduce(tensor, group=_group_for(tensor))

    def copy_first(self, tensor: "Tensor") -> None:
        """Replace the tensor's content with the first rank's."""
        import torch.distributed as distributed

        with _explaining_a_lost_rank():
            distributed.broadcast(tensor, 0, group=_group_for(tensor))


ALONE = Ranks()


@contextmanager
def process_group() -> Iterator[Ranks]:
    """Connect to the other ranks for the block, and yield this process's place among them.

    Normally Upslope makes torch's default process group, and keeps it for later runs. But if the
    user's program has made the default group already, Upslope is a *guest*. That group may use
    NCCL, which cannot carry CPU tensors, so Upslope makes a Gloo group of its own for this block
    only.

    If the block raises, Upslope's groups are destroyed, so that no rank waits for this one.
    """
    if "MASTER_ADDR" not in os.environ or os.environ.get("WORLD_SIZE", "1") == "1":
        yield ALONE
        return
    require_extra("torch", "Training on several ranks")
    import torch.distributed as distributed

    is_a_guest = distributed.is_initialized() and not _groups
    try:
        if is_a_guest:
            with _batch_scheduling():
                _groups["gloo"] = distributed.new_group(backend="gloo")
        elif not distributed.is_initialized():
            _make_default_group()
    except (ValueError, RuntimeError) as error:
        raise InputError(
            "WORLD_SIZE and MASTER_ADDR are set, but the other ranks cannot be joined: "
            f"{describe(error):.300}. Start them all with torchrun, or unset the two."
        ) from error
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size())
    except BaseException:
        _end_groups()
        raise
    if is_a_guest:
        _end_groups()


def resolve_ranks(config: RunConfig, ranks: Ranks) -> RunConfig:
    """Return the config with the number of ranks recorded. Warns if it held another number."""
    if ranks.count > 1 and isinstance(config.algorithm, A3C):
        raise InputError("A3C starts workers of its own. Run it without torchrun, or use A2C.")
    if config.ranks and config.ranks != ranks.count and ranks.is_first:
        warnings.warn(
            f"These settings are from a run of {counted(config.ranks, 'rank')}, and this one has "
            f"{ranks.count}, so its batches differ. For the same, give torchrun that number.",
            stacklevel=1,
        )
    if ranks.count == 1:
        return config.replace(ranks=None)
    return config.replace(ranks=ranks.count)


def local_ranks() -> int:
    """Count the ranks that `torchrun` has started on this machine."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    if not count.isdecimal():
        return 1
    return int(count)


def local_rank() -> int:
    """Return this process's number among the ranks on this machine."""
    return int(os.environ.get("LOCAL_RANK", 0))


def _make_default_group() -> None:
    """Make torch's default group, on Gloo. It lasts until an error or the end of the process."""
    import torch.distributed as distributed

    _pin_to_a_core()
    with _batch_scheduling():
        distributed.init_process_group("gloo")
    _groups.clear()
    _groups["gloo"] = None
    atexit.register(_end_groups)


def _group_for(tensor: "Tensor") -> "ProcessGroup | None":
    """Return the group that carries this tensor. NCCL's is made for the first tensor on a GPU, so
    a run on the CPU never touches CUDA."""
    import torch.distributed as distributed

    if tensor.device.type == "cpu" or not distributed.is_nccl_available():
        return _groups["gloo"]  # Windows has no NCCL. Gloo carries a GPU's tensors, more slowly.
    if "nccl" not in _groups:
        _groups["nccl"] = distributed.new_group(backend="nccl")
    return _groups["nccl"]


def _end_groups() -> None:
    """Destroy the process groups that Upslope has made.

    The newest goes first, because destroying the default group also destroys all the others.
    """
    import torch.distributed as distributed

    while _groups:
        _, group = _groups.popitem()
        if distributed.is_initialized():
            distributed.destroy_process_group(group)


def _pin_to_a_core() -> None:
    """Keep this rank on a core of its own, if the machine has just as many cores as ranks. Gloo's
    threads then never displace another rank."""
    with suppress(AttributeError, OSError):  # Not every system can pin a process.
        cores = sorted(os.sched_getaffinity(0))
        if local_ranks() == len(cores):
            os.sched_setaffinity(0, {cores[local_rank()]})


@contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Keep the threads that start within the block from pushing another off its core as they wake.

    With a rank on every core, Gloo's threads otherwise hold each other up for whole time slices,
    and one sum of gradients takes milliseconds.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):  # Only Linux has such a policy.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


@contextmanager
def _explaining_a_lost_rank() -> Iterator[None]:
    """Turn torch's error from a failed exchange into a `RunError` that says where to look."""
    try:
        yield
    except RuntimeError as error:
        raise RunError(
            "Another rank has stopped, or cannot be reached. If it failed, its own output says "
            f"why. This one saw {describe(error):.300}"
        ) from error
