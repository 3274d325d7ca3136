"""Notices when a script tries to steer its envs through a value that they will not see change."""

import warnings
from typing import Any

from upslope.algorithm.loop import Update
from upslope.config.algorithms import A3C
from upslope.envs.options import is_unchanged, own_copy
from upslope.errors import RunError, TrainingWarning
from upslope.run.isolation import EnvCode
from upslope.run.setup import Setup


class UnseenChanges:
    """A callback that checks whether the user's `on_update` has changed what the envs cannot see.

    Each env has its own copy of the env options, so a change to an option stops the run. Envs in
    worker processes also have their own copies of every object, global and class attribute, and a
    change to one of those gets a warning.
    """

    def __init__(self, setup: Setup) -> None:
        self._options = setup.recipe.options
        self._first_options = own_copy(self._options)
        self._worker_code: EnvCode | None = None
        algorithm = setup.config.algorithm
        if algorithm.env_workers or isinstance(algorithm, A3C):
            self._worker_code = EnvCode(setup.source, setup.recipe.wrappers)
        self._first_worker_values = own_copy(self._values_copied_by_workers())

    def __call__(self, update: Update) -> None:
        changed_options = _changed_names(self._options, self._first_options)
        if changed_options:
            raise RunError(
                f"The env option {changed_options[0]} was changed during training, but each env "
                "has its own copy of it. To steer the envs, give them a method for it, and "
                "call that from on_update(row, training) with training.call. Or put the value in "
                "an object that they all hold, such as types.SimpleNamespace(level=0)."
            )
        for name in _changed_names(self._values_copied_by_workers(), self._first_worker_values):
            del self._first_worker_values[name]  # Each gets only one warning.
            warnings.warn(
                f"{name} has changed here, but the envs are in worker processes, and keep "
                "their own copy of it. To reach them, use training.call in on_update(row, "
                "training). Or set env_workers to 0, and use A2C in the place of A3C.",
                TrainingWarning,
                stacklevel=1,
            )

    def _values_copied_by_workers(self) -> dict[str, Any]:
        """Return the options, globals and class attributes that the workers have copied.

        An object's public attributes get entries too, such as `curriculum.level`. The result is
        empty if the envs are in this process.
        """
        if self._worker_code is None:
            return {}
        values = self._worker_code.data_variables() | self._options
        for name, value in list(values.items()):
            for attribute, attribute_value in getattr(value, "__dict__", {}).items():
                if not attribute.startswith("_"):
                    values[f"{name}.{attribute}"] = attribute_value
        return values


def _changed_names(values: dict[str, Any], first_values: dict[str, Any]) -> list[str]:
    """Return the names whose values differ from an earlier `own_copy`. New names do not count."""
    changed = []
    for name, value in values.items():
        if name in first_values and not is_unchanged(value, first_values[name]):
            changed.append(name)
    return changed
