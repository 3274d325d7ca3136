"""Refuses code that Numba would compile wrongly, or would refuse without naming the line."""

import builtins
import dis
import random
from functools import cache
from itertools import pairwise
from types import CodeType, FunctionType
from typing import NamedTuple

import numpy as np

from upslope.envs.compiled.messages import refusal
from upslope.errors import did_you_mean

_GENERATOR_TYPES = (random.Random, np.random.RandomState, np.random.Generator)


class _Read(NamedTuple):
    """A read of an outer variable, of an attribute, or of both, as in `np.random`."""

    line: int
    variable: str
    """A global, or a closure's variable. Empty if the attribute is read from something else."""
    attribute: str
    """Empty if the variable is used as it is."""


def refuse_hazards(code: CodeType, variables: dict[str, object]) -> None:
    """Refuse a draw from any generator but the env's own `rng`, and any use of `flat`.

    Numba would compile both without a word. `variables` has the value of each global and each
    closure's variable that the code reads.
    """
    for read in _reads_in(code):
        if _is_source_of_randomness(variables.get(read.variable), read.attribute):
            reason = "Draw from rng, as in rng.random(). No other generator is seeded or saved."
            raise refusal(code.co_filename, read.line, reason)
        if read.attribute == "flat":
            reason = "Numba checks no index of flat. Use ravel()."
            raise refusal(code.co_filename, read.line, reason)


def refuse_undefined_globals(function: FunctionType, global_names: list[str]) -> None:
    """Refuse a function if one of the globals that it reads does not exist."""
    code = function.__code__
    defined_names = {*function.__globals__, *dir(builtins)}
    undefined_names = set(global_names) - defined_names
    for read in _reads_in(code):
        if read.variable in undefined_names:
            advice = did_you_mean(read.variable, [*code.co_varnames, *defined_names])
            raise refusal(code.co_filename, read.line, f"{read.variable} is not defined.{advice}")


def _is_source_of_randomness(value: object, attribute: str) -> bool:
    """Say whether `value.attribute` leads to a random module, a generator or one of its methods."""
    if value is random or value is np.random:
        return True
    if value is np and attribute == "random":
        return True
    method_owner = getattr(value, "__self__", value)
    return isinstance(method_owner, _GENERATOR_TYPES)


@cache
def _reads_in(code: CodeType) -> list[_Read]:
    """List the reads in a function's bytecode, and in that of the functions inside it."""
    reads = []
    for instruction, following in pairwise(dis.get_instructions(code)):
        variable = ""
        if instruction.opname in ("LOAD_GLOBAL", "LOAD_DEREF"):
            variable = instruction.argval
        attribute = ""
        if following.opname in ("LOAD_ATTR", "LOAD_METHOD"):
            attribute = following.argval
        if variable or attribute:
            reads.append(_Read(_line_of(instruction), variable, attribute))
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            reads += _reads_in(constant)
    return reads


def _line_of(instruction: dis.Instruction) -> int:
    """Return an instruction's line, or 0 if it has none."""
    if instruction.positions is None:
        return 0
    return instruction.positions.lineno or 0
