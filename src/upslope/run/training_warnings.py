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
"""An update that moves the policy by this KL divergence is a jump."""
COLLAPSED_SHARE = 0.01
"""A discrete policy has collapsed once its entropy is down to this share of its first value. A
continuous policy has collapsed once its standard deviation is."""
EARLY_UPDATES = 64
"""Within this many updates, a collapse is reported however well the policy scores."""
PINNED_SHARE = 0.95
"""The actions are pinned if more than this share of them sit at their bounds."""
LASTING_UPDATES = 3
"""The entropy or the actions have to look wrong for this many updates in a row."""
FLAT_STEPS = 30_000
"""A reward that has never varied is reported after this many steps."""
UNENDED_STEPS = 5_000
"""If no episode has ever ended, that is reported once one has taken this many steps."""
FEW_STEPS = 100
"""A run with fewer steps for each env is a trial, and shows nothing of its rewards or episodes."""


class TrainingWarnings:
    """A callback that warns about each kind of trouble the first time that it shows.

    Each check returns the end of a sentence that starts "At step 100, ", or None if all is well.
    What the checks remember is in the state, so a resumed run does not repeat itself.
    """

    def __init__(self, setup: Setup) -> None:
        self._setup = setup
        self._state = setup.state
        self._notes = setup.state.notes
        self._checks: dict[str, Callable[[Update], str | None]] = {
            "env": self._check_env_source,
            "kl": self._check_kl_jump,
            "entropy": self._check_entropy_collapse,
            "bounds": self._check_pinned_actions,
            "reward": self._check_flat_reward,
            "episode": self._check_endless_episode,
            "info": self._check_info_size,
        }

    def __call__(self, update: Update) -> None:
        for kind, check in self._checks.items():
            if kind in self._state.warnings:
                continue
            finding = check(update)
            if finding:
                text = f"At step {self._state.step:,}, {finding}"
                self._state.warnings[kind] = text
                warnings.warn(text, TrainingWarning, stacklevel=1)

    def _check_env_source(self, update: Update) -> str | None:
        """Pass on any warning that arose when the env was looked up."""
        return self._setup.source.warning

    def _check_kl_jump(self, update: Update) -> str | None:
        """Report an update that has moved the policy very far."""
        if update.peak_kl < KL_JUMP:
            return None
        return (
            f"the KL divergence jumped to {update.peak_kl:.3g} in one update, where 0.02 is usual. "
            "Such a step can undo what was learned. Lower lr; with PPO, also keep clip and "
            "target_kl on."
        )

    def _check_entropy_collapse(self, update: Update) -> str | None:
        """Report a policy that has stopped exploring before it has clearly learned."""
        if update.metrics is None:
            return None
        entropy = update.metrics["entropy"]
        first_entropy = self._notes.setdefault("first_entropy", entropy)
        has_learned = self._note_progress(update.metrics["return"])
        has_collapsed = not has_learned and entropy < self._collapsed_entropy(first_entropy)
        if not self._has_lasted("collapsed", has_collapsed):
            return None
        return (
            f"the policy's entropy has collapsed, from {first_entropy:.3g} to {entropy:.3g}, so it "
            "has stopped exploring. Unless the task is solved, raise entropy or lower lr."
        )

    def _check_pinned_actions(self, update: Update) -> str | None:
        """Report a Gaussian policy whose actions are nearly all clipped to their bounds."""
        _, continuous = parts_of(self._state.agent.distribution)
        if not isinstance(continuous, Gaussian):
            return None
        # In an action that has both kinds of part, the continuous numbers follow the discrete ones.
        actions = update.statistics.actions[..., -continuous.size :]
        share = continuous.at_bounds(actions.reshape(-1, continuous.size)).mean()
        if not self._has_lasted("pinned", share > PINNED_SHARE):
            return None
        return (
            f"{share:.0%} of the actions sit at their bounds, where the policy can hardly tell one "
            "from another. Unless the task calls for that, lower lr or widen the action space. For "
            "an angle, use distribution = 'circular'."
        )

    def _check_flat_reward(self, update: Update) -> str | None:
        """Report a reward that is always the same, in episodes that all have the same return.

        A constant reward still tells something where episodes differ in length.
        """
        if self._notes.get("varied"):
            return None
        rewards = update.statistics.rewards[update.statistics.valid]
        if rewards.size == 0:
            return None
        first_reward = self._notes.setdefault("first_reward", float(rewards[0]))
        distinct_returns = {episode.total for episode in self._state.recent}
        has_varied = bool(np.any(rewards != first_reward)) or len(distinct_returns) > 1
        self._notes["varied"] = has_varied
        has_waited = self._state.step >= FLAT_STEPS or self._is_end_of_real_run()
        if has_varied or not has_waited:
            return None
        return (
            f"the reward has never varied: every step has paid {first_reward:g}, so there is "
            "nothing to learn from. Check the reward. If it is sparse, pay for progress too, or "
            "start some episodes nearer the goal. PPO and GePPO can also search for it: see the "
            "setting exploration."
        )

    def _check_endless_episode(self, update: Update) -> str | None:
        """Report an env with no time limit in which no episode ends, or one goes on very long."""
        envs = self._setup.envs
        if envs.has_time_limit:
            return None
        longest = update.statistics.longest_open_episode
        has_waited = longest >= UNENDED_STEPS or self._is_end_of_real_run()
        none_ever_ends = has_waited and self._state.episodes == 0
        is_very_long = longest >= STEP_LIMIT
        if not none_ever_ends and not is_very_long:
            return None
        return (
            f"an episode of {envs.label} has not ended after {longest:,} steps, and "
            "has no return until it does. If it may never end, give the env a time limit: "
            "gymnasium.wrappers.TimeLimit, or max_steps in upslope.adapt."
        )

    def _check_info_size(self, update: Update) -> str | None:
        """Report an `info` with more numbers than a run tracks."""
        return TOO_MANY_KEYS if self._state.info_keys.overflowed else None

    def _collapsed_entropy(self, first_entropy: float) -> float:
        """Return the entropy below which the policy counts as collapsed.

        A discrete entropy cannot fall below zero, so the limit is a share of its first value. A
        continuous entropy has no such floor: it falls by |log(share)| for each axis whose standard
        deviation shrinks to that share. If the action also has discrete choices, the limit is lower
        by their greatest possible entropy, which is log(number of options) for each.
        """
        discrete, continuous = parts_of(self._state.agent.distribution)
        if continuous is None:
            return COLLAPSED_SHARE * first_entropy
        axes = math.prod(continuous.space.shape)
        entropy = first_entropy + axes * math.log(COLLAPSED_SHARE)
        if discrete is not None:
            entropy -= np.log(discrete.choices.counts).sum()
        return float(entropy)

    def _note_progress(self, recent_return: float | None) -> bool:
        """Note an update's return, and say whether the policy has clearly learned something.

        It has if it has trained for more than `EARLY_UPDATES` updates, and its return is above the
        midpoint between its lowest and its highest so far.
        """
        notes = self._notes
        notes["updates"] = notes.get("updates", 0) + 1
        if recent_return is None:
            return False
        notes["lowest"] = min(recent_return, notes.get("lowest", recent_return))
        notes["highest"] = max(recent_return, notes.get("highest", recent_return))
        midpoint = (notes["lowest"] + notes["highest"]) / 2
        return bool(notes["updates"] > EARLY_UPDATES and recent_return > midpoint)

    def _is_end_of_real_run(self) -> bool:
        """Say whether the run has taken all its steps, and those were more than a trial's."""
        total_steps = self._setup.config.steps
        is_trial = total_steps < FEW_STEPS * self._setup.envs.count
        return self._state.step >= total_steps and not is_trial

    def _has_lasted(self, symptom: str, is_present: bool) -> bool:
        """Count the updates in a row that show a symptom, and say whether they are enough.

        The count is kept in the run's notes, under the symptom's name.
        """
        streak = 0
        if is_present:
            streak = self._notes.get(symptom, 0) + 1
        self._notes[symptom] = streak
        return streak >= LASTING_UPDATES
