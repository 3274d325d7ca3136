"""Restoring an env whose state is out of reach, such as MuJoCo's, by playing its episode again."""

import time
from collections.abc import Callable
from copy import copy
from random import SystemRandom
from typing import Any

import numpy as np

from upslope.envs.generators import Generator, global_states, set_global_states, set_state, state_of
from upslope.envs.legacy import start

REPLAY_SECONDS = 300.0
"""What took longer than this to play is not kept for a replay, so that a resume stays quick."""

MAX_STEPS = 100_000


class Taped:
    """Stands in for one env. It notes the random generators and the attributes before each reset,
    and each action after it. Seeding every episode would make a saved run another run."""

    def __init__(self, env: Any, parts: list[Any], attributes: Callable[[], Any]) -> None:
        """`parts` are the objects that may hold a generator: the env and its wrappers."""
        self._env, self._parts, self._attributes = env, parts, attributes
        self._opening: dict[str, Any] | None = None
        self._actions: list[Any] = []
        self._began = 0.0

    def reset(self, *, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        own = {name: state_of(generator) for name, generator in self._generators().items()}
        self._opening = {"seed": seed, "generators": own, "globals": global_states()}
        self._opening["attributes"] = self._attributes()
        self._actions, self._began = [], time.monotonic()
        return start(self._env, seed)

    def step(self, action: Any) -> Any:
        if len(self._actions) < MAX_STEPS:
            self._actions.append(copy(action))  # The env may clip it in place.
        return self._env.step(action)

    def save(self) -> dict[str, Any] | None:
        too_long = (
            len(self._actions) >= MAX_STEPS or time.monotonic() - self._began > REPLAY_SECONDS
        )
        if self._opening is None or too_long:
            return None
        return {**self._opening, "actions": np.array(self._actions)}

    def restore(self, saved: dict[str, Any], discrete: bool) -> None:
        for name, generator in self._generators().items():
            set_state(generator, saved["generators"][name])
        set_global_states(saved["globals"])
        self.reset(seed=saved["seed"])
        actions = saved["actions"].copy()
        for index in range(len(actions)):
            self.step(int(actions[index]) if discrete else actions[index, ...])

    def _generators(self) -> dict[str, Generator]:
        return {
            f"{index}.{key}": value
            for index, part in enumerate(self._parts)
            for key, value in getattr(part, "__dict__", {}).items()
            if issubclass(type(value), Generator) and type(value) is not SystemRandom
        }
