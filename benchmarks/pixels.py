"""PPO on Pong's pixels: steps a second beside Stable-Baselines3's.

Both sides use every core. A turn's first update is not timed, and nor is making the envs.
"""

import argparse
import math
import statistics
import time
from pathlib import Path
from typing import Any, NamedTuple

import ale_py  # noqa: F401  Registers the games.
import machine
import stable_baselines3
from stable_baselines3.common.env_util import make_atari_env
from stable_baselines3.common.torch_layers import BaseFeaturesExtractor, NatureCNN
from stable_baselines3.common.vec_env import VecFrameStack

import upslope
from upslope.backends.torch.trunks import FEATURES, Convolutions
from upslope.config.file import read_config
from upslope.config.run import RunConfig

EXAMPLE = RunConfig.from_flat(read_config(Path(__file__).parents[1] / "examples/pong-ppo.toml"))
UPDATES = 4


class Recipe(NamedTuple):
    algorithm: upslope.PPO
    side: int
    nature: bool
    """Whether the network is SB3's default, or Upslope's."""


RECIPES = {
    "Upslope's": Recipe(EXAMPLE.algorithm, EXAMPLE.env_options["img_height"], nature=False),
    # Those of RL Baselines3 Zoo for Atari.
    "SB3's": Recipe(upslope.PPO(envs=8, horizon=128, epochs=4, lr=2.5e-4, hidden=()), 84, True),
}


class UpslopeConvolutions(BaseFeaturesExtractor):
    def __init__(self, space: Any) -> None:
        super().__init__(space, FEATURES)
        self.convolutions = Convolutions(space.shape)

    def forward(self, images: Any) -> Any:
        return self.convolutions(images)


def peer_speed(recipe: Recipe, seed: int) -> float:
    settings, batch = recipe.algorithm, recipe.algorithm.envs * recipe.algorithm.horizon
    envs = make_atari_env(
        EXAMPLE.env, settings.envs, seed, wrapper_kwargs={"screen_size": recipe.side}
    )
    network = NatureCNN if recipe.nature else UpslopeConvolutions
    model = stable_baselines3.PPO(
        "CnnPolicy",
        VecFrameStack(envs, 4),
        n_steps=settings.horizon,
        batch_size=batch // settings.minibatches,
        n_epochs=settings.epochs,
        learning_rate=settings.lr,
        # SB3's initialization fails on channels-last weights, which Upslope's network has.
        policy_kwargs={"features_extractor_class": network, "net_arch": [], "ortho_init": False},
        device="cpu",
        seed=seed,
    ).learn(batch)
    started = time.perf_counter()
    model.learn(UPDATES * batch, reset_num_timesteps=False)
    return UPDATES * batch / (time.perf_counter() - started)


def upslope_speed(recipe: Recipe, seed: int) -> float:
    algorithm = recipe.algorithm.replace(target_kl=math.inf)
    first, *_, last = upslope.train(
        EXAMPLE.env,
        algorithm,
        steps=(1 + UPDATES) * algorithm.envs * algorithm.horizon,
        seed=seed,
        env_options={"img_height": recipe.side, "img_width": recipe.side},
        network=NatureCNN if recipe.nature else None,
        device="cpu",
    ).metrics
    return (last["step"] - first["step"]) / (last["seconds"] - first["seconds"])


def compare(title: str, ours: tuple[float, ...], theirs: tuple[float, ...]) -> None:
    ratios = [mine / peer for mine, peer in zip(ours, theirs, strict=True)]
    print(
        f"| {title} | {statistics.median(ours):,.0f} | {statistics.median(theirs):,.0f} "
        f"| {statistics.median(ratios):.1f} ({min(ratios):.1f} to {max(ratios):.1f}) |"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    print(machine.describe("ale-py", "stable-baselines3"), end="\n\n")

    turns = [
        [side(recipe, seed) for recipe in RECIPES.values() for side in (upslope_speed, peer_speed)]
        for seed in range(rounds)
    ]
    ours, peer_with_ours, ours_with_theirs, theirs = zip(*turns, strict=True)
    print("| Settings | Upslope | SB3 | Times SB3 (range) |\n|---|--:|--:|--:|")
    compare("Both with Upslope's", ours, peer_with_ours)
    compare("Both with SB3's", ours_with_theirs, theirs)
    compare("Each with its own", ours, theirs)


if __name__ == "__main__":
    main()
