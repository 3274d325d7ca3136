"""Recurrent policies: scores with default settings, the choice of cell, and sb3-contrib's
RecurrentPPO."""

import argparse
import math
import multiprocessing
import os
import statistics
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager, nullcontext
from functools import partial
from typing import Any, NamedTuple
from unittest.mock import patch

import gymnasium
import machine
import numpy as np
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.wrappers import FlattenObservation
from memory_tasks import Corridor, without_speeds

import upslope
from upslope.wrappers import DropUnsupported

EPISODES = 200


class Task(NamedTuple):
    title: str
    env: str | type[gymnasium.Env]
    wrappers: tuple[Callable[[gymnasium.Env], gymnasium.Env], ...]
    steps: int

    def make(self) -> gymnasium.Env:
        """For the peer, which would take MiniGrid's 7 × 7 view for an image too small to read."""
        env = gymnasium.make(self.env) if isinstance(self.env, str) else self.env()
        for wrap in self.wrappers:
            env = wrap(env)
        return FlattenObservation(env) if isinstance(env.observation_space, Dict) else env


CART_POLE = Task("CartPole without its speeds", "CartPole-v1", (without_speeds,), 400_000)
CORRIDOR = Task("Corridor", Corridor, (), 100_000)
FIRST = Task("RepeatFirstEasy", "popgym:popgym-RepeatFirstEasy-v0", (), 200_000)
PREVIOUS = Task("RepeatPreviousEasy", "popgym:popgym-RepeatPreviousEasy-v0", (), 200_000)
MEMORY = Task("MemoryS7", "minigrid:MiniGrid-MemoryS7-v0", (DropUnsupported,), 300_000)

Trial = Callable[[Task, int], tuple[float, float]]
"""From a task and a seed to the score, and the env steps a second."""


def train(task: Task, seed: int, **settings: Any) -> upslope.Run:
    warnings.simplefilter("ignore", upslope.errors.TrainingWarning)
    algorithm = upslope.PPO(**{"recurrent": True, "env_workers": 0} | settings)
    return upslope.train(task.env, algorithm, wrappers=task.wrappers, steps=task.steps, seed=seed)


def pace(run: upslope.Run) -> float:
    return run.metrics[-1]["step"] / run.metrics[-1]["seconds"]


def ours(task: Task, seed: int, **settings: Any) -> tuple[float, float]:
    run = train(task, seed, **settings)
    evaluation = upslope.evaluate(
        run.policy, task.env, wrappers=task.wrappers, episodes=EPISODES, seed=1000 * seed
    )
    return evaluation.mean, pace(run)


