"""Lets a live Stable-Baselines3 model play as a baseline, whatever its algorithm and its policy."""

import inspect
from typing import Any


class Sb3Baseline:
    """Acts as the model's `predict` does, behind its `VecNormalize` if it has one."""

    def __init__(self, model: Any, deterministic: bool) -> None:
        self.__name__ = type(model).__name__
        self._model = model
        self._deterministic = deterministic
        self._takes_masks = "action_masks" in inspect.signature(model.predict).parameters
        self._memory = None

    def __deepcopy__(self, memo: dict[int, Any]) -> "Sb3Baseline":
        """Return a baseline with a memory of its own. The model holds its envs, and is shared."""
        return Sb3Baseline(self._model, self._deterministic)

    def reset(self) -> None:
        self._memory = None

    def act(self, observation: Any, mask: Any) -> Any:
        """Return the model's action for one raw observation."""
        normalizer = self._model.get_vec_normalize_env()
        if normalizer is not None:
            observation = normalizer.normalize_obs(observation)
        options: dict[str, Any] = {"deterministic": self._deterministic}
        if self._takes_masks:
            options["action_masks"] = mask
        action, self._memory = self._model.predict(observation, self._memory, **options)
        return action
