"""Where a figure was measured."""

import platform
import re
from importlib.metadata import version
from pathlib import Path


def describe(*packages: str) -> str:
    info = Path("/proc/cpuinfo")
    model = re.search(r"model name\s*: (.*)", info.read_text()) if info.exists() else None
    versions = [f"{name} {version(name)}" for name in ("torch", "numba", "gymnasium", *packages)]
    processor = model[1] if model else platform.machine()
    return ", ".join([processor, f"Python {platform.python_version()}", *versions])
