"""Measure the steps a second of Upslope's PPO and its peers', at equal settings: warm, on one core.

An entrant is a library, or one way to use it. Each has a process, and they take turns. Turns are
short and many, because a shared machine changes speed from one second to the next.
"""

import argparse
import math
import multiprocessing
import os
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from functools import cache, partial
from typing import NamedTuple

import gymnasium
import machine
import peers
from tables import median_and_range, paired_ratios, print_row

import upslope

EPOCHS = 4
MINIBATCHES = 4
HIDDEN = 64
LR = 3e-4
# Entrants with compiled envs take this many times the steps, so that turns last about as long.
COMPILED_STEPS_FACTOR = 8


class Workload(NamedTuple):
    """One turn's training: `steps` in all, in rollouts of `horizon` steps on `envs` copies."""

    env: str
    envs: int
    horizon: int
    steps: int

    @property
    def make_env(self):
        return partial(gymnasium.make, self.env)

    @property
    def minibatch_size(self):
        return self.envs * self.horizon // MINIBATCHES

    @property
    def updates(self):
        return self.steps // (self.envs * self.horizon)


WORKLOADS = [
    Workload("CartPole-v1", envs=8, horizon=128, steps=16_384),
    Workload("CartPole-v1", envs=256, horizon=32, steps=98_304),
    Workload("Pendulum-v1", envs=8, horizon=128, steps=16_384),
]


def train_upslope(workload, seed, backend="fused", plain_envs=False):
    """Train on the env's own vector form, where there is one, or with `plain_envs` on copies."""
    algorithm = upslope.PPO(
        envs=workload.envs,
        horizon=workload.horizon,
        epochs=EPOCHS,
        minibatches=MINIBATCHES,
        lr=LR,
        hidden=(HIDDEN, HIDDEN),
        target_kl=math.inf,
    )
    env = workload.make_env if plain_envs else workload.env
    run = upslope.train(env, algorithm, steps=workload.steps, seed=seed, backend=backend)
    for row in run.metrics:
        assert row["gradient_steps"] == EPOCHS * MINIBATCHES
    return run.metrics[-1]["step"]


def train_upslope_compiled(workload, seed):
    task = workload.env.partition("-")[0]
    return train_upslope(workload._replace(env=f"upslope/Compiled{task}-v0"), seed)


def baselines_model(peer, workload, seed):
    """Return the PPO of "SB3" or of "sbx", with the settings that all entrants share."""
    return peers.baselines_model(
        peer,
        workload.make_env,
        workload.envs,
        seed,
        n_steps=workload.horizon,
        batch_size=workload.minibatch_size,
        n_epochs=EPOCHS,
        learning_rate=LR,
        policy_kwargs={"net_arch": {"pi": [HIDDEN, HIDDEN], "vf": [HIDDEN, HIDDEN]}},
    )


def train_sb3(workload, seed):
    return baselines_model("SB3", workload, seed).learn(workload.steps).num_timesteps


@cache
def sbx_model(workload):
    """Return one model for all turns, since each new model is compiled again."""
    return baselines_model("sbx", workload, seed=0)


def train_sbx(workload, _seed):
    return sbx_model(workload).learn(workload.steps).num_timesteps


@cache
def rltools_loop(workload, native):
    """Return one training loop for all turns, since making one calls the compiler."""
    return peers.rltools_loop(
        workload.make_env,
        name=f"speed_{workload.env[:4]}_{workload.envs}_{native}",
        seed=0,
        native=native,
        TOTAL_STEP_LIMIT=10**9,
        N_ENVIRONMENTS=workload.envs,
        ON_POLICY_RUNNER_STEPS_PER_ENV=workload.horizon,
        BATCH_SIZE=workload.minibatch_size,
        N_EPOCHS=EPOCHS,
        OPTIMIZER_ALPHA=LR,
        ACTOR_HIDDEN_DIM=HIDDEN,
        CRITIC_HIDDEN_DIM=HIDDEN,
        ACTOR_ACTIVATION_FUNCTION="FAST_TANH",
        CRITIC_ACTIVATION_FUNCTION="FAST_TANH",
    )


