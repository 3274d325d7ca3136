"""Measure the peak resident memory of `upslope train ppo CartPole-v1`, in fresh processes."""

import os
import subprocess
import sys
import tempfile

import machine
from tables import print_row

# The runs share a cache of kernels, which the first one fills.
RUNS = [(10**6, "compiled"), (10**6, "cached"), (10**7, "cached")]


def measure(steps, kernel_cache):
    """Train in a new process, and return its peak memory in megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-m", "upslope", "train", "ppo", "CartPole-v1"]
        command += [f"--steps={steps}", f"--out={folder}"]
        process = subprocess.Popen(
            command,
            env=os.environ | {"NUMBA_CACHE_DIR": kernel_cache},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    return machine.peak_megabytes(usage)


def main():
    print("\n| Steps | Kernels | Peak memory |\n|--:|---|--:|")
    with tempfile.TemporaryDirectory() as kernel_cache:
        for steps, kernels in RUNS:
            megabytes = measure(steps, kernel_cache)
            print_row(f"{steps:,}", kernels, f"{megabytes:.0f} MB")


if __name__ == "__main__":
    main()
