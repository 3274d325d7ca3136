"""Plays a newly compiled env at random, and repeats each call in plain Python.

Numba passes over some mistakes that Python raises, such as a variable that was never assigned or
the root of a negative number, and computes a few things differently, such as `2 ** -1`.
"""

import time
import warnings
from copy import deepcopy
from typing import Any

import numpy as np
from gymnasium.spaces import Space

from upslope.envs.compiled.definition import Definition
from upslope.errors import InputError, TrainingWarning, describe
from upslope.policy.action_layout import ActionLayout
from upslope.policy.distributions import distribution_for
from upslope.policy.masks import Choices, masked
from upslope.policy.observation_layout import at, leaves_of

STEPS, EPISODE_STEPS, SECONDS = 1000, 200, 0.5


class _MismatchError(Exception):
    pass


def compare_with_python(env: Any, definition: Definition) -> None:
    """`env` is a spare `CompiledEnv`. If it fails itself, that is left for the run to report."""
    try:
        _play(env, definition)
    except _MismatchError as error:
        if error.__cause__ is None:
            warnings.warn(str(error), TrainingWarning, stacklevel=1)
        else:
            raise InputError(str(error)) from error.__cause__
    except Exception:
        return


def _play(env: Any, definition: Definition) -> None:
    space, rng = definition.action_space, np.random.default_rng(0)
    distribution, layout = distribution_for(space, "auto"), ActionLayout(space)
    all_legal = np.ones(Choices(space).size, bool)
    results: tuple[Any, ...]
    arguments: tuple[Any, ...]
    env.np_random, deadline, ended = np.random.default_rng(1), time.monotonic() + SECONDS, True
    for step in range(STEPS):
        state, before = env.state.copy(), deepcopy(env.np_random)
        if ended or step % EPISODE_STEPS == 0:
            state[:], ended = 0, False
            results, arguments = (env.reset()[0],), (state, before)
        else:
            legal = getattr(env, "action_masks", all_legal.copy)()
            outputs = masked(np.zeros((1, distribution.size)), legal[None])
            noise, raw_log_std = distribution.noise(rng, 1), np.zeros(distribution.log_stds)
            [action] = layout.each(
                distribution.to_env(distribution.sample(outputs, raw_log_std, noise))
            )
            results, arguments = env.step(action)[:3], (state, env.as_given(action), before)
            ended = results[2]
        role = "reset" if len(results) == 1 else "step"
        try:
            with np.errstate(all="ignore"):
                expected = definition.call(role, *arguments)
        except Exception as error:
            raise _MismatchError(
                f"In plain Python, the env's {role} fails with {describe(error)}. Compiled, it "
                "would go on with a wrong number. Mend that line."
            ) from error
        observed = definition.observation_space
        ours = _named(observed, env.state, *results)
        for name, value in _named(
            observed, state, *([expected] if role == "reset" else expected)
        ).items():
            if not np.allclose(np.ravel(ours[name]), np.ravel(value), 1e-4, 1e-5, equal_nan=True):
                raise _MismatchError(
                    f"Compiled, the env's {role} gives the {name} {ours[name]!s:.80}, but in plain "
                    f"Python {value!s:.80}. Numba's integers have 64 bits, and their negative "
                    "powers are 0: write 2.0 ** -n."
                )
        if time.monotonic() > deadline:
            return


def _named(space: Space[Any], state: Any, observation: Any, *rest: Any) -> dict[str, Any]:
    leaves = [np.ravel(at(observation, path)) for path, _ in leaves_of(space, "observation")]
    named = {"state": state, "observation": np.concatenate(leaves, dtype=float)}
    return named | dict(zip(("reward", "ending"), (*rest[:1], *map(bool, rest[1:])), strict=False))
