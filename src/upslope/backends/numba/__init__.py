"""The fused learner: a network's passes, its loss and its optimizer as Numba kernels."""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import codegen, event

from upslope.errors import log

Function = TypeVar("Function", bound=Callable[..., Any])


def _target_features() -> str:
    """Return the CPU features that Numba compiles for. They are the host's, unless
    `NUMBA_CPU_FEATURES` or `NUMBA_CPU_NAME=generic` says otherwise."""
    chosen: str | None = numba.config.CPU_FEATURES
    if chosen is not None:
        return chosen
    return str(codegen.get_host_cpu_features())


LANES = 16 if "+avx512f" in _target_features() else 8
"""The float32 numbers in a vector. Memory is laid out for this width, so a kernel that was compiled
for another would write out of bounds. It is therefore part of each kernel's name in the cache."""

_PACKAGE = Path(__file__).parents[2]
_PATTERNS = "backends/numba/*.py", "envs/compiled/definition.py", "policy/*.py"
_SOURCES = sorted(source for pattern in _PATTERNS for source in _PACKAGE.glob(pattern))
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
        function.__qualname__ += f"_{_VERSION:08x}_{LANES}"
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
