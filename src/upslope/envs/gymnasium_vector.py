"""A Gymnasium vector env, in any of its three autoreset modes."""

import time
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv

from upslope.arrays import Array
from upslope.envs.interface import EnvState, Step
from upslope.envs.masks import GetMask, MaskReader
from upslope.envs.old_gym import five_values
from upslope.envs.state.saver import StateSaver
from upslope.envs.validation import read_batch, read_step
from upslope.errors import RunError, ending
from upslope.policy.action_layout import ActionLayout
from upslope.policy.masks import PLURAL_KEY
from upslope.policy.observation_layout import Layout
from upslope.portable.env_conventions import layers_of, mask_key

_GRACE_SECONDS = 2.0


class VectorEnvs:
    def __init__(self, label: str, env: VectorEnv[Any, Any, Any]) -> None:
        self.label, self.count = label, env.num_envs
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self.has_time_limit = bool(env.spec and env.spec.max_episode_steps)
        self._env = env
        self._all, self._none = np.ones(self.count, bool), np.zeros(self.count, bool)
        self._no_infos: list[dict[str, Any]] = [{}] * self.count
        self._layout, self._batch = Layout(self.observation_space), (self.count,)
        self._actions = ActionLayout(self.action_space)
        self._reader = MaskReader(self._layout, self.action_space, self.count)
        self._mask_method: GetMask | None = None
        self._inner = env.unwrapped.envs if isinstance(env.unwrapped, SyncVectorEnv) else []
        for inner in self._inner:
            _hold_to_contract(inner)
        _keep_info_whole(env.unwrapped)
        self.masks = self._reader.all_legal
        # The attribute comes first: some envs share their metadata between instances.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))

    def reset(self, seed: int) -> Array:
        self._valid = self._all
        observations, info = self._env.reset(seed=seed)
        info = self._batched(info)
        packed = np.array(self._layout.pack(observations, self._batch), self._layout.dtype.base)
        self._reader.attach([layers_of(env, gymnasium.Wrapper) for env in self._inner])
        if self._reader.applies and not self._reader.asks_envs:
            self._mask_method = _mask_method(self._env)
        self._always_masked = bool(
            self._reader.in_observations or self._reader.asks_envs or self._mask_method
        )
        self._read_masks(packed, self._masks_in(info))
        return packed

    def step(self, actions: Array) -> Step:
        batch = self._actions.batched(actions)
        try:
            observations, rewards, terminated, truncated, info = self._env.step(batch)
        except (EOFError, ConnectionError):
            _blame_a_worker(self._env)
            raise
        if type(info) is not dict:
            info = self._batched(info)
        observations = self._layout.pack(observations, self._batch)
        rewards = read_batch(rewards, "reward", self.count)
        terminated = read_batch(terminated, "terminated", self.count)
        truncated = read_batch(truncated, "truncated", self.count)
        valid, finals, found = self._valid, [], self._masks_in(info)
        infos = _Infos(info, self.count) if info else self._no_infos
        if np.count_nonzero(terminated) or np.count_nonzero(truncated):
            terminated, truncated = np.array(terminated, bool), np.array(truncated, bool)
            cut = truncated.nonzero()[0].tolist()
            finals = [self._final(index, observations, info) for index in cut]
            if self._mode is AutoresetMode.NEXT_STEP:
                self._valid = ~(terminated | truncated)
            elif self._mode is AutoresetMode.DISABLED:
                ended = terminated | truncated
                observations, info = self._env.reset(options={"reset_mask": ended})
                observations = self._layout.pack(observations, self._batch)
                found = {i: mask for i, mask in found.items() if not ended[i]}
                found |= self._masks_in(self._batched(info))
        else:
            terminated = truncated = self._none
            self._valid = self._all
        if found or self._always_masked:
            self._read_masks(observations, found)
        else:
            self.masks = self._reader.all_legal
        return Step(observations, rewards, terminated, truncated, valid, finals, infos)

    def follow(self) -> None:
        self._saver = StateSaver([self._env], self.count, self._actions)

    def save(self, at_start: bool = False) -> EnvState:
        data, replayable = self._saver.save(at_start)
        return EnvState(data | {"valid": self._all if at_start else self._valid}, replayable)

    def restore(self, data: Any) -> list[str]:
        self._valid = data["valid"]
        return self._saver.restore(data)

    def _batched(self, info: Any) -> Any:
        """Undo `DictInfoToList`, which gives a list with one dict for each env."""
        if not isinstance(info, list | tuple):
            return info
        batched: dict[str, Any] = {}
        for index, own in enumerate(info):
            batched = self._env.unwrapped._add_info(batched, own, index)
        return batched

    def _final(self, index: int, observations: Array, info: dict[str, Any]) -> Array:
        if self._mode is not AutoresetMode.SAME_STEP:
            return observations[index, ...].copy()
        return self._layout.pack(info["final_obs"][index]).copy()

    def _masks_in(self, info: dict[str, Any]) -> dict[int, Any]:
        """Beside each key of a vector env's info, `_key` may say which envs gave it."""
        if not info or (key := mask_key(info)) is None:
            return {}
        given, masks = info.get(f"_{key}"), self._reader.choices.by_row(info[key])
        return {i: mask for i, mask in enumerate(masks) if given is None or given[i]}

    def _read_masks(self, observations: Array, found: dict[int, Any]) -> None:
        self._always_masked |= bool(found)
        if self._mask_method is not None:
            found = dict(enumerate(self._reader.choices.by_row(self._mask_method())))
        self.masks = self._reader.read(observations, found, ~self._valid)


