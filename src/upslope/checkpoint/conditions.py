"""The *conditions* of a run: all that has to stay the same for a resume to be exact.

They are its settings, its libraries' versions, its kind of CPU and its number of threads. Each
checkpoint records them, under the names by which a warning calls them.
"""

import os
from functools import cache
from typing import Any

from llvmlite import binding

from upslope.config.env_options import restored, stored
from upslope.config.file import NEW_IN_FORMAT_4, versions
from upslope.config.run import RunConfig
from upslope.credentials import redacted
from upslope.errors import InputError
from upslope.policy.model import Agent
from upslope.storage.folder import SETTINGS

Conditions = dict[str, Any]

_NORMALIZATION = "the observations' normalization"
"""A condition that only warm starts have."""

_FREE_SETTINGS = ("steps", "stop_at", "env", "eval_env_options", "wrappers", "network", "init")
"""These say when a run ends or where its parts come from, and do not bear on its path."""

_SHAPING_SETTINGS = (
    "algorithm",
    "envs",
    "baseline",
    "optimizer",
    "hidden",
    "distribution",
    "frames",
    "recurrent",
    "normalize_observations",
)
"""These give a checkpoint its shape, so they cannot change at all."""


def conditions_of(config: RunConfig, agent: Agent, threads: int) -> Conditions:
    """Return what has to stay the same for a resumed run to take the same path."""
    conditions = {**_settings_of(config), **versions(), "the CPU": cpu_kind()}
    if config.backend == "fused":
        conditions["the BLAS thread count"] = threads
        if agent.network.trunk is None:
            conditions.pop("torch", None)  # The learner does not use it, so any version will do.
    else:
        conditions["the thread count"] = threads
    if config.init is not None and config.algorithm.normalize_observations:
        conditions[_NORMALIZATION] = "fixed"
    return conditions


def changed_conditions(recorded: Conditions, current: Conditions) -> list[str]:
    """Describe each condition that differs from a checkpoint's, as in "lr was 1, and is now 2"."""
    # A checkpoint of an earlier release lacks these keys. Its warm starts kept updating the
    # observations' statistics.
    earlier = {_NORMALIZATION: "moving"} | dict.fromkeys(NEW_IN_FORMAT_4, 0.0) | recorded
    # That release also stored the secrets among the env options. Storing the options again takes
    # those out, so that they compare equal to the current ones and are never shown.
    earlier["env_options"] = stored(restored(recorded.get("env_options", {})))
    changes = []
    for name, value in current.items():
        if name in earlier and earlier[name] != value:
            changes.append(f"{name} was {earlier[name]}, and is now {value}")
    return changes


def require_same_shape(recorded: Conditions, config: RunConfig) -> None:
    """Refuse settings under which a checkpoint with the `recorded` conditions cannot be loaded."""
    earlier = {"recurrent": False} | recorded  # An earlier release did not record it.
    current = _settings_of(config)
    for name in _SHAPING_SETTINGS:
        if earlier.get(name) != current.get(name):
            raise InputError(
                f"{name} was {earlier.get(name)}, and cannot change to {current.get(name)} within "
                f"a run. Put it back in {SETTINGS}, or start a new run from this one with --init."
            )


def _settings_of(config: RunConfig) -> Conditions:
    """Return the settings that bear on a run's path, as a checkpoint holds them."""
    settings = config.flat()
    settings["hidden"] = list(config.algorithm.hidden)
    settings["env_options"] = stored(config.env_options)
    for name in _FREE_SETTINGS:
        settings.pop(name, None)
    if config.has_eval_env:
        settings["eval_env"] = eval_env_record(config)
    return settings


def eval_env_record(config: RunConfig) -> str | None:
    """Return the evaluation env's name, without its file, and its options. None if it has none."""
    if not config.has_eval_env:
        return None
    name = (config.eval_env or "the training env").rpartition(":")[2]
    if config.eval_env_options is None:
        return name
    return f"{name} with {dict(sorted(redacted(config.eval_env_options).items()))}"


@cache
def cpu_kind() -> str:
    """Return LLVM's name for this CPU, such as `znver3`, and any target that Numba was given.

    NumPy, torch and Numba each choose their code by the CPU, and so add in different orders.
    """
    kind = str(binding.get_host_cpu_name())
    for variable in "NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES", "NUMBA_ENABLE_AVX":
        if variable in os.environ:
            kind += f" {variable}={os.environ[variable]}"
    return kind
