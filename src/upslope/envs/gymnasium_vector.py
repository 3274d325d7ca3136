"""Steps a Gymnasium vector env as `Envs`, in any of its three autoreset modes.

The mode says what happens to an env whose episode ends:

- `NEXT_STEP`: it spends its next step on a reset, and ignores that action. The step is not *valid*.
- `SAME_STEP`: it resets at once, and the episode's last observation is in `info["final_obs"]`.
- `DISABLED`: the caller has to reset it.
"""

import time
from collections.abc import Sequence
from functools import partial
from multiprocessing.connection import wait
from typing import Any

import gymnasium
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv, VectorWrapper

from upslope.arrays import Array
from upslope.envs.calls import MethodCall
from upslope.envs.interface import EnvState, Step, class_name_of
from upslope.envs.masks import GetMask, MaskReader, MasksByEnv
from upslope.envs.old_gym import five_values
from upslope.envs.state.saver import StateSaver
from upslope.envs.validation import read_flags, read_rewards, read_step
from upslope.envs.vector_info import SplitInfos, as_batched, widen_columns_on_demand
from upslope.errors import RunError, ending
from upslope.policy.action_layout import ActionLayout
from upslope.policy.observation_layout import Layout
from upslope.portable.env_conventions import MASKS_NAME, layers_of, mask_key

_GRACE_SECONDS = 2.0
"""How long to wait for the worker processes of an `AsyncVectorEnv` to end."""


