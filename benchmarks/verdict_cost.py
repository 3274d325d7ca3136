"""What it costs a default run to say whether it has learned, as a share of its training time."""

import statistics
import tempfile
import time
from pathlib import Path
from typing import Any

import upslope
from upslope.report.learning import learning_of
from upslope.report.run_data import read_run_data
from upslope.run import callbacks

THERMOSTAT = f"{Path(__file__).parents[1]}/examples/thermostat.py:Thermostat"
SEEDS = range(1000, 1005)


def share(env: str, seed: int) -> tuple[float, str]:
    play, seconds = callbacks.final_scores, []

    def timed(setup: Any) -> Any:
        started = time.perf_counter()
        returns = play(setup)
        seconds.append(time.perf_counter() - started)
        return returns

    callbacks.final_scores = timed
    with tempfile.TemporaryDirectory() as folder:
        run = upslope.train(env, seed=seed, out=Path(folder, "run"))
        started = time.perf_counter()
        learning = learning_of(read_run_data(Path(folder, "run")))
        seconds.append(time.perf_counter() - started)
    callbacks.final_scores = play
    return sum(seconds) / run.metrics[-1]["seconds"], learning.against if learning else "nothing"


if __name__ == "__main__":
    for env in "CartPole-v1", "Pendulum-v1", "upslope/Routing-v0", THERMOSTAT, "Acrobot-v1":
        shares, baselines = zip(*(share(env, seed) for seed in SEEDS), strict=True)
        print(
            f"{Path(env).name}: median {statistics.median(shares):.2%}, most {max(shares):.2%},",
            *set(baselines),
        )
