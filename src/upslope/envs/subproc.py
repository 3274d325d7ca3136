"""Steps envs in worker processes. The envs that one worker has are its *share*.

`SubprocEnvs` lives in the main process. It sends each worker a request, which is the name of a
method of `_Share` and its arguments, and joins their answers.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy as np
from gymnasium.spaces import Space

from upslope.arrays import Array
from upslope.envs.calls import MethodCall
from upslope.envs.info import numbers_in
from upslope.envs.interface import Envs, EnvState, Step
from upslope.envs.lookup import EnvSource, register, registrations
from upslope.envs.make import make_envs
from upslope.envs.random_state import global_states, seed_globals, set_global_states
from upslope.errors import RunError, describe
from upslope.parallel.plumbing import Parcel
from upslope.parallel.processes import Parent, Workers, running_workers

MakeTask = Callable[[Envs, Parent], Callable[[Any], Any]]
"""Makes a *task* in a worker, for its envs. A task is a function from a request to an answer."""


@contextmanager
def make_subproc_envs(
    find: Callable[[], EnvSource], count: int, workers: int
) -> Iterator["SubprocEnvs"]:
    """Start workers that have `count` envs between them, and stop them when the block ends.

    Each worker calls `find` to learn which env to make. It first gets this process's Gymnasium
    registry, so that it knows the ids that the user's script has registered.
    """
    share_sizes = [len(share) for share in np.array_split(np.arange(count), workers)]
    seeds = np.random.SeedSequence(np.random.randint(2**31)).spawn(workers)
    work = partial(_run_worker, find, registrations(), share_sizes, seeds)
    with running_workers(work, workers) as pool:
        yield SubprocEnvs(pool)


class _Description(NamedTuple):
    """What a worker tells the main process about its share."""

    label: str
    class_name: str
    size: int
    observation_space: Space[Any]
    action_space: Space[Any]
    has_time_limit: bool


class SubprocEnvs:
    """The envs of several workers, as one batch behind the `Envs` interface.

    Each copy gets the seed that it would get in one process. So it plays the same episodes, unless
    it draws from the global generators, or is part of a vector env.
    """

    def __init__(self, workers: Workers) -> None:
        self._workers = workers
        shares: list[_Description] = self._call_all("describe")
        self.label = shares[0].label
        self.class_name = shares[0].class_name
        self.observation_space = shares[0].observation_space
        self.action_space = shares[0].action_space
        self.has_time_limit = shares[0].has_time_limit
        self.count = 0
        self.rows: list[slice] = []
        """For each worker, the slice of the batch that is its share."""
        for share in shares:
            self.rows.append(slice(self.count, self.count + share.size))
            self.count += share.size

    def reset(self, seed: int) -> Array:
        """Reset every worker's envs, and return all their observations."""
        first_seed_by_worker = [seed + rows.start for rows in self.rows]
        answers = self._call_with("reset", first_seed_by_worker)
        observations, masks = zip(*answers, strict=True)
        self.masks = np.concatenate(masks)
        return np.concatenate(observations)

    def step(self, actions: Array) -> Step:
        """Send each worker the actions for its share, and join their steps into one."""
        answers = self._call_with("step", [actions[rows] for rows in self.rows])
        steps, masks = zip(*answers, strict=True)
        self.masks = np.concatenate(masks)
        return _join_steps(steps)

    def call(self, call: MethodCall) -> list[Any]:
        """Call a method on every worker's envs, and return the results."""
        results = []
        for share_results in self._call_all("call", Parcel(call)):
            results += share_results
        return results

    def assign(self, make_task: MakeTask) -> None:
        """Have each worker make its task, which `perform` will call."""
        self._call_all("assign", make_task)

    def perform(self, requests: Sequence[Any]) -> list[Any]:
        """Call each worker's task with its own request, and return the answers."""
        return self._call_with("perform", requests)

    def follow(self) -> None:
        """Have each worker start to track its envs' state, so that `save` can be called."""
        self._call_all("follow")

    def save(self, at_start: bool = False) -> EnvState:
        """Return the state of every worker's envs: now, or else as `follow` found it."""
        states: list[EnvState] = self._call_all("save", at_start)
        data, replayable = zip(*states, strict=True)
        return EnvState({"workers": list(data)}, all(replayable))

    def restore(self, data: Any) -> list[str]:
        """Load what `save` gave, and return the names of any state that was not restored."""
        left_out = []
        for names in self._call_with("restore", [Parcel(share) for share in data["workers"]]):
            left_out += names
        return left_out

    def _call_all(self, method: str, *arguments: Any) -> list[Any]:
        """Call a method of `_Share` in every worker, with the same arguments."""
        request = (method, *arguments)
        return self._ask([request] * len(self._workers.processes))

    def _call_with(self, method: str, argument_by_worker: Sequence[Any]) -> list[Any]:
        """Call a method of `_Share` in every worker, each with an argument of its own."""
        methods = [method] * len(self._workers.processes)
        return self._ask(list(zip(methods, argument_by_worker, strict=True)))

    def _ask(self, requests: Sequence[Any]) -> list[Any]:
        """Return each worker's answer to its request, or raise the first error among them."""
        answers = self._workers.ask(requests)
        for answer in answers:
            if isinstance(answer, RunError):
                raise answer
        return answers


