"""Reads one field from many records at once: as an array, or as the key of a sort."""

from collections.abc import Iterable
from operator import attrgetter

import numpy as np

from upslope.doctor.analysis.trace import Array, Backward, Op
from upslope.doctor.recorder.events import Event

by_time = attrgetter("time")
"""The key that sorts ops, steps or other events by when they happened."""


def times_of(events: Iterable[Op | Backward | Event]) -> Array:
    """Return the time of each op, backward pass or other event."""
    return np.array([event.time for event in events], int)


def concatenated(records: Iterable[object], field: str) -> Array:
    """Join the arrays that some records hold in one field, end to end."""
    return np.concatenate([getattr(record, field) for record in records])
