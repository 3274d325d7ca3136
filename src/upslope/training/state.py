"""All that a run changes as it goes, outside the envs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch

from upslope.arrays import Array
from upslope.learners.protocol import Adam
from upslope.policy.agent import Agent, Weights
from upslope.policy.normalization import Moments, RunningMeanStd
from upslope.training.episodes import Episodes
from upslope.training.rollout import Rollout


class Best(NamedTuple):
    score: float
    step: int
    weights: Weights


@dataclass(kw_only=True)
class State:
    agent: Agent
    """The weights and the observation statistics."""
    weights: Weights
    """A copy of those, from after the last update that was sound."""
    adam: Adam
    rng: np.random.Generator
    """Draws the actions and shuffles the batches."""
    observations: Array
    """What each env shows now, `[env, ...]`."""
    episodes: Episodes
    pending: Rollout | None = None
    """REINFORCE's steps that wait for their episode to end."""
    step: int = 0
    seconds: float = 0.0
    best: Best | None = None
    warnings: dict[str, str] = field(default_factory=dict)
    """Those given so far, by their kind."""
    notes: dict[str, Any] = field(default_factory=dict)
    """Numbers that listeners carry from one update to the next."""

    @property
    def tallies(self) -> list[RunningMeanStd]:
        """Of the reward, and then of the observations."""
        return [self.episodes.discounted, *self.agent.encoder.tallies]

    def save(self) -> dict[str, Any]:
        """All but the agent and the observations, as JSON and arrays that training leaves alone."""
        adam, best = self.adam, self.best
        return {
            "step": self.step,
            "seconds": self.seconds,
            "adam": {
                "first_moment": adam.first_moment.cpu().numpy().copy(),
                "second_moment": adam.second_moment.cpu().numpy().copy(),
                "steps": float(adam.steps[0]),
            },
            "rng": self.rng.bit_generator.state,
            "episodes": self.episodes.save(),
            "pending": self.pending and self.pending.save(),
            "best": best
            and {
                "score": best.score,
                "step": best.step,
                "weights": best.weights.flat,
                "moments": [moments and vars(moments) for moments in best.weights.moments],
            },
            "warnings": dict(self.warnings),
            "notes": dict(self.notes),
        }

    def restore(self, saved: dict[str, Any]) -> None:
        self.step, self.seconds = saved["step"], saved["seconds"]
        self.adam.first_moment.copy_(torch.tensor(saved["adam"]["first_moment"], device="cpu"))
        self.adam.second_moment.copy_(torch.tensor(saved["adam"]["second_moment"], device="cpu"))
        self.adam.steps[0] = saved["adam"]["steps"]
        self.rng.bit_generator.state = saved["rng"]
        self.episodes.restore(saved["episodes"])
        if pending := saved["pending"]:
            self.pending = Rollout.restored(pending, self.agent.encoder.dtype)
        if best := saved["best"]:
            moments = [fields and Moments(**fields) for fields in best["moments"]]
            self.best = Best(best["score"], best["step"], Weights(best["weights"].copy(), moments))
        self.warnings, self.notes = saved["warnings"], saved["notes"]
