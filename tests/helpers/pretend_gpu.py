"""A stand-in for a GPU, which shows where tensors lie and what crosses over.

Tensors that are sent to "cuda" become meta tensors, and their numbers are kept aside on the CPU.
As on a GPU, NumPy cannot read them, and they mix with no CPU tensor but a scalar or an index.
"""

from contextlib import contextmanager
from unittest.mock import patch

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map

META, CPU = torch.device("meta"), torch.device("cpu")
CROSSING = {"aten.copy_", "aten._to_copy", "aten.index"}


class Renaming(TorchFunctionMode):
    def __torch_function__(self, function, types, args=(), kwargs=None):
        def renamed(value):
            return META if isinstance(value, str | torch.device) and str(value) == "cuda" else value

        if function is torch.device:
            return function(*args)
        if function is torch.Tensor.new_tensor and args[0].is_meta:  # It would skip `Memory`.
            return torch.tensor(args[1], dtype=args[0].dtype).to(META)
        if function is torch.Tensor.tolist:
            args = [args[0].cpu()]
        return function(*map(renamed, args), **{k: renamed(v) for k, v in (kwargs or {}).items()})


class Memory(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.real, self.pretended = {}, {}
        self.bytes_sent = self.waits = 0
        self.failed = False
        """As after a CUDA error, nothing on the device then works."""

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        with self:
            if (result := operator.decompose(*args, **kwargs)) is not NotImplemented:
                return result
        tensors = [leaf for leaf in tree_leaves((args, kwargs)) if isinstance(leaf, torch.Tensor)]
        there = any(tensor.is_meta for tensor in tensors)
        name, target = str(operator.overloadpacket), kwargs.get("device")
        here = [tensor for tensor in tensors if not tensor.is_meta and tensor.ndim]
        if there and here and name not in CROSSING:
            raise RuntimeError(f"{name} expected all tensors to be on the same device")
        lands_there = args[0].is_meta if name == "aten.copy_" else (target or META) == META
        if not there and target != META:
            return operator(*args, **kwargs)
        if self.failed:
            raise RuntimeError("CUDA error: an illegal memory access was encountered")
        self.bytes_sent += lands_there * sum(tensor.nbytes for tensor in here)
        self.waits += not lands_there or name == "aten._local_scalar_dense"
        args, kwargs = tree_map(self._revealed, (args, kwargs))
        result = operator(*args, **kwargs)
        return tree_map(self._hidden, result) if lands_there else result

    def _revealed(self, value):
        if isinstance(value, torch.Tensor) and value.is_meta:
            return _view(self.real[value.untyped_storage()._cdata], value)
        return CPU if isinstance(value, torch.device) else value

    def _hidden(self, value):
        if not isinstance(value, torch.Tensor):
            return value
        storage = value.untyped_storage()
        if storage._cdata not in self.pretended:
            pretended = torch.UntypedStorage(storage.nbytes(), device=META)
            self.pretended[storage._cdata], self.real[pretended._cdata] = pretended, storage
        return _view(self.pretended[storage._cdata], value)


def _view(storage, like):
    empty = torch.empty(0, dtype=like.dtype, device=storage.device)
    return empty.set_(storage, like.storage_offset(), like.shape, like.stride())


@contextmanager
def pretend_gpu():
    with (
        patch.multiple(torch.cuda, is_available=lambda: True, device_count=lambda: 1),
        Renaming(),
        Memory() as memory,
    ):
        yield memory
