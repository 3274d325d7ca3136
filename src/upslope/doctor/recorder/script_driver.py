"""Calls a script's env for the experiments, in the way that the script itself does."""

from __future__ import annotations

import inspect
from typing import Any, Callable

import numpy as np

from ...env_experiments.results import Fault, Result, Skip, listed
from ...env_experiments.snapshot import layers_of
from ...env_experiments.spaces import Array, RandomActions, flattened, kind_of
from .transitions import first_observation, transition

_ON_ATTRIBUTES = "incomplete-reset", "stale-observation", "hidden-state", "fixed-seed"
_UNUSED_BOUNDS = 0.1
"""A script whose actions stay within this share of the bounds does not scale them to the bounds."""


class ScriptDriver:
    renew: Callable[[], None] | None = None

    def __init__(self, watched: Any) -> None:
        self.env, self._watched = watched.env, watched
        self.observation_space = getattr(self.env, "observation_space", None)
        space, example = getattr(self.env, "action_space", None), watched.actions[-1]
        is_plain = isinstance(example, (int, np.integer, np.ndarray))
        fits = kind_of(space) and is_plain and np.shape(example) == (space.shape or ())  # type: ignore[union-attr]
        self.actions = RandomActions(space if fits else None, watched.actions)
        self._takes_seed = _takes_seed(layers_of(self.env))
        self._observation: Any = None

    def reset(self, seed: int | None) -> tuple[Any, Array]:
        keywords = {k: value for k, value in self._watched.reset_kwargs.items() if k != "seed"}
        arguments = self._watched.reset_args
        if self._takes_seed and arguments and isinstance(arguments[0], int):
            arguments = (seed, *arguments[1:])
        elif self._takes_seed and seed is not None:
            keywords["seed"] = seed
        self._observation, info = first_observation(self.env.reset(*arguments, **keywords))
        return self._observation, self._mask(info)

    def step(self, action: Any) -> tuple[Any, Array, float, bool, bool, Any]:
        given = [self._observation] * self._watched.state_arguments + [action]
        positional = len(given) - len(self._watched.step_keywords)
        keywords = dict(zip(self._watched.step_keywords, given[positional:]))
        found = transition(self.env.step(*given[:positional], **keywords))
        assert found is not None
        self._observation, (terminated, truncated) = found.observation, found.ends[:, 0].tolist()
        info = found.info if isinstance(found.info, dict) else {}
        mask = None if terminated or truncated else self._mask(info)
        return self._observation, mask, found.reward.item(), terminated, truncated, info

    def excuse(self, rule: str, result: Result) -> Result:
        """The copy lacks what the script does to the env, and plays other actions than it."""
        changed = sorted(self._watched.set_by_script)
        if isinstance(result, Fault) and changed and rule in _ON_ATTRIBUTES:
            named = set(result.evidence.get("attributes", ()))
            if not named or named & set(changed):
                return Skip(f"the script itself sets {listed(changed)}")
        if rule == "action-scale" and isinstance(result, Fault):
            largest = max(np.abs(flattened(None, each)).max() for each in self._watched.actions)
            if largest < _UNUSED_BOUNDS * result.evidence["bound"]:
                return Skip("the script does not scale its actions to the bounds", applies=False)
        return result

    def _mask(self, info: Any) -> Array:
        if self.actions.kind != "Discrete":
            return None
        methods = (getattr(layer, "action_masks", None) for layer in layers_of(self.env)[::-1])
        method = next(filter(callable, methods), None)
        mask: Any = method() if method else info.get("action_mask")
        return None if mask is None else np.ravel(mask)


def _takes_seed(layers: list[Any]) -> bool:
    """An old wrapper's `reset(**kwargs)` passes them on to the env inside."""
    return "seed" in inspect.signature(layers[-1].reset).parameters and all(
        {"seed", "kwargs"} & set(inspect.signature(layer.reset).parameters) for layer in layers
    )
