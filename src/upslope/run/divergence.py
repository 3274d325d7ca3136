"""Stops a run whose numbers are no longer finite, and measures the KL for the warnings."""

import math
from typing import Any

import numpy as np

from upslope.algorithm.learner import Diagnostics, Learner
from upslope.algorithm.rollout import Batch
from upslope.algorithm.state import State
from upslope.config.algorithms import GePPO
from upslope.errors import RunError, diverged
from upslope.policy.model import AgentSnapshot
from upslope.portable.wording import counted

_LARGEST_WEIGHT = 1e18
"""Beyond it, the product of two weights overflows float32."""

_PROBED_SAMPLES = 128
"""The KL is measured on at most this many samples of a batch."""
_PROBE_EVERY = 32
"""Where an update is a single gradient step, the KL is measured after each of the first 32 updates,
and from then on after every 32nd."""


class LearnerWrapper:
    """Passes on to the learner whatever it does not define itself."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner

    def __getattr__(self, name: str) -> Any:
        return getattr(self.learner, name)


class DivergenceGuard(LearnerWrapper):
    """Watches a learner's steps, and raises `RunError` once its loss is no longer finite.

    It also keeps the largest KL divergence between the acting policy and the updated one.
    """

    def __init__(self, learner: Learner, state: State, settings: GePPO, env_label: str) -> None:
        super().__init__(learner)
        self._state = state
        self._env_label = env_label
        self._has_one_step_updates = settings.epochs * settings.minibatches == 1
        self._batch_to_probe: Batch | None = None
        self._peak_kl = 0.0

    def take_peak_kl(self) -> float:
        """Return the largest KL since the last call."""
        peak_kl = self._peak_kl
        self._peak_kl = 0.0
        return peak_kl

    def compute_gradients(self, batch: Batch) -> Diagnostics:
        """Have the learner compute the gradients, and note the KL that it reports."""
        self._diagnostics = self.learner.compute_gradients(batch)
        self._peak_kl = max(self._peak_kl, self._diagnostics.approx_kl)
        if self._has_one_step_updates:
            self._batch_to_probe = batch
        return self._diagnostics

    def apply_gradients(self, lr: float) -> float:
        """Have the learner take its step. Raises if the loss or the gradient was not finite."""
        norm = self.learner.apply_gradients(lr)
        # The sum is finite only if every number in it is.
        if not math.isfinite(norm + sum(self._diagnostics)):
            raise self._divergence_error()
        return norm

    def finish_update(self) -> None:
        """Finish the update, and now and then measure how far a single step has moved the policy.

        The learner reports each minibatch's KL from before its gradient step. With several steps in
        an update, the later minibatches thus show how far the policy has moved. With only one step,
        as in A2C, no minibatch shows it, so it is measured here.
        """
        self.learner.finish_update()
        batch = self._batch_to_probe
        self._batch_to_probe = None
        if batch is None or batch.size == 0:
            return
        adam_steps = int(self._state.adam.steps[0])
        if adam_steps < _PROBE_EVERY or adam_steps % _PROBE_EVERY == 0:
            self._peak_kl = self._measure_kl(batch)
            if math.isnan(self._peak_kl):
                raise self._divergence_error()

    def _measure_kl(self, batch: Batch) -> float:
        """Estimate the KL from the acting policy to the current one, on evenly spaced samples.

        With r for an action's new probability over its old one, KL ≈ mean(r − 1 − log r).
        """
        stride = math.ceil(batch.size / _PROBED_SAMPLES)
        samples = batch.take(np.arange(0, batch.size, stride))
        with np.errstate(all="ignore"):
            log_ratios = self.learner.log_probs(samples).astype(np.float64) - samples.old_log_probs
            return float(np.mean(np.expm1(log_ratios) - log_ratios))

    def _divergence_error(self) -> RunError:
        has_own_network = self._state.agent.make_network is not None
        return diverged(
            "the loss or its gradient is", self._env_label, self._state.step, has_own_network
        )


def finite_snapshot(state: State, env_label: str) -> AgentSnapshot:
    """Copy the agent. Raises `RunError` if its weights or the statistics are unfit to save."""
    snapshot = state.agent.snapshot()
    largest_weight = abs(snapshot.parameters).max()
    if not largest_weight < _LARGEST_WEIGHT:  # Unlike `>=`, this also catches NaN.
        raise diverged("the weights are", env_label, state.step)
    for running in state.running:
        # `memory` is the array that holds the count, the means and the variances.
        if not math.isfinite(running.memory.sum()):
            raise RunError(
                f"After {counted(state.step, 'step')}, {env_label} has given a reward or an "
                "observation so large that its square is not finite. Scale it down in the env."
            )
    return snapshot
