"""The fused learner: a network's passes, its loss and its optimizer as Numba kernels."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import event

from upslope.errors import log

Function = TypeVar("Function", bound=Callable[..., Any])

_PACKAGE = Path(__file__).parents[2]
_FOLDERS = "backends/numba", "envs/compiled", "policy"
_SOURCES = sorted(source for folder in _FOLDERS for source in (_PACKAGE / folder).glob("*.py"))
_VERSION = zlib.crc32(b"".join(source.read_bytes() for source in _SOURCES))
"""Of every file whose code or constants a kernel uses. Numba's cache watches only the kernel's own
file, so this goes into the name that the kernel is cached under."""


def kernel(*, inner: bool = False, fastmath: str = "") -> Callable[[Function], Function]:
    """Compile on first use, and keep the result on disk. A kernel allocates nothing, and releases
    the GIL. An `inner` one can be called only from other kernels, and compiles sooner.

    `fastmath` names LLVM's liberties. Never give it `nnan`, which would hide the NaN that must stop
    a run.
    """
    options = {"nogil": True, "error_model": "numpy", "fastmath": set(fastmath.split())}
    options |= {"_nrt": False, "no_cfunc_wrapper": True, "no_cpython_wrapper": inner}

    def compiled(function: Function) -> Function:
        function.__qualname__ += f"_{_VERSION:08x}"
        try:
            return cast(Function, numba.njit(cache=not inner, **options)(function))
        except RuntimeError:  # Neither the package's folder nor the user's cache is writable.
            return cast(Function, numba.njit(**options)(function))

    return compiled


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
