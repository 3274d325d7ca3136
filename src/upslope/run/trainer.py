"""Builds a run's learner and collector, and drives the loop with them."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, cast

from upslope.algorithm import loop
from upslope.algorithm.collector import Collector, EnvCollector, Runner
from upslope.algorithm.exploration import ExploringCollector
from upslope.algorithm.learner import Learner
from upslope.algorithm.local_runner import LocalRunner
from upslope.algorithm.whole_episodes import WholeEpisodeCollector
from upslope.checkpoint.saved_run import SavedRun
from upslope.config.algorithms import A3C, REINFORCE, Algorithm
from upslope.envs.calls import CallEnvs
from upslope.run.a3c import running_team
from upslope.run.callbacks import OnUpdate, callbacks_for, run_updates
from upslope.run.devices import explaining_failures
from upslope.run.divergence import DivergenceGuard
from upslope.run.goal import check_metric, has_finished
from upslope.run.held_out import check_eval_env
from upslope.run.setup import Setup, learner_for
from upslope.run.steering import is_steered
from upslope.storage.folder import RunFolder
from upslope.storage.logs import Row


def run_training(
    setup: Setup,
    folder: RunFolder | None = None,
    on_update: OnUpdate | None = None,
    saved: SavedRun | None = None,
) -> list[Row]:
    """Train until the run is done, and return its rows of metrics, with those of a `saved` run.

    However it ends, the last finished update is saved in `folder`, if there is one.
    """
    state = setup.state
    device = setup.config.device
    rows = [] if saved is None else list(saved.rows)
    # A resumed run may have been given a new metric, so check any metric that has no score yet.
    has_unscored_metric = state.best is None and setup.config.metric != "return"
    check_eval_env(setup)
    if state.step == 0 or has_unscored_metric:
        check_metric(setup)
    with (
        _open_updates(setup, is_steered(on_update)) as (updates, call_envs),
        callbacks_for(setup, folder, saved, rows, on_update, call_envs) as callbacks,
        explaining_failures(device, state),
    ):
        run_updates(setup, updates, callbacks)
    with explaining_failures(device, state):
        _leave_the_gpu(setup)
    return rows


@contextmanager
def _open_updates(setup: Setup, steered: bool) -> Iterator[tuple[Iterator[loop.Update], CallEnvs]]:
    """Yield an iterator over the run's updates, and the function that calls the envs behind them.

    Each update is computed when it is asked for.
    """
    if has_finished(setup):
        yield iter(()), setup.envs.call
    elif isinstance(setup.config.algorithm, A3C):
        with running_team(setup, learner_for, local_updates) as team:
            yield team.updates(in_rounds=steered), team.call
    else:
        with explaining_failures(setup.config.device, setup.state):
            learner = learner_for(setup)
        yield local_updates(setup, learner), setup.envs.call


def local_updates(setup: Setup, learner: Any) -> Iterator[loop.Update]:
    """Run the loop in this process. Under `torchrun` every rank does, and in A3C every worker.

    `learner` is a `Learner`, or a wrapper that passes for one.
    """
    state = setup.state
    runner = _runner_for(setup, learner)
    while state.step < setup.config.steps:
        changes = state.changed_settings
        algorithm = setup.config.algorithm.replace(**changes)
        for update in _updates_with(algorithm, setup, runner, learner):
            yield update
            if state.changed_settings is not changes:  # `on_update` has set something.
                break


def _updates_with(
    algorithm: Algorithm, setup: Setup, runner: Runner, learner: Any
) -> Iterator[loop.Update]:
    """Run the loop with these settings, from wherever the state stands."""
    steps = setup.config.steps
    ranks = setup.ranks
    settings = loop.as_ppo(algorithm)
    learner.use(settings)
    collector: Collector = EnvCollector(runner, algorithm)
    if settings.exploration:
        collector = ExploringCollector(collector, settings.exploration, settings.normalize_rewards)
    if ranks.count > 1:
        from upslope.run.distributed import DistributedCollector, DistributedLearner

        collector = DistributedCollector(collector, ranks)
        learner = DistributedLearner(learner, ranks)
    if isinstance(algorithm, REINFORCE):
        collector = WholeEpisodeCollector(collector, algorithm.max_pending, steps, ranks.gather)
    # This wrapper only watches. It raises if the loss is no longer finite.
    learner = DivergenceGuard(learner, setup.state, settings, setup.envs.label)
    for update in loop.train(settings, steps, setup.state, collector, learner):
        yield update._replace(peak_kl=learner.take_peak_kl())


def _runner_for(setup: Setup, learner: Learner) -> Runner:
    """Choose where the actions are computed: in this process, in env workers, or in a kernel."""
    agent = setup.state.agent
    if setup.config.backend != "fused":
        # torch's rounding depends on the size of the batch, so workers that each acted on a share
        # of the envs would change the results. Its learner acts here, on all the envs at once.
        return LocalRunner(setup.envs, agent, learner)
    from upslope.backends.numba.actor import FusedActor
    from upslope.backends.numba.rollout import fused_runner
    from upslope.run.rollout_workers import WorkerRunner

    actor = cast(FusedActor, learner)
    if setup.config.algorithm.env_workers:
        return WorkerRunner(setup.envs, agent, actor)
    return fused_runner(setup.envs, agent, actor)


def _leave_the_gpu(setup: Setup) -> None:
    """Put the trunk back on the CPU, so that the trained policy is like one that was loaded."""
    network = setup.state.agent.network
    if network.trunk is not None and setup.config.device != "cpu":
        trunk_weights_on_cpu = network.architecture.split(network.parameters).trunk
        network.trunk.share(trunk_weights_on_cpu)
