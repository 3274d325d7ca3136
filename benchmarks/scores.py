"""Measure final scores with default settings: for each seed, the mean of 50 new episodes."""

import argparse
import multiprocessing
import statistics
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from typing import NamedTuple

import machine
from tables import print_row

import upslope


class Task(NamedTuple):
    """What to train, and the score at which a seed has solved the env."""

    algorithm: str
    env: str
    steps: int
    target: float


TASKS = [
    Task("PPO", "CartPole-v1", 100_000, 475),
    Task("PPO", "Acrobot-v1", 500_000, -90),
    Task("PPO", "Pendulum-v1", 300_000, -200),
    Task("PPO", "Taxi-v4", 500_000, 7),
    Task("A2C", "CartPole-v1", 300_000, 475),
    Task("A3C", "CartPole-v1", 500_000, 475),
    Task("REINFORCE", "CartPole-v1", 500_000, 475),
]


def score(task, seed):
    algorithm_class = getattr(upslope, task.algorithm)
    algorithm = algorithm_class(env_workers=0)  # The seeds fill the cores.
    run = upslope.train(task.env, algorithm, steps=task.steps, seed=seed)
    return upslope.evaluate(run.policy, task.env, episodes=50, seed=100 * seed).mean


def print_scores(task, scores):
    solved = sum(seed_score >= task.target for seed_score in scores)
    print_row(
        task.algorithm,
        task.env,
        f"{task.steps:,}",
        task.target,
        f"{solved} of {len(scores)}",
        f"{statistics.median(scores):.1f}",
        f"{min(scores):.1f}",
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=20)
    parser.add_argument("--first-seed", type=int, default=2000, help="Tuning used seeds below 100.")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)

    print(machine.describe(), end="\n\n")
    print("| Algorithm | Env | Steps | Target | Seeds that reach it | Median | Worst |")
    print("|---|---|--:|--:|--:|--:|--:|")
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        # All runs are queued before any is awaited, so that no core idles between rows.
        queued = {}
        for task in TASKS:
            queued[task] = pool.map(partial(score, task), seeds)
        for task, scores in queued.items():
            print_scores(task, list(scores))


if __name__ == "__main__":
    main()