class _Infos(Sequence[dict[str, Any]]):
    """A vector env's `info`, as one for each env. It is split only when it is read."""

    def __init__(self, info: dict[str, Any], count: int) -> None:
        self._info, self._count = info, count

    def __len__(self) -> int:
        return self._count

    def __getitem__(self, index: Any) -> Any:
        own = self._entries(self._info, range(self._count)[index])
        return own.get("final_info", own)

    def _entries(self, info: dict[str, Any], index: int) -> dict[str, Any]:
        """Beside each key, `_key` may say which envs gave it."""
        entries = {}
        for key, value in info.items():
            given = info.get(f"_{key}")
            if (str(key)[:1] == "_" and key[1:] in info) or not (given is None or given[index]):
                continue
            if isinstance(value, dict):
                entries[key] = self._entries(value, index)
            else:
                batched = isinstance(value, np.ndarray) and value.shape[:1] == (self._count,)
                entries[key] = value[index] if batched else value
        return entries


def stop_workers(env: VectorEnv[Any, Any, Any]) -> None:
    """Kill an `AsyncVectorEnv`'s workers. After an interrupted step, its `close` would hang,
    waiting for a reply that has already been read."""
    if isinstance(core := env.unwrapped, AsyncVectorEnv):
        core.closed = True
        for process in core.processes:
            process.terminate()
        deadline = time.monotonic() + _GRACE_SECONDS
        for process in core.processes:
            process.join(max(0, deadline - time.monotonic()))
            process.kill()
            process.join()


def _blame_a_worker(env: VectorEnv[Any, Any, Any]) -> None:
    if isinstance(core := env.unwrapped, AsyncVectorEnv):
        ended = wait([process.sentinel for process in core.processes], _GRACE_SECONDS)
        for rank, process in enumerate(core.processes):
            if process.sentinel in ended:
                process.join()
                if process.exitcode:  # One whose env raised has passed that on, and exits with 0.
                    raise RunError(f"Worker {rank} {ending(process.exitcode)}.")


def _mask_method(env: VectorEnv[Any, Any, Any]) -> GetMask | None:
    """The `action_masks` of the envs in worker processes, or the vector env's own. Either may be a
    method, a property or an attribute."""
    core: Any = env.unwrapped
    if isinstance(core, AsyncVectorEnv) and all(core.call("has_wrapper_attr", PLURAL_KEY)):
        return partial(core.call, PLURAL_KEY)
    for owner in env, core:
        if (masks := getattr(owner, PLURAL_KEY, None)) is not None:
            return masks if callable(masks) else partial(getattr, owner, PLURAL_KEY)
    return None


def _keep_info_whole(env: VectorEnv[Any, Any, Any]) -> None:
    """Widen a key's array before a value is put in it. Gymnasium gives the array the type of the
    first env's value, so after an integer 0, it would cut the other envs' 0.7 to 0."""
    add_info = env._add_info

    def add_widened(batched: dict[str, Any], own: dict[str, Any], index: int) -> dict[str, Any]:
        for key, value in own.items():
            column = batched.get(key)
            if isinstance(column, np.ndarray) and column.dtype.kind in "biuf":
                batched[key] = _widened(column, value)
        return add_info(batched, own, index)

    vars(env)["_add_info"] = add_widened


def _widened(column: Array, value: Any) -> Array:
    if not isinstance(value, int | float | np.generic | np.ndarray):
        return column.astype(object) if column.ndim == 1 else column
    return column.astype(np.promote_types(column.dtype, np.asarray(value).dtype), copy=False)


def _hold_to_contract(env: Any) -> None:
    """`SyncVectorEnv` copies each value into an array, where `[False]` has become true."""
    step = env.step
    env.step = lambda action: read_step(five_values(step(action)))
