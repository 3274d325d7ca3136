"""Records a policy's episodes as a GIF of bounded size, with no screen."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from PIL import Image

from upslope.config.run import EvalConfig
from upslope.envs.lookup import EnvSource, find_env
from upslope.envs.make import close_env
from upslope.envs.old_gym import five_values, render_mode_of, rendered, start
from upslope.errors import InputError, describe, refusing
from upslope.evaluation.episodes import play
from upslope.evaluation.players import AgentPlayer
from upslope.policy.model import Agent
from upslope.report.frames import picture

MAX_FRAMES = 500
"""The most frames of one episode. A longer one is thinned evenly, and so plays faster."""

_ENOUGH_SECONDS = 8
"""Short episodes follow one another until the GIF is this long."""
_MAX_FRAMES_A_SECOND = 25
"""Browsers slow down a GIF that asks for many more."""
_DEFAULT_STEPS_A_SECOND = 10
_SHORTEST_FRAME_MS = 20
_LONGEST_FRAME_MS = 2000
_PAUSE_AFTER_EPISODE_MS = 600
_COLOURS_PER_FRAME = 64

_PACKAGE_OF_MODULE = {"pygame": "pygame-ce", "cv2": "opencv-python-headless"}


def record_gif(
    agent: Agent,
    env: str,
    options: dict[str, Any],
    wrappers: Sequence[str],
    eval_config: EvalConfig,
    deterministic: bool = True,
) -> bytes:
    """Return a GIF of the agent playing the first episodes of an evaluation.

    The episodes are played anew for the GIF, so that rendering cannot affect the evaluation's
    scores. `env`, `options` and `wrappers` say which env to make.
    """
    _render_without_a_screen()

    # A source is an env's label, with a function `make(copies)` that creates the env.
    def find_source(**extra_options: str) -> EnvSource:
        preprocessing = agent.origin.preprocessing
        all_options = options | extra_options
        return find_env(env, all_options, preprocessing, scoring=True, wrappers=wrappers)

    source = find_source()
    with refusing(f"The env {source.label} could not be made"):
        # This first env is made only to read which render modes it offers.
        plain_env = source.make(1)
        close_env(plain_env)
        render_mode = render_mode_of(plain_env)
        rendering_env = _make_rendering_env(find_source, render_mode)
        _require_rendering(rendering_env, source.label)
        writer = _GifWriter(_steps_a_second(rendering_env))

    def make_filmed_env(_copies: int) -> Any:
        filmed_env = _make_rendering_env(find_source, render_mode)
        _film_each_step(filmed_env, writer)
        return filmed_env

    filmed_source = replace(source, make=make_filmed_env)
    for episode in range(eval_config.episodes):
        one_episode = EvalConfig(episodes=1, seed=eval_config.seed + episode)
        play(AgentPlayer(agent, deterministic), filmed_source, one_episode)
        writer.end_episode()
        if writer.seconds >= _ENOUGH_SECONDS:
            break
    return writer.encode()


class _GifWriter:
    """Collects the frames of episodes, at a rate and in a number that a GIF can hold.

    The *stride* is the number of env steps from one frame to the next.
    """

    def __init__(self, steps_a_second: float) -> None:
        self._first_stride = max(1, round(steps_a_second / _MAX_FRAMES_A_SECOND))
        self._stride = self._first_stride
        real_time_ms = round(1000 * self._first_stride / steps_a_second)
        self._frame_ms = max(_SHORTEST_FRAME_MS, min(real_time_ms, _LONGEST_FRAME_MS))
        self._episode_frames: list[Image.Image] = []
        self._frames: list[Image.Image] = []
        self._durations_ms: list[int] = []

    @property
    def seconds(self) -> float:
        """How long the episodes that have ended take to play."""
        return sum(self._durations_ms) / 1000

    def wants_frame(self, step: int) -> bool:
        """Say whether the current episode gets a frame after this many steps."""
        return step % self._stride == 0

    def add(self, frame: Any) -> None:
        """Add a frame, as `render` returned it, to the current episode."""
        image = picture(frame).quantize(_COLOURS_PER_FRAME, Image.Quantize.FASTOCTREE)
        self._episode_frames.append(image)

    def thin_if_too_long(self) -> None:
        """Drop every other frame, and double the stride, if the episode has too many."""
        if len(self._episode_frames) > MAX_FRAMES:
            self._episode_frames = self._episode_frames[::2]
            self._stride *= 2

    def end_episode(self) -> None:
        """Add the current episode to the GIF, with a pause on its last frame."""
        self._frames += self._episode_frames
        self._durations_ms += [self._frame_ms] * len(self._episode_frames)
        self._durations_ms[-1] += _PAUSE_AFTER_EPISODE_MS
        self._episode_frames = []
        self._stride = self._first_stride

    def encode(self) -> bytes:
        """Return the GIF, which loops for ever. Smaller frames are padded to the largest."""
        width = 0
        height = 0
        for frame in self._frames:
            width = max(width, frame.width)
            height = max(height, frame.height)
        padded = [frame.crop((0, 0, width, height)) for frame in self._frames]
        file = io.BytesIO()
        padded[0].save(
            file,
            "GIF",
            save_all=True,
            append_images=padded[1:],
            duration=self._durations_ms,
            loop=0,
        )
        return file.getvalue()


def _render_without_a_screen() -> None:
    """Tell pygame and MuJoCo to draw in memory, unless the user has chosen otherwise."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")


