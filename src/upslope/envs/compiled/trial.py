"""Plays a compiled env at random, and repeats each call in plain Python.

Numba passes over some mistakes that Python raises, such as a variable that was never assigned or
the root of a negative number, and computes a few things differently, such as `2 ** -1`.
"""

import time
import warnings
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from upslope.arrays import Array
from upslope.envs.compiled import operations
from upslope.envs.compiled.compiler import Code, in_plain_python
from upslope.envs.compiled.definition import MASK, RESET, RESULTS, STEP, Definition, holds_floats
from upslope.envs.compiled.messages import at_line
from upslope.errors import InputError, describe
from upslope.policy.action_layout import ActionLayout
from upslope.policy.distributions import distribution_for
from upslope.policy.masks import masked
from upslope.policy.observation_layout import at

STEPS, EPISODE_STEPS, SECONDS = 1000, 200, 0.5
LATER_STEPS, LATER_SECONDS = 16, 0.01
"""The limits of each later play, which starts from a state that the env has reached."""
LATER_SHARE = 0.01
"""The share of the time that the later plays may take."""

_OPERATIONS = {"reset": RESET, "step": STEP, "mask": MASK}

Outcome = dict[str, Array]
"""All that a call gives, by name, as flat float64 arrays."""


class Call(NamedTuple):
    """A call's inputs. Each form of the env works on copies of them."""

    role: str
    state: Array
    action: Array | None
    seed: int


