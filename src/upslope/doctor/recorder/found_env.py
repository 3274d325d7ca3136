"""Stands for an env that is a function or a loop, wherever the recorder expects an object."""

from __future__ import annotations

from typing import Any, Callable

from .settings import ActingLoop
from .step_forms import StepForm

_kind_found: str | None = None


class FoundEnv:
    """One env of the script's. If each episode has a game of its own, it stands for them all."""

    def __init__(
        self, function: Callable[..., Any] | None, form: StepForm, loop: ActingLoop | None = None
    ) -> None:
        self.function = function
        self.form = form
        self.loop = loop
        """The script's loop that works out the reward, if no function does."""
        self.game: Any = None
        """The object whose method is the step. It is held only while that runs."""
        self.needs_reset = True
        self.last_observation: Any = None
        self.last_game: Callable[[], Any] = lambda: None
        """Returns the latest game, for as long as the script keeps that."""


def claim(kind: str) -> bool:
    """Tell whether the env is of this kind, "function" or "loop". The first to be found holds."""
    global _kind_found
    _kind_found = _kind_found or kind
    return _kind_found == kind


def reset(env: FoundEnv) -> None:
    """Stand for the reset of an env that the script restarts in its own way."""
