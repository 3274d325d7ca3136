"""Peak resident memory of `upslope train ppo CartPole-v1`, a fresh process for each length."""

import os
import subprocess
import sys
import tempfile


def peak_megabytes(arguments: list[str], **environment: str) -> float:
    """Of one `upslope` command."""
    command = [sys.executable, "-m", "upslope", *arguments]
    process = subprocess.Popen(
        command,
        env={**os.environ, **environment},
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit(f"This failed: {' '.join(command)}")
    return usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def main() -> None:
    print("\n| Steps | Kernels | Peak memory |\n|--:|---|--:|")
    with tempfile.TemporaryDirectory() as cache:
        for steps, kernels in [(10**6, "compiled"), (10**6, "cached"), (10**7, "cached")]:
            with tempfile.TemporaryDirectory() as folder:
                arguments = ["train", "ppo", "CartPole-v1", f"--steps={steps}", f"--out={folder}"]
                peak = peak_megabytes(arguments, NUMBA_CACHE_DIR=cache)
            print(f"| {steps:,} | {kernels} | {peak:.0f} MB |", flush=True)


if __name__ == "__main__":
    main()
