"""Pictures of the two tasks. Points are complex numbers, and the unit circle fills the picture."""

import cmath
import math

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from upslope.arrays import Array

SIDE = 400
_FINE = 2 * SIDE
"""It is drawn larger and then reduced, which smooths the edges."""
_UNIT = 0.42 * _FINE
_FAINT, _INK, _AGENT, _TARGET = "#c9d0d8", "#1b2430", "#2f7ed8", "#e8830c"
_LABELLED_NODES = 48


def dial(target: float, angle: float | None) -> Array:
    canvas = _Canvas()
    canvas.disc(0, 1, "white", _FAINT)
    canvas.disc(cmath.rect(1, target), 0.09, _TARGET, _TARGET)
    if angle is not None:
        canvas.line([0, cmath.rect(1, angle)], _AGENT, 12)
    canvas.disc(0, 0.045, _AGENT, _AGENT)
    return canvas.pixels()


def network(links: Array, route: list[int], goal: int) -> Array:
    canvas, nodes = _Canvas(), len(links)
    places = [cmath.rect(1, math.tau * (0.25 - node / nodes)) for node in range(nodes)]
    for one, other in np.argwhere(np.triu(links)):
        canvas.line([places[one], places[other]], _FAINT, 3)
    canvas.line([places[node] for node in route], _AGENT, 10)
    for node, place in enumerate(places):
        fill = {goal: _TARGET, route[-1]: _AGENT}.get(node, "white")
        edge = _TARGET if node == goal else _AGENT if node in route else _FAINT
        canvas.disc(place, min(0.1, 2.8 / nodes) if fill == "white" else 0.1, fill, edge)
        if nodes <= _LABELLED_NODES:
            canvas.text(place, str(node), _INK if fill == "white" else "white")
    return canvas.pixels()


class _Canvas:
    def __init__(self) -> None:
        self._image = Image.new("RGB", (_FINE, _FINE), "white")
        self._draw, self._font = ImageDraw.Draw(self._image), ImageFont.load_default(28)

    def line(self, points: list[complex], colour: str, width: int) -> None:
        self._draw.line(list(map(_pixel, points)), colour, width)

    def disc(self, centre: complex, radius: float, fill: str, edge: str) -> None:
        corner = radius * (1 - 1j)
        self._draw.ellipse([_pixel(centre - corner), _pixel(centre + corner)], fill, edge, 4)

    def text(self, centre: complex, text: str, colour: str) -> None:
        self._draw.text(_pixel(centre), text, colour, self._font, anchor="mm")

    def pixels(self) -> Array:
        return np.array(self._image.reduce(_FINE // SIDE))


def _pixel(point: complex) -> tuple[float, float]:
    return _FINE / 2 + _UNIT * point.real, _FINE / 2 - _UNIT * point.imag
