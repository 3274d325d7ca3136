"""Listeners that keep the best policy so far, since a policy can collapse late."""

from upslope.config.run import EvalConfig
from upslope.storage.logs import fair_sample
from upslope.training.evaluation import play
from upslope.training.loop import Update
from upslope.training.setup import Materials, Setup
from upslope.training.state import Best, State

_EVALUATION_SEED = 2**30
"""Above every seed that a training env gets."""


class ByRecentReturn:
    def __init__(self, setup: Setup) -> None:
        self._state = setup.state
        self._enough = fair_sample(setup.envs.count)
        self._count = setup.state.episodes.count
        self._acting = setup.state.step, setup.state.weights

    def __call__(self, update: Update) -> None:
        """The score goes to the weights that earned it: the update may just have ruined them."""
        state, count = self._state, self._state.episodes.count
        if update.row is not None and count > self._count and count >= self._enough:
            _offer(state, Best(update.row["return"], *self._acting))
        self._count, self._acting = count, (state.step, state.weights)


class ByEvaluation:
    """It also adds `eval_return` to each row."""

    def __init__(self, setup: Setup, materials: Materials) -> None:
        self._config, self._state, self._materials = setup.config, setup.state, materials
        self._trial = EvalConfig(episodes=setup.config.eval_episodes, seed=_EVALUATION_SEED)

    def __call__(self, update: Update) -> None:
        config, state, materials = self._config, self._state, self._materials
        if update.row is None:
            return
        update.row["eval_return"] = None
        last = state.notes.get("evaluated_at", 0)
        if (
            state.step // config.eval_every > last // config.eval_every
            or state.step >= config.steps > last
        ):
            score = play(state.agent, materials.env, materials.env_options, self._trial, True).mean
            update.row["eval_return"], state.notes["evaluated_at"] = score, state.step
            _offer(state, Best(score, state.step, state.weights))


def _offer(state: State, candidate: Best) -> None:
    """Of two that score the same, the later has learned more."""
    if state.best is None or candidate.score >= state.best.score:
        state.best = candidate
