"""The ways to train that `good_policy.py` compares.

Each is a function of an env's id, a number of steps, a seed and a `watch`, and returns a policy.
It calls `watch(step, get_policy)` between updates, and stops once that returns False.
"""

from functools import partial


def train_upslope(env, steps, seed, watch, algorithm=None, **settings):
    """Train with the class that `algorithm` names, or with none named."""
    import upslope
    from upslope.config.algorithms import algorithm_named

    def on_update(row, training):
        return watch(row["step"], lambda: training.policy)

    chosen = algorithm_named(algorithm or "auto")(**settings)
    return upslope.train(env, chosen, steps=steps, seed=seed, on_update=on_update).policy


# RL Baselines3 Zoo's tuned settings for PPO, from its `hyperparams/ppo.yml`.
WIDE_RELU = {"log_std_init": -2, "ortho_init": False, "net_arch": [256, 256], "relu": True}
ZOO = {
    "Pendulum-v1": {
        "envs": 4,
        "normalize": False,
        "n_steps": 1024,
        "gamma": 0.9,
        "learning_rate": 1e-3,
        "use_sde": True,
        "sde_sample_freq": 4,
    },
    "InvertedDoublePendulum-v5": {
        "batch_size": 512,
        "n_steps": 128,
        "gamma": 0.98,
        "learning_rate": 1.55454e-4,
        "ent_coef": 1.05057e-6,
        "clip_range": 0.4,
        "gae_lambda": 0.8,
        "vf_coef": 0.695929,
    },
    "MountainCar-v0": {"envs": 16, "n_steps": 16, "gae_lambda": 0.98, "n_epochs": 4},
    "MountainCarContinuous-v0": {
        "batch_size": 256,
        "n_steps": 8,
        "gamma": 0.9999,
        "learning_rate": 7.77e-5,
        "ent_coef": 0.00429,
        "clip_range": 0.1,
        "gae_lambda": 0.9,
        "max_grad_norm": 5,
        "vf_coef": 0.19,
        "use_sde": True,
        "policy_kwargs": {"log_std_init": -3.29, "ortho_init": False},
    },
    "LunarLander-v3": {
        "envs": 16,
        "normalize": False,
        "n_steps": 1024,
        "gae_lambda": 0.98,
        "gamma": 0.999,
        "n_epochs": 4,
        "ent_coef": 0.01,
    },
    "HalfCheetah-v5": {
        "n_steps": 512,
        "gamma": 0.98,
        "learning_rate": 2.0633e-5,
        "ent_coef": 4.01762e-4,
        "clip_range": 0.1,
        "n_epochs": 20,
        "gae_lambda": 0.92,
        "max_grad_norm": 0.8,
        "vf_coef": 0.58096,
        "policy_kwargs": WIDE_RELU,
    },
    "Hopper-v5": {
        "batch_size": 32,
        "n_steps": 512,
        "gamma": 0.999,
        "learning_rate": 9.80828e-5,
        "ent_coef": 0.00229519,
        "n_epochs": 5,
        "gae_lambda": 0.99,
        "max_grad_norm": 0.7,
        "vf_coef": 0.835671,
        "policy_kwargs": WIDE_RELU,
    },
}


def train_sb3_ppo(env, steps, seed, watch):
    """Train Stable-Baselines3's PPO with the Zoo's settings for this env."""
    import torch
    from stable_baselines3 import PPO
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    torch.set_num_threads(1)  # A second thread slows networks this small.
    settings = dict(ZOO[env])
    envs = make_vec_env(env, settings.pop("envs", 1), seed)
    if settings.pop("normalize", True):
        envs = VecNormalize(envs, gamma=settings.get("gamma", 0.99))
    network = dict(settings.pop("policy_kwargs", {}))
    if network.pop("relu", False):
        network["activation_fn"] = torch.nn.ReLU
    model = PPO("MlpPolicy", envs, seed=seed, device="cpu", policy_kwargs=network, **settings)
    return _learn(model, steps, watch)


def train_sb3_sac(env, steps, seed, watch):
    """Train Stable-Baselines3's SAC with its defaults."""
    import torch
    from stable_baselines3 import SAC

    torch.set_num_threads(1)
    return _learn(SAC("MlpPolicy", env, seed=seed, device="cpu"), steps, watch)


def _learn(model, steps, watch):
    """Train a model of Stable-Baselines3's, and return a function from observation to action."""
    normalizer = model.get_vec_normalize_env()

    def act(observation):
        if normalizer is not None:
            observation = normalizer.normalize_obs(observation)
        return model.predict(observation, deterministic=True)[0]

    model.learn(steps, callback=lambda *_: watch(model.num_timesteps, lambda: act))
    return act


train_geppo = partial(train_upslope, algorithm="geppo")

CONTESTANTS = {
    "default": train_upslope,
    "PPO": partial(train_upslope, algorithm="ppo"),
    "PPO, no floor": partial(train_upslope, algorithm="ppo", std_floor=0),
    "SB3 PPO": train_sb3_ppo,
    "SB3 SAC": train_sb3_sac,
    # GePPO without one of its parts. With no reuse, it takes as many steps, on the newest rollout.
    "Adam": partial(train_geppo, optimizer="adam", lr=2e-3),
    "no reuse": partial(train_geppo, reuse=1, epochs=8),
    "no decay": partial(train_geppo, weight_decay=0),
    "no bonus": partial(train_geppo, exploration=0),
}
