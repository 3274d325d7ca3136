"""Makes one call of an env in both of its forms, compiled and in plain Python, and compares them.

Numba passes over some mistakes that Python raises, such as a variable that was never assigned or
the root of a negative number, and computes a few things differently, such as `2 ** -1`.
"""

import time
from copy import deepcopy
from typing import Any, NamedTuple

import numpy as np

from upslope.arrays import Array
from upslope.envs.compiled import operations
from upslope.envs.compiled.compiler import MachineCode
from upslope.envs.compiled.definition import (
    MASK,
    RESET,
    RESULTS,
    REWARD,
    STEP,
    TERMINATED,
    Definition,
    holds_floats,
)
from upslope.envs.compiled.freezing import in_plain_python
from upslope.envs.compiled.messages import at_line
from upslope.errors import InputError, describe
from upslope.policy.observation_layout import value_at

_OPERATIONS = {"reset": RESET, "step": STEP, "mask": MASK}

Outcome = dict[str, Array]
"""The results of one call, as flat float64 arrays. The keys are also their names in messages.

- `reset` gives "state" and "observation".
- `step` gives those, "reward", and "ending", which is 1 if the episode terminated.
- `mask` gives "state" and "mask".
"""


class FunctionCall(NamedTuple):
    """A call's inputs. Each form of the env works on copies of them."""

    role: str
    """The function to call: `reset`, `step` or `mask`."""
    state: Array
    action: Array | None
    """The action from `MachineCode.pack_action`. It is None for `reset` and `mask`."""
    seed: int


class _Forms(NamedTuple):
    compiled: MachineCode
    python: Definition