def peer(task: Task, seed: int, normalize: bool) -> Any:
    """With Upslope's default settings, and like it, one LSTM for the actor and the critic."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    torch.set_num_threads(1)
    ppo = upslope.PPO()
    envs = DummyVecEnv([task.make] * ppo.envs)
    is_box = isinstance(envs.observation_space, Box)
    return RecurrentPPO(
        "MlpLstmPolicy",
        VecNormalize(envs, norm_obs=is_box) if normalize else envs,
        n_steps=ppo.horizon,
        batch_size=ppo.envs * ppo.horizon // ppo.minibatches,
        n_epochs=ppo.epochs,
        learning_rate=lambda remaining: ppo.lr * max(remaining, 0),
        gae_lambda=0.98,
        ent_coef=ppo.entropy,
        policy_kwargs={
            "lstm_hidden_size": ppo.hidden[0],
            "shared_lstm": True,
            "enable_critic_lstm": False,
            "net_arch": {"pi": list(ppo.hidden), "vf": list(ppo.hidden)},
        },
        seed=seed,
        device="cpu",
    )


def theirs(task: Task, seed: int) -> tuple[float, float]:
    model, started = peer(task, seed, normalize=True), time.perf_counter()
    steps_a_second = model.learn(task.steps).num_timesteps / (time.perf_counter() - started)
    scale = model.get_env().normalize_obs
    env, total = task.make(), 0.0
    for episode in range(EPISODES):
        observation, state, ended = env.reset(seed=1000 * seed + episode)[0], None, ()
        while not any(ended):
            action, state = model.predict(scale(observation), state, deterministic=True)
            observation, reward, *ended, _ = env.step(int(action))
            total += reward
    return total / EPISODES, steps_a_second


@contextmanager
def gru_for_lstm() -> Iterator[None]:
    """The learner then runs a GRU on three of the LSTM's four gates, and leaves the cell state."""

    def three_gates(parameters: Any) -> list[torch.Tensor]:
        return [each[: len(each) * 3 // 4] for each in parameters]

    def cell(inputs: Any, state: Any, *parameters: Any) -> Any:
        return torch.gru_cell(inputs, state[0], *three_gates(parameters)), state[1]

    def layer(inputs: Any, state: Any, parameters: Any, *flags: Any) -> Any:
        return torch.gru(inputs, state[0], three_gates(parameters), *flags)

    with patch.multiple(torch, lstm_cell=cell, lstm=layer):
        yield


def with_cell(task: Task, seed: int, gru: bool) -> tuple[float, float]:
    """The score is the mean training return over the run's second half."""
    with gru_for_lstm() if gru else nullcontext():
        run = train(task, seed)
    return statistics.fmean(row["return"] for row in run.metrics[len(run.metrics) // 2 :]), pace(
        run
    )


def scores(tasks: list[Task], trials: dict[str, Trial], seeds: range) -> None:
    print(
        "| Task | Steps | | Each seed's score | Median | Steps a second "
        "|\n|---|--:|---|---|--:|--:|"
    )
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        rows = [
            (task, name, pool.map(partial(trial, task), seeds))
            for task in tasks
            for name, trial in trials.items()
        ]
        for task, name, results in rows:
            each, speeds = zip(*results, strict=True)
            print(
                f"| {task.title} | {task.steps:,} | {name} | {', '.join(f'{x:.3g}' for x in each)} "
                f"| {statistics.median(each):.3g} | {statistics.median(speeds):,.0f} |",
                flush=True,
            )


def speed(rounds: int) -> None:
    """The two take turns on one core, with equal settings and no early stop of an update."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    print("| Task | RecurrentPPO | Upslope | Ratio |\n|---|--:|--:|--:|")
    for whole in CART_POLE, FIRST, PREVIOUS, MEMORY:
        task, pairs = whole._replace(steps=10_240), []
        for seed in range(1 + rounds):
            times = [time.perf_counter()]
            peer(task, seed, normalize=False).learn(task.steps)
            times.append(time.perf_counter())
            train(task, seed, target_kl=math.inf)
            pairs.append(task.steps / np.diff([*times, time.perf_counter()]))
        speeds = np.array(pairs[1:])  # The first turn warms up.
        ratios, (of_peer, own) = speeds[:, 1] / speeds[:, 0], np.median(speeds, axis=0)
        print(
            f"| {task.title} | {of_peer:,.0f} | {own:,.0f} "
            f"| {np.median(ratios):.1f}× ({ratios.min():.1f} to {ratios.max():.1f}) |",
            flush=True,
        )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["defaults", "cells", "peer", "speed"])
    parser.add_argument("--seeds", type=int, default=5, help="For speed, the rounds.")
    parser.add_argument("--first-seed", type=int, default=1000, help="Tuning used seeds below 100.")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)

    print(machine.describe("sb3-contrib", "minigrid", "popgym"), end="\n\n")
    if arguments.table == "defaults":
        trials = {"Recurrent": ours, "No memory": partial(ours, recurrent=False)}
        scores([CART_POLE, CORRIDOR], trials, seeds)
    elif arguments.table == "cells":
        trials = {"LSTM": partial(with_cell, gru=False), "GRU": partial(with_cell, gru=True)}
        scores([CART_POLE._replace(steps=100_000), FIRST, PREVIOUS], trials, seeds)
    elif arguments.table == "peer":
        trials = {"Upslope": ours, "RecurrentPPO": theirs}
        scores([FIRST, PREVIOUS, MEMORY], trials, seeds)
    else:
        speed(arguments.seeds)


if __name__ == "__main__":
    main()
