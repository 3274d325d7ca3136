"""Envs in the old Gym style: a `reset` without a seed or an info, a `step` with four values."""

import inspect
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec


def start(env: Any, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
    """Reset the env, and return `(observation, info)`."""
    if seed is None:
        result = env.reset()
    elif _takes_seed(env.reset):
        result = env.reset(seed=seed)
    else:
        if isinstance(env, gymnasium.Env):
            gymnasium.Env.reset(env, seed=seed)
        if callable(getattr(env, "seed", None)):
            env.seed(seed)
        result = env.reset()
    if isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict | None):
        return result[0], result[1] or {}
    return result, {}


def five_values(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    """`(observation, reward, terminated, truncated, info)`, from what a `step` returned."""
    match result:
        case observation, reward, terminated, truncated, info:
            return observation, reward, terminated, truncated, info
        case observation, reward, done, dict() | None as info:
            cut = bool(done) and bool(info and info.get("TimeLimit.truncated"))
            return observation, reward, bool(done) and not cut, cut, info or {}
        case observation, reward, done:
            return observation, reward, bool(done), False, {}
    raise ValueError(
        "step() should return (obs, reward, terminated, truncated, info), or "
        f"(obs, reward, done, info) with a dict for info. It returned {result!r:.100}"
    )


def modern_space(space: Any) -> Any:
    """Gymnasium's equal of a space from the `gym` package, whose classes have the same names."""
    if isinstance(space, spaces.Space):
        return space
    match type(space).__name__:
        case "Box":
            return spaces.Box(space.low, space.high, space.shape, space.dtype)
        case "Discrete":
            return spaces.Discrete(space.n, start=getattr(space, "start", 0))
        case "MultiDiscrete":
            return spaces.MultiDiscrete(space.nvec)
        case "MultiBinary":
            return spaces.MultiBinary(space.n)
        case "Dict":
            return spaces.Dict([(key, modern_space(child)) for key, child in space.spaces.items()])
        case "Tuple":
            return spaces.Tuple(map(modern_space, space.spaces))
    return space


class Modernized(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Goes under the wrappers that `gymnasium.make` adds, which know only the new style."""

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """Without this wrapper, or `make` would take it for the first of the id's own."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        return start(self.env, seed)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        result = self.env.step(action)
        return result if type(result) is tuple and len(result) == 5 else five_values(result)


def _takes_seed(reset: Any) -> bool:
    try:
        inspect.signature(reset).bind_partial(seed=0)
    except TypeError:
        return False
    return True
