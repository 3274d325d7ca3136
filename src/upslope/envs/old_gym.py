"""Envs in the old Gym style: a `reset` without a seed or an info, a `step` with four values."""

import inspect
from io import StringIO
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from upslope.envs.validation import read_flag
from upslope.portable.env_conventions import TIME_LIMIT_KEY, StepParts, split_reset, split_step


def start(env: Any, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
    """Reset the env, and return `(observation, info)`."""
    return split_reset(seeded_reset(env, seed), info_may_be_none=True)


def seeded_reset(env: Any, seed: int | None) -> Any:
    if seed is None:
        return env.reset()
    if takes_seed(env):
        return env.reset(seed=seed)
    if isinstance(env, gymnasium.Env):
        gymnasium.Env.reset(env, seed=seed)
    if callable(getattr(env, "seed", None)):
        env.seed(seed)
    return env.reset()


def five_values(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    """Return `(observation, reward, terminated, truncated, info)`, from what `step` returned."""
    match split_step(result):
        case StepParts(observation, reward, [terminated, truncated], info) if len(result) == 5:
            return observation, reward, terminated, truncated, info
        case StepParts(observation, reward, [done], dict() | None as info):
            info = info or {}
            done = read_flag(done, "done")
            truncated = done and bool(info.get(TIME_LIMIT_KEY))
            return observation, reward, done and not truncated, truncated, info
    raise ValueError(
        "step() should return (obs, reward, terminated, truncated, info), or "
        f"(obs, reward, done, info) with a dict for info. It returned {result!r:.100}"
    )


def render_mode_of(env: Any) -> str:
    """Pictures, unless it offers only text."""
    metadata = getattr(env, "metadata", {})
    modes = metadata.get("render_modes") or metadata.get("render.modes") or ()
    return "ansi" if "ansi" in modes and "rgb_array" not in modes else "rgb_array"


def rendered(env: Any) -> Any:
    """An old `render` takes the mode, and an old text frame is a file."""
    if not hasattr(env, "render"):
        raise NotImplementedError
    old = "mode" in inspect.signature(env.render).parameters
    frame = env.render(mode=render_mode_of(env)) if old else env.render()
    return frame.getvalue() if isinstance(frame, StringIO) else frame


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


class OldGymWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Goes under Gymnasium's wrappers, which know only the new style."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        self._takes_both = {"seed", "options"} <= inspect.signature(env.reset).parameters.keys()

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """Without this wrapper, or `make` would take it for the first of the id's own."""
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if options is not None or self._takes_both:
            return split_reset(self.env.reset(seed=seed, options=options), info_may_be_none=True)
        return start(self.env, seed)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        result = self.env.step(action)
        return result if type(result) is tuple and len(result) == 5 else five_values(result)

    def render(self) -> Any:
        return rendered(self.env)


def takes_seed(env: Any) -> bool:
    """A `reset(**kwargs)` proves nothing: the old wrappers pass those on to the env inside."""
    parameters = inspect.signature(env.reset).parameters
    if "seed" in parameters:
        return True
    if not any(each.kind is each.VAR_KEYWORD for each in parameters.values()):
        return False
    if hasattr(getattr(env, "env", None), "reset"):
        return takes_seed(env.env)
    return not callable(getattr(env, "seed", None))
