"""Measure what tracking the numbers in `info` costs a default CartPole run that writes a folder.

The envs make four numbers at every step whether or not they return them, so that only the tracking
differs between the two sides.
"""

import argparse
import statistics
import time
from functools import partial
from tempfile import TemporaryDirectory

import gymnasium
import machine
import numpy as np
from tables import print_row

import upslope
from upslope.wrappers import EpisodeTotals


class PlainCartPole(gymnasium.Wrapper):
    """A single CartPole, whose `info` has four numbers or is empty."""

    def __init__(self, gives_info):
        super().__init__(gymnasium.make("CartPole-v1"))
        self.gives_info = gives_info

    def step(self, action):
        state, reward, terminated, truncated, _ = self.env.step(action)
        info = {"position": state[0], "angle": float(state[2]), "fell": terminated, "push": action}
        if not self.gives_info:
            info = {}
        return state, reward, terminated, truncated, info


class VectorCartPole(gymnasium.vector.VectorWrapper):
    """Gymnasium's own vector CartPole, whose `info` has four arrays or is empty."""

    def __init__(self, gives_info):
        super().__init__(gymnasium.make_vec("CartPole-v1", 16))
        self.gives_info = gives_info

    def step(self, actions):
        state, rewards, terminated, truncated, _ = self.env.step(actions)
        info = {
            "position": state[:, 0],
            "angle": state[:, 2],
            "fell": terminated,
            "push": actions,
        }
        if not self.gives_info:
            info = {}
        return state, rewards, terminated, truncated, info


def training_seconds(env, steps, wrappers=()):
    """Return the CPU time of one run."""
    with TemporaryDirectory() as out:
        started = time.process_time()
        upslope.train(env, upslope.PPO(env_workers=0), steps=steps, out=out, wrappers=wrappers)
        return time.process_time() - started


def measure(title, env_class, steps, rounds, wrappers=()):
    """Print the time with the numbers and the wrappers, over the time with neither."""
    time_tracked = partial(training_seconds, partial(env_class, True), steps, wrappers)
    time_untracked = partial(training_seconds, partial(env_class, False), steps)
    time_tracked()  # To warm up.
    ratios = []
    for turn in range(rounds):
        if turn % 2 == 0:  # Each goes first in turn.
            tracked = time_tracked()
            untracked = time_untracked()
        else:
            untracked = time_untracked()
            tracked = time_tracked()
        ratios.append(tracked / untracked)
    low, high = np.quantile(ratios, [0.25, 0.75])
    print_row(title, f"{statistics.median(ratios):.3f} ({low:.3f} to {high:.3f})")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    steps = arguments.steps
    rounds = arguments.rounds

    print(machine.describe(), end="\n\n")
    print("| Env | Time over that with an empty `info` (quartiles) |\n|---|--:|")
    measure("Plain CartPole", PlainCartPole, steps, rounds)
    measure("Native vector CartPole", VectorCartPole, steps, rounds)
    measure("Plain CartPole in `EpisodeTotals`", PlainCartPole, steps, rounds, [EpisodeTotals])


if __name__ == "__main__":
    main()
