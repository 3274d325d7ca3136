"""Score the routing and angle examples over several seeds. In routing, each seed is a new graph."""

import argparse
import math
import runpy
import statistics
from itertools import product
from pathlib import Path

import gymnasium
import machine
import numpy as np
from tables import print_row

import upslope
from upslope.config.file import read_config
from upslope.config.run import RunConfig

EXAMPLES = Path(__file__).parents[1] / "examples"
ROTATION = "upslope/Rotation-v0"
# Many large gradient steps on each tiny batch, which try to throw the policy off.
HARSH = {"envs": 4, "horizon": 5, "minibatches": 1, "epochs": 80, "lr": 0.01, "lr_final": 0.01}
HARSH_UPDATES = 200


def score_routing(env_name, algorithm, steps, seeds):
    """Train on the routing example's "masked" or "penalized" env, and print its row."""
    example = runpy.run_path(str(EXAMPLES / "routing.py"))
    delivered_shares = []
    hop_ratios = []
    for seed in seeds:
        run = upslope.train(
            example[env_name], algorithm, steps=steps, seed=seed, env_options={"graph_seed": seed}
        )
        links = example["Network"](seed).links
        delivered_share, hop_ratio = example["check"](run.policy, links, env_name == "masked")
        delivered_shares.append(delivered_share)
        hop_ratios.append(hop_ratio)
    print_row(
        env_name,
        f"{steps:,}",
        f"{min(delivered_shares):.1%}",
        f"{statistics.median(hop_ratios):.3f}",
        f"{max(hop_ratios):.3f}",
    )


def score_angles(distribution, seeds):
    """Train on the rotation env, with default settings and with harsh ones, and print the row."""
    example = runpy.run_path(str(EXAMPLES / "angles.py"))
    algorithm = upslope.PPO(distribution=distribution)
    misses = []  # [seed, angle]
    for seed in seeds:
        run = upslope.train(ROTATION, algorithm, steps=200_000, seed=seed)
        misses.append(example["misses"](run.policy))

    is_stable = []
    target_kls = [algorithm.target_kl, math.inf]
    for seed, target_kl, backend in product(seeds, target_kls, ["fused", "autograd"]):
        harsh_algorithm = algorithm.replace(target_kl=target_kl, **HARSH)
        is_stable.append(stays_stable(harsh_algorithm, seed, backend))
    print_row(
        f"`{distribution}`",
        f"{np.mean(misses, axis=1).max():.3f}",
        f"{np.max(misses):.3f}",
        f"{sum(is_stable)} of {len(is_stable)}",
    )


def stays_stable(algorithm, seed, backend):
    """Say whether a harsh run ends with every metric finite, and every action within its bounds."""
    angles = []

    def record_angle(action):
        angles.append(action[0])
        return action

    def make_env():
        return gymnasium.wrappers.TransformAction(gymnasium.make(ROTATION), record_angle, None)

    steps = HARSH_UPDATES * algorithm.envs * algorithm.horizon
    try:
        run = upslope.train(make_env, algorithm, steps=steps, seed=seed, backend=backend)
    except upslope.Error:
        return False
    for row in run.metrics:
        for value in row.values():
            if value is not None and not math.isfinite(value):
                return False
    return bool(np.abs(angles).max() <= np.float32(math.pi))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", nargs="+", type=int, default=range(1000, 1005))
    seeds = parser.parse_args().seeds
    print(machine.describe(), end="\n\n")

    print("| Env | Steps | Pairs delivered, worst | Hops over the fewest, median | Worst |")
    print("|---|--:|--:|--:|--:|")
    score_routing("masked", upslope.A3C(), 500_000, seeds)
    config = RunConfig.from_flat(read_config(EXAMPLES / "routing-a3c.toml"))
    score_routing("penalized", config.algorithm, config.steps, seeds)

    print("\n| Distribution | Mean miss, worst seed | Largest miss | Harsh runs that stay stable |")
    print("|---|--:|--:|--:|")
    score_angles("circular", seeds)
    score_angles("squashed", seeds)


if __name__ == "__main__":
    main()