def train_rltools(workload, _seed, native=False):
    loop = rltools_loop(workload, native)
    for _ in range(workload.updates):
        loop.step()
    return workload.steps


@cache
def jax_trainer(workload):
    """Return one trainer for all turns, since each new one is compiled again."""
    from jax_ppo import Trainer

    return Trainer(
        workload.env,
        envs=workload.envs,
        horizon=workload.horizon,
        updates=workload.updates,
        epochs=EPOCHS,
        minibatches=MINIBATCHES,
        width=HIDDEN,
        lr=LR,
    )


def train_jax(workload, seed):
    episode_length = jax_trainer(workload).train(seed)
    assert episode_length > 100, "It did not learn."
    return workload.steps


# Each function takes a workload and a seed, trains, and returns the number of steps that it took.
WITH_COMPILED_ENVS = {
    "RLtools, C++ env": partial(train_rltools, native=True),
    "JAX with gymnax": train_jax,
    "Upslope, compiled env": train_upslope_compiled,
}
ENTRANTS = {
    "SB3": train_sb3,
    "sbx": train_sbx,
    "RLtools": train_rltools,
    "Upslope": train_upslope,
    "Upslope, plain envs": partial(train_upslope, plain_envs=True),
    "Upslope, autograd": partial(train_upslope, backend="autograd"),
    **WITH_COMPILED_ENVS,
}
CARTPOLE_ONLY = ["RLtools, C++ env", "JAX with gymnax"]


def take_turn(entrant, workload, seed):
    """Train once, and return the steps a second, or NaN if the entrant lacks this env."""
    if entrant in CARTPOLE_ONLY and workload.env != "CartPole-v1":
        return math.nan
    if entrant in WITH_COMPILED_ENVS:
        workload = workload._replace(steps=COMPILED_STEPS_FACTOR * workload.steps)
    started = time.perf_counter()
    steps = ENTRANTS[entrant](workload, seed)
    return steps / (time.perf_counter() - started)


def measure(processes, workload, rounds):
    """Return each entrant's speed in each round. One more round comes first, to warm up."""
    speeds = defaultdict(list)
    for seed in range(1 + rounds):
        for entrant, process in processes.items():
            speed = process.submit(take_turn, entrant, workload, seed).result()
            if seed > 0:
                speeds[entrant].append(speed)
    return speeds


def table_cell(entrant, speeds):
    """Return the entrant's median speed, and how many times SB3's it is."""
    if math.isnan(speeds[entrant][0]):
        return ""
    median = f"{statistics.median(speeds[entrant]):,.0f}"
    if entrant == "SB3":
        return median
    ratios = paired_ratios(speeds[entrant], speeds["SB3"])
    return f"{median}, {median_and_range(ratios, '.1f', unit='×')}"


def main():
    optional_entrants = list(ENTRANTS)
    optional_entrants.remove("SB3")  # The others are measured against it.
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--without", nargs="+", choices=optional_entrants, default=[])
    arguments = parser.parse_args()
    machine.use_one_core()
    os.environ["OMP_NUM_THREADS"] = "1"

    print(machine.describe("stable-baselines3", "sbx-rl", "jax", "gymnax", "rltools"), end="\n\n")
    spawn = multiprocessing.get_context("spawn")
    processes = {}
    with ExitStack() as stack:
        for entrant in ENTRANTS:
            if entrant not in arguments.without:
                processes[entrant] = stack.enter_context(ProcessPoolExecutor(1, spawn))
        columns = [measure(processes, workload, arguments.rounds) for workload in WORKLOADS]

    titles = [f"{workload.env}, {workload.envs} × {workload.horizon}" for workload in WORKLOADS]
    print(f"| | {' | '.join(titles)} |")
    print("|---|" + "--:|" * len(WORKLOADS))
    for entrant in processes:
        cells = [table_cell(entrant, speeds) for speeds in columns]
        print_row(entrant, *cells)


if __name__ == "__main__":
    main()
