"""What the run folder and a dashboard cost, in default CartPole runs of two million steps.

Whole runs differ by more than that cost on a shared machine, so the time inside the code that only
a run with a folder executes is measured as well.
"""

import argparse
import runpy
import statistics
import tempfile
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import machine
import mlflow
from stopwatch import timing

import upslope
from upslope.run import callbacks
from upslope.run.action_log import ActionLog
from upslope.run.checkpointer import Checkpointer
from upslope.run.goal import BestKeeper
from upslope.storage.folder import RunFolder
from upslope.storage.logs import Logs

STEPS = 2_000_000
RECIPE = Path(__file__).parents[1] / "examples/dashboard.py"
PARTS = {
    "The folder, in all": [
        (RunFolder, "settle"),
        (ActionLog, "__init__"),
        (BestKeeper, "__call__"),
        *((Checkpointer, name) for name in ("__init__", "__call__", "checkpoint", "save")),
        *((callbacks, name) for name in ("write_status", "write_report")),
    ],
    "Of that, metrics and TensorBoard": [(Logs, "append")],
    "Of that, the report": [(callbacks, "write_report")],
}


def train(algorithm: Any, seed: int, saved: bool, **more: Any) -> tuple[float, list[float]]:
    """The seconds in all, and the share that each part took."""
    with tempfile.TemporaryDirectory(dir=".") as folder, timing(PARTS) as spent:
        out, started = folder if saved else None, time.perf_counter()
        upslope.train("CartPole-v1", algorithm, steps=STEPS, seed=seed, out=out, **more)
        seconds = time.perf_counter() - started
    return seconds, [part / seconds for part in spent.values()]


def mlflow_share(algorithm: Any) -> float:
    with tempfile.TemporaryDirectory(dir=".") as folder:
        mlflow.set_tracking_uri(f"sqlite:///{Path(folder).resolve()}/mlflow.db")
        with mlflow.start_run():
            recipe = SimpleNamespace(log=runpy.run_path(str(RECIPE))["to_mlflow"](STEPS))
            with timing({"log": [(recipe, "log")]}) as spent:
                seconds, _ = train(algorithm, 0, saved=False, on_update=recipe.log)
    return spent["log"] / seconds


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print(f"\n{machine.describe('mlflow-skinny')}\n")
    print(f"| Algorithm | Run | {' | '.join(PARTS)} | With over without (range) | MLflow |")
    print(f"|---|{'--:|' * (len(PARTS) + 3)}")
    for algorithm in upslope.PPO(), upslope.A2C():
        upslope.train("CartPole-v1", algorithm, steps=1)
        turns = [
            {saved: train(algorithm, seed, saved) for saved in [True, False][:: (-1) ** seed]}
            for seed in range(rounds)
        ]
        wholes, shares = zip(*(turn[True] for turn in turns), strict=True)
        parts = (f"{statistics.median(share):.1%}" for share in zip(*shares, strict=True))
        ratios = [turn[True][0] / turn[False][0] for turn in turns]
        print(
            f"| {type(algorithm).__name__} | {statistics.median(wholes):.0f} s "
            f"| {' | '.join(parts)} "
            f"| {statistics.median(ratios):.2f} ({min(ratios):.2f} to {max(ratios):.2f}) "
            f"| {mlflow_share(algorithm):.1%} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
