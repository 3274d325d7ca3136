"""The training loop: collect, estimate, update, tell the listeners."""

import time
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from upslope.arrays import Array
from upslope.config.run import RunConfig
from upslope.envs.interface import Envs
from upslope.learners.protocol import Learner
from upslope.ranks import ALONE, Ranks
from upslope.storage.logs import Row
from upslope.training.collect import collect
from upslope.training.estimate import estimate
from upslope.training.pooling import pooling
from upslope.training.recipe import recipe_for
from upslope.training.rollout import split_finished
from upslope.training.soundness import diverged, sound_weights
from upslope.training.state import State
from upslope.training.update import kl_afterwards, update

_PROBE_EVERY = 32
"""Updates of a single step have their KL measured this often, and each of the first so many."""


class Update(NamedTuple):
    """One turn of the loop. Arrays are the new rollout's, `[time, env, ...]`."""

    samples: Array
    rewards: Array
    valid: Array
    longest: int
    """The steps in the longest episode that is still going."""
    row: Row | None = None
    """None if every step has to wait for its episode to end, so that nothing was learned."""
    peak_kl: float = 0.0


Listener = Callable[[Update], object]
"""It returns False to stop the run."""


def updates(
    config: RunConfig, state: State, envs: Envs, learner: Learner, ranks: Ranks = ALONE
) -> Iterator[Update]:
    """Train until `config.steps`. Every A3C worker runs this, and every rank."""
    settings, recipe = config.algorithm, recipe_for(config.algorithm)
    while state.step < config.steps:
        lr = settings.lr + (settings.lr_final - settings.lr) * state.step / config.steps

        with pooling(state, ranks):
            rollout = collect(state, envs, learner, settings.horizon)
            state.episodes.record(rollout, settings.gamma)
        turn = Update(rollout.samples, rollout.rewards, rollout.valid, state.episodes.longest())
        if settings.end_at_reward:
            rollout = rollout.ending_at_rewards()
        if state.pending is not None:
            rollout, state.pending = state.pending.followed_by(rollout), None
        if recipe.max_pending and state.step < config.steps:
            rollout, state.pending = split_finished(rollout, recipe.max_pending)
        largest = max(ranks.gather(int(np.count_nonzero(rollout.valid))))
        if largest == 0:
            state.agent.encoder.refresh()
            yield turn
            continue

        batch, explained_variance = estimate(
            rollout,
            learner,
            ranks,
            gamma=settings.gamma,
            gae_lambda=recipe.gae_lambda,
            reward_scale=state.episodes.reward_scale() if settings.normalize_rewards else 1.0,
            standardize=settings.normalize_advantages,
        )
        del rollout  # With images, it and the batch are most of the run's memory.
        try:
            diagnostics, peak_kl = update(
                batch,
                learner,
                state.rng,
                lr=lr,
                epochs=recipe.epochs,
                minibatches=min(settings.minibatches, largest),
                target_kl=recipe.target_kl,
            )
            if recipe.epochs * settings.minibatches == 1 and batch.size and _probe_is_due(state):
                state.agent.network.flat.copy_(state.adam.parameters)  # In A3C, they are two.
                peak_kl = kl_afterwards(batch, state.agent)
        except FloatingPointError:
            raise diverged("the loss or its gradient is", envs.label, state.step) from None
        del batch
        ranks.copy_first(state.adam.parameters)  # Another kind of CPU may round a step differently.
        state.agent.encoder.refresh()  # Only now: the update must see what the actor saw.

        row = {"lr": lr, **diagnostics, "explained_variance": explained_variance}
        if not recipe.critic:
            row |= {"value_loss": None, "explained_variance": None}
        yield turn._replace(row=row, peak_kl=peak_kl)


def announce(
    state: State, label: str, stream: Iterator[Update], listeners: Sequence[Listener], ranks: Ranks
) -> None:
    """Complete each update's row and give it to the listeners, until one on any rank says stop."""
    started = time.perf_counter() - state.seconds
    for turn in stream:
        state.weights = sound_weights(state, label)
        state.seconds = time.perf_counter() - started
        if turn.row is not None:
            totals = {"step": state.step, "seconds": state.seconds, **state.episodes.metrics()}
            turn = turn._replace(row=totals | turn.row)
        answers = [listener(turn) for listener in listeners]
        if any(ranks.gather(any(answer is False or answer is np.False_ for answer in answers))):
            return


def _probe_is_due(state: State) -> bool:
    steps = int(state.adam.steps[0])
    return steps < _PROBE_EVERY or steps % _PROBE_EVERY == 0
