"""Builds a run's learner and collector, and drives the loop with them."""

from collections.abc import Iterator
from contextlib import ExitStack
from typing import Any, cast

from upslope.algorithm import loop
from upslope.algorithm.collector import Collector, EnvCollector, LocalRunner, Runner
from upslope.algorithm.learner import Learner
from upslope.algorithm.whole_episodes import WholeEpisodeCollector
from upslope.config.algorithms import A3C, REINFORCE
from upslope.run.a3c import worker_updates
from upslope.run.callbacks import OnUpdate, callbacks_for, run_updates
from upslope.run.devices import explaining_failures
from upslope.run.divergence import DivergenceGuard
from upslope.run.goal import check_metric, has_finished
from upslope.run.resume import SavedRun
from upslope.run.setup import Setup
from upslope.storage.folder import RunFolder
from upslope.storage.logs import Row


def run_training(
    setup: Setup,
    folder: RunFolder | None = None,
    on_update: OnUpdate | None = None,
    saved: SavedRun | None = None,
) -> list[Row]:
    """Returns the rows of metrics. However it ends, the last finished update is saved."""
    config, state = setup.config, setup.state
    rows = list(saved.rows) if saved else []
    if state.step == 0 or (state.best is None and config.metric != "return"):
        check_metric(setup)
    with ExitStack() as stack:
        updates: Iterator[loop.Update]
        if has_finished(setup):
            updates = iter(())
        elif isinstance(config.algorithm, A3C):
            updates = stack.enter_context(worker_updates(setup, learner_for, local_updates))
        else:
            with explaining_failures(config.device, state):
                learner = learner_for(setup)
            updates = local_updates(setup, learner)
        callbacks = stack.enter_context(callbacks_for(setup, folder, saved, rows, on_update))
        with explaining_failures(config.device, state):
            # `updates` is a generator: each one is computed when this asks for it.
            run_updates(setup, updates, callbacks)
    with explaining_failures(config.device, state):
        _leave_the_gpu(setup)
    return rows


def _leave_the_gpu(setup: Setup) -> None:
    """Put the trunk back on the CPU, so that the trained policy is like one that was loaded."""
    network = setup.state.agent.network
    if network.trunk is not None and setup.config.device != "cpu":
        network.trunk.share(network.architecture.split(network.parameters).trunk)


def learner_for(setup: Setup) -> Learner:
    agent, adam = setup.state.agent, setup.state.adam
    settings = loop.as_ppo(setup.config.algorithm)
    if setup.config.backend == "fused":  # The default on the CPU.
        from upslope.backends.numba.learner import FusedLearner

        return FusedLearner(agent, adam, settings, setup.threads)
    from upslope.backends.torch.learner import AutogradLearner

    return AutogradLearner(agent, adam, settings, setup.config.device)


def runner_for(setup: Setup, learner: Learner) -> Runner:
    """torch's rounding depends on the batch, so its learner acts here, on all the envs at once."""
    if setup.config.backend != "fused":
        return LocalRunner(setup.envs, setup.state.agent, learner)
    from upslope.backends.numba.rollout import fused_runner
    from upslope.run.rollout_workers import WorkerRunner

    make = WorkerRunner if setup.config.algorithm.env_workers else fused_runner
    return make(setup.envs, setup.state.agent, cast(Any, learner))


def local_updates(setup: Setup, learner: Any) -> Iterator[loop.Update]:
    """The loop in this process. Under `torchrun` every rank runs it, and in A3C every worker."""
    algorithm, steps, ranks = setup.config.algorithm, setup.config.steps, setup.ranks
    collector: Collector = EnvCollector(runner_for(setup, learner), algorithm)
    if ranks.count > 1:
        from upslope.run.distributed import DistributedCollector, DistributedLearner

        collector = DistributedCollector(collector, ranks)
        learner = DistributedLearner(learner, ranks)
    if isinstance(algorithm, REINFORCE):
        collector = WholeEpisodeCollector(collector, algorithm.max_pending, steps, ranks.gather)
    settings = loop.as_ppo(algorithm)
    # This wrapper only watches. It raises if the loss is no longer finite.
    learner = DivergenceGuard(learner, setup.state, settings, setup.envs.label)
    for update in loop.train(settings, steps, setup.state, collector, learner):
        yield update._replace(peak_kl=learner.take_peak_kl())
