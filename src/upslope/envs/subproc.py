"""Envs that are stepped in worker processes, several to each."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import accumulate, chain
from typing import Any

import numpy as np

from upslope.arrays import Array
from upslope.envs.info import numbers_in
from upslope.envs.interface import Envs, EnvState, Step
from upslope.envs.lookup import EnvSource, register, registrations
from upslope.envs.make import make_envs
from upslope.envs.random_state import global_states, seed_globals, set_global_states
from upslope.errors import RunError, describe
from upslope.parallel.processes import Parent, Workers, running_workers

MakeTask = Callable[[Envs, Parent], Callable[[Any], Any]]


class SubprocEnvs:
    """Copy `i` gets the seed that it would get in one process, and so plays the same episodes,
    unless it draws from the global generators, or is part of a vector env."""

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        shares = self._each("describe")
        self.label, _, self.observation_space, self.action_space, self.has_time_limit = shares[0]
        *self._starts, self.count = accumulate((share[1] for share in shares), initial=0)
        self.rows = list(map(slice, self._starts, [*self._starts[1:], self.count]))
        """Which of the envs each worker has."""

    def reset(self, seed: int) -> Array:
        answers = self._each("reset", [seed + start for start in self._starts])
        observations, self.masks = map(np.concatenate, zip(*answers, strict=True))
        return observations

    def step(self, actions: Array) -> Step:
        answers = self._each("step", [actions[rows] for rows in self.rows])
        masks, steps = zip(*answers, strict=True)
        self.masks = np.concatenate(masks)
        joined: list[Any] = [
            np.concatenate(parts) if isinstance(parts[0], np.ndarray) else list(chain(*parts))
            for parts in zip(*steps, strict=True)
        ]
        return Step(*joined)

    def assign(self, make_task: MakeTask) -> None:
        """Each worker makes its task once, and `perform` then calls it."""
        self._each("assign", [make_task] * len(self.rows))

    def perform(self, requests: Sequence[Any]) -> list[Any]:
        return self._each("perform", requests)

    def follow(self) -> None:
        self._each("follow")

    def save(self, at_start: bool = False) -> EnvState:
        shares, replayable = zip(*self._each("save", [at_start] * len(self.rows)), strict=True)
        return EnvState({"workers": list(shares)}, all(replayable))

    def restore(self, data: Any) -> list[str]:
        return [name for names in self._each("restore", data["workers"]) for name in names]

    def _each(self, method: str, *arguments: Sequence[Any]) -> list[Any]:
        methods = [method] * len(self._workers.processes)
        answers = self._workers.ask(list(zip(methods, *arguments, strict=True)))
        for answer in answers:
            if isinstance(answer, RunError):
                raise answer
        return answers


@contextmanager
def make_subproc_envs(
    find: Callable[[], EnvSource], count: int, workers: int
) -> Iterator[SubprocEnvs]:
    """`make_envs`, for what `find` finds in each worker."""
    counts = [len(share) for share in np.array_split(np.arange(count), workers)]
    seeds = np.random.SeedSequence(np.random.randint(2**31)).spawn(workers)
    with running_workers(partial(_work, find, registrations(), counts, seeds), workers) as pool:
        yield SubprocEnvs(pool)


class _WorkerEnvs:
    """A worker's envs. Its global generators are theirs alone, so they are seeded and saved too."""

    def __init__(self, envs: Envs, parent: Parent) -> None:
        self._envs, self._parent = envs, parent

    def describe(self) -> tuple[Any, ...]:
        envs = self._envs
        spaces = envs.observation_space, envs.action_space
        return envs.label, envs.count, *spaces, envs.has_time_limit

    def reset(self, seed: int) -> tuple[Array, Array]:
        seed_globals(np.random.SeedSequence(seed))
        return self._envs.reset(seed), self._envs.masks

    def step(self, actions: Array) -> tuple[Array, Step]:
        step = self._envs.step(actions)
        # Other values may be large, or impossible to pickle.
        infos = [numbers_in(info) if info else {} for info in step.infos]
        return self._envs.masks, step._replace(infos=infos)

    def assign(self, make_task: MakeTask) -> None:
        self.perform = make_task(self._envs, self._parent)

    def follow(self) -> None:
        self._first_globals = global_states()
        self._envs.follow()

    def save(self, at_start: bool) -> EnvState:
        data, replayable = self._envs.save(at_start)
        states = self._first_globals if at_start else global_states()
        return EnvState({"envs": data, "globals": states}, replayable)

    def restore(self, data: Any) -> list[str]:
        left_out = self._envs.restore(data["envs"])
        set_global_states(data["globals"])
        return left_out


def _work(
    find: Callable[[], EnvSource],
    ids: dict[str, bytes],
    counts: list[int],
    seeds: list[np.random.SeedSequence],
    rank: int,
    parent: Parent,
) -> None:
    """A worker's loop. It survives an env's error, since a failed replay is followed by a reset."""
    register(ids)
    source = find()
    seed_globals(seeds[rank])
    with make_envs(source, counts[rank]) as envs:
        share = _WorkerEnvs(envs, parent)
        method, *arguments = parent.ready()
        while True:
            try:
                answer = getattr(share, method)(*arguments)
            except Exception as error:
                answer = RunError(f"In worker {rank}: {describe(error)}")
            method, *arguments = parent.answer(answer)
