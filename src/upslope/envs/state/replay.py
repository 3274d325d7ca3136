"""Restores state that cannot be read, such as MuJoCo's, by playing the episode in progress again.

Seeding each episode would be simpler, but would make a run that is saved differ from one that is
not. So the random generators are noted before each reset instead.
"""

import time
from collections.abc import Callable
from copy import copy, deepcopy
from random import SystemRandom
from typing import Any

from upslope.envs.old_gym import start
from upslope.envs.random_state import global_states, set_global_states
from upslope.envs.state.generators import set_whole_state, whole_state_of
from upslope.policy.action_layout import ActionLayout
from upslope.portable.generators import GENERATORS

REPLAY_SECONDS = 300.0
"""What took longer than this to play is not kept for a replay, so that a resume stays quick."""

MAX_STEPS = 100_000
"""Nor is an episode of this many steps."""


class EpisodeRecorder:
    """Stands in for one env, and notes how its episode began and each action since.

    Args:
        env: The env, with its wrappers.
        layers: The objects that may hold a generator: the wrappers, and the env inside them.
        note_attributes: Called before each reset. What it returns is saved with the episode.
        layout: How actions are stored as arrays.
    """

    def __init__(
        self, env: Any, layers: list[Any], note_attributes: Callable[[], Any], layout: ActionLayout
    ) -> None:
        self._env = env
        self._layers = layers
        self._note_attributes = note_attributes
        self._layout = layout
        self._copy_action = deepcopy if layout.nested else copy
        self._before_reset: dict[str, Any] | None = None
        """None until an episode has begun under this recorder."""
        self._actions: list[Any] = []
        self._start_time = 0.0

    def reset(self, *, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        """Note all that the new episode starts from, and reset the env."""
        generator_states = {}
        for name, generator in self._generators().items():
            generator_states[name] = whole_state_of(generator)
        self._before_reset = {
            "seed": seed,
            "generators": generator_states,
            "globals": global_states(),
            "attributes": self._note_attributes(),
        }
        self._actions = []
        self._start_time = time.monotonic()
        return start(self._env, seed)  # This resets an env of either Gym's style or Gymnasium's.

    def step(self, action: Any) -> Any:
        if len(self._actions) < MAX_STEPS:
            self._actions.append(self._copy_action(action))  # The env may clip it in place.
        return self._env.step(action)

    def save(self) -> dict[str, Any] | None:
        """Return the episode so far. Return None if its start was not seen, or it is too long."""
        is_too_slow = time.monotonic() - self._start_time > REPLAY_SECONDS
        if self._before_reset is None or len(self._actions) >= MAX_STEPS or is_too_slow:
            return None
        actions: Any = self._layout.pack(self._actions)
        if self._layout.nested:  # A Dict or a Tuple is stored as one array for each of its parts.
            actions = self._layout.split(actions)
        return {**self._before_reset, "actions": actions}

    def replay(self, episode: dict[str, Any]) -> None:
        """Play an episode from `save` again. The caller has already set its attributes."""
        for name, generator in self._generators().items():
            set_whole_state(generator, episode["generators"][name])
        set_global_states(episode["globals"])
        self.reset(seed=episode["seed"])
        action_leaves = episode["actions"] if self._layout.nested else [episode["actions"]]
        packed_actions = self._layout.join(action_leaves)
        # `per_env` gives one action for each row. Here a row is a step, and not an env.
        for action in self._layout.per_env(packed_actions):
            self.step(action)

    def _generators(self) -> dict[str, Any]:
        """Find the generators that the layers hold, under names such as `2._np_random`."""
        generators = {}
        for index, layer in enumerate(self._layers):
            for name, value in getattr(layer, "__dict__", {}).items():
                if issubclass(type(value), GENERATORS) and type(value) is not SystemRandom:
                    generators[f"{index}.{name}"] = value
        return generators
