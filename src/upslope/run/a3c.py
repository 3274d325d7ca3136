"""A3C (Mnih et al., 2016): several processes run the training loop on one shared model.

A worker copies the shared weights, collects a rollout and computes a gradient on its copy, and
applies it to the shared weights with the shared Adam state. Nothing is locked, so a gradient may
be a few updates stale, and now and then one write replaces another. The parent does not train: it
turns the workers' reports into rows of metrics.

In a run that `on_update` steers, the workers go in *rounds*: each makes one update, and then waits.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from upslope.algorithm.learner import Adam, Learner
from upslope.algorithm.loop import Update
from upslope.algorithm.state import State
from upslope.arrays import Array
from upslope.backends import make_trunk
from upslope.config.algorithms import A3C
from upslope.config.run import RunConfig
from upslope.envs.calls import MethodCall
from upslope.envs.imports import find_network
from upslope.envs.lookup import register, registrations
from upslope.envs.recipe import Recipe
from upslope.errors import Error, RunError, describe, log
from upslope.parallel.plumbing import Parcel
from upslope.parallel.processes import CONTEXT, DiedError, Parent, Workers, running_workers
from upslope.policy.file import StoredAgent, rebuild, store
from upslope.portable.wording import counted
from upslope.run.divergence import LearnerWrapper
from upslope.run.setup import Setup, set_up

MakeLearner = Callable[[Setup], Learner]
RunLoop = Callable[[Setup, Any], Iterator[Update]]
"""Runs the training loop in this process, with a learner or a wrapper of one."""


class SharedLearner(LearnerWrapper):
    """A worker's learner, whose gradient steps go to the shared weights."""

    def __init__(self, learner: Learner, state: State) -> None:
        super().__init__(learner)
        self._state = state

    def finish_update(self) -> None:
        """Copy the shared weights, which Adam has updated, into this worker's network."""
        self._state.agent.network.parameters[:] = self._state.adam.parameters


@contextmanager
def running_team(setup: Setup, make_learner: MakeLearner, run_loop: RunLoop) -> Iterator["Team"]:
    """Start the workers.

    The workers are ready on entry, begin when the first update is asked for, and are gone on exit.
    """
    config = setup.config
    state = setup.state
    assert isinstance(config.algorithm, A3C)
    worker_count = config.algorithm.workers
    work = _Work(
        config=config,
        recipe=setup.recipe,
        agent=store(state.agent),
        registrations=registrations(),
        changed_settings=state.changed_settings,
        seeds=np.random.SeedSequence([config.seed, state.step]).spawn(worker_count),
        make_learner=make_learner,
        run_loop=run_loop,
    )
    shared_memory = _copy_to_shared_memory(state, worker_count)
    step_counts = _attach(state, shared_memory)
    # The run's step is the sum of the workers' counts, so any one can hold the steps before now.
    step_counts[0] = state.step
    with running_workers(work, worker_count, shared_memory) as workers:
        yield Team(setup, workers)


@dataclass(frozen=True, kw_only=True)
class _Work:
    """All that is sent to a worker, which then calls it to set up the run again and train."""

    config: RunConfig
    recipe: Recipe
    agent: StoredAgent
    registrations: dict[str, bytes]
    """The parent's Gymnasium ids, some of which the user's script may have registered."""
    changed_settings: dict[str, Any]
    seeds: list[np.random.SeedSequence]
    make_learner: MakeLearner
    run_loop: RunLoop

    def __call__(self, rank: int, parent: Parent) -> None:
        log.disabled = rank > 0  # The other workers would only repeat the first one's messages.
        register(self.registrations)
        agent = rebuild(self.agent, find_network(self.recipe.network), make_trunk)
        with set_up(self.config, self.recipe, resumed=agent, seed=self.seeds[rank]) as setup:
            state = setup.state
            step_counts = _attach(state, parent.shared)
            state.step = int(step_counts.sum())
            state.changed_settings = self.changed_settings
            learner = SharedLearner(self.make_learner(setup), state)
            updates = _counted(self.run_loop(setup, learner), state, step_counts, rank)
            request = parent.ready()
            while request is not None:
                request = parent.answer(_answer_to(request, setup, updates))
            for update in updates:
                parent.send(update)


