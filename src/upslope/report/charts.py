"""Line charts, as the coordinates that `templates/chart.html` draws.

A plotting library would add over a second to every run, and its text would shrink with the page.
Here, positions are percentages of the plot, so the browser fits it to any width.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from upslope.arrays import Array

MAX_POINTS = 250
"""A line with more points is thinned to this many."""

_Y_MARGIN = 0.04
"""The room above and below the lines, as a share of their range."""
_MAX_TICKS = 6
_FLAT_RANGE = 1e-4
"""Values that differ by less than this share of their size are drawn as a flat line."""
_NEARLY_ZERO = 1e-100
_SUFFIXES = {"G": 1e9, "M": 1e6, "k": 1e3}


@dataclass(frozen=True)
class Curve:
    """One curve of a chart, in the units of its data."""

    x: Array
    y: Array
    band: Array | None = None
    """The lower and the upper edge of a shade around the line, `[2, point]`."""
    label: str = ""
    series: int = 0
    """Picks the colour, and the dashes."""


class Axis(NamedTuple):
    """The range of values that one side of a plot spans."""

    low: float
    high: float
    ticks: dict[float, str]
    """Each tick's label, by its percentage of the way from `low` to `high`."""

    def percentages(self, values: Array) -> Array:
        """Return how far along the axis each value lies, from 0 to 100."""
        return 100 * (values - self.low) / (self.high - self.low)


class Shape(NamedTuple):
    """A line, with its coordinates as SVG's `points` attribute takes them."""

    line: Curve
    points: str
    outline: str
    """The polygon around the line's band. It is empty if there is no band."""


class Chart(NamedTuple):
    """All that the template needs to draw one plot."""

    x: Axis
    y: Axis
    shapes: list[Shape]


def chart(lines: Sequence[Curve]) -> Chart | None:
    """Lay out lines on shared axes, with x from 0. Returns None if no line has a point."""
    drawn_lines = []
    last_x_values = []
    y_values = []
    for line in lines:
        if len(line.x) == 0:
            continue
        last_x_values.append(line.x.max())
        drawn = thinned(line)
        drawn_lines.append(drawn)
        y_values.append(drawn.y)
        if drawn.band is not None:
            y_values.extend(drawn.band)
    if not drawn_lines:
        return None

    all_y = np.concatenate(y_values)
    x_axis = _axis(0, max(last_x_values), margin=0)
    y_axis = _axis(all_y.min(), all_y.max(), margin=_Y_MARGIN)
    return Chart(x_axis, y_axis, [_shape(line, x_axis, y_axis) for line in drawn_lines])


def thinned(line: Curve) -> Curve:
    """Reduce a long line to `MAX_POINTS`, each the mean of an equal stretch of its points.

    The band becomes each stretch's lowest and highest value, so that no spike is lost.
    """
    if len(line.x) <= MAX_POINTS:
        return line
    edges = np.linspace(0, len(line.x), MAX_POINTS + 1).astype(int)
    starts = edges[:-1]
    lengths = np.diff(edges)
    return replace(
        line,
        x=np.add.reduceat(line.x, starts) / lengths,
        y=np.add.reduceat(line.y, starts) / lengths,
        band=np.array([np.minimum.reduceat(line.y, starts), np.maximum.reduceat(line.y, starts)]),
    )


def _shape(line: Curve, x_axis: Axis, y_axis: Axis) -> Shape:
    """Place a line, and the outline of its band, on the axes."""
    points = _svg_points(x_axis.percentages(line.x), y_axis.percentages(line.y))
    if line.band is None:
        return Shape(line, points, outline="")
    # The outline runs to the right along the lower edge, and back along the upper one.
    lower_edge, upper_edge = line.band
    outline_x = np.concatenate([line.x, line.x[::-1]])
    outline_y = np.concatenate([lower_edge, upper_edge[::-1]])
    outline = _svg_points(x_axis.percentages(outline_x), y_axis.percentages(outline_y))
    return Shape(line, points, outline)


def _svg_points(from_left: Array, from_bottom: Array) -> str:
    """Write percentages as SVG's points, such as `0.00,96.30 50.00,3.70`."""
    from_top = 100 - from_bottom
    points = []
    for x, y in zip(from_left, from_top, strict=True):
        points.append(f"{x:.2f},{y:.2f}")
    return " ".join(points)


def _axis(low: float, high: float, margin: float) -> Axis:
    """Make an axis with round ticks that spans the values from `low` to `high`.

    `margin` is the room to add at each end, as a share of that range.
    """
    is_flat = high - low <= max(_FLAT_RANGE * abs(high), _NEARLY_ZERO)
    if is_flat:  # Stretch the axis to 0, or to 1 if the line lies at 0, so that it has a length.
        low = min(0, low)
        high = max(0, high) if abs(high) > _NEARLY_ZERO else 1
    room = margin * (high - low)
    low = low - room
    high = high + room

    spacing = _tick_spacing(high - low)
    ticks = {}
    for multiple in range(math.ceil(low / spacing), math.floor(high / spacing) + 1):
        value = spacing * multiple
        percentage = 100 * (value - low) / (high - low)
        ticks[percentage] = _tick_label(value)
    return Axis(low, high, ticks)


def _tick_spacing(length: float) -> float:
    """Return the distance between the ticks of an axis of this length.

    It is the smallest round number (1, 2 or 5 times a power of ten) that gives at most `_MAX_TICKS`
    ticks.
    """
    power_of_ten = 10.0 ** math.floor(math.log10(length / _MAX_TICKS))
    for factor in 1, 2, 5, 10:
        if length / power_of_ten / factor < _MAX_TICKS:
            return power_of_ten * factor
    return power_of_ten * 20


def _tick_label(value: float) -> str:
    """Write a number briefly, such as `250k` or `−0.5`."""
    for suffix, unit in _SUFFIXES.items():
        if unit <= abs(value) < 1000 * unit:
            return _tick_label(value / unit) + suffix
    return f"{value:.6g}".replace("-", "−")