class VectorEnvs:
    """A Gymnasium vector env behind the `Envs` interface."""

    def __init__(self, label: str, env: VectorEnv[Any, Any, Any]) -> None:
        self.label = label
        self.count = env.num_envs
        self.observation_space = env.single_observation_space
        self.action_space = env.single_action_space
        self.has_time_limit = bool(env.spec and env.spec.max_episode_steps)
        self._env = env
        self._layout = Layout(self.observation_space)
        self._action_layout = ActionLayout(self.action_space)

        # These are made once, since most steps need nothing else.
        self._batch_shape = (self.count,)
        self._all_true = np.ones(self.count, bool)
        self._all_false = np.zeros(self.count, bool)
        self._empty_infos: list[dict[str, Any]] = [{}] * self.count

        self._mask_reader = MaskReader(self._layout, self.action_space, self.count)
        self._get_batch_of_masks: GetMask | None = None
        self.masks = self._mask_reader.all_legal

        self._inner_envs: Sequence[Any] = []
        """The single envs inside, if they can be reached from this process."""
        if isinstance(env.unwrapped, SyncVectorEnv):
            self._inner_envs = env.unwrapped.envs
        self.class_name = class_name_of([*self._inner_envs, env][0].unwrapped)
        for inner_env in self._inner_envs:
            _validate_each_step(inner_env)
        widen_columns_on_demand(env.unwrapped)
        self._mode = _autoreset_mode(env)

    def reset(self, seed: int | None) -> Array:
        """Reset every env, find where its action masks come from, and return the observations."""
        self._next_valid = self._all_true
        observations, info = self._env.reset(seed=seed)
        info = as_batched(info, self._env)
        packed = self._layout.pack(observations, self._batch_shape)
        packed = np.array(packed, self._layout.dtype.base)  # `pack` may return the env's own array.
        self._find_mask_sources()
        self._read_masks(packed, self._masks_in(info))
        return packed

    def step(self, actions: Array) -> Step:
        """Step every env, check what it returns, and bring `masks` up to date."""
        env_actions = self._action_layout.batched(actions)
        try:
            observations, rewards, terminated, truncated, info = self._env.step(env_actions)
        except (EOFError, ConnectionError):
            _raise_if_a_worker_died(self._env)
            raise
        if type(info) is not dict:
            info = as_batched(info, self._env)
        observations = self._layout.pack(observations, self._batch_shape)
        rewards = read_rewards(rewards, self.count)
        terminated = read_flags(terminated, "terminated", self.count)
        truncated = read_flags(truncated, "truncated", self.count)
        masks = self._masks_in(info)
        infos = SplitInfos(info, self.count) if info else self._empty_infos

        # In `NEXT_STEP` mode, an env whose episode ended last time has spent this step on a reset.
        valid = self._next_valid
        self._next_valid = self._all_true
        final_observations: list[Array] = []
        if np.count_nonzero(terminated) or np.count_nonzero(truncated):
            # They are copied, since the env may write to the same arrays at its next step.
            terminated = np.array(terminated, bool)
            truncated = np.array(truncated, bool)
            for index in truncated.nonzero()[0].tolist():
                final_observations.append(self._final_observation(index, observations, info))
            if self._mode is AutoresetMode.NEXT_STEP:
                self._next_valid = ~(terminated | truncated)
            elif self._mode is AutoresetMode.DISABLED:
                observations, masks = self._reset_ended(terminated | truncated, masks)
        else:
            terminated = truncated = self._all_false

        if masks or self._has_masks:
            self._read_masks(observations, masks)
        else:
            self.masks = self._mask_reader.all_legal
        return Step(observations, rewards, terminated, truncated, valid, final_observations, infos)

    def call(self, call: MethodCall) -> list[Any]:
        """Call a method on each env inside or, if there are none, once on the vector env."""
        core = self._env.unwrapped
        if self._inner_envs:
            return [call.make_on(layers_of(env, gymnasium.Wrapper)) for env in self._inner_envs]
        if isinstance(core, AsyncVectorEnv):
            return list(core.call(call.name, *call.args, **call.kwargs))
        return [call.make_on(layers_of(self._env, VectorWrapper))]

    def follow(self) -> None:
        """Start to track the env's state, so that `save` can be called."""
        self._saver = StateSaver([self._env], self.count, self._action_layout)

    def save(self, at_start: bool = False) -> EnvState:
        """Return the env's state, with which of its envs will take a valid step next."""
        state = self._saver.save(at_start)
        valid = self._all_true if at_start else self._next_valid
        return EnvState(state.data | {"valid": valid}, state.replayable)

    def restore(self, data: Any) -> list[str]:
        """Load what `save` gave, and return the names of any state that was not restored."""
        self._next_valid = data["valid"]
        return self._saver.restore(data)

    def _final_observation(self, index: int, observations: Array, info: dict[str, Any]) -> Array:
        """Return a copy of the last observation of the episode that one env has just ended."""
        if self._mode is AutoresetMode.SAME_STEP:
            return self._layout.pack(info["final_obs"][index]).copy()
        return observations[index, ...].copy()

    def _reset_ended(self, ended: Array, masks: MasksByEnv) -> tuple[Array, MasksByEnv]:
        """Reset the envs that have `ended`, and return the observations and masks of all the envs.

        `masks` has the action masks from the last step. An env that is not reset keeps its own.
        """
        observations, info = self._env.reset(options={"reset_mask": ended})
        observations = self._layout.pack(observations, self._batch_shape)
        new_masks = {}
        for index, mask in masks.items():
            if not ended[index]:
                new_masks[index] = mask
        new_masks |= self._masks_in(as_batched(info, self._env))
        return observations, new_masks

    def _find_mask_sources(self) -> None:
        """Find the methods or attributes that give action masks, and set `_has_masks`.

        The single envs inside are searched first. If they have none, the vector env is searched.
        """
        reader = self._mask_reader
        reader.attach([layers_of(env, gymnasium.Wrapper) for env in self._inner_envs])
        inner_envs_have_masks = reader.asks_envs
        if reader.has_choices and not inner_envs_have_masks:
            self._get_batch_of_masks = _find_batch_mask_getter(self._env)
        self._has_masks = bool(
            reader.in_observations or inner_envs_have_masks or self._get_batch_of_masks
        )

    def _masks_in(self, info: dict[str, Any]) -> MasksByEnv:
        """Return the action masks in the vector env's info, by the index of the env.

        Beside `info["action_mask"]`, which has a row for every env, there may be an array
        `info["_action_mask"]` that is true for the envs that really gave a mask.
        """
        if not info:
            return {}
        key = mask_key(info)
        if key is None:
            return {}
        was_given = info.get(f"_{key}")
        masks = {}
        for index, mask in enumerate(self._mask_reader.choices.by_row(info[key])):
            if was_given is None or was_given[index]:
                masks[index] = mask
        return masks

    def _read_masks(self, observations: Array, masks: MasksByEnv) -> None:
        """Work out which actions are legal now, and store that in `self.masks`.

        `masks` has the masks from the vector env's info. They are ignored if the vector env also
        has an `action_masks` method or attribute.
        """
        if masks:
            self._has_masks = True
        if self._get_batch_of_masks is not None:
            batch = self._get_batch_of_masks()
            masks = dict(enumerate(self._mask_reader.choices.by_row(batch)))
        self.masks = self._mask_reader.read(observations, masks, idle=~self._next_valid)


