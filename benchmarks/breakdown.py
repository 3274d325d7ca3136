"""Where the time of PPO's loop goes."""

from pathlib import Path
from typing import Any

import machine
from stopwatch import timing

import upslope
from upslope.algorithm import loop
from upslope.backends.numba.learner import FusedLearner
from upslope.backends.torch.learner import AutogradLearner
from upslope.config.file import read_config
from upslope.config.run import RunConfig
from upslope.envs.gymnasium_vector import VectorEnvs
from upslope.envs.sync import SyncEnvs
from upslope.policy.distributions import Categorical, Gaussian
from upslope.policy.observation_encoder import Encoder

PONG = RunConfig.from_flat(read_config(Path(__file__).parents[1] / "examples/pong-ppo.toml"))
PARTS = {
    "Env": [(SyncEnvs, "step"), (VectorEnvs, "step")],
    "Acting": [
        (Encoder, "encode"),
        *((learner, "act") for learner in (FusedLearner, AutogradLearner)),
        *((distribution, "to_env") for distribution in (Categorical, Gaussian)),
    ],
    "Update": [(loop, "_estimate_advantages"), (loop, "_optimize")],
}
DEFAULTS = upslope.PPO(env_workers=0)
CASES: list[tuple[str, str, Any, dict[str, Any]]] = [
    ("CartPole-v1", "8 × 128, 4 epochs", DEFAULTS.replace(envs=8, horizon=128, epochs=4), {}),
    ("CartPole-v1", "256 × 32, 4 epochs", DEFAULTS.replace(envs=256, horizon=32, epochs=4), {}),
    ("CartPole-v1", "defaults", DEFAULTS, {}),
    ("Pendulum-v1", "defaults", DEFAULTS, {}),
    ("LunarLander-v3", "defaults", DEFAULTS, {}),
    ("Hopper-v5", "defaults", DEFAULTS, {}),
    (PONG.env, "the example's", PONG.algorithm, PONG.env_options),
]
UPDATES = 20


def main() -> None:
    print(f"\n{machine.describe()}\n")
    print(f"| Env | Settings | Steps a second | {' | '.join(PARTS)} | The rest |")
    print(f"|---|---|{'--:|' * (len(PARTS) + 2)}")
    for env, title, algorithm, options in CASES:
        upslope.train(env, algorithm, steps=1, env_options=options)
        steps = UPDATES * algorithm.envs * algorithm.horizon
        with timing(PARTS) as spent:
            last = upslope.train(env, algorithm, steps=steps, env_options=options).metrics[-1]
        parts = [*spent.values(), last["seconds"] - spent.total()]
        shares = " | ".join(f"{part / last['seconds']:.0%}" for part in parts)
        print(f"| {env} | {title} | {last['step'] / last['seconds']:,.0f} | {shares} |", flush=True)


if __name__ == "__main__":
    main()
