"""The routing and angle examples, over several seeds. For routing, each seed is another graph."""

import argparse
import math
import runpy
import statistics
from collections.abc import Sequence
from pathlib import Path

import gymnasium
import machine
import numpy as np

import upslope
from upslope.config.file import read_config
from upslope.config.run import RunConfig

EXAMPLES = Path(__file__).parents[1] / "examples"
HARSH = {"envs": 4, "horizon": 5, "minibatches": 1, "epochs": 80, "lr": 0.01, "lr_final": 0.01}


def routing(seeds: Sequence[int]) -> None:
    example = runpy.run_path(str(EXAMPLES / "routing.py"))
    penalized = RunConfig.from_flat(read_config(EXAMPLES / "routing-a3c.toml"))
    print("| Env | Steps | Pairs delivered, worst | Hops over the fewest, median | Worst |")
    print("|---|--:|--:|--:|--:|")
    for name, algorithm, steps in [
        ("masked", upslope.A3C(), 500_000),
        ("penalized", penalized.algorithm, penalized.steps),
    ]:
        results = []
        for seed in seeds:
            graph = {"graph_seed": seed}
            run = upslope.train(example[name], algorithm, steps=steps, seed=seed, env_options=graph)
            links = example["Network"](seed).links
            results.append(example["check"](run.policy, links, name == "masked"))
        shares, stretches = zip(*results, strict=True)
        print(
            f"| {name} | {steps:,} | {min(shares):.1%} | {statistics.median(stretches):.3f} "
            f"| {max(stretches):.3f} |",
            flush=True,
        )


def angles(seeds: Sequence[int]) -> None:
    misses = runpy.run_path(str(EXAMPLES / "angles.py"))["misses"]
    print("\n| Distribution | Mean miss, worst seed | Largest miss | Harsh runs that stay stable |")
    print("|---|--:|--:|--:|")
    for name in "circular", "squashed":
        algorithm = upslope.PPO(distribution=name)
        runs = (upslope.train("upslope/Rotation-v0", algorithm, steps=2e5, seed=s) for s in seeds)
        missed = np.array([misses(run.policy) for run in runs])
        sound = [
            survives(algorithm.replace(target_kl=target_kl, **HARSH), seed, backend)
            for seed in seeds
            for target_kl in (algorithm.target_kl, math.inf)
            for backend in ("fused", "autograd")
        ]
        print(
            f"| `{name}` | {missed.mean(axis=1).max():.3f} | {missed.max():.3f} "
            f"| {sum(sound)} of {len(sound)} |",
            flush=True,
        )


def survives(algorithm: upslope.PPO, seed: int, backend: str) -> bool:
    """Whether 200 updates pass with every metric finite, and every action within its bounds."""
    actions = []

    def watched() -> gymnasium.Env:
        env = gymnasium.make("upslope/Rotation-v0")
        return gymnasium.wrappers.TransformAction(env, lambda a: actions.append(a[0]) or a, None)

    try:
        run = upslope.train(watched, algorithm, steps=200 * 20, seed=seed, backend=backend)
    except upslope.Error:
        return False
    finite = all(math.isfinite(value or 0) for row in run.metrics for value in row.values())
    return finite and bool(np.abs(actions).max() <= np.float32(math.pi))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(1000, 1005))
    seeds = parser.parse_args().seeds
    print(machine.describe(), end="\n\n")
    routing(seeds)
    angles(seeds)


if __name__ == "__main__":
    main()
