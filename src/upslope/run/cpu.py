"""Names the kind of CPU, on which a run's rounding depends."""

import os
from functools import cache

from llvmlite import binding


@cache
def cpu_kind() -> str:
    """Return LLVM's name for this CPU, such as `znver3`, and any target that Numba was given.

    NumPy, torch and Numba each choose their code by the CPU, and so add in different orders.
    """
    kind = str(binding.get_host_cpu_name())
    for variable in "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX":
        if variable in os.environ:
            kind += f" {variable}={os.environ[variable]}"
    return kind
