"""Makes Atari games, on the native vector env of the Arcade Learning Environment (ALE).

The id decides whether actions are sticky, which means that the emulator sometimes repeats the last
action in place of the new one. They are in `ALE/Pong-v5`, and are not in `PongNoFrameskip-v4`. Both
kinds of id get the same preprocessing.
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
"""With these options an episode is a whole game, and its return is the game's score."""
DEFAULTS = PREPROCESSING | _WHOLE_GAMES

_RAW_SCREEN: dict[str, Any] = {
    "img_height": 210,
    "img_width": 160,
    "grayscale": False,
    "stack_num": 1,
}
"""With these options an observation is the console's screen, as a player would see it."""

_FRAMES_PER_SECOND = 60
_SEED_LIMIT = 2**30
"""ALE holds a seed in a signed 32-bit integer, and adds each env's index to it."""
_MAX_SIZE = 1024
"""The emulator may crash if an image's height, width or `stack_num` is not from 1 to this."""


def register_games(env_id: str) -> None:
    """Register ALE's ids. If ALE is not installed, refuse an `env_id` that looks like one."""
    try:
        import ale_py  # noqa: F401
    except ImportError:
        if re.search(r"^ale/|noframeskip", env_id, re.IGNORECASE):
            raise InputError(
                f"{env_id} is an Atari game, which needs the atari extra. {how_to_install('atari')}"
            ) from None


def is_game(spec: EnvSpec, options: dict[str, Any]) -> bool:
    """Return whether an id is to be made by `make_games`.

    The option `obs_type` asks for ALE's plain env instead, which has no preprocessing.
    """
    wants_plain_env = "obs_type" in spec.kwargs or "obs_type" in options
    return spec.entry_point == "ale_py.env:AtariEnv" and not wants_plain_env


def game_options(
    spec: EnvSpec, preprocessing: dict[str, Any], options: dict[str, Any], scoring: bool
) -> dict[str, Any]:
    """Merge and check the options for `make_games`.

    The user's `options` override a saved policy's `preprocessing`, which overrides the defaults.
    The user may turn on reward clipping, or have a lost life end the episode. Those options are
    turned off again when `scoring`, so that an evaluation reports the scores of whole games.
    """
    if not isinstance(spec.kwargs["frameskip"], int):
        raise InputError(
            f"{spec.id} skips a random number of frames, which ALE's vector env cannot. Use "
            f"{spec.name}NoFrameskip-v4 or ALE/{spec.name}-v5."
        )
    merged = spec.kwargs | DEFAULTS
    for name, value in preprocessing.items():
        if name in PREPROCESSING:
            merged[name] = value
    merged |= options
    if scoring:
        merged |= _WHOLE_GAMES

    for name in "img_height", "img_width", "stack_num":
        size = merged[name]
        if type(size) is not int or not 1 <= size <= _MAX_SIZE:
            raise InputError(f"{name} cannot be {size!r}: use a whole number, 1 to {_MAX_SIZE}.")
    return merged


def warning_for(options: dict[str, Any]) -> str | None:
    """Return a warning if a game's options would not do what the user probably expects."""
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
    """Make a vector env of `count` copies of a game, from the result of `game_options`."""
    from ale_py import AtariVectorEnv

    class Games(AtariVectorEnv):
        """ALE's vector env, made to accept a seed of any size."""

        # ALE writes to `metadata`, and would otherwise change the dict that all VectorEnvs share.
        metadata: dict[str, Any] = {}  # noqa: RUF012

        def reset(self, *, seed: Any = None, options: Any = None) -> Any:
            if seed is not None:
                seed = seed % _SEED_LIMIT
            return super().reset(seed=seed, options=options)

    if render_mode not in (None, "rgb_array"):
        raise InputError("Atari games have no window. To watch one, use upslope eval --gif.")
    games = Games(num_envs=count, **options)
    if render_mode is None:
        return games
    games.metadata["render_fps"] = _FRAMES_PER_SECOND / options["frameskip"]
    twin_options = options | _RAW_SCREEN
    return _Rendered(games, twin=Games(num_envs=count, **twin_options))


class _Rendered(VectorWrapper):
    """Adds `render`, which ALE's vector env lacks.

    A second vector env, the `twin`, is given the same seeds and actions. Its observations are
    full-sized colour screens, so they serve as the pictures.
    """

    def __init__(self, games: VectorEnv[Any, Any, Any], twin: VectorEnv[Any, Any, Any]) -> None:
        super().__init__(games)
        self._twin = twin

    def reset(self, *, seed: Any = None, options: Any = None) -> Any:
        self._screens, _ = self._twin.reset(seed=seed, options=options)
        return self.env.reset(seed=seed, options=options)

    def step(self, actions: Any) -> Any:
        self._screens = self._twin.step(actions)[0]  # The observations
        return self.env.step(actions)

    def render(self) -> Any:
        """Return each game's screen, which is the only frame in the twin's stack."""
        return self._screens[:, 0]
