"""Steps ordinary envs, one after another in this process.

An env's *layers* are its wrappers, from the outermost in, and then the env itself. For an env from
`upslope.adapt`, the plain object inside it is the last layer.
"""

from typing import Any

import gymnasium
import numpy as np

from upslope.arrays import Array
from upslope.envs.calls import MethodCall
from upslope.envs.info import copy_info
from upslope.envs.interface import EnvState, Step, class_name_of
from upslope.envs.masks import MaskReader, MasksByEnv
from upslope.envs.old_gym import five_values, modern_space, modernize, start
from upslope.envs.state.saver import StateSaver
from upslope.envs.validation import FLAG_TYPES, REWARD_TYPES, read_step
from upslope.errors import InputError
from upslope.policy.action_layout import ActionLayout
from upslope.policy.observation_layout import Layout
from upslope.portable.env_conventions import MASK_NAME, MASKS_NAME, layers_of, wrapper_chain


class SyncEnvs:
    """A list of envs, in Gymnasium's style or old Gym's, behind the `Envs` interface.

    An env is reset in the step that ends its episode, so every step is valid. Without `autoreset`
    there is only one env, and the caller resets it after each episode.
    """

    def __init__(self, label: str, envs: list[Any], autoreset: bool = True) -> None:
        _require_distinct(envs, label)
        for env in envs:
            modernize(env)
        self.label = label
        self.count = len(envs)
        self.observation_space = modern_space(envs[0].observation_space)
        self.action_space = modern_space(envs[0].action_space)
        self.has_time_limit = _has_time_limit(envs[0])
        self.layers = [layers_of(env, gymnasium.Wrapper) for env in envs]
        """The layers of each env."""
        self.class_name = class_name_of(self.layers[0][-1])
        self._envs = envs
        self._autoreset = autoreset
        self._layout = Layout(self.observation_space)
        self._mask_reader = MaskReader(self._layout, self.action_space, self.count)
        self.masks = self._mask_reader.all_legal
        self._action_layout = ActionLayout(self.action_space)
        self._all_valid = np.ones(self.count, bool)

    def reset(self, seed: int) -> Array:
        """Reset the envs with the seeds `seed`, `seed + 1` and so on. Return the observations."""
        observations = np.empty(self.count, self._layout.dtype)
        masks: MasksByEnv = {}
        for index, env in enumerate(self._envs):
            observation, info = start(env, seed + index)
            observations[index] = self._layout.pack(observation)
            self._mask_reader.collect(masks, index, observation, info)
        self._mask_reader.attach(self.layers)
        self.masks = self._mask_reader.read(observations, masks)
        return observations

    def step(self, actions: Array) -> Step:
        """Step each env, reset those whose episodes end, and bring `masks` up to date.

        The loop runs for every env step of a run. So it tests inline for values of the usual types,
        and calls a function only to read or convert the others.
        """
        observations = np.empty(self.count, self._layout.dtype)
        rewards = np.empty(self.count)
        terminations = np.zeros(self.count, bool)
        truncations = np.zeros(self.count, bool)
        final_observations: list[Array] = []
        infos: list[dict[str, Any]] = []
        step = Step(  # The loop fills in its arrays and lists.
            observations,
            rewards,
            terminations,
            truncations,
            self._all_valid,
            final_observations,
            infos,
        )
        masks: MasksByEnv = {}
        # An observation that is an array of this shape can be stored as it is. The shape is None if
        # every observation has to go through `pack`, as those of a Dict space do.
        ready_shape = self._layout.ready_shape
        env_actions = self._action_layout.per_env(actions)

        for index, env in enumerate(self._envs):
            result = env.step(env_actions[index])
            if type(result) is not tuple or len(result) != 5:
                result = five_values(result)
            observation, reward, terminated, truncated, info = result
            if (
                type(reward) not in REWARD_TYPES
                or type(terminated) not in FLAG_TYPES
                or type(truncated) not in FLAG_TYPES
                or type(info) is not dict
            ):
                observation, reward, terminated, truncated, info = read_step(result)
            rewards[index] = reward

            if terminated or truncated:
                infos.append(copy_info(info))  # The reset below may clear the env's own dict.
                terminations[index] = terminated
                truncations[index] = truncated
                if truncated:
                    packed = self._layout.pack(observation)
                    final_observations.append(np.array(packed, observations.dtype))
                if not self._autoreset:
                    # This is the only env, and nothing will act on its terminal state. That state
                    # may have no valid observation or mask, so neither is read.
                    return step._replace(observations=np.zeros_like(observations))
                observation, info = start(env)
            else:
                infos.append(info)

            # An action mask may come in the info, or in an observation that is not a plain array.
            if ready_shape is None or (info and (MASK_NAME in info or MASKS_NAME in info)):
                self._mask_reader.collect(masks, index, observation, info)
            if (
                type(observation) is not np.ndarray
                or observation.shape != ready_shape
                or observation.dtype.kind not in "fiub"
            ):
                observation = self._layout.pack(observation)
            observations[index] = observation

        self.masks = self._mask_reader.read(observations, masks)
        return step

    def call(self, call: MethodCall) -> list[Any]:
        """Call a method on each env, and return the results."""
        return [call.make_on(layers) for layers in self.layers]

    def some(self, rows: slice) -> "SyncEnvs":
        """Return a batch of some of the same env objects.

        After `follow`, `self._envs` may hold recorders that are wrapped around the envs. So each
        env is taken from `layers`, whose first entry is the env as it was given.
        """
        return SyncEnvs(self.label, [layers[0] for layers in self.layers[rows]])

    def one(self, index: int) -> "SyncEnvs":
        """Return one of the envs, for playing single episodes.

        It is not reset when an episode ends, because the caller resets it for the next episode. If
        each reset moves on to the next entry of a data set, two resets would skip an entry.
        """
        return SyncEnvs(self.label, [self.layers[index][0]], autoreset=False)

    def follow(self) -> None:
        """Start to track the state in each env's wrappers and its innermost layer, for `save`."""
        tracked_layers_by_env = []
        for env in self._envs:
            wrappers = wrapper_chain(env, gymnasium.Wrapper)[:-1]
            innermost = layers_of(env, gymnasium.Wrapper)[-1]
            tracked_layers_by_env.append([*wrappers, innermost])
        self._saver = StateSaver(self._envs, self.count, self._action_layout, tracked_layers_by_env)

    def save(self, at_start: bool = False) -> EnvState:
        """Return the envs' state now, or with `at_start`, their state when `follow` was called."""
        return self._saver.save(at_start)

    def restore(self, data: Any) -> list[str]:
        """Load what `save` gave, and return the names of any state that was not restored."""
        return self._saver.restore(data)


def _require_distinct(envs: list[Any], label: str) -> None:
    """Refuse envs of which two are the same object, even if they are in different wrappers."""
    innermost_ids = {id(layers_of(env, gymnasium.Wrapper)[-1]) for env in envs}
    if len(innermost_ids) < len(envs):
        raise InputError(
            f"{label} returns the same env each time it is called. Make a new one inside it."
        )


def _has_time_limit(env: Any) -> bool:
    layers = wrapper_chain(env, gymnasium.Wrapper)
    return any(isinstance(layer, gymnasium.wrappers.TimeLimit) for layer in layers)
