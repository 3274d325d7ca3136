"""Any observation as an element of one array.

A Dict or Tuple space is a tree, whose *leaves* are the plain spaces. Its observations become NumPy
records with one field for each leaf, so code that stores, stacks or shuffles them sees one array,
as it does for a plain space.
"""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from upslope.arrays import Array
from upslope.errors import InputError

Path = tuple[str | int, ...]
# In quotes, because older Gymnasiums cannot subscript these two.
Leaf: TypeAlias = "Box | Discrete[Any] | MultiDiscrete[Any] | MultiBinary"

MAX_DEPTH = 16
MAX_CHOICES = 2**24
"""In a discrete space. Each is an input or an output of the network."""

DROP_UNSUPPORTED = "upslope.wrappers:DropUnsupported"


class Layout:
    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self.leaves: dict[Path, Leaf] = dict(leaves_of(space, "observation"))
        _require_supported(self.leaves)
        self.nested = isinstance(space, Dict | Tuple)
        fields = [_dtype(leaf) for leaf in self.leaves.values()]
        self.dtype = record_dtype(fields) if self.nested else fields[0]
        """`np.empty(count, dtype)` holds that many observations."""
        self._shape, self._base = self.dtype.shape, self.dtype.base
        self.ready_shape = None if self.nested or self._base == np.uint8 else self._shape
        """An array of real numbers with this shape needs no packing."""

    def pack(self, observation: Any, batch: tuple[int, ...] = ()) -> Array:
        """An observation as the env gives it, or a `batch` of them with each leaf stacked. The
        result may be the env's own memory."""
        if not self.nested:
            return _read(observation, batch + self._shape, self._base, ())
        records = np.zeros(batch, self.dtype)
        for path, column in zip(self.leaves, columns(records), strict=True):
            column[...] = _read(at(observation, path), column.shape, column.dtype, path)
        return records


def record_dtype(fields: list[np.dtype[Any]]) -> np.dtype[Any]:
    return np.dtype([(f"f{index}", field) for index, field in enumerate(fields)], align=True)


def columns(records: Array) -> list[Array]:
    """A view of each field. A plain array is its own only column."""
    names = records.dtype.names
    return [records] if names is None else [records[name] for name in names]


def nest(space: Space[Any], leaves: Iterator[Any]) -> Any:
    """Values for the leaves, in their order, put into the dicts and tuples of the space."""
    if isinstance(space, Dict):
        return {key: nest(child, leaves) for key, child in space.items()}
    if isinstance(space, Tuple):
        return tuple(nest(child, leaves) for child in space)
    return next(leaves)


def leaves_of(space: Space[Any], role: str, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """In the space's own order. `role` is "observation" or "action", for errors."""
    if len(path) > MAX_DEPTH:
        raise InputError(f"The {role} space nests over {MAX_DEPTH} deep. Flatten part of it.")
    if not children_of(space):
        yield path, space
    for key, child in children_of(space).items():
        if not isinstance(key, str | int):
            raise InputError(f"The {role} space has the key {key!r}. Make it a string.")
        yield from leaves_of(child, role, (*path, key))


def children_of(space: Space[Any]) -> dict[Any, Space[Any]]:
    if isinstance(space, Dict):
        return space.spaces
    return dict(enumerate(space)) if isinstance(space, Tuple) else {}


def with_children(space: Space[Any], children: dict[Any, Space[Any]]) -> Space[Any]:
    """A Dict or Tuple like this one, with other children, which keep their order."""
    return Dict(list(children.items())) if isinstance(space, Dict) else Tuple(children.values())


def is_supported(leaf: Space[Any]) -> bool:
    return isinstance(leaf, Box | Discrete | MultiDiscrete | MultiBinary) and all(leaf.shape or ())


def _require_supported(leaves: dict[Path, Any]) -> None:
    for path, leaf in leaves.items():
        if not is_supported(leaf):
            advice = "Convert it with a gymnasium.ObservationWrapper."
            if any(map(is_supported, leaves.values())):
                advice = (
                    "If the policy needs it, convert it with a gymnasium.ObservationWrapper. "
                    f"To drop it, add --wrapper {DROP_UNSUPPORTED} (in Python, to wrappers)."
                )
            raise InputError(
                f"The observation space {leaf!s:.200}{place_of(path)} is not supported: it should "
                "be a Box, Discrete, MultiDiscrete or MultiBinary of one number or more, or a Dict "
                f"or Tuple of those. {advice}"
            )
        if np.sum(getattr(leaf, "nvec", getattr(leaf, "n", 0)), dtype=float) > MAX_CHOICES:
            raise InputError(
                f"The observation space {leaf!s:.200}{place_of(path)} has over {MAX_CHOICES:,} "
                "values, and each needs an input of its own. If they are a quantity, use a Box. If "
                "each stands for several things, such as a row and a column, use MultiDiscrete."
            )


def _dtype(leaf: Leaf) -> np.dtype[Any]:
    """Images stay small. Other numbers are float64, whatever their space claims."""
    pixel = np.uint8 if leaf.dtype == np.uint8 else np.float32
    return np.dtype((pixel if is_image(leaf) else np.float64, leaf.shape or ()))


def at(observation: Any, path: Path) -> Any:
    try:
        for key in path:
            observation = observation[key]
    except (LookupError, TypeError):
        given = list(observation) if isinstance(observation, Mapping) else observation
        raise ValueError(f"an observation has nothing{place_of(path)}: {given!r:.80}") from None
    return observation


def _read(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any], path: Path) -> Array:
    array = np.asarray(value)
    if array.shape != shape:
        raise ValueError(
            f"an observation has shape {array.shape}{place_of(path)}, but its space says {shape}"
        )
    if array.dtype.kind not in "biuf":
        for number in array.ravel().tolist():
            if isinstance(number, str | bytes | complex) or not hasattr(number, "__float__"):
                raise ValueError(
                    f"an observation holds {number!r:.80}{place_of(path)}, which is not a real "
                    "number"
                )
    if dtype.itemsize == 1 and array.dtype != dtype:
        wrong = array != np.clip(array, 0, 255).round()
        if wrong.any():
            raise ValueError(
                f"an observation holds the pixel {array[wrong][0]}{place_of(path)}, but its space "
                "says uint8"
            )
    return array


def place_of(path: Path) -> str:
    return " at " + "".join(f"[{key!r}]" for key in path) if path else ""


MIN_SIDE = 8
"""A smaller grid is read as a vector."""


def is_image(space: Space[Any]) -> bool:
    """A Box with both sides of 8 or more is an image if it runs from 0 to 255. With three axes or
    more, it also is if it is uint8, or runs from 0 to 1."""
    if not isinstance(space, Box) or len(space.shape) < 2 or 0 in space.shape:
        return False
    bounds = (space.low.min(), space.low.max(), space.high.min(), space.high.max())
    deep = len(space.shape) >= 3 and (space.dtype == np.uint8 or bounds == (0, 0, 1, 1))
    return (deep or bounds == (0, 0, 255, 255)) and min(sides_of(space.shape)) >= MIN_SIDE


def top_of(image: Any) -> float:
    """The brightest that a pixel of this Box may be."""
    return float(image.high.max()) or 1


def channels_last(shape: tuple[int, ...]) -> bool:
    """Guess between HWC and CHW from the last three axes. If two neighbours are equal, the third is
    the channels. Otherwise the shorter end is. Earlier axes, such as stacked frames, are channels
    too."""
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    return first == middle != last if middle in (first, last) else last < first


def sides_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    return shape[-3:-1] if channels_last(shape) else shape[-2:]
