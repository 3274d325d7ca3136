"""How soon `upslope train ppo CartPole-v1` makes its first update, and how fast it then trains.

To compare with another version, name the `src` folder of its checkout. The two take turns, each in
a fresh process with its kernels cached, or with `--cold`, compiled anew.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import machine

STEPS = 300_000


def measure(source: Path, cold: bool) -> tuple[float, float, float]:
    """Seconds until the first row of metrics, steps a second after it, and peak megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        metrics = Path(folder, "run/metrics.jsonl")
        words = "train", "ppo", "CartPole-v1", f"--steps={STEPS}", f"--out={folder}/run"
        cache = {"NUMBA_CACHE_DIR": str(Path(folder, "kernels"))} if cold else {}
        started = time.perf_counter()
        process = subprocess.Popen(
            [sys.executable, "-m", "upslope", *words],
            env={**os.environ, **cache, "PYTHONPATH": str(source.absolute())},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
        )
        while not (metrics.exists() and metrics.stat().st_size):
            if process.poll() is not None:
                sys.exit(f"The run from {source} failed.")
            time.sleep(0.005)
        seconds = time.perf_counter() - started
        *_, usage = os.wait4(process.pid, 0)
        first, *_, last = map(json.loads, metrics.read_text().splitlines())
    speed = (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])
    return seconds, speed, usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6


def summary(numbers: list[float], form: str) -> str:
    return f"{statistics.median(numbers):{form}} ({min(numbers):{form}} to {max(numbers):{form}})"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", nargs="?", type=Path, metavar="SRC")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cold", action="store_true")
    arguments = parser.parse_args()
    sources = [Path(__file__).parents[1] / "src", *filter(None, [arguments.other])]
    _, *rounds = (
        [measure(source, arguments.cold) for source in sources] for _ in range(1 + arguments.rounds)
    )

    print(f"\n{machine.describe()}\n")
    print("| Source | First update, s | Steps a second | Peak memory, MB |\n|---|--:|--:|--:|")
    for source, turns in zip(sources, zip(*rounds, strict=True), strict=True):
        cells = map(summary, zip(*turns, strict=True), (".2f", ",.0f", ".0f"))
        print(f"| {source} | {' | '.join(cells)} |")
    if arguments.other:
        ratios = ([ours[i] / theirs[i] for ours, theirs in rounds] for i in range(3))
        print(f"| Ratio | {' | '.join(summary(each, '.2f') for each in ratios)} |")


if __name__ == "__main__":
    main()
