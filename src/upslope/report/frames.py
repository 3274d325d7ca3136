"""Turns whatever an env's `render` returns, pixels or text, into a picture for a GIF."""

from contextlib import suppress
from functools import cache
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont
from rich.text import Text

from upslope.arrays import Array

_MAX_SIDE_PIXELS = 400
_CHANNEL_SHAPES = ((), (3,), (4,))
"""The valid ends of a frame's shape, after its height and width: for grey, RGB and RGBA."""

_LETTER_WIDTH = 11
_LETTER_HEIGHT = 20
_MAX_TEXT_COLUMNS = 200
_MAX_TEXT_LINES = 100


def picture(frame: Any) -> Image.Image:
    """Make a picture of a rendered frame. Raises `ValueError` if it is neither text nor pixels."""
    if isinstance(frame, str):
        return _draw_text(frame)
    image = Image.fromarray(_pixel_bytes(frame)).convert("RGB")
    longest_side = max(image.size)
    if longest_side > _MAX_SIDE_PIXELS:
        image.thumbnail((_MAX_SIDE_PIXELS, _MAX_SIDE_PIXELS), Image.Resampling.BOX)
        return image
    zoom = _MAX_SIDE_PIXELS // longest_side  # A grid world may have one pixel for each cell.
    return image.resize((image.width * zoom, image.height * zoom), Image.Resampling.NEAREST)


def _pixel_bytes(frame: Any) -> Array:
    """Return a frame's pixels from 0 to 255. Truth values, and floats up to 1, are scaled up."""
    pixels = np.asarray(frame)
    if pixels.ndim == 3 and pixels.shape[2] == 1:
        pixels = pixels[..., 0]

    holds_numbers = pixels.dtype.kind in "biuf"  # Bool, int, unsigned int or float.
    has_picture_shape = pixels.ndim >= 2 and pixels.shape[2:] in _CHANNEL_SHAPES
    if not (holds_numbers and has_picture_shape):
        given = f"an array of shape {pixels.shape}" if pixels.ndim else f"{frame!r:.60}"
        raise ValueError(f"render() should return a [height, width, 3] array or text, not {given}")

    if pixels.dtype == np.uint8:
        return pixels
    scale = 1.0
    is_bool_or_float = pixels.dtype.kind in "bf"
    if is_bool_or_float and pixels.max() <= 1:
        scale = 255.0
    return np.asarray((pixels * scale).clip(0, 255), np.uint8)


def _draw_text(text: str) -> Image.Image:
    """Draw text on a grid, as a terminal does. Any letter that has a colour is marked in gold."""
    lines = Text.from_ansi(text.expandtabs()).split()[:_MAX_TEXT_LINES]
    longest_line = max((len(line) for line in lines), default=0)
    columns = min(_MAX_TEXT_COLUMNS, longest_line)
    # The margins are one letter at each side, and half a line at the top and at the bottom.
    size = (_LETTER_WIDTH * (columns + 2), _LETTER_HEIGHT * (len(lines) + 1))
    image = Image.new("RGB", size, "white")
    draw = ImageDraw.Draw(image)

    for row, line in enumerate(lines):
        top = _LETTER_HEIGHT * (row + 0.5)
        for column, letter in enumerate(line.plain[:_MAX_TEXT_COLUMNS]):
            left = _LETTER_WIDTH * (column + 1)
            is_coloured = any(span.start <= column < span.end for span in line.spans)
            if is_coloured:
                draw.rectangle((left, top, left + _LETTER_WIDTH, top + _LETTER_HEIGHT), "gold")
            centre = (left + _LETTER_WIDTH / 2, top + _LETTER_HEIGHT / 2)
            draw.text(centre, letter, "black", _font(), anchor="mm")
    return image


@cache
def _font() -> ImageFont.FreeTypeFont | ImageFont.ImageFont:
    """Load a terminal's font, or else Pillow's own, which has no arrows, blocks or box corners."""
    for name in "DejaVuSansMono.ttf", "Menlo.ttc", "consola.ttf":
        with suppress(OSError):
            return ImageFont.truetype(name, size=18)
    return ImageFont.load_default(size=15)
