"""Makes copies of an env, and closes them afterwards."""

import warnings
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import psutil
from gymnasium.spaces import Space
from gymnasium.vector import VectorEnv

from upslope.envs.gymnasium_vector import VectorEnvs, stop_workers
from upslope.envs.interface import Envs
from upslope.envs.lookup import EnvSource
from upslope.envs.old_gym import modern_space
from upslope.envs.sync import SyncEnvs
from upslope.envs.validation import require_env
from upslope.errors import describe, refusing

CheckMemory = Callable[[Space[Any], Space[Any], int, float], None]
"""Raises an error if a run would not fit in memory. It takes the observation space, the action
space, the number of copies, and the bytes that each copy takes, which is 0 if that is unknown."""

_UNKNOWN_BYTES = 0
_MAX_COPIES_WITHOUT_TRIAL = 64
"""For a larger vector env, one copy is made first, to check the memory that its spaces need."""
_NOISE_BYTES = 2**26
"""The process's memory may grow by this much through the allocator alone."""


@contextmanager
def make_envs(
    source: EnvSource, count: int, check_memory: CheckMemory = lambda *_: None
) -> Iterator[Envs]:
    """Make `count` copies of an env for a `with` block, and close them when it ends.

    If the user's own function returns a vector env, that env is used with however many copies it
    has, and `count` is ignored.
    """
    if source.vector and count > _MAX_COPIES_WITHOUT_TRIAL:
        with make_envs(source, 1) as trial:
            check_memory(trial.observation_space, trial.action_space, count, _UNKNOWN_BYTES)

    with ExitStack() as cleanups:

        def make_env() -> Any:
            env = source.make(count)
            # The callback gets the arguments of `__exit__`, which say whether the block raised.
            cleanups.push(lambda error_type, *_: close_env(env, failed=error_type is not None))
            require_env(env, source.label)
            return env

        envs: Envs
        with refusing(f"The env {source.label} could not be made"):
            first_env = make_env()
            if isinstance(first_env, VectorEnv):
                envs = VectorEnvs(source.label, first_env)
                check_memory(envs.observation_space, envs.action_space, envs.count, _UNKNOWN_BYTES)
            else:
                copies = _make_copies(first_env, make_env, count, check_memory)
                envs = SyncEnvs(source.label, copies)
        yield envs


def _make_copies(
    first_env: Any, make_env: Callable[[], Any], count: int, check_memory: CheckMemory
) -> list[Any]:
    """Return `count` envs, starting with `first_env`, unless they would not fit in memory.

    The copies are made in rounds, each of which doubles their number. The growth of the process in
    a round gives the size of one copy, from which `check_memory` judges whether all will fit. Each
    round is measured on its own, because the first copies may reuse memory that was freed earlier,
    and so look smaller than they are.
    """
    observation_space = modern_space(first_env.observation_space)
    action_space = modern_space(first_env.action_space)
    check_memory(observation_space, action_space, count, _UNKNOWN_BYTES)

    process = psutil.Process()
    copies = [first_env]
    while len(copies) < count:
        round_size = min(len(copies), count - len(copies))
        bytes_before = process.memory_info().rss
        for _ in range(round_size):
            copies.append(make_env())
        growth = process.memory_info().rss - bytes_before
        if growth > _NOISE_BYTES:
            check_memory(observation_space, action_space, count, growth / round_size)
    return copies


def close_env(env: Any, failed: bool = False) -> None:
    """Close an env, and only warn if that fails, since an error must not cost the work's result.

    If the work has `failed`, a vector env's worker processes are killed first.
    """
    try:
        if failed and isinstance(env, VectorEnv):
            stop_workers(env)
        if hasattr(env, "close"):
            env.close()
    except Exception as error:
        warnings.warn(f"The env could not be closed: {describe(error)}", stacklevel=1)
