"""Signs that a run will not learn. Each is reported once, with advice."""

import math
import warnings
from collections.abc import Callable

import numpy as np

from upslope.algorithm.loop import Update
from upslope.envs.info import TOO_MANY_KEYS
from upslope.errors import TrainingWarning
from upslope.evaluation.episodes import STEP_LIMIT
from upslope.policy.distributions import Gaussian, parts_of
from upslope.run.setup import Setup

KL_JUMP = 1.0
COLLAPSED_SHARE = 0.01
"""Of the first entropy, or for a Box, of the first deviation."""
EARLY_UPDATES = 64
PINNED_SHARE = 0.95
LASTING_UPDATES = 3
"""The entropy or the actions have to look wrong for this many updates in a row."""
FLAT_STEPS = 30_000
UNENDED_STEPS = 5_000
FEW_STEPS = 100
"""For each env. A shorter run is only a trial, and shows nothing about its rewards or episodes."""


class TrainingWarnings:
    """A callback. What it remembers is in the state, so a resumed run does not repeat itself."""

    def __init__(self, setup: Setup) -> None:
        self._config, self._state, self._envs = setup.config, setup.state, setup.envs
        self._notes = setup.state.notes
        self._checks: dict[str, Callable[[Update], str | None]] = {
            "env": lambda _: setup.source.warning,
            "kl": self._kl,
            "entropy": self._entropy,
            "bounds": self._bounds,
            "reward": self._reward,
            "episode": self._episode,
            "info": lambda _: TOO_MANY_KEYS if setup.state.info_keys.overflowed else None,
        }

    def __call__(self, update: Update) -> None:
        for name, check in self._checks.items():
            if name not in self._state.warnings and (finding := check(update)):
                self._state.warnings[name] = text = f"At step {self._state.step:,}, {finding}"
                warnings.warn(text, TrainingWarning, stacklevel=1)

    def _kl(self, update: Update) -> str | None:
        if update.peak_kl < KL_JUMP:
            return None
        return (
            f"the KL divergence jumped to {update.peak_kl:.3g} in one update, where 0.02 is usual. "
            "Such a step can undo what was learned. Lower lr; with PPO, also keep clip and "
            "target_kl on."
        )

    def _entropy(self, update: Update) -> str | None:
        if update.metrics is None:
            return None
        entropy = update.metrics["entropy"]
        discrete, continuous = parts_of(self._state.agent.distribution)
        first = self._notes.setdefault("first_entropy", entropy)
        floor = COLLAPSED_SHARE * first
        if continuous is not None:
            floor = first + math.prod(continuous.space.shape) * math.log(COLLAPSED_SHARE)
            floor -= np.log(discrete.choices.counts).sum() if discrete else 0
        if not self._lasts(
            "collapsed", self._too_early_to_be_sure(update.metrics["return"]) and entropy < floor
        ):
            return None
        return (
            f"the policy's entropy has collapsed, from {first:.3g} to {entropy:.3g}, so it has "
            "stopped exploring. Unless the task is solved, raise entropy or lower lr."
        )

    def _bounds(self, update: Update) -> str | None:
        _, continuous = parts_of(self._state.agent.distribution)
        if not isinstance(continuous, Gaussian):
            return None
        numbers = update.statistics.actions[..., -continuous.size :]  # Any choices come first.
        share = continuous.at_bounds(numbers.reshape(-1, continuous.size)).mean()
        if not self._lasts("pinned", share > PINNED_SHARE):
            return None
        return (
            f"{share:.0%} of the actions sit at their bounds, where the policy can hardly tell one "
            "from another. Unless the task calls for that, lower lr or widen the action space. For "
            "an angle, use distribution = 'circular'."
        )

    def _reward(self, update: Update) -> str | None:
        """A constant reward still tells something where episodes differ in length."""
        statistics = update.statistics
        if self._notes.get("varied") or not (rewards := statistics.rewards[statistics.valid]).size:
            return None
        first = self._notes.setdefault("first_reward", float(rewards[0]))
        returns = {episode.total for episode in self._state.recent}
        self._notes["varied"] = bool(np.any(rewards != first)) or len(returns) > 1
        if self._notes["varied"] or not (self._state.step >= FLAT_STEPS or self._ends_a_real_run()):
            return None
        return (
            f"the reward has never varied: every step has paid {first:g}, so there is nothing to "
            "learn from. Check the reward. If it is sparse, pay for progress too, or start some "
            "episodes nearer the goal."
        )

    def _episode(self, update: Update) -> str | None:
        longest = update.statistics.longest_open_episode
        overdue = longest >= UNENDED_STEPS or self._ends_a_real_run()
        never = overdue and self._state.episodes == 0
        if self._envs.has_time_limit or not (never or longest >= STEP_LIMIT):
            return None
        return (
            f"an episode of {self._envs.label} has not ended after {longest:,} steps, and "
            "has no return until it does. If it may never end, give the env a time limit: "
            "gymnasium.wrappers.TimeLimit, or max_steps in upslope.adapt."
        )

    def _too_early_to_be_sure(self, score: float | None) -> bool:
        """Low entropy is no fault once a policy has trained a while, and scores near its best."""
        notes = self._notes
        notes["updates"] = notes.get("updates", 0) + 1
        if score is None:
            return True
        notes["lowest"] = lowest = min(score, notes.get("lowest", score))
        notes["highest"] = highest = max(score, notes.get("highest", score))
        return bool(notes["updates"] <= EARLY_UPDATES or score <= (lowest + highest) / 2)

    def _ends_a_real_run(self) -> bool:
        return self._state.step >= self._config.steps >= FEW_STEPS * self._envs.count

    def _lasts(self, name: str, present: bool) -> bool:
        self._notes[name] = self._notes.get(name, 0) + 1 if present else 0
        return bool(self._notes[name] >= LASTING_UPDATES)