def _make_rendering_env(find_source: Callable[..., EnvSource], render_mode: str) -> Any:
    """Make one env that renders in this mode.

    `render_mode` is passed to the env's constructor. If the constructor has no such argument, it is
    set as an attribute afterwards.
    """
    with suppress(TypeError):
        return find_source(render_mode=render_mode).make(1)
    env = find_source().make(1)
    innermost_env = getattr(env, "unwrapped", env)
    innermost_env.render_mode = render_mode
    return env


def _require_rendering(env: Any, label: str) -> None:
    """Draw one frame, and close the env. Raises `InputError` if that frame cannot be drawn."""
    try:
        start(env, seed=0)
        picture(_render_frame(env))
    except Exception as error:
        raise InputError(f"{label} cannot be filmed: {_explain_failure(error)}") from error
    finally:
        close_env(env)


def _explain_failure(error: Exception) -> str:
    """Say why rendering failed, and what to install or change."""
    cause = error.__cause__ or error
    if isinstance(cause, ModuleNotFoundError):
        module = str(cause.name).partition(".")[0]
        package = _PACKAGE_OF_MODULE.get(module, module)
        return f"its renderer needs {module}. Install it with: pip install {package}"
    if isinstance(error, NotImplementedError):
        return "it does not render. Give it a render() that returns an RGB array, or text."
    if "mujoco" in sys.modules:
        return (
            f"{describe(error)}. With no screen, MuJoCo needs EGL: on Debian or Ubuntu, install "
            "libegl1 and libgl1-mesa-dri."
        )
    return describe(error)


def _steps_a_second(env: Any) -> float:
    """Read how fast an env is meant to be shown, under Gymnasium's key or the old Gym's."""
    metadata = getattr(env, "metadata", {})
    declared = metadata.get("render_fps") or metadata.get("video.frames_per_second")
    return float(declared or _DEFAULT_STEPS_A_SECOND)


def _film_each_step(env: Any, writer: _GifWriter) -> None:
    """Replace the env's `step` with one that also gives frames to the writer.

    They have to be taken inside `step`, since the env is reset as soon as its episode ends.
    """
    original_step = env.step
    steps_taken = 0

    def step_and_film(action: Any) -> Any:
        nonlocal steps_taken
        if steps_taken == 0:
            writer.add(_render_frame(env))
        result = original_step(action)
        steps_taken += 1
        _, _, terminated, truncated, _ = five_values(result)
        has_ended = np.ravel(terminated)[0] or np.ravel(truncated)[0]  # It may be a vector env.
        if has_ended:
            writer.add(_render_frame(env))
        elif writer.wants_frame(steps_taken):
            writer.add(_render_frame(env))
            writer.thin_if_too_long()
        return result

    env.step = step_and_film


def _render_frame(env: Any) -> Any:
    """Render an env, or the first copy in a vector env."""
    frame = rendered(env)
    if isinstance(env, VectorEnv):
        return frame[0]
    return frame
