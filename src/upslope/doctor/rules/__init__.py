"""The rules, each in a file with its own explanation."""

import importlib

from upslope.doctor.rules.rule import Rule
from upslope.errors import InputError, did_you_mean

# Findings are ranked in this order: first what stops all learning, then what bends the gradient,
# then what only slows it.
_RANKED = (
    *("softmax_axis", "broadcast", "gradient_cut", "not_optimized", "stale_observation"),
    *("old_policy_grad", "pathwise_sample", "mean_log_prob", "greedy_action", "wrong_sign"),
    *("double_softmax", "unscaled_input", "dead_units", "squash", "action_mismatch"),
    *("returns_misaligned", "episode_boundary", "train_mode_noise", "recurrent_state"),
    *("stale_gradients", "ratio", "policy_mismatch"),
    *("clip", "no_log_prob", "stale_data", "step_too_large", "non_finite", "bootstrap_state"),
    *("advantage_grad", "reward_scale", "single_frame", "env_contract", "truncation"),
    *("worker_seeds", "unused_critic"),
)

RULES: dict[str, Rule] = {
    rule.name: rule
    for rule in (importlib.import_module(f"{__name__}.{name}").RULE for name in _RANKED)
}


def rule_named(text: str) -> Rule:
    name = text.strip().lower().replace("_", "-")
    if name not in RULES:
        advice = did_you_mean(name, RULES) or " `upslope explain` lists them."
        raise InputError(f"There is no rule {text!r}.{advice}")
    return RULES[name]
