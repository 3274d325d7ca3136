"""Ordinary envs, stepped one after another in this process."""

from typing import Any

import gymnasium
import numpy as np

from upslope.arrays import Array
from upslope.envs.info import detached
from upslope.envs.interface import EnvState, Step
from upslope.envs.masks import MaskReader
from upslope.envs.old_gym import OldGymWrapper, five_values, modern_space, start
from upslope.envs.state.saver import StateSaver
from upslope.envs.validation import FLAGS, NUMBERS, read_step
from upslope.errors import InputError
from upslope.policy.action_layout import ActionLayout
from upslope.policy.masks import KEY, PLURAL_KEY
from upslope.policy.observation_layout import Layout
from upslope.portable.env_conventions import layers_of, wrapper_chain


class SyncEnvs:
    """Each is reset as its episode ends, so every step is valid. They may be in the old style.

    Without `autoreset` there is only one env, and the caller resets it after each episode.
    """

    def __init__(self, label: str, envs: list[Any], autoreset: bool = True) -> None:
        if len({id(layers_of(env, gymnasium.Wrapper)[-1]) for env in envs}) < len(envs):
            raise InputError(
                f"{label} returns the same env each time it is called. Make a new one inside it."
            )
        for env in envs:
            modernize(env)
        self.label, self.count = label, len(envs)
        self.observation_space = modern_space(envs[0].observation_space)
        self.action_space = modern_space(envs[0].action_space)
        self.has_time_limit = any(
            isinstance(layer, gymnasium.wrappers.TimeLimit)
            for layer in wrapper_chain(envs[0], gymnasium.Wrapper)
        )
        self._envs, self._autoreset = envs, autoreset
        self._layout = Layout(self.observation_space)
        self._reader = MaskReader(self._layout, self.action_space, self.count)
        self.layers = [layers_of(env, gymnasium.Wrapper) for env in envs]
        """Of each env, from its outermost wrapper in."""
        self.masks = self._reader.all_legal
        self._actions = ActionLayout(self.action_space)
        self._valid = np.ones(self.count, bool)

    def reset(self, seed: int) -> Array:
        observations = np.empty(self.count, self._layout.dtype)
        found: dict[int, Any] = {}
        for index, env in enumerate(self._envs):
            observation, info = start(env, seed + index)
            observations[index] = self._layout.pack(observation)
            self._note_mask(observation, info, index, found)
        self._reader.attach(self.layers)
        self.masks = self._reader.read(observations, found, None)
        return observations

    def step(self, actions: Array) -> Step:
        observations, pack = np.empty(self.count, self._layout.dtype), self._layout.pack
        ready, rewards = self._layout.ready_shape, np.empty(self.count)
        terminations, truncations = np.zeros(self.count, bool), np.zeros(self.count, bool)
        finals: list[Array] = []
        infos: list[dict[str, Any]] = []
        found: dict[int, Any] = {}
        each = self._actions.each(actions)
        for index, env in enumerate(self._envs):
            result = env.step(each[index])
            if type(result) is not tuple or len(result) != 5:
                result = five_values(result)
            observation, reward, terminated, truncated, info = result
            if not (
                type(reward) in NUMBERS
                and type(terminated) in FLAGS
                and type(truncated) in FLAGS
                and type(info) is dict
            ):
                observation, reward, terminated, truncated, info = read_step(result)
            rewards[index] = reward
            infos.append(info)
            if terminated or truncated:
                infos[-1] = detached(info)
                terminations[index], truncations[index] = terminated, truncated
                if truncated:
                    finals.append(np.array(pack(observation), observations.dtype))
                if not self._autoreset:  # A terminal state may have no observation and no mask.
                    blank = np.zeros_like(observations)
                    return Step(
                        blank, rewards, terminations, truncations, self._valid, finals, infos
                    )
                observation, info = start(env)
            if ready is None or (info and (KEY in info or PLURAL_KEY in info)):
                self._note_mask(observation, info, index, found)
            if (
                type(observation) is not np.ndarray
                or observation.shape != ready
                or observation.dtype.kind not in "fiub"
            ):
                observation = pack(observation)
            observations[index] = observation
        self.masks = self._reader.read(observations, found, None)
        return Step(observations, rewards, terminations, truncations, self._valid, finals, infos)

    def some(self, rows: slice) -> "SyncEnvs":
        """Some of the same envs, without what `follow` may have put around them."""
        return SyncEnvs(self.label, [layers[0] for layers in self.layers[rows]])

    def one(self, index: int) -> "SyncEnvs":
        """Return one of the envs, for playing single episodes. It is not reset when one ends, since
        a second reset would skip an entry of a data set."""
        return SyncEnvs(self.label, [self.layers[index][0]], autoreset=False)

    def follow(self) -> None:
        parts = []
        for env in self._envs:
            wrappers = wrapper_chain(env, gymnasium.Wrapper)[:-1]
            innermost = layers_of(env, gymnasium.Wrapper)[-1]
            parts.append([*wrappers, innermost])
        self._saver = StateSaver(self._envs, self.count, self._actions, parts)

    def save(self, at_start: bool = False) -> EnvState:
        return self._saver.save(at_start)

    def restore(self, data: Any) -> list[str]:
        return self._saver.restore(data)

    def _note_mask(self, observation: Any, info: Any, index: int, found: dict[int, Any]) -> None:
        for mask in self._reader.given(observation, info):
            found[index] = mask


def modernize(env: Any) -> None:
    """Gymnasium's wrappers know only the new style, so an env inside them is adapted to it."""
    *wrappers, core = wrapper_chain(env, gymnasium.Wrapper)
    if wrappers and type(wrappers[-1]).__module__.startswith("gymnasium."):
        wrappers[-1].env = OldGymWrapper(core)
