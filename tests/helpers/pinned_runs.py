"""Short seeded runs that cover each algorithm, learner, distribution and kind of input."""

import numpy as np
from agents import LEARNERS, layers
from gymnasium.spaces import Box
from mixed_envs import Shop
from tiny_envs import Match, Spaces

import upslope
from upslope import A2C, A3C, PPO, REINFORCE
from upslope.policy.policy import agent_of

SMALL = {"envs": 4, "horizon": 16, "hidden": (16, 16)}
STEPS = 256


def image_env():
    return Spaces(Box(0, 255, (36, 36, 1), np.uint8))


ON_BOTH_LEARNERS = {
    "reinforce": ("CartPole-v1", REINFORCE(**SMALL)),
    "a2c": ("CartPole-v1", A2C(**SMALL)),
    "a3c": ("CartPole-v1", A3C(workers=1, **SMALL)),
    "ppo": ("CartPole-v1", PPO(**SMALL)),
    "gaussian": ("Pendulum-v1", PPO(**SMALL)),
    "squashed": ("Pendulum-v1", PPO(distribution="squashed", **SMALL)),
    "circular": ("upslope/Rotation-v0", PPO(distribution="circular", **SMALL)),
    "masks": ("upslope/Routing-v0", PPO(**SMALL)),
    "mixed": (Shop, PPO(**SMALL)),
    "frames": ("CartPole-v1", PPO(frames=3, **SMALL)),
    "images": (image_env, A2C(**SMALL)),
}

RUNS = {
    "recurrent": ("CartPole-v1", PPO(recurrent=True, **SMALL), {}),
    "own network": (Match, PPO(**SMALL), {"network": layers}),
    "compiled": ("upslope/CompiledCartPole-v0", PPO(**SMALL), {}),
}
for name, (env, algorithm) in ON_BOTH_LEARNERS.items():
    for learner in LEARNERS:
        RUNS[f"{name} {learner}"] = (env, algorithm, {"backend": learner})


def trained_weights(name):
    env, algorithm, options = RUNS[name]
    run = upslope.train(env, algorithm, steps=STEPS, seed=1, device="cpu", **options)
    return agent_of(run.policy).network.parameters


def projections(weights):
    """Sum up a vector in eight numbers. Moving it by d moves each of them by about |d|."""
    directions = np.random.RandomState(0).standard_normal((8, len(weights)))
    return (directions @ weights).round(6).tolist()
