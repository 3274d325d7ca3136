"""Measure PPO's steps a second on Pong's pixels, beside Stable-Baselines3's.

Both sides use every core. A turn's first update is not timed, and nor is making the envs.
"""

import argparse
import math
import statistics
import time
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import ale_py  # noqa: F401  Registers the games.
import machine
import stable_baselines3
from metrics import speed_after_first_update
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from stable_baselines3.common.vec_env import VecFrameStack
from tables import median_and_range, paired_ratios, print_row

import upslope
from upslope.backends.torch.trunks import FEATURES, Convolutions
from upslope.config.file import read_config
from upslope.config.run import RunConfig

EXAMPLE = RunConfig.from_flat(read_config(Path(__file__).parents[1] / "examples/pong-ppo.toml"))
TIMED_UPDATES = 4


class Recipe(NamedTuple):
    """Settings, an image size and a network, with which either library can train."""

    algorithm: upslope.PPO
    image_side: int
    network: type | None  # None stands for Upslope's convolutions.


RECIPES = {
    "Upslope's": Recipe(EXAMPLE.algorithm, EXAMPLE.env_options["img_height"], network=None),
    # These are the settings of RL Baselines3 Zoo for Atari, and SB3's default network.
    "SB3's": Recipe(
        upslope.PPO(envs=8, horizon=128, epochs=4, lr=2.5e-4, hidden=()),
        image_side=84,
        network=NatureCNN,
    ),
}


class UpslopeConvolutions(BaseFeaturesExtractor):
    """Upslope's convolutions, in the form that SB3 takes."""

    def __init__(self, space):
        super().__init__(space, FEATURES)
        self.convolutions = Convolutions(space.shape)

    def forward(self, images):
        return self.convolutions(images)


def sb3_speed(recipe, seed):
    settings = recipe.algorithm
    rollout_steps = settings.envs * settings.horizon
    envs = make_atari_env(
        EXAMPLE.env, settings.envs, seed, wrapper_kwargs={"screen_size": recipe.image_side}
    )
    model = stable_baselines3.PPO(
        "CnnPolicy",
        VecFrameStack(envs, 4),
        n_steps=settings.horizon,
        batch_size=rollout_steps // settings.minibatches,
        n_epochs=settings.epochs,
        learning_rate=settings.lr,
        policy_kwargs={
            "features_extractor_class": recipe.network or UpslopeConvolutions,
            "net_arch": [],
            # SB3's initialization fails on channels-last weights, which Upslope's network has.
            "ortho_init": False,
        },
        device="cpu",
        seed=seed,
    )
    model.learn(rollout_steps)
    timed_steps = TIMED_UPDATES * rollout_steps
    started = time.perf_counter()
    model.learn(timed_steps, reset_num_timesteps=False)
    return timed_steps / (time.perf_counter() - started)


def upslope_speed(recipe, seed):
    algorithm = recipe.algorithm.replace(target_kl=math.inf)
    run = upslope.train(
        EXAMPLE.env,
        algorithm,
        steps=(1 + TIMED_UPDATES) * algorithm.envs * algorithm.horizon,
        seed=seed,
        env_options={"img_height": recipe.image_side, "img_width": recipe.image_side},
        network=recipe.network,
        device="cpu",
    )
    return speed_after_first_update(run.metrics)


def print_comparison(title, upslope_speeds, sb3_speeds):
    print_row(
        title,
        f"{statistics.median(upslope_speeds):,.0f}",
        f"{statistics.median(sb3_speeds):,.0f}",
        median_and_range(paired_ratios(upslope_speeds, sb3_speeds), ".1f"),
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(machine.describe("ale-py", "stable-baselines3"), end="\n\n")

    upslope_speeds = defaultdict(list)
    sb3_speeds = defaultdict(list)
    for seed in range(arguments.rounds):
        for name, recipe in RECIPES.items():
            upslope_speeds[name].append(upslope_speed(recipe, seed))
            sb3_speeds[name].append(sb3_speed(recipe, seed))

    print("| Settings | Upslope | SB3 | Times SB3 (range) |\n|---|--:|--:|--:|")
    for name in RECIPES:
        print_comparison(f"Both with {name}", upslope_speeds[name], sb3_speeds[name])
    print_comparison("Each with its own", upslope_speeds["Upslope's"], sb3_speeds["SB3's"])


if __name__ == "__main__":
    main()
