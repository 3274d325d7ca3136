"""Making copies of an env, and closing them afterwards."""

import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from gymnasium.vector import VectorEnv

from upslope.envs.naming import EnvSource
from upslope.envs.plain import PlainEnvs
from upslope.envs.protocol import Envs
from upslope.envs.vector import GymnasiumEnvs
from upslope.errors import InputError, describe, refusing

_NEEDED = ("reset", "step", "observation_space", "action_space")


@contextmanager
def open_envs(source: EnvSource, count: int) -> Iterator[Envs]:
    """`count` copies of an env, closed on exit. A user's own vector env keeps its own count."""
    with ExitStack() as stack:

        def make() -> Any:
            env = source.make(count)
            stack.callback(_close, env)
            missing = [name for name in _NEEDED if not hasattr(env, name)]
            if missing and not isinstance(env, VectorEnv):
                raise InputError(
                    f"{source.label} made a {type(env).__name__}, which is not a Gymnasium env: it "
                    f"has no {' or '.join(missing)}. For a plain class, train on "
                    "upslope.adapt(TheClass, actions=...), which a file can give a name."
                )
            return env

        envs: Envs
        with refusing(f"The env {source.label} could not be made"):
            first = make()
            if isinstance(first, VectorEnv):
                envs = GymnasiumEnvs(source.label, first)
            else:
                envs = PlainEnvs(source.label, [first, *(make() for _ in range(count - 1))])
        yield envs


def _close(env: Any) -> None:
    """The work is done by now, and an error here must not cost its result."""
    try:
        if hasattr(env, "close"):
            env.close()
    except Exception as error:
        warnings.warn(f"The env could not be closed: {describe(error)}", stacklevel=1)