def stop_workers(env: VectorEnv[Any, Any, Any]) -> None:
    """Kill the workers of an `AsyncVectorEnv`, and do nothing to any other vector env.

    After an interrupted step its `close` would hang, waiting for a reply that was already read.
    """
    core = env.unwrapped
    if not isinstance(core, AsyncVectorEnv):
        return
    core.closed = True
    for process in core.processes:
        process.terminate()
    deadline = time.monotonic() + _GRACE_SECONDS
    for process in core.processes:
        process.join(max(0, deadline - time.monotonic()))
        process.kill()
        process.join()


def _raise_if_a_worker_died(env: VectorEnv[Any, Any, Any]) -> None:
    """Raise `RunError` for the first worker of an `AsyncVectorEnv` that crashed or was killed."""
    core = env.unwrapped
    if not isinstance(core, AsyncVectorEnv):
        return
    ended_sentinels = wait([process.sentinel for process in core.processes], _GRACE_SECONDS)
    for rank, process in enumerate(core.processes):
        if process.sentinel in ended_sentinels:
            process.join()
            # A worker whose env raised an error has sent that error here, and exits with 0.
            if process.exitcode:
                raise RunError(f"Worker {rank} {ending(process.exitcode)}.")


def _autoreset_mode(env: VectorEnv[Any, Any, Any]) -> AutoresetMode:
    """Return the mode in the env's attribute, or else the one in its metadata.

    The attribute comes first, because some envs share their metadata between instances.
    """
    mode_in_metadata = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
    return AutoresetMode(getattr(env.unwrapped, "autoreset_mode", mode_in_metadata))


def _find_batch_mask_getter(env: VectorEnv[Any, Any, Any]) -> GetMask | None:
    """Return a function that gets the `action_masks` of all the envs at once, if they have any.

    It asks the envs in worker processes, or else the vector env itself. Either may offer them as a
    method, a property or an attribute.
    """
    core: Any = env.unwrapped
    if isinstance(core, AsyncVectorEnv) and all(core.call("has_wrapper_attr", MASKS_NAME)):
        return partial(core.call, MASKS_NAME)
    for owner in env, core:
        masks: GetMask | Array | None = getattr(owner, MASKS_NAME, None)
        if callable(masks):
            return masks
        if masks is not None:
            return partial(getattr, owner, MASKS_NAME)
    return None


def _validate_each_step(env: Any) -> None:
    """Patch an env inside a `SyncVectorEnv`, so that its `step` checks what it returns.

    Checking the vector env's own result would be too late. By then it has copied each value into an
    array, and a mistake such as `terminated = [False]` has silently become True.
    """
    step = env.step
    env.step = lambda action: read_step(five_values(step(action)))
