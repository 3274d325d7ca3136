"""The fused learner: a network's passes, its loss and its optimizer as Numba kernels.

A *kernel* is a Python function that Numba compiles to machine code. Start at `learner.py`, which
has the loss and Adam's step. The other modules serve it:

    actor.py          acting, and sharing a batch among threads
    distributions.py  samples, log-probabilities and entropies, with their gradients
    translation.py    turns a network into a program (program.py, memory_plan.py)
    passes.py         runs such a program
    turns.py          acts between the steps of Python envs (conversion.py)
    rollout.py        plays a compiled env's whole rollout
    pointers.py       what Numba lacks: pointers, and arithmetic on whole vectors (vectors.py)
"""

import functools
import zlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar, cast

import numba
from numba.core import codegen, event

from upslope.errors import log

Function = TypeVar("Function", bound=Callable[..., Any])


def _count_lanes() -> int:
    """Return how many float32 numbers fit in a vector of the CPU that Numba compiles for.

    That CPU is the host's, unless `NUMBA_CPU_FEATURES` or `NUMBA_CPU_NAME=generic` says otherwise.
    """
    features = numba.config.CPU_FEATURES
    if features is None:
        features = str(codegen.get_host_cpu_features())
    if "+avx512f" in features:
        return 16
    return 8


def _checksum_sources() -> int:
    """Return a checksum of every file whose code or constants a kernel uses."""
    package = Path(__file__).parents[2]
    sources: list[Path] = []
    for pattern in "backends/numba/*.py", "envs/compiled/definition.py", "policy/*.py":
        sources.extend(package.glob(pattern))
    checksum = 0
    for source in sorted(sources):
        checksum = zlib.crc32(source.read_bytes(), checksum)
    return checksum


LANES = _count_lanes()
"""The number of float32 numbers in one of the CPU's vectors."""

_CACHE_SUFFIX = f"_{_checksum_sources():08x}_{LANES}"
"""Ends the name under which each kernel is cached. The checksum is there because Numba's cache
watches only the kernel's own file. `LANES` is there because memory is laid out for that width, so
a kernel that was compiled for another would write out of bounds."""


def kernel(
    *, inner: bool = False, inline: bool = False, fastmath: str = ""
) -> Callable[[Function], Function]:
    """Return a decorator that compiles a function on first use, and keeps the result on disk.

    A kernel allocates nothing, and releases the GIL.

    Args:
        inner: Only other kernels will call it, which lets it compile sooner.
        inline: It is an inner kernel that is copied into its callers, so a call costs nothing.
        fastmath: The liberties that LLVM may take, separated by spaces. Never give `nnan`, which
            would hide the NaN that must stop a run.
    """
    called_from_python = not (inner or inline)
    options = {
        "nogil": True,
        "error_model": "numpy",  # A division by zero gives an infinity, and does not raise.
        "fastmath": set(fastmath.split()),
        "forceinline": inline,
        "_nrt": False,  # Numba's runtime counts references to arrays, which takes time.
        "no_cfunc_wrapper": True,
        "no_cpython_wrapper": not called_from_python,
    }

    def decorate(function: Function) -> Function:
        function.__qualname__ += _CACHE_SUFFIX
        try:
            return cast(Function, numba.njit(cache=called_from_python, **options)(function))
        except RuntimeError:  # Neither the package's folder nor the user's cache is writable.
            return cast(Function, numba.njit(**options)(function))

    return decorate


@functools.cache
def _announce_compiling_once() -> None:
    log.warning(
        "Compiling the fused learner. This takes some seconds, once: later runs load the result."
    )


class _CompileListener(event.Listener):  # type: ignore[misc]
    """Tells the user the reason for the wait, when Numba starts to compile one of these kernels."""

    def on_start(self, compilation: Any) -> None:
        function = compilation.data["dispatcher"].py_func
        if function.__module__.startswith(__package__):
            _announce_compiling_once()

    def on_end(self, compilation: Any) -> None:
        pass


event.register("numba:compile", _CompileListener())
