"""Records `step` and `reset` on any class that has both. Only the outermost call counts."""

from __future__ import annotations

import builtins
import functools
import sys
import types
from typing import Any

from . import episodes, lines, watch
from .env_copy import EnvCopies
from .events import Asides, ContinuousActions, EnvStep, Overshoot, RecordedObservation, Reset
from .recording import Recording, current, fingerprints, packed, site
from .transitions import about, first_observation, flat, transition

MAX_OBSERVATION = 4096
_MAX_RAW = 512
_ROUNDING = 1e-5
_PROBES = 3


class Envs:
    def __init__(self) -> None:
        self.depth = self.probes = self.transitions = self.calls = 0
        self.action_size = 0
        """How many numbers a continuous action has."""
        self.outcomes: set[Any] = set()
        """The first few distinct pairs of rewards and terminal flags."""
        self.outermost = 0
        self.raw_reward: Any = None
        self.cores: dict[int, tuple[int, Any]] = {}
        """For an env with wrappers or copies, the first env inside it and its last observation."""
        self.numbers: dict[int, tuple[int, Any]] = {}
        """Holds each env, so that a later one cannot take its address."""
        self.copies, self.inside_single = EnvCopies(), False
        """Whether a call of an env that is no vector env is under way."""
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
    if episodes.IS_ON:
        return episodes.observe(name, method, env, args, kwargs)
    recording = current()
    envs = recording.envs = recording.envs or Envs()
    if recording.is_resting and envs.depth:
        envs.cores.clear()
        return method(env, *args, **kwargs)
    given = [*args, *kwargs.values()]
    no_env = type(env) in envs.impostors or (name == "step" and not given)
    if no_env or recording.finished or "numpy" not in sys.modules:
        return method(env, *args, **kwargs)
    outermost, was_inside = not envs.depth, envs.inside_single
    if outermost:
        lines.pause(recording)
    envs.depth += 1
    envs.calls += 1
    envs.outermost = id(env) if outermost else envs.outermost
    calls, raw = envs.calls, envs.cores.get(id(env), (0, None))[1]
    recording.paused += 1
    try:
        if not was_inside:
            _offer_for_experiments(recording, name, env, args, kwargs)
        action = _before_step(recording, method, env, given) if name == "step" else None
        result = method(env, *args, **kwargs)
        if not was_inside:
            _offer_for_experiments(recording, "returned", env, [result], {})
        if outermost:
            _record(recording, env, name, action, result, raw)
        elif envs.calls == calls:
            _keep_raw_observation(recording, env, name, result)
        return result
    finally:
        envs.depth -= 1
        envs.inside_single = was_inside
        recording.paused -= 1
        if outermost:
            lines.follow(recording, envs.transitions)


def _offer_for_experiments(
    recording: Recording, name: str, env: Any, args: Any, kwargs: Any
) -> None:
    envs = recording.envs
    try:
        if not hasattr(env, "num_envs") and not hasattr(env, "envs"):
            envs.inside_single = True
            if name == "reset":
                envs.copies.before_reset(env, args, kwargs)
            elif name == "step":
                envs.copies.before_step(recording, env, args, kwargs)
            else:
                envs.copies.after_call(env, *args)
    except Exception:
        recording.trouble()


def _keep_raw_observation(recording: Recording, env: Any, name: str, result: Any) -> None:
    """As it is before any wrapper, which training and evaluation may not share."""
    envs = recording.envs
    try:
        if envs.cores.get(envs.outermost, (id(env),))[0] == id(env):
            first = first_observation(result)[0] if name == "reset" else result[0]
            envs.raw_reward = None if name == "reset" else float(result[1])
            is_kept = getattr(first, "size", 0) in range(1, _MAX_RAW)
            envs.cores[envs.outermost] = id(env), packed(flat(first, 1)) if is_kept else None
    except Exception:  # It is no env after all.
        pass


def _before_step(recording: Recording, method: Any, env: Any, given: list[Any]) -> Any:
    """Returns the action as it is now, since the env may write over it."""
    from .bounds import overshoot

    envs = recording.envs
    try:
        if envs.probes < _PROBES and not recording.is_resting and len(given) == 1:
            found = overshoot(method, env, given[0])
            if found:
                envs.probes += 1
                value, low, high, matters = found
                recording.add(
                    Overshoot(site=site(), value=value, low=low, high=high, changes_outcome=matters)
                )
        return flat(given[-1], 1) if envs.depth == 1 else None
    except Exception:
        recording.trouble()


