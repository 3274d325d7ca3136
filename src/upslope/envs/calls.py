"""A call of one of an env's own methods, as `training.call` makes on every copy."""

from collections.abc import Callable, Sequence
from copy import deepcopy
from typing import Any, NamedTuple

from upslope.errors import InputError, did_you_mean


class MethodCall(NamedTuple):
    """A method's name, and the arguments to give it."""

    name: str
    args: tuple[Any, ...]
    kwargs: dict[str, Any]

    def make_on(self, layers: Sequence[Any]) -> Any:
        """Call the method of the outermost layer that has it, among an env's wrappers and itself.

        The env gets its own copy of the arguments, just as it would in another process.
        """
        for layer in layers:
            method = getattr(layer, self.name, None)
            if callable(method):
                args, kwargs = deepcopy((self.args, self.kwargs))
                return method(*args, **kwargs)
        env = layers[-1]
        advice = did_you_mean(self.name, set(dir(env)) - {self.name})
        raise InputError(f"{type(env).__name__} has no method {self.name!r}.{advice}")


CallEnvs = Callable[[MethodCall], list[Any]]
"""Makes a call on some envs, and returns their results."""
