"""What a script does with its env: how it calls it, and which of its attributes it sets itself."""

from __future__ import annotations

import copy
from typing import Any

from ...env_experiments.snapshot import EnvSnapshot
from ...env_experiments.variables import Value, Variable, find_variables


class WatchedEnv:
    """One env of a script. Make it just before the first `reset`, with that call's arguments."""

    def __init__(self, env: Any, reset_args: tuple[Any, ...], reset_kwargs: dict[str, Any]) -> None:
        self.env = env
        self.snapshot = EnvSnapshot(env)
        """The state of the env before its first reset."""
        self.reset_args = reset_args
        self.reset_kwargs = reset_kwargs
        self.actions: list[Any] = []
        self.num_state_arguments = 0
        """How many arguments `step` gets before the action, as in `step(state, action)`."""
        self.step_keywords: list[str] = []
        """The names of those of its arguments that are given by keyword."""
        self.has_other_arguments = False
        """Whether `step` gets more than an action and the state that the env last returned."""
        self.set_by_script: set[str] = set()
        """The names of the attributes that have changed between two calls of the env."""
        self._last_states: list[Any] = []
        """What may be the state in the last call's result: all of it, or its first item."""
        self._last_values: dict[Variable, Value | None] | None = None
        """The values of the env's small variables after the last call. None before any step."""

    def note_step(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        """Note the arguments of a call of `step`. The last one is taken for the action."""
        *states, action = [*args, *kwargs.values()]
        if hasattr(action, "detach"):  # A tensor with a gradient cannot be copied.
            action = action.detach()
        self.actions.append(copy.deepcopy(action))
        for state in states:
            if not any(state is last_state for last_state in self._last_states):
                self.has_other_arguments = True
        self.num_state_arguments = len(states)
        self.step_keywords = list(kwargs)

    def note_result(self, result: Any) -> None:
        """Note what `reset` or `step` returned, and from the first step on, the env's variables."""
        self._last_states = [result]
        if isinstance(result, tuple) and result:
            self._last_states.append(result[0])
        if not self.actions:
            return
        if self._last_values is None:
            self._last_values = {}
            for variable in find_variables(self.env, self.snapshot):
                if not variable.is_large():
                    self._last_values[variable] = None
        for variable, last_value in self._last_values.items():
            self._last_values[variable] = variable.read(last_value)

    def note_changes_by_script(self) -> None:
        """Note the variables that have changed since the env last returned."""
        if self._last_values is None:
            return
        for variable, last_value in self._last_values.items():
            # `read` gives back the very object that it was given, if the variable is unchanged.
            if variable.read(last_value) is not last_value:
                self.set_by_script.add(variable.name)
