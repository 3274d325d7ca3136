"""The env rules, one in each file.

A rule's module has a function `check(survey)`, which runs its experiment and returns a `Pass`, a
`Fault` or a `Skip`. Its `PAGE` is what `upslope explain` shows. It may also have a function
`excuse`, which `excuses.py` describes.
"""

from __future__ import annotations

from typing import Any

from . import (
    action_ignored,
    action_scale,
    fixed_seed,
    hidden_state,
    incomplete_reset,
    never_ends,
    observation_space,
    reward_against_success,
    reward_favours_ending,
    reward_never_seen,
    stale_observation,
)

ENV_RULES: dict[str, Any] = {
    "observation-space": observation_space,
    "action-ignored": action_ignored,
    "fixed-seed": fixed_seed,
    "incomplete-reset": incomplete_reset,
    "stale-observation": stale_observation,
    "action-scale": action_scale,
    "reward-against-success": reward_against_success,
    "reward-favours-ending": reward_favours_ending,
    "reward-never-seen": reward_never_seen,
    "hidden-state": hidden_state,
    "never-ends": never_ends,
}
"""They run in this order. The quick ones come first, since a slow env may leave no time."""

AFTER_TRAINING: dict[str, Any] = {
    "action-ignored": action_ignored,
    "reward-against-success": reward_against_success,
    "reward-favours-ending": reward_favours_ending,
    "reward-never-seen": reward_never_seen,
    "never-ends": never_ends,
}
"""These run again once a policy has been trained, since its episodes may show more."""
