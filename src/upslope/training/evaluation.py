"""Play whole episodes, and score them in the env's own reward."""

import statistics
import warnings
from dataclasses import dataclass
from typing import Any

import numpy as np
from gymnasium.spaces import Box, Discrete, Space

from upslope.arrays import Array
from upslope.envs.checks import require_finite
from upslope.envs.naming import EnvSource
from upslope.envs.vector import Envs, open_envs
from upslope.errors import InputError, RunError, describe
from upslope.policy.agent import Agent
from upslope.policy.policy import Policy
from upslope.settings.job import Trial
from upslope.training.process import seeded_globals

ENVS = 16
"""Episodes played side by side."""

STEP_LIMIT = 30_000
"""Where an episode is cut, if the env has no time limit of its own."""


@dataclass(frozen=True)
class Evaluation:
    """Each episode's undiscounted return, with their mean and (population) standard deviation."""

    mean: float
    std: float
    returns: list[float]


def play(agent: Agent, source: EnvSource, trial: Trial, deterministic: bool) -> Evaluation:
    """Episode `i` starts from `reset(seed=seed + i)`. Every episode that starts is counted: taking
    the first ones to finish would favour short ones."""
    for_globals, for_actions = np.random.SeedSequence(trial.seed).spawn(2)
    policy = Policy(agent, for_actions)
    returns: list[float] = []
    cut = 0
    with (
        seeded_globals(for_globals),
        open_envs(source, min(trial.episodes, ENVS), native=False) as envs,
    ):
        _check_spaces(agent, envs)
        while (wanted := min(trial.episodes - len(returns), envs.count)) > 0:
            try:
                totals, unfinished = _round(
                    policy, envs, trial.seed + len(returns), wanted, deterministic
                )
            except Exception as error:
                raise RunError(f"Evaluation on {envs.label} failed: {describe(error)}") from error
            returns += totals.tolist()
            cut += unfinished
    if cut:
        warnings.warn(
            f"{cut} of {len(returns)} episodes had not ended after {STEP_LIMIT:,} steps, and were "
            "scored there. To play for longer or shorter, give the env a time limit.",
            stacklevel=3,
        )
    return Evaluation(statistics.fmean(returns), statistics.pstdev(returns), returns)


def _round(
    policy: Policy, envs: Envs, seed: int, wanted: int, deterministic: bool
) -> tuple[Array, int]:
    """One episode in each of the first `wanted` envs: the returns, and how many were cut."""
    observations, totals = envs.reset(seed), np.zeros(envs.count)
    playing, steps = np.arange(envs.count) < wanted, 0
    while playing.any() and (envs.has_time_limit or steps < STEP_LIMIT):
        step = envs.step(policy.act(observations, deterministic=deterministic))
        np.add(totals, step.rewards, out=totals, where=playing)
        playing &= ~(step.terminated | step.truncated)
        observations, steps = step.observations, steps + 1
    return require_finite(totals[:wanted], "a return"), int(playing.sum())


def _check_spaces(agent: Agent, envs: Envs) -> None:
    """An observation's bounds play no part in a policy. An action's set its scale."""
    for role, own, given, bounds in [
        ("observation", agent.encoder.space, envs.observation_space, False),
        ("action", agent.distribution.space, envs.action_space, True),
    ]:
        if _outline(own, bounds) != _outline(given, bounds):
            raise InputError(
                f"The policy's {role} space is {own!s:.200}, but that of {envs.label} is "
                f"{given!s:.200}. Evaluate it on the env that it was trained on."
            )


def _outline(space: Space[Any], bounds: bool) -> object:
    if isinstance(space, Discrete):
        return range(space.start, space.start + space.n)
    if isinstance(space, Box):
        return (space.low.tolist(), space.high.tolist()) if bounds else space.shape
    return None
