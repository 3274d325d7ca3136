"""What each of two ranks does for test_ranks.py. It saves what it found as RANK.pickle."""

import math
import os
import pickle
from pathlib import Path

import gymnasium
import numpy as np
from agents import make_agent, make_batch, make_learner
from folders import timeless, weights
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import RecordEpisodeStatistics
from homemade import Globals
from mixed_envs import Shop
from steered_envs import Levels
from tiny_envs import Ladder

import upslope
from upslope.algorithm.loop import estimate_advantages
from upslope.algorithm.rollout import Rollout
from upslope.parallel.ranks import process_group
from upslope.policy.policy import agent_of
from upslope.run.distributed import DistributedLearner

HEADS = [(Discrete(3), "auto"), (Box(-1, 1, (2,)), "squashed")]
CUTS = [25, 7, 0, 50]
SIZE = 50


def steps(backend, head, wrap, part):
    """The diagnostics, the gradient and the weights, for each of some steps."""
    agent, found = make_agent(head), []
    learner = wrap(make_learner(backend, agent))
    for seed, cut in enumerate(CUTS):
        diagnostics = learner.compute_gradients(part(make_batch(make_agent(head), SIZE, seed), cut))
        gradient = np.array(learner.gradient.tolist())
        learner.apply_gradients(0.01)
        found.append(np.concatenate([diagnostics, gradient, agent.network.parameters]))
    return np.array(found)


def estimated(ranks, envs):
    """Advantages `[time, env]` and the explained variance, for these of five envs."""
    rng, learner = np.random.default_rng(0), make_learner("autograd", make_agent(HEADS[0]))
    features = rng.normal(size=(5, 5, 3)).astype(np.float32)[:, envs]
    rewards = (rng.normal(size=(4, 5)) + np.arange(5))[:, envs]
    none = np.zeros(rewards.shape, bool)
    rollout = Rollout(
        **dict.fromkeys(["masks", "actions", "log_probs", "terminated", "truncated"], none),
        features=features[:-1],
        rewards=rewards,
        valid=~none,
        final_features=features[0, :0],
        next_features=np.ascontiguousarray(features[-1]),
    )
    if ranks.count > 1:
        learner = DistributedLearner(learner, ranks)
    settings = upslope.PPO(gamma=0.9, gae_lambda=0.8)
    advantages, _, explained = estimate_advantages(rollout, 2, learner, settings)
    return advantages, explained


class Noting(gymnasium.Wrapper):
    def __init__(self, notes):
        super().__init__(Globals())
        self.notes = notes

    def step(self, action):
        self.notes["acted on"].append(self.env.x)
        result = self.env.step(action)
        self.notes["episodes"] += bool(result[2] or result[3])
        return *result[:4], {f"rank {os.environ.get('RANK')}": 1}


def trained(env, algorithm, **arguments):
    run = upslope.train(env, algorithm.replace(env_workers=0), **arguments)
    moments = agent_of(run.policy).encoder.parts[0].moments
    return {"weights": weights(run.policy), "moments": moments, "rows": timeless(run.metrics)}


def steered(ranks):
    """Both ranks make one call after each update, and the first alone makes more requests."""
    levels = []

    def on_update(row, training):
        if ranks.is_first:
            training.set(lr=1e-5, lr_final=1e-5)
            training.call("add_opponent", training.policy)
        levels.append(training.call("raise_level"))

    run = trained(Levels, upslope.PPO(envs=2, horizon=8), steps=96, on_update=on_update)
    return run | {"levels": levels}


def main(ranks):
    def own_part(batch, cut):
        return batch.slice(0, cut) if ranks.is_first else batch.slice(cut, SIZE)

    found = {"estimated": estimated(ranks, slice(0, 2) if ranks.is_first else slice(2, 5))}
    for backend in "fused", "autograd":
        for index, head in enumerate(HEADS):
            found[backend, index] = steps(
                backend, head, lambda x: DistributedLearner(x, ranks), own_part
            )
        notes = {"acted on": [], "episodes": 0}
        settings = upslope.PPO(envs=3, horizon=10, target_kl=1e-4, lr=0.01)
        run = trained(lambda notes=notes: Noting(notes), settings, steps=600, backend=backend)
        found[backend] = run | notes

    # Episodes end at different times, so a rank often has no steps to learn from, or too few.
    uneven = upslope.REINFORCE(envs=1, horizon=4, minibatches=4)
    found["uneven"] = trained(Ladder, uneven, steps=200, env_options={"length": 3 + 8 * ranks.rank})
    everything = {"env_options": {"masks": "info"}, "wrappers": [RecordEpisodeStatistics]}
    for name, settings in ("ppo", upslope.PPO(envs=2, horizon=8)), ("reinforce", uneven):
        found[name] = trained(Shop, settings.replace(recurrent=True), steps=200, **everything)
    reusing = upslope.GePPO(envs=2, horizon=8, reuse=3, hidden=(8,))
    found["geppo"] = trained(Shop, reusing, steps=200, **everything)
    limit = math.inf if ranks.is_first else 96
    small = upslope.A2C(envs=2, horizon=8)
    found["stopped"] = trained(Ladder, small, out="run", on_update=lambda r: r["step"] < limit)
    found["steered"] = steered(ranks)
    found["imitated"] = trained(Ladder, small, steps=32, init=lambda observation: 0)
    try:
        upslope.train(Ladder, seed=ranks.rank)
    except upslope.Error as error:
        found["refusal"] = str(error)
    Path(f"{ranks.rank}.pickle").write_bytes(pickle.dumps(found))


if __name__ == "__main__":
    with process_group() as ranks:
        main(ranks)
