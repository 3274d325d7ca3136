"""Plans the one block of float32 memory in which the fused learner runs a network.

A *place* is an offset into that block. A pass takes a *chunk* of samples at a time, few enough that
their activations stay in the CPU's cache. A *table* is a list of places, through which a matrix
product finds its rows or its terms.
"""

from dataclasses import dataclass

import numpy as np

from upslope.arrays import Array, aligned_zeros
from upslope.backends.numba.vectors import TILE_ROWS

CACHE_LINE = 16
"""In float32 numbers."""

_MAX_SIZE = 2**32
"""The parameters' places are stored as uint32."""


@dataclass
class Units:
    """A layer's inputs or outputs for one chunk, which lie in the memory as `[sample, size]`."""

    start: int
    size: int
    """The numbers for each sample, with any padding."""
    places: Array
    """`[height, width, channel]`: where each unit lies within a sample."""
    ones: int
    """Where a block of ones of the same shape starts. They are the inputs that a bias weighs."""
    gradient: int | None = None
    """Where the loss's gradient at these units starts. Observations have none."""
    accumulates: bool = True
    """Whether that gradient is a sum of several products, and so has to start from zero."""


class MemoryPlan:
    """Hands out places in the memory, and collects the tables, before any memory exists."""

    def __init__(self, chunk: int) -> None:
        self.chunk = chunk
        self.units: list[Units] = []
        self._size = 0
        self._tables: list[Array] = []
        self._table_entries = 0

    def allocate(self, size: int) -> int:
        """Reserve this many numbers, and return their place, which starts a cache line."""
        start = self._size
        self._size += round_up(size, CACHE_LINE)
        if self._size >= _MAX_SIZE:
            raise MemoryError
        return start

    def allocate_units(self, places: Array, size: int) -> Units:
        """Reserve `size` numbers for each sample of a chunk, with the units at these `places`."""
        start = self.allocate(self.chunk * size)
        ones = self.allocate(self.chunk * size)
        units = Units(start=start, size=size, places=places, ones=ones)
        self.units.append(units)
        return units

    def add_table(self, places: Array) -> int:
        """Add a table of these places, and return where it starts in `joined_tables`."""
        # A product works on several rows at once, and so may read past the table's last entry.
        padding = np.full(TILE_ROWS, places.flat[-1])
        self._tables += [places.ravel().astype(np.int64), padding]
        start = self._table_entries
        self._table_entries += places.size + TILE_ROWS
        return start

    def add_sample_table(self, start: int, sample_size: int, places: Array) -> int:
        """Add a table of the same `places` within each sample of a chunk that lies at `start`.

        For example, `(100, 10, [0, 3])` gives the table `100, 103, 110, 113, 120, ...`.
        """
        sample_starts = start + sample_size * np.arange(self.chunk)
        return self.add_table(sample_starts[:, None] + places.ravel())

    def joined_tables(self) -> Array:
        """Return all tables, end to end."""
        return np.concatenate(self._tables)

    def new_memory(self) -> Array:
        """Return a block of memory as planned. Each thread needs its own."""
        memory = aligned_zeros(self._size)
        for units in self.units:
            memory[units.ones : units.ones + self.chunk * units.size] = 1
        return memory

    def views(self, memory: Array, units: Units) -> tuple[Array, Array]:
        """Return views of these units and of their gradient, each `[sample, units.size]`."""
        assert units.gradient is not None
        size = self.chunk * units.size
        activations = memory[units.start : units.start + size]
        gradient = memory[units.gradient : units.gradient + size]
        return activations.reshape(self.chunk, -1), gradient.reshape(self.chunk, -1)


def round_up(size: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `size`."""
    return size + -size % multiple
