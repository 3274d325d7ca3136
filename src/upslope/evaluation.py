"""Play whole episodes, and score them in the env's own reward."""

import math
import statistics
import warnings
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from upslope.arrays import Array, require_finite
from upslope.config.run import EvalConfig
from upslope.envs.frame_stack import FrameStack
from upslope.envs.interface import Envs
from upslope.envs.lookup import EnvSource
from upslope.envs.make import make_envs
from upslope.envs.random_state import seeded_globals
from upslope.errors import InputError, RunError, describe
from upslope.policy.file import alike
from upslope.policy.model import Agent
from upslope.policy.observation_layout import Layout, top_of
from upslope.text import counted

ENVS = 16
"""The most episodes played side by side."""

STEP_LIMIT = 30_000
"""Where an episode is cut, if the env has no time limit of its own."""


@dataclass(frozen=True)
class Evaluation:
    """Each episode's undiscounted return, with their mean and (population) standard deviation."""

    mean: float
    std: float
    returns: list[float]


def play(
    agent: Agent, source: EnvSource, eval_config: EvalConfig, deterministic: bool
) -> Evaluation:
    """Episode `i` starts from `reset(seed=seed + i)`. Every episode that starts is counted: taking
    the first ones to finish would favour short ones."""
    for_globals, for_actions = np.random.SeedSequence(eval_config.seed).spawn(2)
    rng = None if deterministic else np.random.default_rng(for_actions)
    rounds = math.ceil(eval_config.episodes / ENVS)
    count = math.ceil(eval_config.episodes / rounds)
    returns: list[float] = []
    cut = 0
    with seeded_globals(for_globals), make_envs(source, count) as envs:
        stacked = alike(agent.encoder.space, envs.observation_space, bounds=False)
        if agent.origin.frames > 1 and not stacked and not source.preprocessing:
            envs = FrameStack(envs, agent.origin.frames)
        check_spaces(agent, envs)
        while (wanted := min(eval_config.episodes - len(returns), envs.count)) > 0:
            act = _actor(agent, envs.count, rng)
            try:
                totals, unfinished = play_round(act, envs, eval_config.seed + len(returns), wanted)
            except Exception as error:
                raise RunError(f"Evaluation on {envs.label} failed: {describe(error)}") from error
            returns += totals.tolist()
            cut += unfinished
    if cut:
        warnings.warn(
            f"{cut} of {counted(len(returns), 'episode')} had not ended after {STEP_LIMIT:,} "
            "steps, so the score stops there. To play for longer or shorter, give the env a time "
            "limit.",
            stacklevel=3,
        )
    return Evaluation(statistics.fmean(returns), statistics.pstdev(returns), returns)


def _actor(
    agent: Agent, count: int, rng: np.random.Generator | None
) -> Callable[[Array, Array], Array]:
    """Acts through one episode in each of `count` envs, and carries the memory along."""
    memory = agent.initial_memory(count)

    def act(observations: Array, masks: Array) -> Array:
        nonlocal memory
        actions, memory = agent.act(observations, masks, memory, rng)
        return actions

    return act


def check_spaces(agent: Agent, envs: Envs) -> None:
    """Refuse an env that does not fit the agent. The bounds of an action have to match, since they
    set its scale. Those of an observation matter only for an image."""
    for role, own, given, bounds in [
        ("observation", agent.encoder.space, envs.observation_space, False),
        ("action", agent.distribution.space, envs.action_space, True),
    ]:
        if not alike(own, given, bounds=bounds):
            wrappers = ", ".join(agent.origin.wrappers)
            raise InputError(
                f"The policy's {role} space is {own!s:.200}, but that of {envs.label} is "
                f"{given!s:.200}. Use an env with the spaces that it was trained on."
                + f" It was trained with the wrappers {wrappers}."
                * bool(wrappers)
            )
    leaves = list(Layout(envs.observation_space).leaves.values())
    for index, image in agent.encoder.images.items():
        if (top := top_of(leaves[index])) != image.top:
            raise InputError(
                f"The policy reads pixels from 0 to {image.top:g}, but those of {envs.label} run "
                f"to {top:g}. Scale them with a gymnasium.ObservationWrapper."
            )


def play_round(
    act: Callable[[Array, Array], Array], envs: Envs, seed: int, wanted: int
) -> tuple[Array, int]:
    """One episode in each of the first `wanted` envs: the returns, and how many were cut. `act`
    takes the observations and the masks."""
    observations, totals = envs.reset(seed), np.zeros(envs.count)
    playing, steps = np.arange(envs.count) < wanted, 0
    while playing.any() and (envs.has_time_limit or steps < STEP_LIMIT):
        step = envs.step(act(observations, envs.masks))
        np.add(totals, step.rewards, out=totals, where=playing)
        playing &= ~(step.terminated | step.truncated)
        observations, steps = step.observations, steps + 1
    return require_finite(totals[:wanted], "a return"), int(playing.sum())
