"""Has the script itself play at random, for an env of which no copy can be lent.

The script's own loop resets the env, and each of its actions is swapped for one of those that it
has been seen to take.
"""

from __future__ import annotations

import copy
import random
from typing import Any

from ....portable.env_conventions import is_single_env
from ..found_env import FoundEnv
from ..transitions import flat
from .env_call import EnvCall, give_up

_MAX_CHOICES = 32
"""With more distinct actions, they are continuous, or not all of them are legal at all times."""
_STEPS_TO_SHOW_CHOICES = 200


class RandomPlayer:
    """Draws each action evenly from the distinct ones that the script has chosen so far."""

    def __init__(self) -> None:
        self._random = random.Random(0)  # The global generator is the script's.
        self._choices: dict[object, Any] = {}
        self._steps = 0

    def before_call(self, call: EnvCall) -> EnvCall:
        """Return the call with a random action in the place of the script's."""
        if call.name != "step":
            return call
        is_found = isinstance(call.env, FoundEnv)
        if is_found and call.env.loop is not None:
            if call.env.loop.choice is None:
                give_up("no one statement chooses the action")
            return call  # The loop has played an action that it drew here before.
        only_scores = is_found and not call.env.form.tells_of_episodes
        if only_scores or not is_single_env(call.env) or call.action is None:
            give_up("no one argument is the action of one env")
        return call.with_action(self.draw_instead_of(call.action))

    def draw_instead_of(self, action: Any) -> Any:
        """Add the script's action to the choices, and return a random one of them."""
        numbers = flat(action, num_envs=1)
        key = repr(action) if numbers is None else numbers.tobytes()
        if key not in self._choices:
            is_tensor = hasattr(action, "detach")  # One with a gradient cannot be copied.
            self._choices[key] = copy.deepcopy(action.detach() if is_tensor else action)
        self._steps += 1
        if len(self._choices) > _MAX_CHOICES:
            give_up("the script's actions are too many to draw from")
        if self._steps == _STEPS_TO_SHOW_CHOICES and len(self._choices) < 2:
            give_up("the script takes only one action")
        return copy.deepcopy(self._random.choice(list(self._choices.values())))

    def after_call(self, call: EnvCall, result: Any, gradient_steps: int) -> Any:
        return result