class CrossCheck:
    """Compares an env's machine code with its functions in plain Python, one call at a time."""

    def __init__(self, code: MachineCode, definition: Definition) -> None:
        self._code = code
        self._definition = definition
        self.plain = in_plain_python(definition)
        """The env with its `@njit` helpers as plain Python too."""
        self.compile_seconds = 0.0
        """The thread's time that has gone into compiling the forms that report each operation."""
        self._follower = operations.Follower()
        self._reporting_forms: _Forms | None = None

    def run(self, call: FunctionCall) -> Outcome | None:
        """Make a call in both forms. Returns what the compiled one gave, or None if it failed.

        Raises `InputError` if only Python fails, or if they differ by more than rounding.
        """
        compiled = _run_compiled(self._code, call)
        if compiled is None:
            return None
        try:
            expected = self._expected_outcome(call)
        except Exception as error:
            raise InputError(
                f"In plain Python, the env's {call.role} fails with {describe(error)}. Compiled, "
                "it would go on with a wrong number. Mend that line."
            ) from error
        if _first_differing(compiled, expected, is_strict=True) is not None:
            self._require_only_rounding(call, compiled, expected)
        return compiled

    def _expected_outcome(self, call: FunctionCall) -> Outcome:
        """Make the call in Python, with as little left to Numba as the env allows."""
        try:
            return self._run_python(self.plain, call)
        except (TypeError, NotImplementedError):
            # An `@njit` helper may use what only Numba has, such as its types. It stays compiled.
            expected = self._run_python(self._definition, call)
            self.plain = self._definition
            return expected

    def _require_only_rounding(
        self, call: FunctionCall, compiled: Outcome, expected: Outcome
    ) -> None:
        """Raise `InputError` unless rounding explains why a call's two outcomes differ.

        The call is repeated in both forms, which this time report the value of each operation.
        Wherever an operation differs only by rounding, Python goes on with the compiled value, so
        that small differences cannot grow. Python's new outcome is then compared with `compiled`.
        """
        forms = self._forms_that_report()
        self._follower.start()
        _run_compiled(forms.compiled, call)  # This records the values that Python will follow.
        try:
            expected = self._run_python(forms.python, call)
            culprit = self._follower.first_difference
        except Exception:  # A helper runs only in Numba, so only the outcomes can be compared.
            culprit = None

        # `culprit` is the line of the first operation that differed by more than rounding. If there
        # is such a line, even a small difference in the outcomes counts.
        name = _first_differing(compiled, expected, is_strict=culprit is not None)
        if name is None:
            return
        if culprit is None:
            function = self._definition.functions[call.role].__code__
            culprit = operations.SourceLine(function.co_filename, function.co_firstlineno)
        reason = (
            f"Compiled, its {call.role} gives the {name} {compiled[name]!s:.80}, but in plain "
            f"Python {expected[name]!s:.80}. In Numba, integers wrap around at 64 bits, their "
            "negative powers are 0 (write 2.0 ** -n), truth values add up as integers, and argsort "
            'breaks ties in its own way (give kind="mergesort").'
        )
        verdict = "The env differs from plain Python"
        raise InputError(at_line(verdict, culprit.file, culprit.line, reason))

    def _forms_that_report(self) -> _Forms:
        """Return both forms, rewritten to report the value of each operation.

        Most envs never need them, so they are compiled on first use.
        """
        if self._reporting_forms is None:
            started = time.thread_time()
            try:
                self._reporting_forms = _Forms(
                    MachineCode(self._definition, report=operations.record),
                    in_plain_python(self._definition, report=self._follower),
                )
            except InputError:  # Numba takes some expressions only as they were written.
                self._reporting_forms = _Forms(self._code, self.plain)
            self.compile_seconds += time.thread_time() - started
        return self._reporting_forms

    def _run_python(self, definition: Definition, call: FunctionCall) -> Outcome:
        """Make a call in one of the env's Python forms."""
        state = call.state.copy()
        rng = np.random.default_rng(call.seed)
        outcome = {"state": state}
        if call.role == "mask":
            outcome["mask"] = _flat(definition.call("mask", state))
            return outcome
        if call.action is None:
            observation = definition.call("reset", state, rng)
        else:
            action = self._code.unpack_action(call.action.copy())
            observation, reward, terminated = definition.call("step", state, action, rng)
            outcome["reward"] = _flat(reward)
            outcome["ending"] = _flat(bool(terminated))
        outcome["observation"] = self._flat_observation(observation)
        return outcome

    def _flat_observation(self, observation: Any) -> Array:
        """Join an observation's parts into one array, as the machine code does.

        Like the machine code, this first rounds floats to the dtype of their space.
        """
        parts = []
        for path, space in self._code.observation_leaves.items():
            numbers = _flat(value_at(observation, path))
            if holds_floats(space):
                numbers = numbers.astype(space.dtype)
            parts.append(numbers)
        return np.concatenate(parts, dtype=float)


def _run_compiled(code: MachineCode, call: FunctionCall) -> Outcome | None:
    """Make a call in machine code. Returns None if it fails."""
    state = call.state.copy()
    rng = np.random.default_rng(call.seed)
    results = code.run(_OPERATIONS[call.role], state, deepcopy(call.action), rng)
    if results is None:
        return None
    outcome = {"state": state}
    if call.role == "mask":
        outcome["mask"] = results[: code.choices.size]
        return outcome
    start = RESULTS  # The observation comes after the reward and `terminated`.
    outcome["observation"] = results[start : start + code.observation_size]
    if call.role == "step":
        outcome["reward"] = _flat(results[REWARD])
        outcome["ending"] = _flat(results[TERMINATED] != 0)
    return outcome


def _flat(value: Any) -> Array:
    return np.asarray(value, np.float64).ravel()


def _first_differing(compiled: Outcome, expected: Outcome, *, is_strict: bool) -> str | None:
    """Return the key of the first result in which two outcomes differ, or None if they agree.

    With `is_strict`, they may differ only as much as rounding in float64 explains. Otherwise they
    may differ as much as rounding in float32 explains.
    """
    for name, numbers in compiled.items():
        if numbers.shape != expected[name].shape:
            return name
        if (numbers == expected[name]).all():  # The usual case, and much quicker to test.
            continue
        if is_strict:
            agree = np.allclose(numbers, expected[name], rtol=1e-9, atol=1e-12, equal_nan=True)
        else:
            agree = operations.are_near(numbers, expected[name])
        if not agree:
            return name
    return None
