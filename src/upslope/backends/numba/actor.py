"""The fused learner's acting half, which is all that an env worker needs of it.

A *row* is one sample of a batch. The kernels take the rows a *chunk* at a time: as many as the
network's memory has room for. `at(array, i)` is a pointer to the i-th number of the flattened
array.
"""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import TypeVar

import numba
import numpy as np

from upslope.algorithm.learner import Acted, Actor
from upslope.arrays import Array
from upslope.backends.numba import distributions, kernel, passes
from upslope.backends.numba.distributions import Head
from upslope.backends.numba.pointers import at
from upslope.backends.numba.program import COPY, TRANSPOSED_COPY, NetworkProgram
from upslope.errors import InputError
from upslope.policy.distributions import Categorical, Distribution

Result = TypeVar("Result")

_BYTE = np.dtype(np.uint8)

_MIN_THREAD_ROWS = 8
"""The fewest rows that are worth a thread."""


class Workspace:
    """The memory in which one thread runs a network's program, with views of its last layers."""

    def __init__(
        self, program: NetworkProgram, distribution: Distribution, parameters: Array
    ) -> None:
        self._program = program
        self._parameters = parameters
        self._loaded_scalings: dict[int, Array] = {}
        self.memory = program.plan.new_memory()

        outputs, self.output_gradient = program.plan.views(self.memory, program.outputs)
        # Without a critic these two have no rows, which the kernels test for.
        self.values = np.zeros((0, 1), np.float32)
        self.value_gradient = np.zeros((0, 1), np.float32)
        if program.values is not None:
            self.values, self.value_gradient = program.plan.views(self.memory, program.values)

        raw_log_std = program.architecture.split(parameters).raw_log_std
        self.head = Head.of(distribution, outputs, raw_log_std)
        self.act = partial(act, program.actor, self.memory, program.offsets, self.head)

    def load(self, *, for_backward: bool = False) -> None:
        """Copy the agent's current weights and pixel scalings into the memory.

        A backward pass also needs the transposed copy of the weights.
        """
        # `COPY` and `TRANSPOSED_COPY` number the first two rows of `parameter_places`.
        last_copy = TRANSPOSED_COPY if for_backward else COPY
        _scatter(self._parameters, self._program.parameter_places, last_copy + 1, self.memory)
        for image, start in self._program.scalings:
            if self._loaded_scalings.get(start) is image.scaling:
                continue
            self._loaded_scalings[start] = image.scaling
            # A scaling has two rows: what to subtract from each pixel, and what to multiply it by.
            pixel_count = math.prod(image.shape)
            scaling = self.memory[start : start + 2 * pixel_count].reshape(2, pixel_count)
            scaling[:] = image.scaling.reshape(2, -1)


class FusedActor(Actor):
    """Samples actions with the Numba kernels.

    A row's action does not depend on the other rows, or on the threads, down to the last bit.
    """

    def __init__(
        self,
        program: NetworkProgram,
        distribution: Distribution,
        parameters: Array,
        threads: int = 1,
    ) -> None:
        if numba.config.DISABLE_JIT:
            raise InputError(
                "NUMBA_DISABLE_JIT is set, and the fused learner runs only as machine code. Unset "
                "it, or set backend to 'autograd'."
            )
        self.program = program
        self.parameters = parameters
        self.workspaces = [Workspace(program, distribution, parameters) for _ in range(threads)]
        self._pool = ThreadPoolExecutor(threads)
        head = self.workspaces[0].head
        # An action has one number for each group of discrete choices, and each continuous axis.
        group_count = len(head.edges) - 1
        self.action_size = group_count + head.axes
        self.action_dtype = np.int64 if isinstance(distribution, Categorical) else np.float32

    def start_rollout(self) -> None:
        """Load the agent's current weights into every thread's workspace."""
        for workspace in self.workspaces:
            workspace.load()

    def act(self, features: Array, masks: Array, noise: Array) -> Acted:
        """Sample a legal action for each row. Return the actions and their log-probabilities."""
        actions = np.empty((len(features), self.action_size), np.float32)
        log_probs = self._run_actor(features, masks, noise, actions)
        return actions.astype(self.action_dtype, copy=False), log_probs, None

    def _run_actor(self, features: Array, masks: Array, noise: Array, actions: Array) -> Array:
        """Return the log-probabilities of `actions`, which are first sampled if there is noise."""
        rows = len(features)
        log_probs = np.empty(rows, np.float32)
        arrays = as_bytes(features), np.ascontiguousarray(masks), noise, actions, log_probs
        if len(self.workspaces) == 1:  # This runs on every env step, so it skips the extra calls.
            self.workspaces[0].act(*arrays, 0, rows)
        else:
            self.in_threads(lambda workspace, *share: workspace.act(*arrays, *share), rows)
        return log_probs

    def in_threads(self, work: Callable[[Workspace, int, int], Result], rows: int) -> list[Result]:
        """Share the rows among the threads, and call `work(workspace, start, stop)` in each.

        The calling thread takes the first share. The results come in the order of the rows.
        """
        threads = min(len(self.workspaces), rows // _MIN_THREAD_ROWS)
        if threads <= 1:
            return [work(self.workspaces[0], 0, rows)]
        futures = []
        for thread in range(1, threads):
            start = rows * thread // threads
            stop = rows * (thread + 1) // threads
            futures.append(self._pool.submit(work, self.workspaces[thread], start, stop))
        results = [work(self.workspaces[0], 0, rows // threads)]
        for future in futures:
            results.append(future.result())
        return results


def as_bytes(features: Array) -> Array:
    """Return the features' bytes, so that a kernel gets one type whatever the features hold."""
    return features.ravel().view(_BYTE)


@kernel()
def act(
    operations: Array,
    memory: Array,
    offsets: Array,
    head: Head,
    features: Array,
    masks: Array,
    noise: Array,
    actions: Array,
    log_probs: Array,
    start: int,
    stop: int,
) -> None:
    """Run the actor on the rows from `start` up to `stop`, and fill their actions and log-probs.

    If `noise` is empty, nothing is sampled, and the log-probabilities are of the given `actions`.
    """
    chunk = len(head.outputs)
    for first in range(start, stop, chunk):
        samples = min(chunk, stop - first)
        passes.run(operations, memory, offsets, at(features, 0), first, samples)
        chunk_masks = at(masks, first * masks.shape[1])
        chunk_actions = at(actions, first * actions.shape[1])
        if noise.size:
            chunk_noise = at(noise, first * noise.shape[1])
            distributions.sample(head, chunk_masks, chunk_noise, chunk_actions, samples)
        distributions.evaluate(head, chunk_masks, chunk_actions, samples)
        for row in range(samples):
            log_prob, _ = distributions.results_of(head, row)
            at(log_probs, first)[row] = log_prob[0]


@kernel()
def _scatter(parameters: Array, places: Array, copies: int, memory: Array) -> None:
    """Set `memory[places[copy]] = parameters` for the first `copies` rows of `places`."""
    source = at(parameters, 0)
    target = at(memory, 0)
    for copy in range(copies):
        copy_places = at(places, copy * len(parameters))
        for index in range(len(parameters)):
            target[copy_places[index]] = source[index]
