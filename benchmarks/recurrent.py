"""Measure recurrent policies, and print one of four tables.

`defaults` has scores with memory and without, and `cells` with an LSTM and with a GRU. `peer` and
`speed` compare scores and speed with those of sb3-contrib's RecurrentPPO.
"""

import argparse
import math
import multiprocessing
import statistics
import time
import warnings
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import gymnasium
import machine
import torch
from gymnasium.spaces import Box, Dict
from gymnasium.wrappers import FlattenObservation
from memory_tasks import Corridor, without_speeds
from tables import comma_separated, median_and_range, paired_ratios, print_row

import upslope
from upslope.wrappers import DropUnsupported

EPISODES = 200
STEPS_IN_A_TIMED_TURN = 10_240


class Task(NamedTuple):
    """An env that needs memory, and how long to train on it."""

    title: str
    env: str | type[gymnasium.Env]
    wrappers: tuple
    steps: int

    def make_peer_env(self):
        """Make the env flat, or the peer takes MiniGrid's 7 × 7 view for too small an image."""
        env = gymnasium.make(self.env) if isinstance(self.env, str) else self.env()
        for wrapper in self.wrappers:
            env = wrapper(env)
        if isinstance(env.observation_space, Dict):
            env = FlattenObservation(env)
        return env


class Result(NamedTuple):
    """What one seed gave on one task."""

    score: float
    steps_a_second: float


CART_POLE = Task("CartPole without its speeds", "CartPole-v1", (without_speeds,), 400_000)
CORRIDOR = Task("Corridor", Corridor, (), 100_000)
REPEAT_FIRST = Task("RepeatFirstEasy", "popgym:popgym-RepeatFirstEasy-v0", (), 200_000)
REPEAT_PREVIOUS = Task("RepeatPreviousEasy", "popgym:popgym-RepeatPreviousEasy-v0", (), 200_000)
MINIGRID_MEMORY = Task("MemoryS7", "minigrid:MiniGrid-MemoryS7-v0", (DropUnsupported,), 300_000)


def train_upslope(task, seed, recurrent=True, **settings):
    warnings.simplefilter("ignore", upslope.errors.TrainingWarning)
    algorithm = upslope.PPO(recurrent=recurrent, env_workers=0, **settings)
    return upslope.train(task.env, algorithm, wrappers=task.wrappers, steps=task.steps, seed=seed)


def speed_of(run):
    return run.metrics[-1]["step"] / run.metrics[-1]["seconds"]


def score_upslope(task, seed, recurrent=True):
    """Train, and score the final policy by its mean return over new episodes."""
    run = train_upslope(task, seed, recurrent)
    evaluation = upslope.evaluate(
        run.policy, task.env, wrappers=task.wrappers, episodes=EPISODES, seed=1000 * seed
    )
    return Result(evaluation.mean, speed_of(run))


