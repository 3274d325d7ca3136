"""Plays a compiled env at random, and has each call checked against plain Python.

The first play starts from a reset, right after compiling. Short later plays start from states that
the env has reached in use, since a policy gets to lines that random play does not.
"""

import time
import warnings

import numpy as np

from upslope.arrays import Array
from upslope.envs.compiled.compiler import MachineCode
from upslope.envs.compiled.cross_check import CrossCheck, FunctionCall, Outcome
from upslope.envs.compiled.definition import Definition
from upslope.errors import InputError
from upslope.policy.action_layout import ActionLayout
from upslope.policy.distributions import distribution_for
from upslope.policy.masks import masked

# The limits of the first play.
STEPS = 1000
SECONDS = 0.5
EPISODE_STEPS = 200

# The limits of each later play.
LATER_STEPS = 16
LATER_SECONDS = 0.01
LATER_SHARE = 0.01
"""The share of the time that the later plays may take."""


class TrialPlay:
    """Random play that raises `InputError` if the machine code and plain Python differ.

    Where the machine code itself fails, the trial starts another episode, and leaves the failure
    for the run to report.
    """

    def __init__(self, code: MachineCode, definition: Definition) -> None:
        self._code = code
        self._state_size = definition.state_size
        self.cross_check = CrossCheck(code, definition)
        self._distribution = distribution_for(definition.action_space, "auto")
        self._action_layout = ActionLayout(definition.action_space)
        self._rng = np.random.default_rng(0)
        self._has_passed = False
        self._refusal: InputError | None = None
        self._next_play_at = 0.0

    def require_passed(self) -> None:
        """Make the first play, unless it has been made.

        An earlier refusal is raised again, since its caller may have suppressed it.
        """
        if self._refusal is not None:
            raise InputError(str(self._refusal)) from self._refusal.__cause__
        if not self._has_passed:
            seconds = self._play(None, STEPS, SECONDS)
            self._schedule_next_play(min(seconds, LATER_SECONDS))
            self._has_passed = True

    def play_on_if_due(self, state: Array) -> None:
        """Play a few steps from a copy of this state, if enough time has passed since the last."""
        if time.monotonic() >= self._next_play_at:
            seconds = self._play(np.array(state, np.float64), LATER_STEPS, LATER_SECONDS)
            self._schedule_next_play(seconds)

    def _schedule_next_play(self, seconds_played: float) -> None:
        self._next_play_at = time.monotonic() + seconds_played / LATER_SHARE

    def _play(self, state: Array | None, max_steps: int, max_seconds: float) -> float:
        """Play from a state, or from a reset if there is none. Returns the seconds it took.

        In the loop, a `state` of None means that a new episode is due. A reset counts as a step.
        """
        started = self._clock()
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                for step in range(1, max_steps + 1):
                    state = self._reset() if state is None else self._step(state)
                    if step % EPISODE_STEPS == 0:
                        state = None
                    # The first step may be only a reset, so the time limit applies from the second.
                    if step > 1 and self._clock() - started > max_seconds:
                        break
        except InputError as error:
            self._refusal = error
            raise
        return self._clock() - started

    def _clock(self) -> float:
        """Return this thread's CPU time, without any that the checks have spent on compiling."""
        return time.thread_time() - self.cross_check.compile_seconds

    def _reset(self) -> Array | None:
        """Start an episode. Returns its state, or None if the machine code failed."""
        outcome = self._checked_call("reset", np.zeros(self._state_size))
        if outcome is None:
            return None
        return outcome["state"]

    def _step(self, state: Array) -> Array | None:
        """Take a random legal action. Returns the next state, or None if the episode is over."""
        legal = np.ones((1, self._code.choices.size), bool)
        if self._code.has_mask:
            outcome = self._checked_call("mask", state)
            if outcome is None:
                return None
            state = outcome["state"]
            try:
                legal = self._code.choices.legal(outcome["mask"][None])
            except Exception:  # Such as a mask that allows nothing. The run will report it.
                return None
        outcome = self._checked_call("step", state, self._random_action(legal))
        if outcome is None:
            return None
        terminated = outcome["ending"][0]
        if terminated:
            return None
        return outcome["state"]

    def _random_action(self, legal: Array) -> Array:
        """Draw an action as a policy whose outputs are all 0 would. `legal` is `[1, choice]`."""
        distribution = self._distribution
        outputs = masked(np.zeros((1, distribution.size)), legal)
        noise = distribution.noise(self._rng, 1)
        log_stds = np.zeros(distribution.log_stds)  # The attribute is how many there are.
        sample = distribution.sample(outputs, log_stds, noise)
        [action] = self._action_layout.per_env(distribution.to_env(sample))
        return self._code.pack_action(action)

    def _checked_call(self, role: str, state: Array, action: Array | None = None) -> Outcome | None:
        """Call `reset`, `step` or `mask` in both forms, with a new seed for its draws."""
        seed = int(self._rng.integers(2**63))
        return self.cross_check.run(FunctionCall(role, state, action, seed))