def _counted(
    updates: Iterator[Update], state: State, step_counts: Array, rank: int
) -> Iterator[Update]:
    """Yield a worker's updates as the parent needs them, and keep the run's step up to date."""
    for update in updates:
        # Each worker has a count of its own, so that no addition is lost.
        step_counts[rank] += update.statistics.steps
        # The loop has merged this rollout's means and variances into the shared running
        # statistics. They are not sent, or the parent would merge them a second time.
        yield update._replace(statistics=update.statistics._replace(moments=[]))
        state.step = int(step_counts.sum())


def _answer_to(
    request: MethodCall | dict[str, Any], setup: Setup, updates: Iterator[Update]
) -> Any:
    """Call a worker's envs or, given the changed settings, make its next update if there is one."""
    if isinstance(request, MethodCall):
        try:
            return Parcel(setup.envs.call(request))
        except Exception as error:  # The user's function may catch it, and go on.
            return RunError(describe(error))
    if request != setup.state.changed_settings:
        setup.state.changed_settings = request
    return next(updates, None)


class Team:
    """The workers, as their parent sees them."""

    def __init__(self, setup: Setup, workers: Workers) -> None:
        self._setup = setup
        self._workers = workers

    def updates(self, in_rounds: bool) -> Iterator[Update]:
        """Yield each worker's updates, after bringing the parent's agent up to the shared one."""
        state = self._setup.state
        arriving = self._updates_in_rounds() if in_rounds else self._workers.messages()
        try:
            for update in arriving:
                state.merge(update.statistics)
                state.agent.network.parameters[:] = state.adam.parameters
                state.agent.encoder.refresh()
                yield update
        except DiedError as error:
            steps = counted(state.step, "step")
            label = self._setup.envs.label
            raise RunError(f"The env {label} failed after {steps}: {error}") from None

    def call(self, call: MethodCall) -> list[Any]:
        """Call a method on every worker's envs, while they wait. Returns the results."""
        self._setup.envs.call(call)  # Random play is later scored on the parent's own copies.
        results = []
        for workers_results in self._ask(Parcel(call)):
            results += workers_results
        return results

    def _updates_in_rounds(self) -> Iterator[Update]:
        state = self._setup.state
        while state.step < self._setup.config.steps:
            for update in self._ask(state.changed_settings):
                if update is not None:
                    yield update

    def _ask(self, request: Any) -> list[Any]:
        answers = self._workers.ask([request] * len(self._workers.processes))
        for answer in answers:
            if isinstance(answer, Error):
                raise answer
        return answers


def _copy_to_shared_memory(state: State, worker_count: int) -> list[Any]:
    """Return shared arrays: the workers' step counts, Adam's state, and the running statistics."""
    adam = state.adam
    step_counts = np.zeros(worker_count)
    arrays = [step_counts, adam.parameters, adam.first_moment, adam.second_moment, adam.steps]
    for statistics in state.running:
        arrays.append(statistics.memory)
    shared_memory = []
    for array in arrays:
        shared = CONTEXT.RawArray(array.dtype.char, len(array))
        np.ctypeslib.as_array(shared)[:] = array
        shared_memory.append(shared)
    return shared_memory


def _attach(state: State, shared_memory: Sequence[Any]) -> Array:
    """Point the state at the arrays from `_copy_to_shared_memory`, and return the step counts."""
    arrays = [np.ctypeslib.as_array(shared) for shared in shared_memory]
    step_counts, parameters, first_moment, second_moment, adam_steps, *statistics_arrays = arrays
    state.adam = Adam(parameters, first_moment, second_moment, adam_steps)
    for statistics, array in zip(state.running, statistics_arrays, strict=True):
        statistics.memory = array
    return step_counts
