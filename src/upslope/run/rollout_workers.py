"""Env workers that play whole rollouts themselves.

Each gets the weights and the noise for its share of the envs, and sends back their rollout. So
there is one exchange for each update, and not one for each step.
"""

import time
from functools import partial
from typing import NamedTuple

import numpy as np

from upslope.algorithm.collector import Played, RolloutError, Start
from upslope.algorithm.open_episodes import Infos
from upslope.algorithm.rollout import PER_STEP_FIELDS, Rollout
from upslope.arrays import aligned_zeros
from upslope.backends.numba.actor import FusedActor
from upslope.backends.numba.program import NetworkProgram
from upslope.backends.numba.rollout import fused_runner
from upslope.envs.frame_stack import FrameStack
from upslope.envs.interface import Envs
from upslope.envs.subproc import SubprocEnvs
from upslope.errors import RunError, log
from upslope.parallel.processes import POLL_SECONDS, Parent
from upslope.policy.distributions import Distribution
from upslope.policy.model import Agent, AgentSnapshot, Network
from upslope.policy.observation_encoder import Encoder


class _Model(NamedTuple):
    """What acting needs of an agent. A trunk is left out, since it would load torch."""

    program: NetworkProgram
    encoder: Encoder
    distribution: Distribution
    parameter_count: int


class _Request(NamedTuple):
    """What a worker is sent for each rollout: the agent as it is now, and where its envs start."""

    snapshot: AgentSnapshot
    start: Start


class WorkerRunner:
    """Has each env worker play its share of a rollout, and joins the shares."""

    def __init__(self, envs: Envs, agent: Agent, actor: FusedActor) -> None:
        self.envs = envs
        self._agent = agent
        frames = 1
        if isinstance(envs, FrameStack):  # Each worker stacks its own frames.
            frames = envs.frames
            envs = envs.envs
        assert isinstance(envs, SubprocEnvs)
        self._workers = envs
        model = _Model(actor.program, agent.encoder, agent.distribution, len(actor.parameters))
        self._workers.assign(partial(_RolloutTask, model, frames))

    def run(self, start: Start) -> Played:
        """Play one rollout. Raises `RolloutError` if an env fails or the policy gives NaN."""
        shares = self._play_shares(start)
        observations = np.concatenate([share.observations for share in shares], axis=1)
        if isinstance(self.envs, FrameStack):
            # The workers have stacked the frames, but a checkpoint reads them from this object.
            self.envs.stacks = observations[-1].copy()
        infos: Infos = {}
        for share, env_slice in zip(shares, self._workers.rows, strict=True):
            for (step, env_index), info in share.infos.items():
                infos[step, env_slice.start + env_index] = info
        rollout = _side_by_side([share.rollout for share in shares])
        return Played(rollout, observations, memory=None, infos=infos)

    def _play_shares(self, start: Start) -> list[Played]:
        """Return what each worker has played. Raises `RolloutError` if one of them fails."""
        snapshot = self._agent.snapshot()
        requests = []
        for env_slice in self._workers.rows:
            share_start = Start(
                observations=start.observations[env_slice],
                memory=None,
                noise=start.noise[:, env_slice],
            )
            requests.append(_Request(snapshot, share_start))
        try:
            answers = self._workers.perform(requests)
        except RunError as error:
            raise RolloutError(0, str(error)) from None
        for rank, answer in enumerate(answers):
            if isinstance(answer, RolloutError):
                raise self._for_all_envs(answer, rank)
        return answers

    def _for_all_envs(self, error: RolloutError, rank: int) -> RolloutError:
        """Return a worker's error, with its steps counted as if all envs had come as far."""
        env_slice = self._workers.rows[rank]
        steps = error.steps * self.envs.count // (env_slice.stop - env_slice.start)
        if error.env_error is None:
            return RolloutError(steps, None)
        return RolloutError(steps, f"In worker {rank}: {error.env_error}")


def _side_by_side(rollouts: list[Rollout]) -> Rollout:
    """Join rollouts of the same length into one that has all their envs."""
    arrays = {}
    for name in PER_STEP_FIELDS:
        arrays[name] = np.concatenate([getattr(rollout, name) for rollout in rollouts], axis=1)
    next_features = []
    final_features = []
    truncation_times = []
    for rollout in rollouts:
        next_features.append(rollout.next_features)
        final_features.append(rollout.final_features)
        truncation_times.append(rollout.truncated.nonzero()[0])
    # `final_features` has one row for each truncated episode, ordered by time and then by env. The
    # rollouts are in the order of their envs, so a stable sort by time gives that order again.
    by_time_then_env = np.concatenate(truncation_times).argsort(kind="stable")
    return Rollout(
        **arrays,
        final_features=np.concatenate(final_features)[by_time_then_env],
        next_features=np.concatenate(next_features),
    )


class _RolloutTask:
    """Lives in a worker, and plays a rollout on the worker's envs for each request."""

    def __init__(self, model: _Model, frames: int, envs: Envs, parent: Parent) -> None:
        log.disabled = True  # The parent says when kernels are compiled.
        self._envs = FrameStack(envs, frames) if frames > 1 else envs
        self._encoder = model.encoder
        self._parent = parent
        self._next_poll_at = 0.0
        parameters = aligned_zeros(model.parameter_count)
        self._actor = FusedActor(model.program, model.distribution, parameters)
        network = Network(model.program.architecture)
        agent = Agent(encoder=model.encoder, network=network, distribution=model.distribution)
        self._runner = fused_runner(self._envs, agent, self._actor, self._check_parent)

    def __call__(self, request: _Request) -> Played | RolloutError:
        """Take on the parent's weights and statistics, and play. A failure is returned."""
        self._actor.parameters[:] = request.snapshot.parameters
        for part, moments in zip(self._encoder.parts, request.snapshot.moments, strict=True):
            if moments is not None:
                part.use(moments)
        if isinstance(self._envs, FrameStack):
            self._envs.stacks = request.start.observations
        noise = np.ascontiguousarray(request.start.noise)
        try:
            return self._runner.run(request.start._replace(noise=noise))
        except RolloutError as error:
            return error

    def _check_parent(self) -> None:
        """Raise `EOFError` once the parent has left, in time for the envs to be closed."""
        if time.monotonic() > self._next_poll_at:
            self._next_poll_at = time.monotonic() + POLL_SECONDS
            if self._parent.has_left():
                raise EOFError
