"""Measure what it costs a default run to say whether it has learned, over its training time."""

import statistics
import tempfile
import time
from pathlib import Path

from stopwatch import timing

import upslope
from upslope.report.learning import learning_of
from upslope.report.run_data import read_run_data
from upslope.run import status

THERMOSTAT = f"{Path(__file__).parents[1]}/examples/thermostat.py:Thermostat"
ENVS = ["CartPole-v1", "Pendulum-v1", "upslope/Routing-v0", THERMOSTAT, "Acrobot-v1"]
SEEDS = range(1000, 1005)
PARTS = {"Play after training": [(status, "final_scores")]}


def measure(env, seed):
    """Train once. Return the verdict's cost over the training time, and what it compared with."""
    with tempfile.TemporaryDirectory() as folder, timing(PARTS) as spent:
        out = Path(folder, "run")
        run = upslope.train(env, upslope.PPO(), seed=seed, out=out)
        started = time.perf_counter()
        learning = learning_of(read_run_data(out))
        judging_seconds = time.perf_counter() - started
    share = (spent.total() + judging_seconds) / run.metrics[-1]["seconds"]
    if learning is None:
        return share, "nothing"
    return share, learning.against


def main():
    for env in ENVS:
        shares = []
        baselines = set()
        for seed in SEEDS:
            share, baseline = measure(env, seed)
            shares.append(share)
            baselines.add(baseline)
        median = statistics.median(shares)
        print(f"{Path(env).name}: median {median:.2%}, most {max(shares):.2%},", *baselines)


if __name__ == "__main__":
    main()
