"""PPO's default settings on the inventory example, beside a reorder rule with tuned levels."""

import argparse
import runpy
import statistics
from itertools import product
from pathlib import Path

import machine

import upslope

EXAMPLE = Path(__file__).parents[1] / "examples" / "inventory.py"
STEPS, EPISODES = 1_000_000, 200


def by_rule(low: float, high: float, first_seed: int, episodes: int) -> float:
    """Once the stock and the orders cover fewer than `low` days of demand, it orders from the cheap
    supplier up to `high` days."""
    example = runpy.run_path(str(EXAMPLE))
    env, total = example["Shop"](), 0.0
    for seed in range(first_seed, first_seed + episodes):
        (seen, _), truncated = env.reset(seed=seed), False
        while not truncated:
            position, demand = seen["stock"][0] + seen["due"].sum(), seen["demand"][0]
            supplier = example["CHEAP" if position < low * demand else "NOBODY"]
            units = min(max(round(high * demand - position), 0), env.action_space["units"].high)
            seen, reward, _, truncated, _ = env.step({"supplier": supplier, "units": units})
            total += reward
    return total / episodes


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
