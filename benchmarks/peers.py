"""Set up PPO in the libraries that Upslope is compared with.

Each is imported only when asked for, and wants a process of its own: RLtools, with MKL, refuses to
share one with torch.
"""

from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path

import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import RescaleAction, TransformAction

MODULES = {"SB3": "stable_baselines3", "sbx": "sbx", "RLtools": "rltools"}

NATIVE_CARTPOLE = {
    "path": str(Path(__file__).with_name("rltools_cartpole")),
    "observation_dim": 4,
    "action_dim": 1,
}


def baselines_model(peer, make_env, envs, seed, **settings):
    """Return the PPO of "SB3" or of "sbx", on `envs` copies of the env.

    With no Monitor and no VecNormalize, it does less work than Upslope.
    """
    from stable_baselines3.common.vec_env import DummyVecEnv

    library = import_module(MODULES[peer])
    vector_env = DummyVecEnv([make_env] * envs)
    return library.PPO("MlpPolicy", vector_env, device="cpu", seed=seed, **settings)


def rltools_loop(make_env, name, seed, native=False, **settings):
    """Return RLtools' training loop, whose `step()` makes one update.

    It is compiled under `name`, in the temporary folder. With `native`, the env is CartPole in C++.
    """
    import rltools

    rng = np.random.default_rng(seed)

    def make_continuous_env():
        """RLtools' PPO takes only actions from −1 to 1, so a sign picks one of two choices."""
        env = make_env()
        env.reset(seed=int(rng.integers(2**31)))
        if env.action_space == Discrete(2):
            return TransformAction(env, lambda action: int(action[0] > 0), Box(-1, 1, (1,)))
        return RescaleAction(env, np.float32(-1), np.float32(1))

    step_limit = make_env().spec.max_episode_steps
    with redirect_stdout(StringIO()):
        module = rltools.PPO(
            NATIVE_CARTPOLE if native else make_continuous_env,
            interface_name=name,
            enable_evaluation=False,
            EPISODE_STEP_LIMIT=step_limit,
            **settings,
        )
    return module.State(seed)
