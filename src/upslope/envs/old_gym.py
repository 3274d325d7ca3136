"""Calls envs in either style: Gymnasium's, or the *old style* of Gym.

In the old style, `reset` takes no seed and returns no info, `step` returns four values with a
single `done`, and `render` takes the mode as an argument.
"""

import inspect
from io import StringIO
from typing import Any

import gymnasium
from gymnasium import spaces
from gymnasium.envs.registration import EnvSpec

from upslope.envs.validation import read_flag
from upslope.portable.env_conventions import TIME_LIMIT_KEY, split_reset, split_step, wrapper_chain


def start(env: Any, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
    """Reset an env of either style, and return `(observation, info)`."""
    return split_reset(seeded_reset(env, seed), info_may_be_none=True)


def seeded_reset(env: Any, seed: int | None) -> Any:
    """Seed an env in whatever way it offers, and return the result of its `reset`."""
    if seed is None:
        return env.reset()
    if takes_seed(env):
        return env.reset(seed=seed)
    if isinstance(env, gymnasium.Env):
        gymnasium.Env.reset(env, seed=seed)  # The base class only seeds `np_random`.
    if _has_seed_method(env):
        env.seed(seed)
    return env.reset()


def takes_seed(env: Any) -> bool:
    """Return whether an env's `reset` accepts `seed=`."""
    parameters = inspect.signature(env.reset).parameters
    if "seed" in parameters:
        return True
    if not any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return False
    # A `reset(**kwargs)` proves nothing: the old wrappers pass those on to the env inside.
    inner = getattr(env, "env", None)
    if hasattr(inner, "reset"):
        return takes_seed(inner)
    return not _has_seed_method(env)  # A `seed` method is the sign of an env in the old style.


def _has_seed_method(env: Any) -> bool:
    return callable(getattr(env, "seed", None))


def five_values(result: Any) -> tuple[Any, Any, Any, Any, Any]:
    """Turn what `step` returned into `(observation, reward, terminated, truncated, info)`.

    `result` may have those five values already, or be `(observation, reward, done)`, with or
    without an info after them. Raises `ValueError` for any other form.
    """
    parts = split_step(result)
    if parts is not None and len(result) == 5:
        terminated, truncated = parts.flags
        return parts.observation, parts.reward, terminated, truncated, parts.info
    # The flags are the values between the reward and the info. The old style has only `done`.
    if parts is None or len(parts.flags) != 1 or not isinstance(parts.info, dict | None):
        raise ValueError(
            "step() should return (obs, reward, terminated, truncated, info), or "
            f"(obs, reward, done, info) with a dict for info. It returned {result!r:.100}"
        )
    info = parts.info or {}
    done = read_flag(parts.flags[0], "done")
    truncated = done and bool(info.get(TIME_LIMIT_KEY))
    terminated = done and not truncated
    return parts.observation, parts.reward, terminated, truncated, info


def render_mode_of(env: Any) -> str:
    """Return the mode to render an env in: "rgb_array", or "ansi" if it offers only text."""
    metadata = getattr(env, "metadata", {})
    modes = metadata.get("render_modes") or metadata.get("render.modes") or ()
    if "ansi" in modes and "rgb_array" not in modes:
        return "ansi"
    return "rgb_array"


def rendered(env: Any) -> Any:
    """Render an env of either style, and return the picture or the text."""
    if not hasattr(env, "render"):
        raise NotImplementedError
    if "mode" in inspect.signature(env.render).parameters:
        frame = env.render(mode=render_mode_of(env))
    else:
        frame = env.render()
    if isinstance(frame, StringIO):  # In the old style, text comes as a file.
        return frame.getvalue()
    return frame


def modern_space(space: Any) -> Any:
    """Convert a space of the `gym` package to Gymnasium's. Anything else is returned as it is.

    `gym` is not imported, so its classes are known by their names.
    """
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
        case "Dict":  # Pairs keep their order, where a dict's keys would be sorted.
            return spaces.Dict([(key, modern_space(child)) for key, child in space.spaces.items()])
        case "Tuple":
            return spaces.Tuple([modern_space(child) for child in space.spaces])
    return space


class OldGymWrapper(gymnasium.Wrapper[Any, Any, Any, Any]):
    """Gives an env of either style the new style, which Gymnasium's wrappers need beneath them."""

    def __init__(self, env: gymnasium.Env[Any, Any]) -> None:
        super().__init__(env)
        parameters = inspect.signature(env.reset).parameters
        self._takes_seed_and_options = "seed" in parameters and "options" in parameters

    @property
    def spec(self) -> EnvSpec | None:  # type: ignore[override]
        """The env's spec, in which this wrapper is not listed.

        A wrapper usually adds itself to the spec. `gymnasium.make` would then mistake this one for
        the first of the extra wrappers that the id registers.
        """
        return self.env.spec

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Any, dict[str, Any]]:
        if options is not None or self._takes_seed_and_options:
            return split_reset(self.env.reset(seed=seed, options=options), info_may_be_none=True)
        return start(self.env, seed)

    def step(self, action: Any) -> tuple[Any, Any, Any, Any, Any]:
        result = self.env.step(action)
        if type(result) is tuple and len(result) == 5:
            return result
        return five_values(result)

    def render(self) -> Any:
        return rendered(self.env)


def modernize(env: Any) -> None:
    """Put `OldGymWrapper` beneath an env's innermost wrapper, if that is one of Gymnasium's.

    Gymnasium's wrappers know only the new style, and the env inside may be in the old one.
    """
    *wrappers, core = wrapper_chain(env, gymnasium.Wrapper)
    if wrappers and type(wrappers[-1]).__module__.startswith("gymnasium."):
        wrappers[-1].env = OldGymWrapper(core)
