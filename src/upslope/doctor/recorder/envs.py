"""Records `step` and `reset` on any class that has both. Only the outermost call counts."""

from __future__ import annotations

import builtins
import functools
import sys
import types
from typing import Any

from . import lines
from .recording import Recording, as_array, current, fingerprints, packed, site

MAX_OBSERVATION = 4096
_PROBES = 3


class Envs:
    def __init__(self) -> None:
        self.depth = self.probes = self.transitions = 0
        self.numbers: dict[int, tuple[int, Any]] = {}
        """Holds each env, so that a later one cannot take its address."""
        self.impostors: set[type] = set()
        """Classes, such as agents, whose `step` turned out to return no transition."""


def install() -> None:
    build = builtins.__build_class__

    def build_and_watch(*args: Any, **kwargs: Any) -> Any:
        cls = build(*args, **kwargs)
        if isinstance(cls, type):
            _watch(cls)
        return cls

    builtins.__build_class__ = build_and_watch


def _watch(cls: type) -> None:
    def owner(name: str) -> Any:
        return next((base for base in cls.__mro__ if name in vars(base)), None)

    if owner("step") and (owner("reset") or owner("__getattr__")):
        for name in ("step", "reset", "render"):
            method = owner(name) and vars(owner(name))[name]
            if isinstance(method, types.FunctionType) and not hasattr(method, "watched"):
                setattr(owner(name), name, _watched(name, method))


def _watched(name: str, method: Any) -> Any:
    # Pickled with a class from the script, this takes along no more than the name of `observe`.
    @functools.wraps(method)
    def watched(env: Any, /, *args: Any, **kwargs: Any) -> Any:
        return observe(name, method, env, args, kwargs)

    watched.watched = True  # type: ignore[attr-defined]
    return watched


def observe(name: str, method: Any, env: Any, args: Any, kwargs: Any) -> Any:
    if name == "render":
        modes = [getattr(env, "render_mode", None), *args, *kwargs.values()]
        wanted = any(isinstance(mode, str) and mode != "human" for mode in modes)
        return method(env, *args, **kwargs) if wanted else None
    recording = current()
    envs = recording.envs = recording.envs or Envs()
    given = [*args, *kwargs.values()]
    no_env = type(env) in envs.impostors or (name == "step" and not given)
    if no_env or recording.finished or "numpy" not in sys.modules:
        return method(env, *args, **kwargs)
    outermost = not envs.depth
    envs.depth += 1
    recording.paused += 1
    try:
        action = _before_step(recording, method, env, given) if name == "step" else None
        result = method(env, *args, **kwargs)
        if outermost:
            _record(recording, env, name, action, result)
        return result
    finally:
        envs.depth -= 1
        recording.paused -= 1


def _before_step(recording: Recording, method: Any, env: Any, given: list[Any]) -> Any:
    """Returns the action as it is now, since the env may write over it."""
    from .bounds import overshoot

    envs = recording.envs
    try:
        if envs.probes < _PROBES and len(given) == 1:
            found = overshoot(method, env, given[0])
            if found:
                envs.probes += 1
                recording.add("overshoot", site(), *found)
        return _flat(given[-1], 1) if envs.depth == 1 else None
    except Exception:
        recording.trouble()


def _record(recording: Recording, env: Any, name: str, action: Any, result: Any) -> None:
    envs = recording.envs
    number, _ = envs.numbers.setdefault(id(env), (len(envs.numbers), env))
    try:
        if name == "reset":
            with_info = isinstance(result, tuple) and len(result) == 2
            first = result[0] if with_info and isinstance(result[1], dict) else result
            first = first.observation if _has_fields(first, "observation", "reward") else first
            recording.add("reset", site(), number, _observation(first, 1))
            return
        outcome = _outcome(env, result)
        if outcome is None:
            envs.impostors.add(type(env))
            return
        recording.add("step", site(), number, None if action is None else packed(action), outcome)
        recording.stepped()
        envs.transitions += outcome["reward"][1][0]
        lines.follow(recording, envs.transitions)
    except Exception:
        recording.trouble()


