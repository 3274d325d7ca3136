"""The fused learner's acting half, which is all that an env worker needs of it."""

import math
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from typing import TypeVar

import numba
import numpy as np

from upslope.algorithm.learner import Acted, Actor
from upslope.arrays import Array
from upslope.backends.numba import distributions, kernel, passes
from upslope.backends.numba.distributions import Head
from upslope.backends.numba.intrinsics import at
from upslope.backends.numba.program import Program
from upslope.errors import InputError
from upslope.policy.distributions import Categorical, Distribution

Result = TypeVar("Result")

_BYTE = np.dtype(np.uint8)

_THREAD_ROWS = 8
"""The fewest samples that are worth a thread."""


class Workspace:
    """The memory that one thread runs the program in."""

    def __init__(self, program: Program, distribution: Distribution, parameters: Array) -> None:
        self._program, self._parameters = program, parameters
        self.memory = program.new_memory()
        outputs, self.output_gradient = program.views(self.memory, program.outputs)
        self.values, self.value_gradient = program.views(self.memory, program.values)
        self.head = Head.of(
            distribution, outputs, program.architecture.split(parameters).raw_log_std
        )
        self.act = partial(act, program.actor, self.memory, program.offsets, self.head)
        self._scalings: dict[int, Array] = {}

    def load(self, transposed: bool = False) -> None:
        """Copy in the agent's weights and scalings as they are now."""
        _scatter(self._parameters, self._program.places, 1 + transposed, self.memory)
        for image, start in self._program.scalings:
            if self._scalings.get(start) is not image.scaling:
                self._scalings[start], size = image.scaling, math.prod(image.shape)
                self.memory[start:][: 2 * size].reshape(2, -1)[:] = image.scaling.reshape(2, -1)


class FusedActor(Actor):
    """A row's action does not depend on the other rows, or on the threads, down to the last bit."""

    def __init__(
        self, program: Program, distribution: Distribution, parameters: Array, threads: int = 1
    ) -> None:
        if numba.config.DISABLE_JIT:
            raise InputError(
                "NUMBA_DISABLE_JIT is set, and the fused learner runs only as machine code. Unset "
                "it, or set backend to 'autograd'."
            )
        self.program, self.parameters = program, parameters
        self.workspaces = [Workspace(program, distribution, parameters) for _ in range(threads)]
        self._pool = ThreadPoolExecutor(threads)
        head = self.workspaces[0].head
        self.action_size = len(head.edges) - 1 + head.axes
        self.action_dtype = np.int64 if isinstance(distribution, Categorical) else np.float32

    def start_rollout(self) -> None:
        for workspace in self.workspaces:
            workspace.load()

    def act(self, features: Array, masks: Array, noise: Array) -> Acted:
        actions = np.empty((len(features), self.action_size), np.float32)
        log_probs = self._act(features, masks, noise, actions)
        return actions.astype(self.action_dtype, copy=False), log_probs, None

    def _act(self, features: Array, masks: Array, noise: Array, actions: Array) -> Array:
        log_probs = np.empty(len(features), np.float32)
        arrays = as_bytes(features), np.ascontiguousarray(masks), noise, actions, log_probs
        if len(self.workspaces) == 1:  # On every step of a small network, where each call counts.
            self.workspaces[0].act(*arrays, 0, len(features))
        else:
            self.in_threads(lambda own, *rows: own.act(*arrays, *rows), len(features))
        return log_probs

    def in_threads(self, part: Callable[[Workspace, int, int], Result], rows: int) -> list[Result]:
        """Shares the rows among the threads, of which this is the first."""
        count = min(len(self.workspaces), rows // _THREAD_ROWS)
        if count <= 1:
            return [part(self.workspaces[0], 0, rows)]
        edges = pairwise(rows * index // count for index in range(count + 1))
        first, *others = [(own, *pair) for own, pair in zip(self.workspaces, edges, strict=False)]
        futures = [self._pool.submit(part, *share) for share in others]
        return [part(*first), *(future.result() for future in futures)]


def as_bytes(features: Array) -> Array:
    """One type for the kernels, whatever the features hold."""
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
    """Fills these rows of `actions` and `log_probs`. With no noise, the actions are given."""
    chunk, width = len(head.outputs), head.results.shape[2]
    while start < stop:
        samples = chunk if start + chunk < stop else stop - start
        passes.run(operations, memory, offsets, at(features, 0), start, samples)
        legal, taken = at(masks, start * masks.shape[1]), at(actions, start * actions.shape[1])
        if noise.size:
            distributions.sample(head, legal, at(noise, start * noise.shape[1]), taken, samples)
        distributions.evaluate(head, legal, taken, samples)
        for row in range(samples):
            at(log_probs, start)[row] = at(head.results, 0)[2 * row * width]
        start += samples


@kernel()
def _scatter(parameters: Array, places: Array, copies: int, memory: Array) -> None:
    source, target = at(parameters, 0), at(memory, 0)
    for copy in range(copies):
        own = at(places, copy * len(parameters))
        for index in range(len(parameters)):
            target[own[index]] = source[index]
