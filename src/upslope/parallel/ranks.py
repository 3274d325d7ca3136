"""The processes that `torchrun` starts to train one run together. Without it, there is one rank.

Nothing here imports torch until there are several.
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
from upslope.text import counted

if TYPE_CHECKING:
    from torch import Tensor

T = TypeVar("T")


@dataclass(frozen=True)
class Ranks:
    """Every rank has to make the same calls, in the same order."""

    rank: int = 0
    count: int = 1

    @property
    def first(self) -> bool:
        """It alone reads and writes the run folder."""
        return self.rank == 0

    def gather(self, own: T) -> list[T]:
        """What each rank gave, in their order."""
        if self.count == 1:
            return [own]
        given: list[Any] = [None] * self.count
        with _communicating() as distributed:
            distributed.all_gather_object(given, own, group=_groups["gloo"])
        return given

    def sum(self, tensor: "Tensor") -> None:
        """In place."""
        with _communicating() as distributed:
            distributed.all_reduce(tensor, group=_group_for(tensor, distributed))

    def copy_first(self, tensor: "Tensor") -> None:
        """In place."""
        with _communicating() as distributed:
            distributed.broadcast(tensor, 0, group=_group_for(tensor, distributed))


ALONE = Ranks()

_groups: dict[str, Any] = {}
"""The process groups that Upslope has made, by backend. None stands for the default group."""


@contextmanager
def process_group() -> Iterator[Ranks]:
    """Join the other ranks. An error ends Upslope's groups, so that no rank waits for this one.

    If the program has made the default group, that is left alone: it may be NCCL's, which carries
    no CPU tensors. Otherwise Upslope makes it, and keeps it for later runs.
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
            _pin_to_a_core()
            with _batch_scheduling():
                distributed.init_process_group("gloo")
            _groups.clear()
            _groups["gloo"] = None
            atexit.register(_leave)
    except (ValueError, RuntimeError) as error:
        raise InputError(
            f"WORLD_SIZE and MASTER_ADDR are set, but the other ranks cannot be joined: "
            f"{describe(error):.300}. Start them all with torchrun, or unset the two."
        ) from error
    try:
        yield Ranks(distributed.get_rank(), distributed.get_world_size())
    except BaseException:
        _leave()
        raise
    if is_a_guest:
        _leave()


def resolve_ranks(config: RunConfig, ranks: Ranks) -> RunConfig:
    """Record how many ranks there are, and warn if the settings come from another number."""
    if ranks.count > 1 and isinstance(config.algorithm, A3C):
        raise InputError("A3C starts workers of its own. Run it without torchrun, or use A2C.")
    if config.ranks and config.ranks != ranks.count and ranks.first:
        warnings.warn(
            f"These settings are from a run of {counted(config.ranks, 'rank')}, and this one has "
            f"{ranks.count}, so its batches differ. For the same, give torchrun that number.",
            stacklevel=1,
        )
    return config.replace(ranks=ranks.count if ranks.count > 1 else None)


def local_ranks() -> int:
    """How many `torchrun` has started on this machine."""
    count = os.environ.get("LOCAL_WORLD_SIZE", "")
    return int(count) if count.isdecimal() else 1


def local_rank() -> int:
    """This process's number among those."""
    return int(os.environ.get("LOCAL_RANK", 0))


def _group_for(tensor: "Tensor", distributed: Any) -> Any:
    """NCCL starts with the first tensor that is on a GPU, so a CPU run never touches CUDA."""
    if tensor.device.type == "cpu" or not distributed.is_nccl_available():
        return _groups["gloo"]  # Windows has no NCCL. Gloo carries a GPU's tensors, more slowly.
    if "nccl" not in _groups:
        _groups["nccl"] = distributed.new_group(backend="nccl")
    return _groups["nccl"]


def _pin_to_a_core() -> None:
    """Only if there are as many cores as ranks. Gloo's threads then never displace another rank."""
    with suppress(AttributeError, OSError):
        cores = sorted(os.sched_getaffinity(0))
        if local_ranks() == len(cores):
            os.sched_setaffinity(0, {cores[local_rank()]})


@contextmanager
def _batch_scheduling() -> Iterator[None]:
    """Threads that start within it do not push another off its core when they wake.

    With a rank on every core, Gloo's threads otherwise hold each other up for whole time slices,
    and one sum of gradients takes milliseconds.
    """
    with ExitStack() as stack:
        with suppress(AttributeError, OSError):  # Only Linux has such a policy.
            if os.sched_getscheduler(0) == os.SCHED_OTHER:
                os.sched_setscheduler(0, os.SCHED_BATCH, os.sched_param(0))
                stack.callback(os.sched_setscheduler, 0, os.SCHED_OTHER, os.sched_param(0))
        yield


def _leave() -> None:
    import torch.distributed as distributed

    while _groups:
        _, group = _groups.popitem()  # The newest first, since the default one ends them all.
        if distributed.is_initialized():
            distributed.destroy_process_group(group)


@contextmanager
def _communicating() -> Iterator[Any]:
    import torch.distributed as distributed

    try:
        yield distributed
    except RuntimeError as error:
        raise RunError(
            "Another rank has stopped, or cannot be reached. If it failed, its own output says "
            f"why. This one saw {describe(error):.300}"
        ) from error