class Trial:
    """Raises `InputError` if the two forms differ. Where the compiled form itself fails, the trial
    starts another episode, and leaves the failure for the run to report."""

    def __init__(self, code: Code, definition: Definition) -> None:
        self._code = code
        self._definition = definition
        self.plain = in_plain_python(definition)
        """The env with its `@njit` helpers as plain Python too."""
        self._distribution = distribution_for(definition.action_space, "auto")
        self._layout = ActionLayout(definition.action_space)
        self._rng = np.random.default_rng(0)
        self._follower = operations.Follower()
        self._reporting: tuple[Code, Definition] | None = None
        self._has_passed = False
        self._refusal: InputError | None = None
        self._started = 0.0
        self._due = 0.0

    def require_passed(self) -> None:
        """Play from a reset, once. A refusal is kept, since a caller may have suppressed it."""
        if self._refusal is not None:
            raise InputError(str(self._refusal)) from self._refusal.__cause__
        if not self._has_passed:
            self._play(None, STEPS, SECONDS)
            self._has_passed = True

    def play_on_if_due(self, state: Array) -> None:
        """Play a few steps from this state. A policy gets to lines that random play does not."""
        if time.monotonic() >= self._due:
            self._play(np.array(state, np.float64), LATER_STEPS, LATER_SECONDS)

    def _play(self, state: Array | None, steps: int, seconds: float) -> None:
        self._started = time.thread_time()
        try:
            with warnings.catch_warnings(action="ignore"), np.errstate(all="ignore"):
                for step in range(1, steps + 1):
                    state = self._advance(state)
                    if step % EPISODE_STEPS == 0:
                        state = None
                    if step > 1 and time.thread_time() - self._started > seconds:
                        break
        except InputError as error:
            self._refusal = error
            raise
        spent = time.thread_time() - self._started
        if not self._has_passed:
            spent = min(spent, LATER_SECONDS)
        self._due = time.monotonic() + spent / LATER_SHARE

    def _advance(self, state: Array | None) -> Array | None:
        """Take one random step, or reset if there is no state. Returns the state that follows."""
        if state is None:
            outcome = self._compare("reset", np.zeros(self._definition.state_size), None)
            return None if outcome is None else outcome["state"]
        legal = np.ones((1, self._code.choices.size), bool)
        if self._code.has_mask:
            outcome = self._compare("mask", state, None)
            if outcome is None:
                return None
            state = outcome["state"]
            try:
                legal = self._code.choices.legal(outcome["mask"][None])
            except Exception:
                return None
        outcome = self._compare("step", state, self._random_action(legal))
        if outcome is None or outcome["ending"][0]:
            return None
        return outcome["state"]

    def _random_action(self, legal: Array) -> Array:
        distribution = self._distribution
        outputs = masked(np.zeros((1, distribution.size)), legal)
        noise = distribution.noise(self._rng, 1)
        sample = distribution.sample(outputs, np.zeros(distribution.log_stds), noise)
        [action] = self._layout.each(distribution.to_env(sample))
        return self._code.packed(action)

    def _compare(self, role: str, state: Array, action: Array | None) -> Outcome | None:
        """Make one call in both forms. Returns what the compiled one gave, or None if it failed."""
        call = Call(role, state, action, int(self._rng.integers(2**63)))
        compiled = self._run_compiled(self._code, call)
        if compiled is None:
            return None
        try:
            expected = self._expected(call)
        except Exception as error:
            raise InputError(
                f"In plain Python, the env's {role} fails with {describe(error)}. Compiled, it "
                "would go on with a wrong number. Mend that line."
            ) from error
        if _first_differing(compiled, expected, is_strict=True):
            self._require_only_rounding(call, compiled, expected)
        return compiled

    def _expected(self, call: Call) -> Outcome:
        try:
            return self._run_python(self.plain, call)
        except (TypeError, NotImplementedError):
            # An `@njit` helper may use what only Numba has, such as its types. It stays compiled.
            expected = self._run_python(self._definition, call)
            self.plain = self._definition
            return expected

    def _require_only_rounding(self, call: Call, compiled: Outcome, expected: Outcome) -> None:
        reporting_code, reporting_python = self._reporting_forms()
        self._follower.start()
        self._run_compiled(reporting_code, call)
        try:
            expected = self._run_python(reporting_python, call)
        except Exception:  # A helper runs only in Numba, so only the results can be compared.
            self._follower.start()
        place = self._follower.difference
        name = _first_differing(compiled, expected, is_strict=place is not None)
        if name is None:
            return
        if place is None:
            function = self._definition.functions[call.role].__code__
            place = operations.Difference(function.co_filename, function.co_firstlineno)
        reason = (
            f"Compiled, its {call.role} gives the {name} {compiled[name]!s:.80}, but in plain "
            f"Python {expected[name]!s:.80}. In Numba, integers wrap around at 64 bits, their "
            "negative powers are 0 (write 2.0 ** -n), truth values add up as integers, and argsort "
            'breaks ties in its own way (give kind="mergesort").'
        )
        raise InputError(at_line("The env differs from plain Python", *place, reason))

    def _reporting_forms(self) -> tuple[Code, Definition]:
        """Most envs never need these, so they are compiled on first use."""
        if self._reporting is None:
            paused = time.thread_time()
            try:
                code = Code(self._definition, report=operations.record)
                self._reporting = code, in_plain_python(self._definition, report=self._follower)
            except InputError:  # Numba takes some expressions only as they were written.
                self._reporting = self._code, self.plain
            self._started += time.thread_time() - paused
        return self._reporting

    def _run_compiled(self, code: Code, call: Call) -> Outcome | None:
        state = call.state.copy()
        rng = np.random.default_rng(call.seed)
        results = code.run(_OPERATIONS[call.role], state, deepcopy(call.action), rng)
        if results is None:
            return None
        if call.role == "mask":
            return {"state": state, "mask": results[: code.choices.size]}
        outcome = {"state": state, "observation": results[RESULTS:][: code.observation_size]}
        if call.role == "step":
            outcome["reward"] = results[:1]
            outcome["ending"] = (results[1:2] != 0).astype(float)
        return outcome

    def _run_python(self, definition: Definition, call: Call) -> Outcome:
        state = call.state.copy()
        rng = np.random.default_rng(call.seed)
        outcome = {"state": state}
        if call.role == "mask":
            outcome["mask"] = _flat(definition.call("mask", state))
            return outcome
        if call.action is None:
            observation = definition.call("reset", state, rng)
        else:
            action = self._code.unpacked(call.action.copy())
            observation, reward, terminated = definition.call("step", state, action, rng)
            outcome["reward"] = _flat(reward)
            outcome["ending"] = _flat(bool(terminated))
        leaves = []
        for path, leaf in self._code.observations.items():
            numbers = _flat(at(observation, path))
            leaves.append(numbers.astype(leaf.dtype) if holds_floats(leaf) else numbers)
        outcome["observation"] = np.concatenate(leaves, dtype=float)
        return outcome


def _flat(value: Any) -> Array:
    return np.asarray(value, np.float64).ravel()


def _first_differing(compiled: Outcome, expected: Outcome, *, is_strict: bool) -> str | None:
    """Name the first result that differs. Strictly, only float64's rounding is let through."""
    for name, numbers in compiled.items():
        if numbers.shape != expected[name].shape:
            return name
        if (numbers == expected[name]).all():
            continue
        if is_strict:
            agree = np.allclose(numbers, expected[name], rtol=1e-9, atol=1e-12, equal_nan=True)
        else:
            agree = operations.are_near(numbers, expected[name])
        if not agree:
            return name
    return None
