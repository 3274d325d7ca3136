"""The fused learner: an MLP's passes, loss and optimizer as Numba kernels.

Numba's cache notices a change only in a kernel's own file. So a kernel calls no kernel, and reads
no constant, from another file: such values arrive as arguments.
"""

import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

import numba
from numba.core import event

from upslope.errors import log

Function = TypeVar("Function", bound=Callable[..., Any])

# Enough freedom to vectorize sums. Full fastmath would also assume that NaN never occurs, and
# hide the ones that must stop a run.
_OPTIONS = {"fastmath": {"contract", "reassoc", "nsz"}, "error_model": "numpy"}


def kernel(function: Function) -> Function:
    """Compile on first use, and keep the result on disk."""
    try:
        return cast(Function, numba.njit(cache=True, **_OPTIONS)(function))
    except RuntimeError:  # Neither the package's folder nor the user's cache is writable.
        return cast(Function, numba.njit(**_OPTIONS)(function))


@functools.cache
def _log_compiling() -> None:
    log.warning(
        "Compiling the fused learner. This takes some seconds, once: later runs load the result."
    )


class _CompileListener(event.Listener):  # type: ignore[misc]
    def on_start(self, started: Any) -> None:
        if started.data["dispatcher"].py_func.__module__.startswith(__package__):
            _log_compiling()

    def on_end(self, ended: Any) -> None:
        pass


event.register("numba:compile", _CompileListener())
