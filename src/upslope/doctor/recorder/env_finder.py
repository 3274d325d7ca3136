"""Finds a script's env by what it does, where that is no class with `reset` and `step`.

The doctor lists the *candidates*: the user's functions whose source may be an env's step.
`instrumenting.py` sends their calls here. The first that takes an action, runs no network, and
returns a number and whether the episode is over, is the env. A game may keep the latter in an
attribute. A function that the user has named with `--reward` is the env whatever it returns.

Its calls then go to the recorder as those of a `FoundEnv`, in Gymnasium's form and with resets.
"""

from __future__ import annotations

import functools
import re
import sys
import types
import weakref
from contextlib import contextmanager, suppress
from enum import Enum
from numbers import Integral
from typing import Any, Callable, Iterator

from . import env_classes, found_env
from .events import Asides, FoundStep
from .found_env import FoundEnv
from .recording import current
from .settings import SETTINGS, Candidate
from .step_arguments import StepArguments
from .step_forms import StepForm, form_of_reward, form_of_step, form_with_ending_in
from .transitions import flat

_RESTARTING_NAME = re.compile(r"(?i)reset|restart|new_?(game|episode)|^__init__$")
_MAX_TRIALS = 3
"""A candidate that has not returned like an env in so many calls is left alone."""

_trials_left: dict[Callable[..., Any], int] = {}
_chosen: _ChosenStep | None = None


def decorator(index: int) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Return the decorator for the candidate at this index of the settings."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        # As in `env_classes.py`, this uses only a global that cloudpickle copies by its name.
        @functools.wraps(function)
        def watched(*args: Any, **kwargs: Any) -> Any:
            return call_candidate(index, function, args, kwargs)

        watched.watched = True  # type: ignore[attr-defined]
        return watched

    return decorate


