"""What tracking the numbers in `info` costs a default CartPole run that writes a folder."""

import argparse
import statistics
import time
from functools import partial
from tempfile import TemporaryDirectory

import gymnasium
import machine
import numpy as np

import upslope
from upslope.wrappers import EpisodeTotals


class Plain(gymnasium.Wrapper):
    """It makes four numbers at every step in any case, so that only their tracking differs."""

    def __init__(self, gives: bool) -> None:
        super().__init__(gymnasium.make("CartPole-v1"))
        self.gives = gives

    def step(self, action):
        seen, reward, terminated, truncated, _ = self.env.step(action)
        info = {"position": seen[0], "angle": float(seen[2]), "fell": terminated, "push": action}
        return seen, reward, terminated, truncated, info if self.gives else {}


class Native(gymnasium.vector.VectorWrapper):
    def __init__(self, gives: bool) -> None:
        super().__init__(gymnasium.make_vec("CartPole-v1", 16))
        self.gives = gives

    def step(self, actions):
        seen, rewards, terminated, truncated, _ = self.env.step(actions)
        info = {"position": seen[:, 0], "angle": seen[:, 2], "fell": terminated, "push": actions}
        return seen, rewards, terminated, truncated, info if self.gives else {}


def seconds(env, steps: int, wrappers=()) -> float:
    with TemporaryDirectory() as out:
        started = time.process_time()
        upslope.train(env, upslope.PPO(env_workers=0), steps=steps, out=out, wrappers=wrappers)
        return time.process_time() - started


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--rounds", type=int, default=11)
    arguments = parser.parse_args()
    print(machine.describe(), end="\n\n")
    print("| Env | Time over that with an empty `info` (quartiles) |\n|---|--:|")
    for title, kind, wrappers in [
        ("Plain CartPole", Plain, ()),
        ("Native vector CartPole", Native, ()),
        ("Plain CartPole in `EpisodeTotals`", Plain, [EpisodeTotals]),
    ]:
        runs = [
            partial(seconds, partial(kind, True), arguments.steps, wrappers),
            partial(seconds, partial(kind, False), arguments.steps),
        ]
        runs[0]()
        ratios = []
        for turn in range(arguments.rounds):  # Each goes first in turn.
            times = {index: runs[index]() for index in (turn % 2, 1 - turn % 2)}
            ratios.append(times[0] / times[1])
        low, high = np.quantile(ratios, [0.25, 0.75])
        print(
            f"| {title} | {statistics.median(ratios):.3f} ({low:.3f} to {high:.3f}) |", flush=True
        )


if __name__ == "__main__":
    main()
