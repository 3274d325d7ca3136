"""PPO's default settings on the inventory example, beside a reorder rule with tuned levels."""

import argparse
import runpy
import statistics
from functools import partial
from itertools import product
from pathlib import Path

import machine

import upslope

EXAMPLE = Path(__file__).parents[1] / "examples" / "inventory.py"
STEPS, EPISODES = 1_000_000, 200


def by_rule(low: float, high: float, first_seed: int, episodes: int) -> float:
    example = runpy.run_path(str(EXAMPLE))
    rule = partial(example["reorder"], low=low, high=high)
    return upslope.evaluate(rule, example["Shop"], episodes=episodes, seed=first_seed).mean


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=1000, help="Tuning used seeds below 100.")
    arguments = parser.parse_args()

    print(machine.describe(), end="\n\n")
    grid = product([2 + 0.25 * step for step in range(13)], range(5, 11))
    levels = max(grid, key=lambda levels: by_rule(*levels, first_seed=0, episodes=50))
    print(f"The rule, with {levels} days: {by_rule(*levels, 10_000, EPISODES):.0f}")
    env, scores = f"{EXAMPLE}:Shop", []
    for seed in range(arguments.first_seed, arguments.first_seed + arguments.seeds):
        policy = upslope.train(env, steps=STEPS, seed=seed).policy
        scores.append(upslope.evaluate(policy, env, episodes=EPISODES, seed=10_000).mean)
    print(f"PPO: {', '.join(f'{x:.0f}' for x in scores)}; median {statistics.median(scores):.0f}")


if __name__ == "__main__":
    main()
