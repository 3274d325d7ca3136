"""Records a policy's episodes as a GIF of bounded size, with no screen."""

import io
import os
import sys
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cache, partial
from typing import Any

import numpy as np
from gymnasium.vector import VectorEnv
from PIL import Image, ImageDraw, ImageFont
from rich.text import Text

from upslope.config.run import EvalConfig
from upslope.envs.lookup import EnvSource, find_env
from upslope.envs.make import close_env
from upslope.envs.old_gym import five_values, render_mode_of, rendered, start
from upslope.errors import InputError, describe, refusing
from upslope.evaluation.episodes import play
from upslope.evaluation.players import AgentPlayer
from upslope.policy.model import Agent

ENOUGH_SECONDS = 8
"""Short episodes follow one another until the film is so long."""


MAX_FRAMES = 500
"""For one episode. A longer one is thinned evenly, and so plays faster."""
MAX_SIDE = 400
MAX_RATE = 25
"""Frames a second. Browsers slow down a GIF that asks for much more."""

_PAUSE_MS = 600
_CELL = (11, 20)
_TEXT_SIZE = (200, 100)


class GifWriter:
    def __init__(self, steps_a_second: float) -> None:
        self._first_stride = max(1, round(steps_a_second / MAX_RATE))
        self._frame_ms = max(20, min(round(1000 * self._first_stride / steps_a_second), 2000))
        self._stride = self._first_stride
        self._episode: list[Image.Image] = []
        self._frames: list[tuple[Image.Image, int]] = []

    @property
    def seconds(self) -> float:
        return sum(duration for _, duration in self._frames) / 1000

    def wants(self, step: int) -> bool:
        return step % self._stride == 0

    def add(self, frame: Any) -> None:
        self._episode.append(picture(frame).quantize(64, Image.Quantize.FASTOCTREE))

    def thin(self) -> None:
        if len(self._episode) > MAX_FRAMES:
            self._episode, self._stride = self._episode[::2], 2 * self._stride

    def end_episode(self) -> None:
        *earlier, last = self._episode
        self._frames += [(frame, self._frame_ms) for frame in earlier]
        self._frames.append((last, self._frame_ms + _PAUSE_MS))
        self._episode, self._stride = [], self._first_stride

    def gif(self) -> bytes:
        frames, durations = zip(*self._frames, strict=True)
        size = max(frame.width for frame in frames), max(frame.height for frame in frames)
        first, *others = (frame.crop((0, 0, *size)) for frame in frames)
        file = io.BytesIO()
        first.save(file, "GIF", save_all=True, append_images=others, duration=durations, loop=0)
        return file.getvalue()


def film(
    agent: Agent,
    env: str,
    options: dict[str, Any],
    wrappers: Sequence[str],
    eval_config: EvalConfig,
    deterministic: bool = True,
) -> bytes:
    """A GIF of an evaluation's first episodes. They are played again, so no score changes."""
    os.environ.setdefault("SDL_VIDEODRIVER", "dummy")
    os.environ.setdefault("SDL_AUDIODRIVER", "dummy")
    os.environ.setdefault("PYGAME_HIDE_SUPPORT_PROMPT", "1")
    if sys.platform == "linux" and not os.environ.get("DISPLAY"):
        os.environ.setdefault("MUJOCO_GL", "egl")

    def source(**more: Any) -> EnvSource:
        return find_env(
            env, options | more, agent.origin.preprocessing, scoring=True, wrappers=wrappers
        )

    plain = source()
    with refusing(f"The env {plain.label} could not be made"):
        close_env(first := plain.make(1))
        make = partial(_renderable, source, render_mode_of(first))
        writer = GifWriter(_check_rendering(make(), plain.label))
    filmed = replace(plain, make=lambda _: _filmed(make(), writer))
    for index in range(eval_config.episodes):
        one = EvalConfig(episodes=1, seed=eval_config.seed + index)
        play(AgentPlayer(agent, deterministic), filmed, one)
        writer.end_episode()
        if writer.seconds >= ENOUGH_SECONDS:
            break
    return writer.gif()


def _renderable(source: Callable[..., EnvSource], mode: str) -> Any:
    with suppress(TypeError):  # It may take no such argument.
        return source(render_mode=mode).make(1)
    env = source().make(1)
    getattr(env, "unwrapped", env).render_mode = mode
    return env


