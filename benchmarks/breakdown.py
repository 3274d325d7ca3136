"""Measure where a run's time goes, on one core, and how near its update is to the CPU's peak."""

import math
from pathlib import Path
from typing import NamedTuple

import machine
import numpy as np
from peak import peak_flops
from stopwatch import timing
from tables import print_header, print_row
from threadpoolctl import threadpool_limits

import upslope
from upslope.algorithm import loop
from upslope.algorithm.local_runner import LocalRunner
from upslope.backends.numba import rollout
from upslope.config.file import read_config
from upslope.config.run import RunConfig
from upslope.envs.gymnasium_vector import VectorEnvs
from upslope.envs.sync import SyncEnvs
from upslope.policy.architecture import convolutions_for
from upslope.policy.policy import agent_of

UPDATES = 20
PARTS = {
    "Env": [(SyncEnvs, "step"), (VectorEnvs, "step"), (rollout, "_rollout")],
    "Rollout": [(LocalRunner, "run"), (rollout, "_rollout")],
    "Update": [(loop, "_learn")],
}


class Case(NamedTuple):
    """What one row of the table trains. `title` describes the settings."""

    env: str
    title: str
    algorithm: upslope.PPO
    env_options: dict


PONG = RunConfig.from_flat(read_config(Path(__file__).parents[1] / "examples/pong-ppo.toml"))
DEFAULTS = upslope.PPO(env_workers=0)
GEPPO = upslope.GePPO(env_workers=0)
FEW_ENVS = DEFAULTS.replace(envs=8, horizon=128, epochs=4)
MANY_ENVS = DEFAULTS.replace(envs=256, horizon=32, epochs=4)
CASES = [
    Case("upslope/CompiledCartPole-v0", "8 × 128, 4 epochs", FEW_ENVS, {}),
    Case("upslope/CompiledCartPole-v0", "256 × 32, 4 epochs", MANY_ENVS, {}),
    Case("CartPole-v1", "8 × 128, 4 epochs", FEW_ENVS, {}),
    Case("CartPole-v1", "256 × 32, 4 epochs", MANY_ENVS, {}),
    Case("CartPole-v1", "PPO's defaults", DEFAULTS, {}),
    Case("Pendulum-v1", "PPO's defaults", DEFAULTS, {}),
    Case("LunarLander-v3", "PPO's defaults", DEFAULTS, {}),
    Case("Hopper-v5", "PPO's defaults", DEFAULTS, {}),
    Case("Pendulum-v1", "GePPO's defaults", GEPPO, {}),
    Case("Hopper-v5", "GePPO's defaults", GEPPO, {}),
    Case(PONG.env, "the example's", PONG.algorithm, PONG.env_options),
]


def operations_for_a_sample(agent):
    """Count the operations in the matrix products of one sample's forward and backward passes.

    Each use of a weight is a multiplication and an addition. Padding does not count.
    """
    network = agent.network
    forward = 0
    kernels = []
    for array in network.arrays().values():
        if array.ndim == 2:
            forward += 2 * array.size
        elif array.ndim == 4:
            kernels.append(array)
    # A layer's last row is its bias.
    first_layer = 2 * (network.actor[0][:-1].size + network.critic[0][:-1].size)

    for image in agent.encoder.images.values():
        by_layer = []
        for layer, kernel in zip(convolutions_for(image.shape), kernels, strict=True):
            by_layer.append(2 * kernel.size * math.prod(layer.sides))
        forward += sum(by_layer)
        first_layer = by_layer[0]

    # Each layer has a gradient for its weights and one for its input, except for the observations.
    backward = 2 * forward - first_layer
    return forward + backward


def measure(case, peak):
    """Train on the case, and print its row. `peak` is the CPU's best, in operations a second."""
    algorithm = case.algorithm
    upslope.train(case.env, algorithm, steps=1, env_options=case.env_options)  # To compile.
    steps = UPDATES * algorithm.envs * algorithm.horizon
    with timing(PARTS) as spent:
        run = upslope.train(case.env, algorithm, steps=steps, env_options=case.env_options)
    steps_taken = run.metrics[-1]["step"]
    seconds = run.metrics[-1]["seconds"]

    # An update may stop early, so the epochs are counted and not taken from the settings.
    epochs = np.mean([row["gradient_steps"] for row in run.metrics]) / algorithm.minibatches
    operations = steps_taken * epochs * operations_for_a_sample(agent_of(run.policy))
    share_of_peak = operations / spent["Update"] / peak

    cells = [case.env, case.title, f"{steps_taken / seconds:,.0f}"]
    acting = spent["Rollout"] - spent["Env"]
    unaccounted = seconds - spent["Rollout"] - spent["Update"]
    for part_seconds in spent["Env"], acting, spent["Update"], unaccounted:
        cells.append(f"{part_seconds / seconds:.0%}")
    print_row(*cells, f"{share_of_peak:.0%}")


def main():
    machine.use_one_core()
    threadpool_limits(1)
    peak = peak_flops()
    print(f"\n{machine.describe()}. The peak is {peak / 1e9:.0f} GFLOP/s.\n")
    parts = ["Env", "Acting", "Update", "The rest"]
    print_header(["Env", "Settings"], ["Steps a second", *parts, "Update over peak"])
    for case in CASES:
        measure(case, peak)


if __name__ == "__main__":
    main()
