"""Where the time of PPO's loop goes, on one core, and how near its update is to the CPU's peak."""

import math
import os
import timeit
from pathlib import Path
from typing import Any

import machine
import numpy as np
from stopwatch import timing
from threadpoolctl import threadpool_limits

import upslope
from upslope.algorithm import loop
from upslope.backends.numba import rollout
from upslope.backends.numba.learner import FusedLearner
from upslope.config.file import read_config
from upslope.config.run import RunConfig
from upslope.envs.gymnasium_vector import VectorEnvs
from upslope.envs.sync import SyncEnvs
from upslope.policy.distributions import Categorical, Gaussian
from upslope.policy.model import Agent, convolutions_for
from upslope.policy.observation_encoder import Encoder
from upslope.policy.policy import agent_of

PONG = RunConfig.from_flat(read_config(Path(__file__).parents[1] / "examples/pong-ppo.toml"))
PARTS = {
    "Env": [(SyncEnvs, "step"), (VectorEnvs, "step"), (rollout, "_rollout")],
    "Acting": [
        (Encoder, "encode"),
        (FusedLearner, "act"),
        *((distribution, "to_env") for distribution in (Categorical, Gaussian)),
    ],
    "Update": [(loop, "_estimate_advantages"), (loop, "_optimize")],
}
DEFAULTS, COMPILED = upslope.PPO(env_workers=0), "upslope/CompiledCartPole-v0"
CASES: list[tuple[str, str, Any, dict[str, Any]]] = [
    (COMPILED, "8 × 128, 4 epochs", DEFAULTS.replace(envs=8, horizon=128, epochs=4), {}),
    (COMPILED, "256 × 32, 4 epochs", DEFAULTS.replace(envs=256, horizon=32, epochs=4), {}),
    ("CartPole-v1", "8 × 128, 4 epochs", DEFAULTS.replace(envs=8, horizon=128, epochs=4), {}),
    ("CartPole-v1", "256 × 32, 4 epochs", DEFAULTS.replace(envs=256, horizon=32, epochs=4), {}),
    ("CartPole-v1", "defaults", DEFAULTS, {}),
    ("Pendulum-v1", "defaults", DEFAULTS, {}),
    ("LunarLander-v3", "defaults", DEFAULTS, {}),
    ("Hopper-v5", "defaults", DEFAULTS, {}),
    (PONG.env, "the example's", PONG.algorithm, PONG.env_options),
]
UPDATES = 20


def peak_flops() -> float:
    """The best that NumPy's BLAS reaches on large matrices."""
    matrix = np.ones((2048, 2048), np.float32)
    return 2 * 2048**3 / min(timeit.repeat(lambda: matrix @ matrix, number=1, repeat=10))


def flops_for_a_sample(agent: Agent) -> tuple[int, int]:
    """Of the products in a forward pass and in a backward one. Padding does not count."""
    weights = [array for array in agent.network.arrays().values() if array.ndim > 1]
    forward = sum(2 * array.size for array in weights if array.ndim == 2)
    first = 2 * (agent.network.actor[0][:-1].size + agent.network.critic[0][:-1].size)
    for image in agent.encoder.images.values():
        pairs = zip(convolutions_for(image.shape), (w for w in weights if w.ndim == 4), strict=True)
        layers = [2 * array.size * math.prod(layer.sides) for layer, array in pairs]
        forward, first = forward + sum(layers), layers[0]
    return forward, 2 * forward - first  # The observations need no gradient.


def main() -> None:
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    threadpool_limits(1)
    peak = peak_flops()
    print(f"\n{machine.describe()}. The peak is {peak / 1e9:.0f} GFLOP/s.\n")
    print(
        f"| Env | Settings | Steps a second | {' | '.join(PARTS)} | The rest | Update over peak |"
    )
    print(f"|---|---|{'--:|' * (len(PARTS) + 3)}")
    for env, title, algorithm, options in CASES:
        upslope.train(env, algorithm, steps=1, env_options=options)
        steps = UPDATES * algorithm.envs * algorithm.horizon
        with timing(PARTS) as spent:
            run = upslope.train(env, algorithm, steps=steps, env_options=options)
        last, passes = run.metrics[-1], flops_for_a_sample(agent_of(run.policy))
        epochs = np.mean([row["gradient_steps"] for row in run.metrics]) / algorithm.minibatches
        used = last["step"] * epochs * sum(passes) / spent["Update"] / peak
        parts = [*spent.values(), last["seconds"] - spent.total()]
        shares = " | ".join(f"{part / last['seconds']:.0%}" for part in parts)
        speed = last["step"] / last["seconds"]
        print(f"| {env} | {title} | {speed:,.0f} | {shares} | {used:.0%} |", flush=True)


if __name__ == "__main__":
    main()
