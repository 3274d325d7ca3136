"""Steps a second of Upslope's PPO beside Stable-Baselines3's: in turns, warm, on one core.

Each timing covers the whole call, from making the envs to the last update. Turns are short and
many, because a shared machine changes speed from one second to the next.
"""

import argparse
import math
import os
import statistics
import time
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import gymnasium
import machine
import scipy.linalg  # noqa: F401  Loads the fused learner's BLAS, so that it is limited too.
import stable_baselines3
import torch
from stable_baselines3.common.vec_env import DummyVecEnv
from threadpoolctl import threadpool_limits

import upslope

EPOCHS = MINIBATCHES = 4
HIDDEN = (64, 64)
LR = 3e-4


class Shape(NamedTuple):
    env: str
    envs: int
    horizon: int
    steps: int


class Entrant(NamedTuple):
    backend: str
    native: bool
    """Whether Upslope gets the id, and so the env's own vector form, or the peer's factory."""


CASES = {
    Shape("CartPole-v1", 8, 128, 16_384): [
        Entrant("fused", native=True),
        Entrant("fused", native=False),
        Entrant("autograd", native=True),
        Entrant("autograd", native=False),
    ],
    Shape("CartPole-v1", 256, 32, 98_304): [
        Entrant("fused", native=True),
        Entrant("fused", native=False),
    ],
    Shape("Pendulum-v1", 8, 128, 16_384): [Entrant("fused", native=False)],
}


def train_peer(shape: Shape, steps: int, seed: int) -> int:
    """With no Monitor and no VecNormalize, so the peer does less work than Upslope does."""
    model = stable_baselines3.PPO(
        "MlpPolicy",
        DummyVecEnv([partial(gymnasium.make, shape.env)] * shape.envs),
        n_steps=shape.horizon,
        batch_size=shape.envs * shape.horizon // MINIBATCHES,
        n_epochs=EPOCHS,
        learning_rate=LR,
        policy_kwargs={"net_arch": {"pi": list(HIDDEN), "vf": list(HIDDEN)}},
        device="cpu",
        seed=seed,
    )
    return model.learn(steps).num_timesteps


def train_upslope(entrant: Entrant, shape: Shape, steps: int, seed: int) -> int:
    algorithm = upslope.PPO(
        envs=shape.envs,
        horizon=shape.horizon,
        epochs=EPOCHS,
        minibatches=MINIBATCHES,
        lr=LR,
        hidden=HIDDEN,
        target_kl=math.inf,
    )
    env = shape.env if entrant.native else partial(gymnasium.make, shape.env)
    run = upslope.train(env, algorithm, steps=steps, seed=seed, backend=entrant.backend)
    assert all(row["gradient_steps"] == EPOCHS * MINIBATCHES for row in run.metrics)
    return run.metrics[-1]["step"]


def speed(train: Callable[[Shape, int, int], int], shape: Shape, seed: int) -> float:
    started = time.perf_counter()
    return train(shape, shape.steps, seed) / (time.perf_counter() - started)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    rounds = parser.parse_args().rounds
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    torch.set_num_threads(1)
    threadpool_limits(1)

    print(machine.describe("stable-baselines3"), end="\n\n")
    print("| Env | Envs × horizon | Learner | Env form | Upslope | SB3 | Times SB3 (range) |")
    print("|---|---|---|---|--:|--:|--:|")
    for shape, entrants in CASES.items():
        trainers = [train_peer, *(partial(train_upslope, entrant) for entrant in entrants)]
        for train in trainers:
            train(shape, 1, 0)
        turns = [[speed(train, shape, seed) for train in trainers] for seed in range(rounds)]
        peer, *ours = zip(*turns, strict=True)
        for entrant, speeds in zip(entrants, ours, strict=True):
            ratios = [mine / theirs for mine, theirs in zip(speeds, peer, strict=True)]
            print(
                f"| {shape.env} | {shape.envs} × {shape.horizon} | {entrant.backend} "
                f"| {'native' if entrant.native else 'plain'} "
                f"| {statistics.median(speeds):,.0f} | {statistics.median(peer):,.0f} "
                f"| {statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f}) |",
                flush=True,
            )


if __name__ == "__main__":
    main()
