"""Finds actions outside an env's space, and tests whether the env acts on them.

Many envs clip such an action, which is harmless. To tell, one copy of the env is given the action
as it is, and another the clipped action.
"""

from __future__ import annotations

import copy
import random
import sys
from collections import deque
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, Callable, Iterator

import numpy as np

from ...portable.generators import set_state, state_of
from .events import Overshoot
from .frames import users_site
from .recording import as_array, is_users

if TYPE_CHECKING:  # The script's NumPy may be too old to have it.
    from numpy.typing import NDArray

_MARGIN = 0.05
"""An action may pass its bounds by this share of the distance between them."""
_MAX_MARGIN_WIDTH = 10
"""Bounds that are further apart than this get no larger a margin."""
_SAFE_TO_COPY = ("builtins", "numpy", "random", "gymnasium", "gym", "torch")
"""The packages whose objects are only data."""


def find_overshoot(step: Callable[..., Any], env: Any, action: Any) -> Overshoot | None:
    """Describe an action that is clearly outside the env's space. Return None for any other.

    `step` is the function of the env's class, which is about to be called with the action.
    """
    attributes = getattr(env, "__dict__", {})
    # A wrapper or a vector env hands the action on, and it is tested at the env inside.
    if "env" in attributes or hasattr(env, "num_envs"):
        return None
    bounds = _bounds_of(getattr(env, "action_space", None))
    if bounds is None:
        return None
    lows, highs = bounds
    action = as_array(action)
    if action.dtype.kind not in "iuf" or action.size != lows.size:
        return None

    values = action.reshape(-1)
    margins = _MARGIN * np.minimum(highs - lows, _MAX_MARGIN_WIDTH)
    excess = np.maximum(lows - values, values - highs) - margins
    worst = int(excess.argmax())
    if not excess[worst] > 0:  # It may be NaN.
        return None
    clipped = np.clip(values, lows, highs).reshape(action.shape)
    # The test steps copies of the env, so it is made only if all its attributes are safe to copy.
    changes_outcome = _is_data(attributes) and _outcomes_differ(step, env, action.copy(), clipped)
    return Overshoot(
        site=users_site(),
        value=float(values[worst]),
        low=float(lows[worst]),
        high=float(highs[worst]),
        changes_outcome=changes_outcome,
    )


def _bounds_of(space: Any) -> tuple[NDArray[Any], NDArray[Any]] | None:
    """Return the flat lows and highs of a `Discrete` or a `Box`, or None for any other space."""
    kind = type(space).__name__
    if kind == "Discrete":
        start = getattr(space, "start", 0)
        return np.reshape(start, -1), np.reshape(start + space.n - 1, -1)
    if kind == "Box":
        return np.reshape(space.low, -1), np.reshape(space.high, -1)
    return None


def _is_data(value: Any) -> bool:
    """Tell whether a value is safe to copy: not a file, a socket, a simulator or a function."""
    if isinstance(value, dict):
        value = list(value.values())
    if isinstance(value, (list, tuple, set, deque)):
        return all(_is_data(item) for item in value)
    if callable(value) or hasattr(value, "step"):
        return False
    package = type(value).__module__.partition(".")[0]
    return package in _SAFE_TO_COPY


def _outcomes_differ(
    step: Callable[..., Any], env: Any, action: NDArray[Any], clipped: NDArray[Any]
) -> bool:
    """Tell whether copies of the env answer the two actions differently. False if either fails."""
    try:
        outcome = _outcome_on_a_copy(step, env, action)
        clipped_outcome = _outcome_on_a_copy(step, env, clipped)
    except Exception:
        return False
    return not np.allclose(outcome, clipped_outcome, rtol=1e-4, atol=1e-6)


def _outcome_on_a_copy(step: Callable[..., Any], env: Any, action: NDArray[Any]) -> NDArray[Any]:
    """Step a copy of the env, and return the numbers of its observation and then its reward."""
    with _global_generators_restored():
        twin = object.__new__(type(env))
        vars(twin).update(copy.deepcopy(vars(env)))
        observation, reward, *_ = step(twin, action)
    # A library's reward is left out of the comparison. Some of Gymnasium's envs clip the action,
    # and yet lower the reward by its unclipped size.
    if not is_users(step.__code__.co_filename):
        reward = 0
    return np.append(as_array(observation), as_array(reward)).astype(float)


@contextmanager
def _global_generators_restored() -> Iterator[None]:
    """Undo the block's random draws, so that both copies, and then the script, get the same."""
    torch = sys.modules.get("torch")
    python_state = state_of(random)
    numpy_state = state_of(np.random)
    if torch is not None:
        torch_state = torch.get_rng_state()
    try:
        yield
    finally:
        set_state(random, python_state)
        set_state(np.random, numpy_state)
        if torch is not None:
            torch.set_rng_state(torch_state)
