"""Atari games, on the Arcade Learning Environment's native vector env.

An id gives the protocol: sticky actions for `ALE/Pong-v5`, none for `PongNoFrameskip-v4`. Both are
preprocessed alike.
"""

import re
from typing import Any

from gymnasium.envs.registration import EnvSpec
from gymnasium.vector import VectorEnv, VectorWrapper

from upslope.errors import InputError
from upslope.extras import how_to_install

PREPROCESSING = {
    "img_height": 84,
    "img_width": 84,
    "grayscale": True,
    "stack_num": 4,
    "frameskip": 4,
    "maxpool": True,
    "use_fire_reset": True,
    "full_action_space": False,
}
"""The options that decide what a policy sees and does, with their defaults."""

_WHOLE_GAMES = {"reward_clipping": False, "episodic_life": False, "life_loss_info": False}
DEFAULTS = PREPROCESSING | _WHOLE_GAMES
_SCREEN: dict[str, Any] = {"img_height": 210, "img_width": 160, "grayscale": False, "stack_num": 1}
_SEEDS = 2**30


def register_games(env_id: str) -> None:
    """Importing ALE registers its ids. Without it, an id that looks like one is refused."""
    try:
        import ale_py  # noqa: F401
    except ImportError:
        if re.search(r"^ale/|noframeskip", env_id, re.IGNORECASE):
            raise InputError(
                f"{env_id} is an Atari game, which needs the atari extra. {how_to_install('atari')}"
            ) from None


def is_game(spec: EnvSpec, options: dict[str, Any]) -> bool:
    """`obs_type` asks for ALE's plain env, which has no preprocessing."""
    return spec.entry_point == "ale_py.env:AtariEnv" and "obs_type" not in spec.kwargs | options


def game_options(
    spec: EnvSpec, preprocessing: dict[str, Any], options: dict[str, Any], scoring: bool
) -> dict[str, Any]:
    """Rewards are clipped and lives end episodes only if the user asks, and never for a score."""
    if not isinstance(spec.kwargs["frameskip"], int):
        raise InputError(
            f"{spec.id} skips a random number of frames, which ALE's vector env cannot. Use "
            f"{spec.name}NoFrameskip-v4 or ALE/{spec.name}-v5."
        )
    known = {name: value for name, value in preprocessing.items() if name in PREPROCESSING}
    chosen = spec.kwargs | DEFAULTS | known | options
    for name in "img_height", "img_width", "stack_num":  # The emulator crashes on some others.
        if type(chosen[name]) is not int or not 1 <= chosen[name] <= 1024:
            raise InputError(f"{name} cannot be {chosen[name]!r}: use a whole number, 1 to 1024.")
    return chosen | _WHOLE_GAMES if scoring else chosen


def warning_for(options: dict[str, Any]) -> str | None:
    if not options["episodic_life"]:
        return None
    return (
        "episodic_life is on, and ALE's vector env then restarts the whole game after each lost "
        "life, so the policy only ever plays a first life. The usual EpisodicLifeEnv wrapper ends "
        "the episode and plays on. For that, give life_loss_info=true in its place."
    )


def make_games(
    count: int, /, render_mode: str | None = None, **options: Any
) -> VectorEnv[Any, Any, Any]:
    from ale_py import AtariVectorEnv

    class Games(AtariVectorEnv):
        # ALE writes to `metadata`, and would otherwise change the dict that all VectorEnvs share.
        metadata: dict[str, Any] = {}  # noqa: RUF012

        def reset(self, *, seed: Any = None, options: Any = None) -> Any:
            return super().reset(seed=None if seed is None else seed % _SEEDS, options=options)

    if render_mode not in (None, "rgb_array"):
        raise InputError("Atari games have no window. To watch one, use upslope eval --gif.")
    games = Games(num_envs=count, **options)
    if render_mode is None:
        return games
    games.metadata["render_fps"] = 60 / options["frameskip"]
    return _Rendered(games, Games(num_envs=count, **options | _SCREEN))


class _Rendered(VectorWrapper):
    """ALE's vector env cannot render, so a twin plays the same games at the screen's own size."""

    def __init__(self, games: VectorEnv[Any, Any, Any], twin: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(games)
        self._twin = twin

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self._screens = self._twin.reset(seed=seed, options=options)[0]
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        self._screens = self._twin.step(actions)[0]
        return self.env.step(actions)

    def render(self) -> Any:
        return self._screens[:, 0]
