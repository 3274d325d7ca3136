"""What Stable-Baselines3 and CleanRL call Upslope's settings, so that an error can translate."""

_UPSLOPE_NAMES = {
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
    "eval_freq": "eval_every",
    "n_eval_episodes": "eval_episodes",
    "reward_threshold": "stop_at",
}

_UNSUPPORTED = {
    "use_sde": "Continuous actions get independent noise at each step.",
    "sde_sample_freq": "Continuous actions get independent noise at each step.",
    "clip_range_vf": "Values are never clipped.",
    "clip_vloss": "Values are never clipped.",
    "use_rms_prop": "The optimizer is Adam, or in GePPO, SOAP.",
    "rms_prop_eps": "The optimizer is Adam, or in GePPO, SOAP.",
    "optimizer_class": "The optimizer is Adam, or in GePPO, SOAP.",
    "activation_fn": "The layers are tanh. For others, give a network of your own.",
    "ortho_init": "The first weights are always orthogonal.",
    "log_std_init": "A Gaussian's deviation starts at a quarter of the action's range.",
    "stats_window_size": "The means are over the last 32 episodes.",
    "tensorboard_log": "Every run folder has TensorBoard's events.",
    "verbose": "The command shows its progress, and in Python, on_update gets each row.",
}
"""The settings that Upslope lacks, each with what it does instead."""

_DIFFERENCES = {
    "batch_size": "It is the number of minibatches, and not their size: envs × horizon ÷ the size.",
    "anneal_lr": "It is the rate at the last step: 0 to anneal, or the same as lr for a constant.",
    "normalize_advantage": "It applies to the whole rollout, and not to each minibatch.",
    "norm_adv": "It applies to the whole rollout, and not to each minibatch.",
    "eval_freq": "It counts the steps of all envs together.",
    "policy_kwargs": "It gives the layers' widths. For other changes, use network.",
}
"""What else to say where Upslope's setting does not mean quite the same."""


def advise_on_foreign_name(name: str, as_flag: bool = False) -> str:
    """Return a sentence, with a leading space, that translates another library's name for a
    setting. For `n_envs` it is " In Upslope, use 'envs'." For an unknown name it is empty."""
    name = name.lstrip("-").casefold().replace("-", "_")
    if name in _UNSUPPORTED:
        return f" It is unsupported in Upslope. {_UNSUPPORTED[name]}"
    if name not in _UPSLOPE_NAMES:
        return ""
    spelling = repr(_UPSLOPE_NAMES[name])
    if as_flag:
        spelling = "--" + _UPSLOPE_NAMES[name].replace("_", "-")
    advice = f" In Upslope, use {spelling}."
    if name in _DIFFERENCES:
        advice += f" {_DIFFERENCES[name]}"
    return advice
