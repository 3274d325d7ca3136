"""What Stable-Baselines3 and CleanRL call our settings, so that an error can give our name."""

_OURS = {
    "total_timesteps": "steps",
    "learning_rate": "lr",
    "anneal_lr": "lr_final",
    "n_envs": "envs",
    "num_envs": "envs",
    "n_steps": "horizon",
    "num_steps": "horizon",
    "batch_size": "minibatches",
    "num_minibatches": "minibatches",
    "n_epochs": "epochs",
    "update_epochs": "epochs",
    "clip_range": "clip",
    "clip_coef": "clip",
    "ent_coef": "entropy",
    "vf_coef": "value_weight",
    "normalize_advantage": "normalize_advantages",
    "norm_adv": "normalize_advantages",
    "net_arch": "hidden",
    "policy_kwargs": "hidden",
}
_DIFFERENCES = {
    "batch_size": "It is the number of minibatches, and not their size: envs × horizon ÷ the size.",
    "anneal_lr": "It is the rate at the last step: 0 to anneal, or the same as lr for a constant.",
    "normalize_advantage": "It applies to the whole rollout, and not to each minibatch.",
    "norm_adv": "It applies to the whole rollout, and not to each minibatch.",
    "policy_kwargs": "It gives the layers' widths. For other changes, use network.",
}


def our_name(name: str, as_flag: bool = False) -> str:
    """A sentence, with a leading space, that gives our name for a setting; empty if unknown."""
    name = name.lstrip("-").casefold().replace("-", "_")
    if name not in _OURS:
        return ""
    ours = f"--{_OURS[name].replace('_', '-')}" if as_flag else repr(_OURS[name])
    return f" In Upslope, use {ours}. {_DIFFERENCES.get(name, '')}".rstrip()
