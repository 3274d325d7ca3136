"""The envs that this process has compiled, each with the trial that checks it against Python."""

from typing import NamedTuple

import numba

from upslope.envs.compiled.compiler import MachineCode
from upslope.envs.compiled.definition import Definition
from upslope.envs.compiled.freezing import digest_of
from upslope.envs.compiled.trial import TrialPlay
from upslope.errors import InputError, log


class Compilation(NamedTuple):
    """An env's machine code, and the trial that checks it."""

    code: MachineCode
    trial: TrialPlay


COMPILATIONS: dict[str, Compilation] = {}
"""Each env that this process has compiled, by the digest of all that went into its code."""


def compile_env(definition: Definition) -> str:
    """Compile the env and try it, unless this process has, and return its key in `COMPILATIONS`.

    Raises `InputError` if it cannot be compiled, or if it behaves otherwise than in plain Python.
    """
    if numba.config.DISABLE_JIT:
        raise InputError(
            "NUMBA_DISABLE_JIT is set, so the env cannot be compiled. Unset it. To debug the "
            "env's functions, call them directly: they are plain Python."
        )
    key = digest_of(definition)
    if key not in COMPILATIONS:
        log.info("Compiling the env.")
        code = MachineCode(definition)
        COMPILATIONS[key] = Compilation(code, TrialPlay(code, definition))
    COMPILATIONS[key].trial.require_passed()
    return key
