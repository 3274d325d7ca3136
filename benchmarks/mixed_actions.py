"""Score PPO's defaults on the inventory example, beside a reorder rule with tuned levels."""

import argparse
import runpy
import statistics
from functools import partial
from itertools import product
from pathlib import Path

import machine
from tables import comma_separated

import upslope

EXAMPLE = Path(__file__).parents[1] / "examples" / "inventory.py"
STEPS = 1_000_000
EPISODES = 200
EVALUATION_SEED = 10_000  # The rule is tuned on other episodes than these.


def score_rule(levels, seed, episodes):
    """Return the mean return of the reorder rule, whose low and high `levels` are in days."""
    example = runpy.run_path(str(EXAMPLE))
    low, high = levels
    rule = partial(example["reorder"], low=low, high=high)
    return upslope.evaluate(rule, example["Shop"], episodes=episodes, seed=seed).mean


def tune_rule():
    """Return the best low and high levels on a grid."""
    lows = [2 + 0.25 * quarters for quarters in range(13)]
    highs = range(5, 11)
    return max(product(lows, highs), key=partial(score_rule, seed=0, episodes=50))


def score_ppo(seed):
    env = f"{EXAMPLE}:Shop"
    policy = upslope.train(env, upslope.PPO(), steps=STEPS, seed=seed).policy
    return upslope.evaluate(policy, env, episodes=EPISODES, seed=EVALUATION_SEED).mean


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--first-seed", type=int, default=1000, help="Tuning used seeds below 100.")
    arguments = parser.parse_args()
    seeds = range(arguments.first_seed, arguments.first_seed + arguments.seeds)

    print(machine.describe(), end="\n\n")
    levels = tune_rule()
    print(f"The rule, with {levels} days: {score_rule(levels, EVALUATION_SEED, EPISODES):.0f}")
    scores = [score_ppo(seed) for seed in seeds]
    print(f"PPO: {comma_separated(scores, '.0f')}; median {statistics.median(scores):.0f}")


if __name__ == "__main__":
    main()
