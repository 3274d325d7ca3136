"""One file for each env rule: its experiment, its message and its explanation."""

from __future__ import annotations

import importlib
from typing import Any

# In the order in which they run: the quick ones first, since a slow env may leave no time.
_FILES = (
    *("observation_space", "action_ignored", "fixed_seed", "incomplete_reset"),
    *("stale_observation", "action_scale", "reward_against_success", "reward_favours_ending"),
    *("reward_never_seen", "hidden_state", "never_ends"),
)

ENV_RULES: dict[str, Any] = {
    name.replace("_", "-"): importlib.import_module(f"{__name__}.{name}") for name in _FILES
}
AFTER_TRAINING = {
    name: rule
    for name, rule in ENV_RULES.items()
    if name.startswith("reward") or name in ("action-ignored", "never-ends")
}
"""These run again on the episodes of a trained policy, where there is one."""