def _outcome(env: Any, result: Any) -> dict[str, Any] | None:
    """Reads `observation, reward[, done[, truncated][, info]]`, of one env or of many."""
    np = sys.modules["numpy"]
    if _has_fields(result, "step_type", "reward", "discount", "observation"):  # From `dm_env`.
        terminated, last = bool(result.discount == 0), bool(result.last())
        result = result.observation, result.reward or 0.0, terminated, last, {}
    if not isinstance(result, (tuple, list)) or not 2 <= len(result) <= 5:
        return None
    bools = [isinstance(part, (bool, np.bool_)) for part in result[1:3]]
    numbered_state = bools == [True, True] and isinstance(result[0], int)
    if bools[0] and not numbered_state and isinstance(result[0], (int, float)):
        result = (None, *result[:2])  # The script reads the state from the env itself.
    observation, reward, *rest = result
    if isinstance(observation, float) and np.ndim(reward):
        observation, reward = reward, observation
    reward = _flat(reward, 1)
    if reward is None:
        return None
    num_envs = reward.size
    flags = [_flat(part, 1) for part in rest[:2] if not isinstance(part, dict)]
    flags = [flag[0] for flag in flags if flag is not None and flag.size in (1, num_envs)]
    if len(flags) == 2 and as_array(rest[1]).dtype == bool:  # The first may be a discount.
        flags[0] = np.where((flags[0] > 0) & (flags[0] < 1), 1, flags[0])
    if rest and not (flags and np.isin(flags[0], (0, 1)).all()):
        return None
    ends = np.zeros((2, num_envs), bool)
    ends[0] = flags[0] if flags else False
    if len(flags) == 2 and (len(rest) == 3 or as_array(rest[1]).dtype == bool):
        ends[1] = flags[1]
    finals = {}
    for env_index in np.flatnonzero(ends.any(axis=0)).tolist():
        if _about(rest[-1], env_index, num_envs, "TimeLimit.truncated"):
            ends[:, env_index] = False, True
        for key in ("final_obs", "final_observation", "terminal_observation"):
            final = _about(rest[-1], env_index, num_envs, key)
            if final is not None:
                finals[env_index] = _observation(final, 1)
    return {
        "observation": _observation(observation, num_envs),
        "reward": packed(reward[0]),
        "ends": packed(ends),
        "finals": finals,
        "gym": hasattr(env, "observation_space") and hasattr(type(env), "unwrapped"),
        "vector": num_envs > 1 or hasattr(env, "num_envs"),
        "fills": hasattr(env, "num_envs") and _resets_on_next_step(env),
    }


def _has_fields(result: Any, *names: str) -> bool:
    return isinstance(result, tuple) and set(names) <= set(getattr(result, "_fields", ()))


def _resets_on_next_step(env: Any) -> bool:
    mode = getattr(env, "autoreset_mode", None)
    mode = mode or (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    gymnasiums = any(base.__module__.startswith("gymnasium.") for base in type(env).__mro__)
    if mode is None and gymnasiums and type(env.unwrapped).__module__.startswith("gymnasium."):
        # Gymnasium 1.0 began to do so, and only 1.1 began to say so.
        return not sys.modules["gymnasium"].__version__.startswith("0.")
    return "NEXT_STEP" in getattr(mode, "name", "")


def _about(info: Any, env_index: int, num_envs: int, key: str) -> Any:
    if (
        isinstance(info, (list, tuple))
        and len(info) == num_envs
        and isinstance(info[env_index], dict)
    ):
        return info[env_index].get(key)
    value: Any = info.get(key) if isinstance(info, dict) else None
    return value[env_index] if getattr(value, "shape", ())[:1] == (num_envs,) else value


def _observation(value: Any, num_envs: int) -> Any:
    rows = _flat(value, num_envs)
    if rows is None:
        return None
    return fingerprints(rows), packed(rows) if rows.shape[1] <= MAX_OBSERVATION else None


def _flat(value: Any, num_envs: int) -> Any:
    """The numbers in a value as `[env, numbers]`, or None if it holds anything else."""
    np = sys.modules["numpy"]
    if isinstance(value, (dict, tuple, list)):
        whole = isinstance(value, dict) or len(value) != num_envs
        parts = value.values() if isinstance(value, dict) else value
        rows = [_flat(part, num_envs if whole else 1) for part in parts]
        if not rows or any(row is None for row in rows):
            return None
        return np.hstack(rows) if whole else _flat(np.hstack(rows), num_envs)
    array = as_array(value)
    if array.dtype.kind not in "biuf" or not array.size or array.size % num_envs:
        return None
    return array.astype(np.float64).reshape(num_envs, -1)
