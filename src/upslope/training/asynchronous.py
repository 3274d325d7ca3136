"""A3C (Mnih et al., 2016): several processes run the training loop on one shared model.

A worker copies the shared weights, collects a rollout and differentiates on its copy, and applies
that gradient to the shared weights with the shared Adam state. Nothing is locked, so a gradient may
be a few updates stale, and now and then one write replaces another. The parent does not train: it
turns the workers' reports into rows of metrics.
"""

import logging
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch

from upslope.arrays import Array
from upslope.config.algorithms import A3C
from upslope.config.run import RunConfig
from upslope.envs.imports import find_network
from upslope.envs.lookup import register, registrations
from upslope.errors import RunError
from upslope.learners.protocol import Adam
from upslope.policy.file import StoredAgent, rebuild, store
from upslope.processes import CONTEXT, DiedError, Parent, Workers, running
from upslope.text import counted
from upslope.training.loop import Update, updates
from upslope.training.setup import Materials, Setup, learner_for, set_up
from upslope.training.state import State


class Report(NamedTuple):
    """One worker's update."""

    steps: int
    episodes: int
    recent: list[tuple[float, float]]
    update: Update


@contextmanager
def asynchronous_updates(setup: Setup, materials: Materials) -> Iterator[Iterator[Update]]:
    """Like `loop.updates`. The workers are ready on entry, begin with the first row that is asked
    for, and are gone on exit."""
    config, state = setup.config, setup.state
    assert isinstance(config.algorithm, A3C)
    count = config.algorithm.workers
    memory = [_shared(array) for array in (np.zeros(count), *_shareable(state))]
    _attach(state, memory)[0] = state.step
    work = partial(
        _work,
        config,
        replace(materials, init=None),
        store(state.agent),
        registrations(),
        np.random.SeedSequence([config.seed, state.step]).spawn(count),
    )
    with running(work, count, memory) as workers:
        yield _gather(state, setup.envs.label, workers)


def _gather(state: State, label: str, workers: Workers) -> Iterator[Update]:
    """The parent's agent is the shared one as it stood at the last report."""
    try:
        for report in workers.messages():
            state.step += report.steps
            state.episodes.count += report.episodes
            state.episodes.recent.extend(report.recent)
            state.agent.network.flat.copy_(state.adam.parameters)
            state.agent.encoder.refresh()
            yield report.update
    except DiedError as error:
        steps = counted(state.step, "step")
        raise RunError(f"The env {label} failed after {steps}: {error}") from None


def _work(
    config: RunConfig,
    materials: Materials,
    agent: StoredAgent,
    ids: dict[str, bytes],
    seeds: list[np.random.SeedSequence],
    rank: int,
    parent: Parent,
) -> None:
    logging.getLogger("upslope").disabled = rank > 0  # The others would only say the same.
    register(ids)
    init = rebuild(agent, find_network(materials.network))
    with set_up(config, replace(materials, init=init), seeds[rank]) as setup:
        state, episodes = setup.state, setup.state.episodes
        steps = _attach(state, parent.shared)
        state.step = known = int(steps.sum())
        parent.ready()
        for update in updates(config, state, setup.envs, learner_for(config, state)):
            steps[rank] += state.step - known  # Each counts in a place of its own, so none is lost.
            parent.send(Report(state.step - known, episodes.count, list(episodes.recent), update))
            episodes.count = 0
            episodes.recent.clear()
            state.step = known = int(steps.sum())
            state.agent.network.flat.copy_(state.adam.parameters)


def _shareable(state: State) -> list[Array]:
    adam = state.adam
    vectors = [
        vector.numpy() for vector in (adam.parameters, adam.first_moment, adam.second_moment)
    ]
    return [*vectors, adam.steps, *(tally.memory for tally in state.tallies)]


def _attach(state: State, memory: Sequence[Any]) -> Array:
    """Point the state at the shared memory, in the order of `_shareable`. Returns the steps that
    each worker has taken."""
    steps, parameters, first, second, adam_steps, *totals = map(np.ctypeslib.as_array, memory)
    state.adam = Adam(
        parameters=torch.from_numpy(parameters),
        first_moment=torch.from_numpy(first),
        second_moment=torch.from_numpy(second),
        steps=adam_steps,
    )
    for tally, total in zip(state.tallies, totals, strict=True):
        tally.memory = total
    return steps


def _shared(array: Array) -> Any:
    memory = CONTEXT.RawArray(array.dtype.char, len(array))
    np.ctypeslib.as_array(memory)[:] = array
    return memory
