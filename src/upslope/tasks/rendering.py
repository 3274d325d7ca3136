"""Pictures of the two tasks. Points are complex numbers, and the unit circle fills the picture."""

import cmath
import math

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from upslope.arrays import Array

_SIDE_PIXELS = 400
_OVERSAMPLING = 2
"""A picture is drawn this much larger and then reduced, which smooths its edges."""
_CANVAS_PIXELS = _OVERSAMPLING * _SIDE_PIXELS
_PIXELS_PER_UNIT = 0.42 * _CANVAS_PIXELS

_BACKGROUND = "white"
_FAINT = "#c9d0d8"
_INK = "#1b2430"
_AGENT = "#2f7ed8"
_TARGET = "#e8830c"

_NODE_RADIUS = 0.1
_MAX_LABELLED_NODES = 48
"""With more, the nodes are too small to hold their numbers."""


def draw_dial(target: float, angle: float | None) -> Array:
    """Draw a dial with a dot at the target's angle, and a hand at the agent's, if it has acted."""
    canvas = _Canvas()
    canvas.disc(0, radius=1, fill=_BACKGROUND, outline=_FAINT)
    canvas.disc(cmath.rect(1, target), radius=0.09, fill=_TARGET, outline=_TARGET)
    if angle is not None:
        canvas.line([0, cmath.rect(1, angle)], _AGENT, width=12)
    canvas.disc(0, radius=0.045, fill=_AGENT, outline=_AGENT)
    return canvas.pixels()


def draw_network(links: Array, route: list[int], goal: int) -> Array:
    """Draw the nodes clockwise from the top, their `[node, node]` links, and the route so far."""
    nodes = len(links)
    centres = []
    for node in range(nodes):
        turns = 0.25 - node / nodes
        centres.append(cmath.rect(1, math.tau * turns))
    uncrowded_radius = min(_NODE_RADIUS, 2.8 / nodes)  # Neighbours are 2π / nodes apart.

    canvas = _Canvas()
    for start, end in np.argwhere(np.triu(links)):
        canvas.line([centres[start], centres[end]], _FAINT, width=3)
    canvas.line([centres[node] for node in route], _AGENT, width=10)

    highlights = {goal: _TARGET, route[-1]: _AGENT}
    outlines = dict.fromkeys(route, _AGENT) | {goal: _TARGET}
    for node, centre in enumerate(centres):
        outline = outlines.get(node, _FAINT)
        if node in highlights:
            canvas.disc(centre, _NODE_RADIUS, highlights[node], outline)
            label_colour = _BACKGROUND
        else:
            canvas.disc(centre, uncrowded_radius, _BACKGROUND, outline)
            label_colour = _INK
        if nodes <= _MAX_LABELLED_NODES:
            canvas.text(centre, str(node), label_colour)
    return canvas.pixels()


class _Canvas:
    """A square picture with 0 at its centre. Widths are in pixels, and all else is in units."""

    def __init__(self) -> None:
        self._image = Image.new("RGB", (_CANVAS_PIXELS, _CANVAS_PIXELS), _BACKGROUND)
        self._draw = ImageDraw.Draw(self._image)
        self._font = ImageFont.load_default(size=28)

    def line(self, points: list[complex], colour: str, width: int) -> None:
        self._draw.line([_to_pixel(point) for point in points], colour, width)

    def disc(self, centre: complex, radius: float, fill: str, outline: str) -> None:
        to_bottom_right = radius * (1 - 1j)
        box = [_to_pixel(centre - to_bottom_right), _to_pixel(centre + to_bottom_right)]
        self._draw.ellipse(box, fill, outline, width=4)

    def text(self, centre: complex, text: str, colour: str) -> None:
        self._draw.text(_to_pixel(centre), text, colour, self._font, anchor="mm")

    def pixels(self) -> Array:
        """Return the finished picture, `[height, width, 3]`."""
        return np.array(self._image.reduce(_OVERSAMPLING))


def _to_pixel(point: complex) -> tuple[float, float]:
    """Return a point's distances from the left and from the top of the canvas."""
    middle = _CANVAS_PIXELS / 2
    return middle + _PIXELS_PER_UNIT * point.real, middle - _PIXELS_PER_UNIT * point.imag
