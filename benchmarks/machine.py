"""The machine that a benchmark runs on: its description, its cores and its memory."""

import os
import platform
import re
import sys
from importlib.metadata import version
from pathlib import Path


def describe(*packages):
    """Return a line that names the processor, and the versions of Python and of the packages."""
    parts = [_processor_name(), f"Python {platform.python_version()}"]
    for package in ("torch", "numba", "gymnasium", *packages):
        parts.append(f"{package} {version(package)}")
    return ", ".join(parts)


def _processor_name():
    cpu_info = Path("/proc/cpuinfo")
    if cpu_info.exists():
        model = re.search(r"model name\s*: (.*)", cpu_info.read_text())
        if model:
            return model[1]
    return platform.machine()


def use_one_core():
    """Keep this process and those that it starts on a single core, where the system allows it."""
    if hasattr(os, "sched_setaffinity"):
        last_core = max(os.sched_getaffinity(0))
        os.sched_setaffinity(0, {last_core})


def peak_megabytes(usage):
    """Return a process's peak resident memory, from the resource usage that `os.wait4` gives."""
    if sys.platform == "darwin":  # macOS counts in bytes, and Linux in KiB.
        return usage.ru_maxrss / 1e6
    return usage.ru_maxrss * 1024 / 1e6