def peer_model(task, seed, normalize):
    """Return a RecurrentPPO with Upslope's default settings, and likewise one shared LSTM."""
    from sb3_contrib import RecurrentPPO
    from stable_baselines3.common.vec_env import DummyVecEnv, VecNormalize

    torch.set_num_threads(1)
    ppo = upslope.PPO()
    envs = DummyVecEnv([task.make_peer_env] * ppo.envs)
    if normalize:
        envs = VecNormalize(envs, norm_obs=isinstance(envs.observation_space, Box))
    return RecurrentPPO(
        "MlpLstmPolicy",
        envs,
        n_steps=ppo.horizon,
        batch_size=ppo.envs * ppo.horizon // ppo.minibatches,
        n_epochs=ppo.epochs,
        learning_rate=lambda share_remaining: ppo.lr * max(share_remaining, 0),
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


def score_peer(task, seed):
    """Train RecurrentPPO, and score its final policy by its mean return over new episodes."""
    model = peer_model(task, seed, normalize=True)
    started = time.perf_counter()
    model.learn(task.steps)
    steps_a_second = model.num_timesteps / (time.perf_counter() - started)

    normalize = model.get_env().normalize_obs
    env = task.make_peer_env()
    total_reward = 0.0
    for episode in range(EPISODES):
        observation, _ = env.reset(seed=1000 * seed + episode)
        memory = None
        has_ended = False
        while not has_ended:
            action, memory = model.predict(normalize(observation), memory, deterministic=True)
            observation, reward, terminated, truncated, _ = env.step(int(action))
            total_reward += reward
            has_ended = terminated or truncated
    return Result(total_reward / EPISODES, steps_a_second)


@contextmanager
def gru_in_place_of_lstm():
    """Make torch's LSTM run a GRU on three of its four gates, and leave its cell state alone."""

    def three_gates(parameters):
        return [parameter[: len(parameter) * 3 // 4] for parameter in parameters]

    def gru_cell(inputs, state, *parameters):
        hidden, cell_state = state
        return torch.gru_cell(inputs, hidden, *three_gates(parameters)), cell_state

    def gru_layer(inputs, state, parameters, *flags):
        return torch.gru(inputs, state[0], three_gates(parameters), *flags)

    with patch.multiple(torch, lstm_cell=gru_cell, lstm=gru_layer):
        yield


def score_lstm(task, seed):
    """Train, and score the run by its mean training return over its second half."""
    run = train_upslope(task, seed)
    second_half = run.metrics[len(run.metrics) // 2 :]
    return Result(statistics.fmean(row["return"] for row in second_half), speed_of(run))


def score_gru(task, seed):
    with gru_in_place_of_lstm():
        return score_lstm(task, seed)


def print_scores(tasks, scorers, seeds):
    """Print a row for each task and scorer. A scorer gives the `Result` for a task and a seed."""
    print("| Task | Steps | | Each seed's score | Median | Steps a second |")
    print("|---|--:|---|---|--:|--:|")
    with ProcessPoolExecutor(mp_context=multiprocessing.get_context("spawn")) as pool:
        # All runs are queued before any is awaited, so that no core idles between rows.
        queued = {}
        for task in tasks:
            for name, scorer in scorers.items():
                queued[task, name] = pool.map(partial(scorer, task), seeds)
        for (task, name), results in queued.items():
            scores, speeds = zip(*results, strict=True)
            print_row(
                task.title,
                f"{task.steps:,}",
                name,
                comma_separated(scores, ".3g"),
                f"{statistics.median(scores):.3g}",
                f"{statistics.median(speeds):,.0f}",
            )


def compare_speeds(task, rounds):
    """Print a task's row. The two take turns, with equal settings and no update stopped early."""
    peer_speeds = []
    upslope_speeds = []
    for seed in range(1 + rounds):
        started = time.perf_counter()
        peer_model(task, seed, normalize=False).learn(task.steps)
        peer_finished = time.perf_counter()
        train_upslope(task, seed, target_kl=math.inf)
        upslope_finished = time.perf_counter()
        if seed > 0:  # The first turn warms up.
            peer_speeds.append(task.steps / (peer_finished - started))
            upslope_speeds.append(task.steps / (upslope_finished - peer_finished))
    print_row(
        task.title,
        f"{statistics.median(peer_speeds):,.0f}",
        f"{statistics.median(upslope_speeds):,.0f}",
        median_and_range(paired_ratios(upslope_speeds, peer_speeds), ".1f", unit="×"),
    )


def print_speeds(rounds):
    machine.use_one_core()
    print("| Task | RecurrentPPO | Upslope | Ratio |\n|---|--:|--:|--:|")
    for task in [CART_POLE, REPEAT_FIRST, REPEAT_PREVIOUS, MINIGRID_MEMORY]:
        compare_speeds(task._replace(steps=STEPS_IN_A_TIMED_TURN), rounds)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("table", choices=["defaults", "cells", "peer", "speed"])
    parser.add_argument("--seeds", type=int, default=5, help="For speed, the rounds.")
    parser.add_argument("--first-seed", type=int, default=1000, help="Tuning used seeds below 100.")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)

    print(machine.describe("sb3-contrib", "minigrid", "popgym"), end="\n\n")
    if arguments.table == "defaults":
        scorers = {"Recurrent": score_upslope, "No memory": partial(score_upslope, recurrent=False)}
        print_scores([CART_POLE, CORRIDOR], scorers, seeds)
    elif arguments.table == "cells":
        tasks = [CART_POLE._replace(steps=100_000), REPEAT_FIRST, REPEAT_PREVIOUS]
        print_scores(tasks, {"LSTM": score_lstm, "GRU": score_gru}, seeds)
    elif arguments.table == "peer":
        tasks = [REPEAT_FIRST, REPEAT_PREVIOUS, MINIGRID_MEMORY]
        print_scores(tasks, {"Upslope": score_upslope, "RecurrentPPO": score_peer}, seeds)
    else:
        print_speeds(rounds=arguments.seeds)


if __name__ == "__main__":
    main()
