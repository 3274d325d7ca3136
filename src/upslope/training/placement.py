"""Where a run's envs are stepped: in this process, or in workers."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial

from upslope.config.algorithms import A3C
from upslope.config.run import RunConfig
from upslope.envs.interface import Envs
from upslope.envs.lookup import EnvSource
from upslope.envs.make import CheckMemory, make_envs
from upslope.envs.random_state import global_states, set_global_states
from upslope.envs.subproc import make_subproc_envs
from upslope.errors import Error
from upslope.training.memory import require_memory
from upslope.training.pace import workers_for


@contextmanager
def open_training_envs(
    config: RunConfig, find: Callable[[], EnvSource], frames: int
) -> Iterator[tuple[Envs, int]]:
    """The envs, and how many workers step them."""
    settings, source = config.algorithm, find()
    workers, steps = settings.env_workers, config.steps // (config.ranks or 1)
    if workers == "auto":
        workers = 0 if isinstance(settings, A3C) else workers_for(source, settings.envs, steps)
    resolved = config.replace(algorithm=settings.replace(env_workers=workers))
    check_memory = partial(require_memory, resolved, frames=frames)
    with ExitStack() as stack:
        envs: Envs
        if workers:
            untouched = global_states()
            _check_memory_on_a_sample(source, settings.envs, check_memory)
            try:
                envs = stack.enter_context(make_subproc_envs(find, settings.envs, workers))
            except Error:  # An env that cannot travel was not asked to.
                if settings.env_workers != "auto":
                    raise
                workers = 0
                set_global_states(untouched)
        if not workers:
            envs = stack.enter_context(make_envs(source, settings.envs, check_memory))
        yield envs, workers


def _check_memory_on_a_sample(source: EnvSource, count: int, check_memory: CheckMemory) -> None:
    """No worker sees what the others take, so the size of the whole is judged here first."""
    with make_envs(source, 1 + count // 8, lambda a, b, _, size: check_memory(a, b, count, size)):
        pass