def _check_rendering(env: Any, label: str) -> float:
    """Refuse an env that cannot draw one frame. Returns its steps a second."""
    try:
        start(env, 0)
        picture(_frame(env))
    except Exception as error:
        raise InputError(f"{label} cannot be filmed: {_advice(error)}") from error
    finally:
        close_env(env)
    metadata = getattr(env, "metadata", {})
    return float(metadata.get("render_fps") or metadata.get("video.frames_per_second") or 10)


def _advice(error: Exception) -> str:
    if isinstance(missing := error.__cause__ or error, ModuleNotFoundError):
        name = str(missing.name).partition(".")[0]
        package = {"pygame": "pygame-ce", "cv2": "opencv-python-headless"}.get(name, name)
        return f"its renderer needs {name}. Install it with: pip install {package}"
    if isinstance(error, NotImplementedError):
        return "it does not render. Give it a render() that returns an RGB array, or text."
    if "mujoco" in sys.modules:
        return (
            f"{describe(error)}. With no screen, MuJoCo needs EGL: on Debian or Ubuntu, install "
            "libegl1 and libgl1-mesa-dri."
        )
    return describe(error)


def _filmed(env: Any, writer: GifWriter) -> Any:
    """Frames are taken inside `step`, since the env is reset as soon as its episode ends."""
    step, count = env.step, 0

    def step_and_shoot(action: Any) -> Any:
        nonlocal count
        if count == 0:
            writer.add(_frame(env))
        result, count = step(action), count + 1
        _, _, terminated, truncated, _ = five_values(result)
        if np.ravel(terminated)[0] or np.ravel(truncated)[0]:
            writer.add(_frame(env))
        elif writer.wants(count):
            writer.add(_frame(env))
            writer.thin()
        return result

    env.step = step_and_shoot
    return env


def _frame(env: Any) -> Any:
    frame = rendered(env)
    return frame[0] if isinstance(env, VectorEnv) else frame


def picture(frame: Any) -> Image.Image:
    """From what `render` returns: text, or an image of 0 to 255, or in floats, of 0 to 1."""
    if isinstance(frame, str):
        return _typed(frame)
    pixels = np.asarray(frame)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]
    is_picture = pixels.ndim >= 2 and pixels.shape[2:] in [(), (3,), (4,)]
    if pixels.dtype.kind not in "biuf" or not is_picture:
        given = f"an array of shape {pixels.shape}" if pixels.ndim else f"{frame!r:.60}"
        raise ValueError(f"render() should return a [height, width, 3] array or text, not {given}")
    if pixels.dtype != np.uint8:
        unit = pixels.dtype.kind in "bf" and pixels.max() <= 1
        pixels = (pixels * (255.0 if unit else 1.0)).clip(0, 255).astype(np.uint8)
    image = Image.fromarray(pixels).convert("RGB")
    if (side := max(image.size)) > MAX_SIDE:
        image.thumbnail((MAX_SIDE, MAX_SIDE), Image.Resampling.BOX)
        return image
    zoom = MAX_SIDE // side  # A grid world may have one pixel for each cell.
    return image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)


def _typed(text: str) -> Image.Image:
    """On a grid, as in a terminal. What has a colour of any kind is marked."""
    (width, height), (columns, rows) = _CELL, _TEXT_SIZE
    lines = Text.from_ansi(text.expandtabs()).split()[:rows]
    longest = min(columns, max(map(len, lines), default=0))
    image = Image.new("RGB", (width * (longest + 2), height * (len(lines) + 1)), "white")
    draw, font = ImageDraw.Draw(image), _font()
    for row, line in enumerate(lines):
        for column, letter in enumerate(line.plain[:columns]):
            x, y = width * (column + 1.5), height * (row + 1)
            if any(span.start <= column < span.end for span in line.spans):
                draw.rectangle(
                    (x - width / 2, y - height / 2, x + width / 2, y + height / 2), "gold"
                )
            draw.text((x, y), letter, "black", font, anchor="mm")
    return image


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Pillow's own has no arrows, blocks or box corners, so a terminal's comes first."""
    for name in "DejaVuSansMono.ttf", "Menlo.ttc", "consola.ttf":
        with suppress(OSError):
            return ImageFont.truetype(name, 18)
    return ImageFont.load_default(15)
