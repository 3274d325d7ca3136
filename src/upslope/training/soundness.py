"""No number that is not finite reaches an env, or a saved policy."""

import math

from upslope.errors import RunError
from upslope.policy.agent import Weights
from upslope.text import counted
from upslope.training.state import State

_LARGEST_WEIGHT = 1e18
"""Beyond it, the product of two overflows float32."""


def diverged(what: str, label: str, step: int) -> RunError:
    return RunError(
        f"After {counted(step, 'step')} of {label}, {what} no longer finite. Lower lr, or leave "
        "normalize_observations and normalize_rewards on."
    )


def sound_weights(state: State, label: str) -> Weights:
    """A copy of the agent's, if they and the statistics are fit to keep."""
    weights = state.agent.weights()
    if not abs(weights.flat).max() < _LARGEST_WEIGHT:
        raise diverged("the weights are", label, state.step)
    for tally in state.tallies:
        if not math.isfinite(tally.memory.sum()):
            raise RunError(
                f"After {counted(state.step, 'step')}, {label} has given a reward or an "
                "observation so large that its square is not finite. Scale it down in the env."
            )
    return weights
