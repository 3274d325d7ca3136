"""Finds wrappers that normalize by running statistics, under which no score means anything."""

from typing import Any

from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv, VectorEnv

_FAULTS = {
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
"""By the attribute that holds the statistics, in Gymnasium's single and vector wrappers alike."""


def normalizer_fault(env: Any) -> str | None:
    """Describe the first such wrapper in an env, and the repair. One that is frozen is harmless."""
    for attribute, fault in _FAULTS.items():
        if _is_normalized(env, attribute):
            return fault
    return None


def _is_normalized(env: Any, attribute: str) -> bool:
    if isinstance(env, SyncVectorEnv):
        return _is_normalized(env.envs[0], attribute)
    if isinstance(env, AsyncVectorEnv):
        if not all(env.call("has_wrapper_attr", attribute)):
            return False
        can_freeze = all(env.call("has_wrapper_attr", "update_running_mean"))
        return can_freeze and any(env.get_attr("update_running_mean"))
    own = getattr(env, "__dict__", {})
    if attribute in own and "Normalize" in type(env).__name__:
        return bool(getattr(env, "update_running_mean", True))
    inner = own.get("env")
    is_wrapper = isinstance(inner, VectorEnv) or hasattr(inner, "step")
    return is_wrapper and inner is not env and _is_normalized(inner, attribute)
