"""Measure how soon `upslope train ppo CartPole-v1` makes its first update, and its speed after.

To compare with another version, name the `src` folder of its checkout. The two take turns, each in
a fresh process with its kernels cached, or with `--cold`, compiled anew.
"""

import argparse
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import machine
from metrics import read_metrics, speed_after_first_update
from tables import median_and_range, paired_ratios, print_row

STEPS = 300_000


class Measurement(NamedTuple):
    """The figures of one run, in the order of the table's columns."""

    seconds_to_first_update: float
    steps_a_second: float
    peak_megabytes: float


def measure(source, cold):
    """Train once, with the package that is in the folder `source`."""
    with tempfile.TemporaryDirectory() as folder:
        run = Path(folder, "run")
        command = [sys.executable, "-m", "upslope", "train", "ppo", "CartPole-v1"]
        command += [f"--steps={STEPS}", f"--out={run}"]
        variables = os.environ | {"PYTHONPATH": str(source.absolute())}
        if cold:
            variables["NUMBA_CACHE_DIR"] = str(Path(folder, "kernels"))
        metrics_file = run / "metrics.jsonl"

        started = time.perf_counter()
        process = subprocess.Popen(
            command, env=variables, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL
        )
        while not (metrics_file.exists() and metrics_file.stat().st_size):
            if process.poll() is not None:
                sys.exit(f"The run from {source} failed.")
            time.sleep(0.005)
        seconds = time.perf_counter() - started
        _, _, usage = os.wait4(process.pid, 0)
        speed = speed_after_first_update(read_metrics(run))
    return Measurement(seconds, speed, machine.peak_megabytes(usage))


def print_figures(source, measurements):
    seconds, speeds, megabytes = zip(*measurements, strict=True)
    print_row(
        source,
        median_and_range(seconds, ".2f"),
        median_and_range(speeds, ",.0f"),
        median_and_range(megabytes, ".0f"),
    )


def print_ratios(measurements, other_measurements):
    """Print the row that divides each figure by the other version's, round by round."""
    ratios_by_round = []
    for measurement, other_measurement in zip(measurements, other_measurements, strict=True):
        ratios_by_round.append(paired_ratios(measurement, other_measurement))
    cells = ["Ratio"]
    for ratios in zip(*ratios_by_round, strict=True):
        cells.append(median_and_range(ratios, ".2f"))
    print_row(*cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("other", nargs="?", type=Path, metavar="SRC")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cold", action="store_true")
    arguments = parser.parse_args()
    source = Path(__file__).parents[1] / "src"

    measurements = []
    other_measurements = []
    for _ in range(1 + arguments.rounds):
        measurements.append(measure(source, arguments.cold))
        if arguments.other:
            other_measurements.append(measure(arguments.other, arguments.cold))
    # The first round only warms up.
    measurements = measurements[1:]
    other_measurements = other_measurements[1:]

    print(f"\n{machine.describe()}\n")
    print("| Source | First update, s | Steps a second | Peak memory, MB |\n|---|--:|--:|--:|")
    print_figures(source, measurements)
    if arguments.other:
        print_figures(arguments.other, other_measurements)
        print_ratios(measurements, other_measurements)


if __name__ == "__main__":
    main()
