"""Env workers that own their rollouts. Each gets the weights and its envs' noise, and sends back a
whole rollout, so there is one exchange for each update."""

import time
from dataclasses import fields, replace
from functools import partial
from typing import NamedTuple

import numpy as np

from upslope.algorithm.collector import Played, RolloutError, Start
from upslope.algorithm.learner import Acted
from upslope.algorithm.rollout import Rollout
from upslope.arrays import Array, aligned_zeros
from upslope.backends.numba.actor import FusedActor
from upslope.backends.numba.program import NetworkProgram
from upslope.backends.numba.rollout import fused_runner
from upslope.envs.frame_stack import FrameStack
from upslope.envs.interface import Envs
from upslope.envs.subproc import SubprocEnvs
from upslope.errors import RunError, log
from upslope.parallel.processes import POLL_SECONDS, Parent
from upslope.policy.distributions import Distribution
from upslope.policy.model import Agent, Network, Snapshot
from upslope.policy.observation_encoder import Encoder


class WorkerRunner:
    def __init__(self, envs: Envs, agent: Agent, actor: FusedActor) -> None:
        self.envs, self._agent = envs, agent
        workers, frames = (envs.envs, envs.frames) if isinstance(envs, FrameStack) else (envs, 1)
        assert isinstance(workers, SubprocEnvs)
        self._workers = workers
        model = _Model(actor.program, agent.encoder, agent.distribution, len(actor.parameters))
        workers.assign(partial(_Task, model, frames))

    def run(self, start: Start) -> Played:
        snapshot, shares = self._agent.snapshot(), self._workers.rows
        starts = [Start(start.observations[rows], None, start.noise[:, rows]) for rows in shares]
        try:
            answers = self._workers.perform([(snapshot, own) for own in starts])
        except RunError as error:
            raise RolloutError(0, str(error)) from None
        for rank, (answer, rows) in enumerate(zip(answers, shares, strict=True)):
            if isinstance(answer, RolloutError):
                steps = answer.steps * self.envs.count // (rows.stop - rows.start)
                raise RolloutError(
                    steps, answer.env_error and f"In worker {rank}: {answer.env_error}"
                )
        observations = np.concatenate([answer.observations for answer in answers], axis=1)
        if isinstance(self.envs, FrameStack):  # A checkpoint takes the stacks from here.
            self.envs.stacks = observations[-1].copy()
        infos = {
            (time, rows.start + index): info
            for answer, rows in zip(answers, shares, strict=True)
            for (time, index), info in answer.infos.items()
        }
        rollout = _side_by_side([answer.rollout for answer in answers])
        return Played(rollout, observations, None, infos)


def _side_by_side(rollouts: list[Rollout]) -> Rollout:
    joined = {}
    for field in fields(Rollout):
        has_time = field.name not in ("final_features", "next_features")
        parts = [getattr(rollout, field.name) for rollout in rollouts]
        joined[field.name] = np.concatenate(parts, axis=int(has_time))
    whole = Rollout(**joined)
    times = np.concatenate([rollout.truncated.nonzero()[0] for rollout in rollouts])
    return replace(whole, final_features=whole.final_features[times.argsort(kind="stable")])


class _Model(NamedTuple):
    """What acting needs of an agent. A trunk is left out, since it would load torch."""

    program: NetworkProgram
    encoder: Encoder
    distribution: Distribution
    parameter_count: int


class _WatchfulActor(FusedActor):
    """Leaves a long rollout if the run has ended, so that there is time to close the envs."""

    def __init__(self, model: _Model, parent: Parent) -> None:
        super().__init__(model.program, model.distribution, aligned_zeros(model.parameter_count))
        self._parent, self._due = parent, 0.0

    def act(self, features: Array, masks: Array, noise: Array) -> Acted:
        if time.monotonic() > self._due:
            self._due = time.monotonic() + POLL_SECONDS
            if self._parent.has_left():
                raise EOFError
        return super().act(features, masks, noise)


class _Task:
    """In a worker."""

    def __init__(self, model: _Model, frames: int, envs: Envs, parent: Parent) -> None:
        log.disabled = True  # The parent says when kernels are compiled.
        self._envs = FrameStack(envs, frames) if frames > 1 else envs
        self._encoder, self._actor = model.encoder, _WatchfulActor(model, parent)
        network = Network(model.program.architecture)
        agent = Agent(encoder=model.encoder, network=network, distribution=model.distribution)
        self._runner = fused_runner(self._envs, agent, self._actor)

    def __call__(self, request: tuple[Snapshot, Start]) -> Played | RolloutError:
        snapshot, start = request
        self._actor.parameters[:] = snapshot.parameters
        for part, moments in zip(self._encoder.parts, snapshot.moments, strict=True):
            if moments is not None:
                part.use(moments)
        if isinstance(self._envs, FrameStack):
            self._envs.stacks = start.observations
        try:
            return self._runner.run(start._replace(noise=np.ascontiguousarray(start.noise)))
        except RolloutError as error:
            return error
