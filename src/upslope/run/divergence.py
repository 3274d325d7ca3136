"""Stops a run whose numbers are no longer finite, and measures the KL for the warnings."""

import math
from typing import Any

import numpy as np

from upslope.algorithm.learner import Diagnostics, Learner
from upslope.algorithm.rollout import Batch
from upslope.algorithm.state import State
from upslope.config.algorithms import PPO
from upslope.errors import RunError, diverged
from upslope.policy.model import Snapshot
from upslope.text import counted

_LARGEST_WEIGHT = 1e18
"""Beyond it, the product of two weights overflows float32."""

_PROBED_SAMPLES = 128
_PROBE_EVERY = 32
"""With one gradient step in each update, the KL is measured after the first 32, then every 32nd."""


class LearnerWrapper:
    """Passes on to the learner whatever it does not define itself."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.learner, name)


class DivergenceGuard(LearnerWrapper):
    def __init__(self, learner: Learner, state: State, settings: PPO, label: str) -> None:
        super().__init__(learner)
        self._state, self._label = state, label
        self._single_step = settings.epochs * settings.minibatches == 1
        self._batch: Batch | None = None
        self._peak_kl = 0.0

    def take_peak_kl(self) -> float:
        """The largest KL since the last call."""
        peak, self._peak_kl = self._peak_kl, 0.0
        return peak

    def compute_gradients(self, batch: Batch) -> Diagnostics:
        self._diagnostics = self.learner.compute_gradients(batch)
        self._peak_kl = max(self._peak_kl, self._diagnostics.approx_kl)
        self._batch = batch if self._single_step else None
        return self._diagnostics

    def apply_gradients(self, lr: float) -> float:
        norm = self.learner.apply_gradients(lr)
        if not math.isfinite(norm + sum(self._diagnostics)):
            raise self._diverged()
        return norm

    def finish_update(self) -> None:
        """After a single step, no later minibatch shows how far the policy moved. So measure it."""
        self.learner.finish_update()
        batch, self._batch, steps = self._batch, None, int(self._state.adam.steps[0])
        if batch is not None and batch.size and (steps < _PROBE_EVERY or steps % _PROBE_EVERY == 0):
            some = batch.take(np.arange(0, batch.size, math.ceil(batch.size / _PROBED_SAMPLES)))
            with np.errstate(all="ignore"):
                log_ratios = self.learner.log_probs(some).astype(np.float64) - some.old_log_probs
                self._peak_kl = float(np.mean(np.expm1(log_ratios) - log_ratios))
            if math.isnan(self._peak_kl):
                raise self._diverged()

    def _diverged(self) -> RunError:
        has_own_network = self._state.agent.make_network is not None
        return diverged(
            "the loss or its gradient is", self._label, self._state.step, has_own_network
        )


def finite_snapshot(state: State, label: str) -> Snapshot:
    """A copy of the agent, if its weights and the statistics are fit to save."""
    snapshot = state.agent.snapshot()
    if not abs(snapshot.parameters).max() < _LARGEST_WEIGHT:
        raise diverged("the weights are", label, state.step)
    if not all(math.isfinite(running.memory.sum()) for running in state.running):
        raise RunError(
            f"After {counted(state.step, 'step')}, {label} has given a reward or an "
            "observation so large that its square is not finite. Scale it down in the env."
        )
    return snapshot