def call_candidate(
    index: int, function: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Make a call of a candidate, as the env's step if it is that or turns out to be."""
    global _chosen
    if _chosen is not None and _chosen.index == index:
        return _chosen.step(function, args, kwargs)
    trials_left = _trials_left.get(function, _MAX_TRIALS)
    if _chosen is not None or not trials_left or "numpy" not in sys.modules:
        return function(*args, **kwargs)

    _trials_left[function] = trials_left - 1
    with _noting_networks() as networks_run:
        result = function(*args, **kwargs)
    candidate = SETTINGS.candidates[index]
    if _chosen is not None or (networks_run and not candidate.is_named):
        return result  # It plays the env, or chooses the action, and is not the env itself.
    game = args[0] if candidate.is_method and args else None
    form = _form_of(candidate, game, result, _arguments(candidate, function, args, kwargs).action)
    if form is None or not found_env.claim("function"):
        return result
    _chosen = _ChosenStep(index, function, form)
    found = FoundStep(
        name=f"`{candidate.name}`",
        tells_of_episodes=form.tells_of_episodes,
        is_named=candidate.is_named,
        is_cost=form.is_cost,
    )
    current().add(Asides(found_step=found))
    return _chosen.step(function, args, kwargs, first_result=[result])


@contextmanager
def _noting_networks() -> Iterator[list[Any]]:
    """Yield a list of the torch modules that are called within the block."""
    modules: list[Any] = []
    torch_modules = sys.modules.get("torch.nn.modules.module")
    if torch_modules is None:
        yield modules
        return

    def note(module: Any, inputs: Any) -> None:
        if not modules:
            modules.append(module)

    with torch_modules.register_module_forward_pre_hook(note):
        yield modules


def _arguments(
    candidate: Candidate,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> StepArguments:
    return StepArguments(function, args[1:] if candidate.is_method else args, kwargs)


def _form_of(candidate: Candidate, game: Any, result: Any, action: Any) -> StepForm | None:
    """Return the form of a candidate's result, or None if the call was no env's step."""
    form = form_of_step(result, candidate.reward_at, candidate.done_at)
    is_called_a_reward = candidate.is_named or candidate.reward_at is not None
    if form is None and is_called_a_reward:
        form = form_with_ending_in(game, result, candidate.reward_at)
        if form is not None:
            return form
    if candidate.is_named:
        return form or form_of_reward(result, candidate.reward_at, candidate.is_cost)
    if form is None or form.reward_at is None or form.done_at is None:
        return None
    # Helpers return a number and a flag too, as in `row, has_moved`. The source's names settle it
    # or, without them, an action that earns a float and leaves the episode running.
    is_choice = isinstance(action, (Integral, str, Enum))
    is_reward = candidate.reward_at is not None or (
        is_choice and isinstance(result[form.reward_at], float)
    )
    is_ending = candidate.done_at is not None or not result[form.done_at]
    return form if is_reward and is_ending else None


class _ChosenStep:
    """The function that is the env's step, and the envs that it is called for."""

    def __init__(self, index: int, function: Callable[..., Any], form: StepForm) -> None:
        self.index = index
        self._candidate = SETTINGS.candidates[index]
        self._function = function
        self._form = form
        self._envs: list[FoundEnv] = []
        self._watched_classes: set[type] = set()

    def step(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        kwargs: dict[str, Any],
        first_result: list[Any] | None = None,
    ) -> Any:
        """Make and record a call. `first_result` holds that of the call which was the trial."""
        form = self._form
        game = args[0] if self._candidate.is_method and args else None
        env = self._env_of(game)
        if form.tells_of_episodes and (env.needs_reset or _starts_elsewhere(env, game, args)):
            env_classes.observe("reset", found_env.reset, env, (), {})
        arguments = _arguments(self._candidate, function, args, kwargs)
        # A function that only scores has no one action, so all that it is given stands for that.
        scripts_action = arguments.action
        if not form.tells_of_episodes:
            scripts_action = tuple(arguments.values)
        results = first_result or []
        true_values = []

        def step(env: FoundEnv, action: Any) -> Any:
            """Take the step. An experiment may have swapped the game or the action for another."""
            if not results:
                given = arguments if action is scripts_action else arguments.with_action(action)
                own_self = () if game is None else (env.game,)
                results.append(function(*own_self, *given.args, **given.kwargs))
            true_values.append(form.five_values(results[0], env.game))
            return true_values[0]

        env.game = game
        try:
            values = env_classes.observe("step", step, env, (scripts_action,), {})
        finally:
            env.game = None
        observation, reward, terminated, truncated, _ = values
        env.needs_reset = form.tells_of_episodes and (terminated or truncated)
        env.last_observation = observation
        if values is true_values[0]:
            return results[0]
        return form.with_values(results[0], observation, reward)

    def _env_of(self, game: Any) -> FoundEnv:
        """Return a game's env. A new game takes over that of one which is over, if there is one."""
        if game is None or not self._form.tells_of_episodes:
            self._envs = self._envs or [FoundEnv(self._function, self._form)]
            return self._envs[0]
        for env in self._envs:
            if env.last_game() is game:
                return env
        free_envs = [env for env in self._envs if env.needs_reset or env.last_game() is None]
        if free_envs:
            env = free_envs[0]
        else:
            env = FoundEnv(self._function, self._form)
            self._envs.append(env)
        env.needs_reset = True
        try:
            env.last_game = weakref.ref(game)
        except TypeError:  # Its class has `__slots__`.
            env.last_game = lambda: game
        self._watch_restarts(type(game))
        return env

    def _watch_restarts(self, cls: type) -> None:
        """Wrap a game's methods that begin a new episode, which a script may call at any time."""
        if cls in self._watched_classes:
            return
        self._watched_classes.add(cls)
        for name, member in list(vars(cls).items()):
            if isinstance(member, types.FunctionType) and _RESTARTING_NAME.search(name):
                setattr(cls, name, _noting_restart(member))

    def note_restart(self, game: Any) -> None:
        """Note a new episode, unless the step itself has called for it, as to reset some food."""
        for env in self._envs:
            if env.last_game() is game and env.game is None:
                env.needs_reset = True


def note_restart(game: Any) -> None:
    if _chosen is not None:
        _chosen.note_restart(game)


def _noting_restart(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def restart(game: Any, /, *args: Any, **kwargs: Any) -> Any:
        note_restart(game)
        return method(game, *args, **kwargs)

    return restart


def _starts_elsewhere(env: FoundEnv, game: Any, args: tuple[Any, ...]) -> bool:
    """Tell whether `step(state, action)` is given another state than the one that it returned."""
    if game is not None or env.last_observation is None or len(args) < 2:
        return False
    with suppress(AttributeError):  # One of the two is not numbers.
        last = flat(env.last_observation, num_envs=1)
        given = flat(args[0], num_envs=1)
        return bool(last.shape == given.shape and (last != given).any())
    return False
