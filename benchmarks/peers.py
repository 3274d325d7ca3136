"""PPO in the other libraries. Each is imported only when asked for, and wants a process of its
own: RLtools, with MKL, refuses to share one with torch."""

from collections.abc import Callable
from contextlib import redirect_stdout
from importlib import import_module
from io import StringIO
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from gymnasium.wrappers import RescaleAction, TransformAction

NAMES = {"SB3": "stable_baselines3", "sbx": "sbx", "RLtools": "rltools"}

NATIVE_CARTPOLE = {
    "path": str(Path(__file__).with_name("rltools_cartpole")),
    "observation_dim": 4,
    "action_dim": 1,
}

Make = Callable[[], gymnasium.Env]


def baselines_model(peer: str, make: Make, envs: int, seed: int, **settings: Any) -> Any:
    """SB3's or sbx's. With no Monitor and no VecNormalize, it does less work than Upslope."""
    from stable_baselines3.common.vec_env import DummyVecEnv

    algorithm = import_module(NAMES[peer]).PPO
    return algorithm("MlpPolicy", DummyVecEnv([make] * envs), device="cpu", seed=seed, **settings)


def rltools_loop(make: Make, name: str, seed: int, native: bool = False, **settings: Any) -> Any:
    """Each `step()` is one update. It is compiled under `name`, in the temporary folder. The
    `native` env is CartPole in C++."""
    import rltools

    seeds = np.random.default_rng(seed)

    def continuous() -> gymnasium.Env:
        """Its PPO takes only actions from −1 to 1, so a sign picks one of two choices."""
        env = make()
        env.reset(seed=int(seeds.integers(2**31)))
        if env.action_space == Discrete(2):
            return TransformAction(env, lambda action: int(action[0] > 0), Box(-1, 1, (1,)))
        return RescaleAction(env, np.float32(-1), np.float32(1))

    limit = make().spec.max_episode_steps
    with redirect_stdout(StringIO()):
        module = rltools.PPO(
            NATIVE_CARTPOLE if native else continuous,
            interface_name=name,
            enable_evaluation=False,
            EPISODE_STEP_LIMIT=limit,
            **settings,
        )
    return module.State(seed)
