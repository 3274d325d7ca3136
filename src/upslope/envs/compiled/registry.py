"""The envs that this process has compiled, each with the trial that checks it against Python."""

from typing import NamedTuple

import numba

from upslope.envs.compiled.compiler import Code, digest_of
from upslope.envs.compiled.definition import Definition
from upslope.envs.compiled.trial import Trial
from upslope.errors import InputError, log


class Compilation(NamedTuple):
    code: Code
    trial: Trial


COMPILATIONS: dict[str, Compilation] = {}
"""By the digest of what went into each."""


def compile_env(definition: Definition) -> str:
    """Compile and try the env, unless this process has already. Returns its key."""
    if numba.config.DISABLE_JIT:
        raise InputError(
            "NUMBA_DISABLE_JIT is set, so the env cannot be compiled. Unset it. To debug the "
            "env's functions, call them directly: they are plain Python."
        )
    key = digest_of(definition)
    if key not in COMPILATIONS:
        log.info("Compiling the env.")
        code = Code(definition)
        COMPILATIONS[key] = Compilation(code, Trial(code, definition))
    COMPILATIONS[key].trial.require_passed()
    return key