def _join_steps(steps: Sequence[Step]) -> Step:
    """Join the workers' steps field by field, whether a field is an array or a list."""
    fields: list[Any] = []
    for parts in zip(*steps, strict=True):
        if isinstance(parts[0], np.ndarray):
            fields.append(np.concatenate(parts))
        else:
            fields.append(list(chain.from_iterable(parts)))
    return Step(*fields)


def _run_worker(
    find: Callable[[], EnvSource],
    pickled_specs: dict[str, bytes],
    share_sizes: list[int],
    seeds: list[np.random.SeedSequence],
    rank: int,
    parent: Parent,
) -> None:
    """Make this worker's envs, and answer the main process's requests until it is stopped.

    If an env raises an error, the error is sent as the answer, and the worker keeps running. A
    resumed run depends on that: it restores the envs by replaying saved actions, and if the replay
    fails, it asks the same workers for a reset.
    """
    register(pickled_specs)
    source = find()
    seed_globals(seeds[rank])
    with make_envs(source, share_sizes[rank]) as envs:
        share = _Share(envs, parent)
        request = parent.ready()  # Both `ready` and `answer` wait for the next request.
        while True:
            method, *arguments = request
            try:
                answer = getattr(share, method)(*arguments)
            except Exception as error:
                answer = RunError(f"In worker {rank}: {describe(error)}")
            request = parent.answer(answer)


class _Share:
    """A worker's envs, with a method for each request of the main process.

    Only these envs draw from the worker's global generators, so those are seeded and saved too.
    """

    def __init__(self, envs: Envs, parent: Parent) -> None:
        self._envs = envs
        self._parent = parent

    def describe(self) -> _Description:
        envs = self._envs
        return _Description(
            envs.label,
            envs.class_name,
            envs.count,
            envs.observation_space,
            envs.action_space,
            envs.has_time_limit,
        )

    def reset(self, seed: int) -> tuple[Array, Array]:
        """Seed and reset the envs, and return their observations and action masks."""
        seed_globals(np.random.SeedSequence(seed))
        observations = self._envs.reset(seed)
        return observations, self._envs.masks

    def step(self, actions: Array) -> tuple[Step, Array]:
        """Step the envs, and return the step and the new action masks.

        Each info keeps only its numbers. Its other values may be large, or impossible to pickle.
        """
        step = self._envs.step(actions)
        infos = []
        for info in step.infos:
            infos.append(numbers_in(info) if info else {})
        return step._replace(infos=infos), self._envs.masks

    def call(self, call: MethodCall) -> Parcel:
        return Parcel(self._envs.call(call))

    def assign(self, make_task: MakeTask) -> None:
        self._task = make_task(self._envs, self._parent)

    def perform(self, request: Any) -> Any:
        return self._task(request)

    def follow(self) -> None:
        """Start to track the envs' state, and remember that of the global generators."""
        self._first_global_states = global_states()
        self._envs.follow()

    def save(self, at_start: bool) -> EnvState:
        """Return the state of the envs and the global generators: now, or as `follow` found it."""
        state = self._envs.save(at_start)
        generator_states = self._first_global_states if at_start else global_states()
        return EnvState({"envs": state.data, "globals": generator_states}, state.replayable)

    def restore(self, data: Any) -> list[str]:
        """Load what `save` gave, and return the names of any state that was not restored."""
        left_out = self._envs.restore(data["envs"])
        set_global_states(data["globals"])
        return left_out
