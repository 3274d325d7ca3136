"""Measure what the run folder and a dashboard cost, in default CartPole runs of two million steps.

Whole runs differ by more than that cost on a shared machine, so the time inside the code that only
a run with a folder executes is measured as well.
"""

import argparse
import runpy
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path
from types import SimpleNamespace

import machine
import mlflow
from stopwatch import timing
from tables import median_and_range, paired_ratios, print_header, print_row

import upslope
from upslope.checkpoint.action_log import ActionLog
from upslope.checkpoint.checkpointer import Checkpointer
from upslope.run import status
from upslope.run.goal import BestKeeper
from upslope.storage.folder import RunFolder
from upslope.storage.logs import Logs

STEPS = 2_000_000
DASHBOARD_EXAMPLE = Path(__file__).parents[1] / "examples/dashboard.py"
PARTS = {
    "The folder, in all": [
        (RunFolder, "settle"),
        (ActionLog, "__init__"),
        (BestKeeper, "__call__"),
        (Checkpointer, "__init__"),
        (Checkpointer, "__call__"),
        (Checkpointer, "checkpoint"),
        (Checkpointer, "save"),
        (status, "write_status"),
        (status, "write_report"),
    ],
    "Of that, metrics and TensorBoard": [(Logs, "append")],
    "Of that, the report": [(status, "write_report")],
}


def train(algorithm, seed, with_folder, on_update=None):
    """Train once. Return the seconds in all, and the seconds by the title of each part."""
    with tempfile.TemporaryDirectory(dir=".") as folder, timing(PARTS) as spent:
        out = folder if with_folder else None
        started = time.perf_counter()
        upslope.train(
            "CartPole-v1", algorithm, steps=STEPS, seed=seed, out=out, on_update=on_update
        )
        seconds = time.perf_counter() - started
    return seconds, spent


def mlflow_share(algorithm):
    """Return the share of a run's time that goes to logging its metrics, in a SQLite store."""
    with tempfile.TemporaryDirectory(dir=".") as folder:
        mlflow.set_tracking_uri(f"sqlite:///{Path(folder).resolve()}/mlflow.db")
        with mlflow.start_run():
            example = runpy.run_path(str(DASHBOARD_EXAMPLE))
            # `timing` can only wrap a function that is an attribute of something.
            dashboard = SimpleNamespace(log=example["to_mlflow"](STEPS))
            with timing({"log": [(dashboard, "log")]}) as spent:
                seconds, _ = train(algorithm, seed=0, with_folder=False, on_update=dashboard.log)
    return spent["log"] / seconds


def measure(algorithm, rounds):
    """Train with a folder and without in each round, and print the algorithm's row."""
    upslope.train("CartPole-v1", algorithm, steps=1)  # To compile.
    seconds_with = []
    seconds_without = []
    shares = defaultdict(list)
    order = [True, False]
    for seed in range(rounds):
        for with_folder in order:
            seconds, spent = train(algorithm, seed, with_folder)
            if with_folder:
                seconds_with.append(seconds)
                for title in PARTS:
                    shares[title].append(spent[title] / seconds)
            else:
                seconds_without.append(seconds)
        order.reverse()  # Each goes first in turn.

    cells = [type(algorithm).__name__, f"{statistics.median(seconds_with):.0f} s"]
    for title in PARTS:
        cells.append(f"{statistics.median(shares[title]):.1%}")
    cells.append(median_and_range(paired_ratios(seconds_with, seconds_without), ".2f"))
    cells.append(f"{mlflow_share(algorithm):.1%}")
    print_row(*cells)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(f"\n{machine.describe('mlflow-skinny')}\n")
    print_header(["Algorithm"], ["Run", *PARTS, "With over without (range)", "MLflow"])
    measure(upslope.PPO(), arguments.rounds)
    measure(upslope.A2C(), arguments.rounds)


if __name__ == "__main__":
    main()