def _record(recording: Recording, env: Any, name: str, action: Any, result: Any, raw: Any) -> None:
    envs = recording.envs
    number, _ = envs.numbers.setdefault(id(env), (len(envs.numbers), env))
    try:
        if name == "reset":
            first, _ = first_observation(result)
            recording.add(Reset(site=site(), env=number, observation=_observation(first, 1)))
            return
        step = _step_event(recording, env, number, action, result, raw)
        if step is None:
            envs.impostors.add(type(env))
            return
        if (
            action is not None
            and not envs.action_size
            and ((action % 1).any() or (not recording.steps and _bounds(env)))
        ):
            envs.action_size = action.size // step.num_envs
            recording.add(
                Asides(
                    continuous_actions=ContinuousActions(size=envs.action_size, bounds=_bounds(env))
                )
            )
        recording.add(step)
        recording.stepped()
        envs.transitions += step.num_envs
        recording.watch.after_env_step(step.place)
        recording.flush_if_due()
    except Exception:
        recording.trouble()


def _note_rewards(recording: Recording, rewards: Any, ends: Any) -> bool:
    envs = recording.envs
    if len(envs.outcomes) < 2:
        envs.outcomes.add((rewards.tobytes(), ends[0].tobytes()))
    raw, envs.raw_reward = envs.raw_reward, None
    return raw is not None and bool(abs(raw - rewards[0]) > _ROUNDING * abs(raw))


def _bounds(env: Any) -> list[list[float]] | None:
    space = getattr(env, "single_action_space", None) or getattr(env, "action_space", None)
    sides = [flat(getattr(space, side), 1) for side in ("low", "high") if hasattr(space, side)]
    is_continuous = getattr(getattr(space, "dtype", None), "kind", "f") == "f"
    return [side[0].tolist() for side in sides if side is not None and is_continuous] or None


def _step_event(
    recording: Recording, env: Any, number: int, action: Any, result: Any, raw: Any
) -> EnvStep | None:
    found = transition(result)
    if found is None:
        return None
    observation, reward, ends, info = found
    num_envs, finals = reward.size, {}
    for env_index in ends.any(axis=0).nonzero()[0].tolist():
        for key in ("final_obs", "final_observation", "terminal_observation"):
            final = about(info, env_index, num_envs, key)
            if final is not None:
                finals[env_index] = _observation(final, 1)
    return EnvStep(
        site=site(),
        env=number,
        action=None if action is None else packed(action),
        observation=_observation(observation, num_envs),
        rewards=packed(reward),
        ends=packed(ends),
        final_observations=finals,
        raw_observation=raw,
        is_reward_rescaled=_note_rewards(recording, reward, ends),
        is_gym=hasattr(env, "observation_space") and hasattr(type(env), "unwrapped"),
        is_vector=num_envs > 1 or hasattr(env, "num_envs"),
        resets_on_next_step=hasattr(env, "num_envs") and _resets_on_next_step(env),
        place=watch.of(recording).place(),
        backward_passes=recording.backwards,
        is_taped=not recording.is_resting,
    )


def _resets_on_next_step(env: Any) -> bool:
    mode = getattr(env, "autoreset_mode", None)
    mode = mode or (getattr(env, "metadata", None) or {}).get("autoreset_mode")
    gymnasiums = any(base.__module__.startswith("gymnasium.") for base in type(env).__mro__)
    if mode is None and gymnasiums and type(env.unwrapped).__module__.startswith("gymnasium."):
        # Gymnasium 1.0 began to do so, and only 1.1 began to say so.
        return not sys.modules["gymnasium"].__version__.startswith("0.")
    return "NEXT_STEP" in getattr(mode, "name", "")


def _observation(value: Any, num_envs: int) -> RecordedObservation | None:
    rows = flat(value, num_envs)
    if rows is None:
        return None
    values = packed(rows) if rows.shape[1] <= MAX_OBSERVATION else None
    return RecordedObservation(states=fingerprints(rows), values=values)
