"""Steps a second of Upslope's PPO beside its peers', at equal settings: warm, on one core.

Each library has a process, and they take turns. Turns are short and many, because a shared machine
changes speed from one second to the next.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from typing import Any, NamedTuple

import gymnasium
import machine
import peers

import upslope

EPOCHS = MINIBATCHES = 4
HIDDEN = 64
LR = 3e-4
LONGER = 8
"""Those with compiled envs take this many times the steps, so that turns last about as long."""


class Shape(NamedTuple):
    env: str
    envs: int
    horizon: int
    steps: int

    @property
    def make(self) -> peers.Make:
        return partial(gymnasium.make, self.env)

    @property
    def minibatch(self) -> int:
        return self.envs * self.horizon // MINIBATCHES


SHAPES = [
    Shape("CartPole-v1", 8, 128, 16_384),
    Shape("CartPole-v1", 256, 32, 98_304),
    Shape("Pendulum-v1", 8, 128, 16_384),
]


def train_upslope(backend: str, by_id: bool, shape: Shape, seed: int) -> int:
    """Given the id, it takes the env's own vector form, where there is one."""
    algorithm = upslope.PPO(
        envs=shape.envs,
        horizon=shape.horizon,
        epochs=EPOCHS,
        minibatches=MINIBATCHES,
        lr=LR,
        hidden=(HIDDEN, HIDDEN),
        target_kl=math.inf,
    )
    env = shape.env if by_id else shape.make
    run = upslope.train(env, algorithm, steps=shape.steps, seed=seed, backend=backend)
    assert all(row["gradient_steps"] == EPOCHS * MINIBATCHES for row in run.metrics)
    return run.metrics[-1]["step"]


def baselines_model(peer: str, shape: Shape, seed: int) -> Any:
    return peers.baselines_model(
        peer,
        shape.make,
        shape.envs,
        seed,
        n_steps=shape.horizon,
        batch_size=shape.minibatch,
        n_epochs=EPOCHS,
        learning_rate=LR,
        policy_kwargs={"net_arch": {"pi": [HIDDEN] * 2, "vf": [HIDDEN] * 2}},
    )


def train_sb3(shape: Shape, seed: int) -> int:
    return baselines_model("SB3", shape, seed).learn(shape.steps).num_timesteps


@cache
def sbx_model(shape: Shape) -> Any:
    """One for all turns, since each new model is compiled again."""
    return baselines_model("sbx", shape, 0)


def train_sbx(shape: Shape, _: int) -> int:
    return sbx_model(shape).learn(shape.steps).num_timesteps


@cache
def rltools_loop(native: bool, shape: Shape) -> Any:
    """One for all turns, since making one calls the compiler."""
    return peers.rltools_loop(
        shape.make,
        f"speed_{shape.env[:4]}_{shape.envs}_{native}",
        0,
        native,
        TOTAL_STEP_LIMIT=10**9,
        N_ENVIRONMENTS=shape.envs,
        ON_POLICY_RUNNER_STEPS_PER_ENV=shape.horizon,
        BATCH_SIZE=shape.minibatch,
        N_EPOCHS=EPOCHS,
        OPTIMIZER_ALPHA=LR,
        ACTOR_HIDDEN_DIM=HIDDEN,
        CRITIC_HIDDEN_DIM=HIDDEN,
        ACTOR_ACTIVATION_FUNCTION="FAST_TANH",
        CRITIC_ACTIVATION_FUNCTION="FAST_TANH",
    )


def train_rltools(native: bool, shape: Shape, _: int) -> int:
    for _ in range(shape.steps // (shape.envs * shape.horizon)):
        rltools_loop(native, shape).step()
    return shape.steps


@cache
def jax_trainer(shape: Shape) -> Callable[[int], float]:
    from jax_ppo import trainer

    updates = shape.steps // (shape.envs * shape.horizon)
    return trainer(shape.env, shape.envs, shape.horizon, updates, EPOCHS, MINIBATCHES, HIDDEN, LR)


def train_jax(shape: Shape, seed: int) -> int:
    length = jax_trainer(shape)(seed)
    assert length > 100, "It did not learn."
    return shape.steps


def train_compiled(shape: Shape, seed: int) -> int:
    name = f"upslope/Compiled{shape.env.partition('-')[0]}-v0"
    return train_upslope("fused", True, shape._replace(env=name), seed)


Train = Callable[[Shape, int], int]
COMPILED: dict[str, Train] = {
    "RLtools, C++ env": partial(train_rltools, True),
    "JAX with gymnax": train_jax,
    "Upslope, compiled env": train_compiled,
}
CARTPOLE_ONLY = "RLtools, C++ env", "JAX with gymnax"
ENTRANTS: dict[str, Train] = {
    "SB3": train_sb3,
    "sbx": train_sbx,
    "RLtools": partial(train_rltools, False),
    "Upslope": partial(train_upslope, "fused", True),
    "Upslope, plain envs": partial(train_upslope, "fused", False),
    "Upslope, autograd": partial(train_upslope, "autograd", True),
    **COMPILED,
}


def speed(name: str, shape: Shape, seed: int) -> float:
    if name in CARTPOLE_ONLY and shape.env != "CartPole-v1":
        return math.nan
    if name in COMPILED:
        shape = shape._replace(steps=LONGER * shape.steps)
    started = time.perf_counter()
    return ENTRANTS[name](shape, seed) / (time.perf_counter() - started)


def cell(speeds: list[float], of_sb3: list[float]) -> str:
    if math.isnan(speeds[0]):
        return ""
    ratios = [mine / theirs for mine, theirs in zip(speeds, of_sb3, strict=True)]
    times = f"{statistics.median(ratios):.1f}× ({min(ratios):.1f} to {max(ratios):.1f})"
    return f"{statistics.median(speeds):,.0f}" + f", {times}" * (speeds is not of_sb3)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--without", nargs="+", choices=list(ENTRANTS)[1:], default=[])
    arguments = parser.parse_args()
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    os.environ["OMP_NUM_THREADS"] = "1"

    print(machine.describe("stable-baselines3", "sbx-rl", "jax", "gymnax", "rltools"), end="\n\n")
    with ExitStack() as stack:
        spawn = multiprocessing.get_context("spawn")
        processes = {
            name: stack.enter_context(ProcessPoolExecutor(1, spawn))
            for name in ENTRANTS
            if name not in arguments.without
        }
        cells: dict[str, list[str]] = {name: [] for name in processes}
        for shape in SHAPES:
            speeds: dict[str, list[float]] = {name: [] for name in processes}
            for seed in range(1 + arguments.rounds):
                for name, process in processes.items():
                    measured = process.submit(speed, name, shape, seed).result()
                    speeds[name] += [measured] if seed else []  # The first turn warms up.
            for name in processes:
                cells[name].append(cell(speeds[name], speeds["SB3"]))
    titles = (f"{shape.env}, {shape.envs} × {shape.horizon}" for shape in SHAPES)
    print(f"| | {' | '.join(titles)} |\n|---|{'--:|' * len(SHAPES)}")
    for name, row in cells.items():
        print(f"| {name} | {' | '.join(row)} |")


if __name__ == "__main__":
    main()
