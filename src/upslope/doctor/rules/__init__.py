"""The rules, each in a file with its own explanation. Those for envs are in `experiments/`."""

import importlib.util

from upslope.doctor.rules.rule import Rule
from upslope.env_experiments.rules import ENV_RULES
from upslope.errors import InputError, did_you_mean

# Findings are ranked in this order: first what stops all learning, then what bends the gradient,
# then what only slows it.
_RANKED = (
    *("softmax-axis", "broadcast", "gradient-cut", "not-optimized", "stale-observation"),
    *("action-ignored", "incomplete-reset", "observation-space", "reward-against-success"),
    *("untrained-evaluated", "evaluation-scale", "evaluation-gap", "value-range", "target-network"),
    *("old-policy-grad", "pathwise-sample", "mean-log-prob", "greedy-action", "wrong-sign"),
    *("double-softmax", "unscaled-input", "dead-units", "squash", "action-mismatch"),
    *("returns-misaligned", "episode-boundary", "train-mode-noise", "recurrent-state"),
    *("stale-gradients", "ratio", "policy-mismatch"),
    *("clip", "no-log-prob", "stale-data", "step-too-large", "non-finite", "bootstrap-state"),
    *("advantage-grad", "step-too-small", "exploration-schedule", "short-horizon", "replay-memory"),
    *("batch-too-small", "entropy-too-large"),
    *("fixed-seed", "action-scale", "reward-favours-ending", "never-ends"),
    *("reward-never-seen", "reward-scale", "single-frame", "env-contract", "truncation"),
    *("hidden-state", "worker-seeds", "unused-critic"),
)


def _rule(name: str) -> Rule:
    """A rule may have both an experiment and a file here. Only one of them holds its page."""
    page, module = (
        getattr(ENV_RULES.get(name), "PAGE", None),
        f"{__name__}.{name.replace('-', '_')}",
    )
    own = vars(importlib.import_module(module)) if importlib.util.find_spec(module) else {}
    if page is None:
        rule: Rule = own["RULE"]
        return rule
    checks = {"needs": own.get("NEEDS", ()), "check": own.get("check")}
    return Rule(name=name, family="Envs", tier="experiment", **checks, **vars(page))


RULES = {name: _rule(name) for name in _RANKED}


def rule_named(text: str) -> Rule:
    name = text.strip().lower().replace("_", "-")
    if name not in RULES:
        advice = did_you_mean(name, RULES) or " `upslope explain` lists them."
        raise InputError(f"There is no rule {text!r}.{advice}")
    return RULES[name]
