"""A3C (Mnih et al., 2016): several processes run the training loop on one shared model.

A worker copies the shared weights, collects a rollout and computes a gradient on its copy, and
applies it to the shared weights with the shared Adam state. Nothing is locked, so a gradient may
be a few updates stale, and now and then one write replaces another. The parent does not train: it
turns the workers' reports into rows of metrics.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from upslope.algorithm.learner import Adam, Learner
from upslope.algorithm.loop import Update
from upslope.algorithm.state import State
from upslope.arrays import Array
from upslope.backends import make_trunk
from upslope.config.algorithms import A3C
from upslope.envs.imports import find_network
from upslope.envs.lookup import register, registrations
from upslope.errors import RunError, log
from upslope.parallel.processes import CONTEXT, DiedError, Parent, Workers, running
from upslope.policy.file import rebuild, store
from upslope.run.divergence import LearnerWrapper
from upslope.run.setup import Setup, set_up
from upslope.text import counted


class SharedLearner(LearnerWrapper):
    def __init__(self, learner: Learner, state: State) -> None:
        super().__init__(learner)
        self._state = state

    def finish_update(self) -> None:
        """Adam updates the shared weights, so copy them into this worker's network."""
        self._state.agent.network.parameters[:] = self._state.adam.parameters


@contextmanager
def worker_updates(
    setup: Setup,
    learner_for: Callable[[Setup], Learner],
    local_updates: Callable[[Setup, Any], Iterator[Update]],
) -> Iterator[Iterator[Update]]:
    """The updates of all workers, as they arrive. The workers are ready on entry, begin when the
    first update is asked for, and are gone on exit."""
    config, recipe = setup.config, setup.recipe
    assert isinstance(config.algorithm, A3C)
    count, agent, ids = config.algorithm.workers, store(setup.state.agent), registrations()
    seeds = np.random.SeedSequence([config.seed, setup.state.step]).spawn(count)
    memory = [_shared(array) for array in (np.zeros(count), *_shareable(setup.state))]
    _attach(setup.state, memory)[0] = setup.state.step

    def work(rank: int, parent: Parent) -> None:
        log.disabled = rank > 0  # The others would only say the same.
        register(ids)
        start = rebuild(agent, find_network(recipe.network), make_trunk)
        with set_up(config, recipe, resumed=start, seed=seeds[rank]) as own:
            steps = _attach(own.state, parent.shared)
            own.state.step = int(steps.sum())
            learner = SharedLearner(learner_for(own), own.state)
            parent.ready()
            for update in local_updates(own, learner):
                steps[rank] += update.statistics.steps  # Each has its own count, so none is lost.
                # The moments are in the shared statistics already.
                parent.send(update._replace(statistics=update.statistics._replace(moments=[])))
                own.state.step = int(steps.sum())

    with running(work, count, memory) as workers:
        yield _received(setup.state, setup.envs.label, workers)


def _received(state: State, label: str, workers: Workers) -> Iterator[Update]:
    """The parent's agent is the shared one, as it stood at the last update."""
    try:
        for update in workers.messages():
            state.merge(update.statistics)
            state.agent.network.parameters[:] = state.adam.parameters
            state.agent.encoder.refresh()
            yield update
    except DiedError as error:
        steps = counted(state.step, "step")
        raise RunError(f"The env {label} failed after {steps}: {error}") from None


def _shareable(state: State) -> list[Array]:
    return [*vars(state.adam).values(), *(running.memory for running in state.running)]


def _attach(state: State, memory: Sequence[Any]) -> Array:
    """Point the state at the shared memory, in the order of `_shareable`. Returns the steps that
    each worker has taken."""
    steps, *arrays = map(np.ctypeslib.as_array, memory)
    state.adam = Adam(*arrays[:4])
    for statistics, array in zip(state.running, arrays[4:], strict=True):
        statistics.memory = array
    return steps


def _shared(array: Array) -> Any:
    memory = CONTEXT.RawArray(array.dtype.char, len(array))
    np.ctypeslib.as_array(memory)[:] = array
    return memory
