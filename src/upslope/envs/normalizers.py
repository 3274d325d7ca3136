"""Finds wrappers that normalize by running statistics, under which no score means anything."""

from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

_FAULT_BY_ATTRIBUTE = {
    "return_rms": (
        "NormalizeReward, whose scale moves as it plays, so its returns cannot be compared with "
        "each other. Leave that wrapper out: Upslope normalizes rewards itself, for learning only"
    ),
    "obs_rms": (
        "NormalizeObservation, which keeps its statistics in the env, so the policy would see "
        "other numbers in any new copy. Leave that wrapper out: Upslope normalizes observations "
        "itself, and saves that in the policy"
    ),
}
"""What is wrong with each wrapper, by the name of the attribute that holds its statistics.

Gymnasium uses the same attribute in its wrappers for single envs and for vector envs.
"""


def normalizer_fault(env: Any) -> str | None:
    """Describe the first running normalizer in an env, and the repair. Return None if it has none.

    A normalizer that is frozen, by `update_running_mean = False`, is harmless.
    """
    for attribute, fault in _FAULT_BY_ATTRIBUTE.items():
        if _has_running_normalizer(env, attribute):
            return fault
    return None


def _has_running_normalizer(env: Any, attribute: str) -> bool:
    """Return whether `env`, or anything that it wraps, updates the statistics in `attribute`."""
    if isinstance(env, SyncVectorEnv):
        return _has_running_normalizer(env.envs[0], attribute)
    if isinstance(env, AsyncVectorEnv):
        return _workers_have_running_normalizer(env, attribute)

    # Only this object's own attributes count. Old Gym's wrappers forward `getattr` to their env.
    attributes = getattr(env, "__dict__", {})
    if attribute in attributes and "Normalize" in type(env).__name__:
        return bool(getattr(env, "update_running_mean", True))
    inner = attributes.get("env")
    is_wrapper = isinstance(inner, VectorEnv) or hasattr(inner, "step")
    return is_wrapper and inner is not env and _has_running_normalizer(inner, attribute)


def _workers_have_running_normalizer(env: AsyncVectorEnv, attribute: str) -> bool:
    """Ask the envs in worker processes whether they update the statistics in `attribute`."""
    for name in attribute, "update_running_mean":
        if not all(env.call("has_wrapper_attr", name)):
            return False
    return any(env.get_attr("update_running_mean"))
