"""Holds any observation as an element of one array.

A Dict or Tuple space is a tree, whose *leaves* are the plain spaces. A *path* is the keys that lead
to one, such as `("camera", 0)`, and a plain space is its own leaf at the path `()`. A tree's
observations become NumPy records with one field for each leaf, so code that stores, stacks or
shuffles them sees one array, as it does for a plain space.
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
"""The most values of a discrete space. Each is an input or an output of the network."""

MIN_SIDE = 8
"""The shortest side of an image. A smaller grid is read as a vector."""

DROP_UNSUPPORTED = "upslope.wrappers:DropUnsupported"


class Layout:
    """Packs the observations of one space into arrays.

    Raises `InputError` for a space that no policy can read.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        self.leaves: dict[Path, Leaf] = dict(leaves_of(space, "observation"))
        _require_supported(self.leaves)
        self.nested = isinstance(space, Dict | Tuple)
        fields = [_storage_dtype(leaf) for leaf in self.leaves.values()]
        self.dtype = record_dtype(fields) if self.nested else fields[0]
        """`np.empty(count, dtype)` holds that many observations."""
        self._shape = self.dtype.shape
        self._base = self.dtype.base
        self.ready_shape: tuple[int, ...] | None = None
        """An observation that is an array of real numbers with this shape can be stored without a
        call of `pack`. It is None if `pack` is always needed: for a Dict or Tuple space, and for
        uint8 images, whose pixels must be checked."""
        if not self.nested and self._base != np.uint8:
            self.ready_shape = self._shape

    def pack(self, observation: Any, batch: tuple[int, ...] = ()) -> Array:
        """Return an env's observation as an array, which may be the env's own memory.

        With a `batch` shape, each leaf holds that many observations, stacked. Raises `ValueError`
        if the observation does not fit the space.
        """
        if not self.nested:
            return _read_leaf(observation, batch + self._shape, self._base, path=())
        records = np.zeros(batch, self.dtype)
        for path, column in zip(self.leaves, columns(records), strict=True):
            column[...] = _read_leaf(value_at(observation, path), column.shape, column.dtype, path)
        return records


def _require_supported(leaves: dict[Path, Any]) -> None:
    """Raise `InputError` for the first leaf of an observation space that no policy can read."""
    for path, leaf in leaves.items():
        if not is_supported(leaf):
            advice = "Convert it with a gymnasium.ObservationWrapper."
            if any(is_supported(other) for other in leaves.values()):
                advice = (
                    "If the policy needs it, convert it with a gymnasium.ObservationWrapper. "
                    f"To drop it, add --wrapper {DROP_UNSUPPORTED} (in Python, to wrappers)."
                )
            raise InputError(
                f"The observation space {leaf!s:.200}{path_text(path)} is not supported: it should "
                "be a Box, Discrete, MultiDiscrete or MultiBinary of one number or more, or a Dict "
                f"or Tuple of those. {advice}"
            )
        # A MultiDiscrete has `nvec`, a Discrete or MultiBinary has `n`, and a Box has neither. The
        # counts are summed as floats, because the sum of huge integers could overflow.
        value_counts = getattr(leaf, "nvec", getattr(leaf, "n", 0))
        if np.sum(value_counts, dtype=float) > MAX_CHOICES:
            raise InputError(
                f"The observation space {leaf!s:.200}{path_text(path)} has over {MAX_CHOICES:,} "
                "values, and each needs an input of its own. If they are a quantity, use a Box. If "
                "each stands for several things, such as a row and a column, use MultiDiscrete."
            )


def _storage_dtype(leaf: Leaf) -> np.dtype[Any]:
    """Return the type, with its shape, in which this leaf's observations are kept.

    Images are kept as uint8 or float32, to save memory. All other numbers are kept as float64,
    whatever type their space declares.
    """
    shape = leaf.shape or ()
    if not is_image(leaf):
        return np.dtype((np.float64, shape))
    if leaf.dtype == np.uint8:
        return np.dtype((np.uint8, shape))
    return np.dtype((np.float32, shape))


def _read_leaf(value: Any, shape: tuple[int, ...], dtype: np.dtype[Any], path: Path) -> Array:
    """Return one leaf's value as an array that has this shape and can be stored as `dtype`.

    Raises `ValueError` if the value has another shape, holds anything but real numbers, or is to be
    stored as uint8 and does not fit. `path` names the leaf in those errors.
    """
    array = np.asarray(value)
    if array.shape != shape:
        raise ValueError(
            f"an observation has shape {array.shape}{path_text(path)}, but its space says {shape}"
        )
    if array.dtype.kind not in "biuf":  # Booleans, integers, unsigned integers and floats
        for item in array.ravel().tolist():
            if isinstance(item, str | bytes | complex) or not hasattr(item, "__float__"):
                raise ValueError(
                    f"an observation holds {item!r:.80}{path_text(path)}, "
                    "which is not a real number"
                )
    is_stored_as_bytes = dtype.itemsize == 1
    if is_stored_as_bytes and array.dtype != dtype:
        is_no_byte = array != np.clip(array, 0, 255).round()
        if is_no_byte.any():
            raise ValueError(
                f"an observation holds the pixel {array[is_no_byte][0]}{path_text(path)}, but its "
                "space says uint8"
            )
    return array


# Records


def record_dtype(fields: list[np.dtype[Any]]) -> np.dtype[Any]:
    """Return the type of a record with these fields, which are named `f0`, `f1` and so on."""
    return np.dtype([(f"f{index}", field) for index, field in enumerate(fields)], align=True)


def columns(records: Array) -> list[Array]:
    """Return a view of each field of a record array. A plain array is its own only column."""
    names = records.dtype.names
    if names is None:
        return [records]
    return [records[name] for name in names]


# Trees of spaces


def children_of(space: Space[Any]) -> dict[Any, Space[Any]]:
    """Return the spaces in a Dict by key, or those in a Tuple by index. A leaf has none."""
    if isinstance(space, Dict):
        return space.spaces
    if isinstance(space, Tuple):
        return dict(enumerate(space))
    return {}


def with_children(space: Space[Any], children: dict[Any, Space[Any]]) -> Space[Any]:
    """Return a Dict or a Tuple, as `space` is, that holds these children in their order."""
    if isinstance(space, Dict):
        return Dict(list(children.items()))  # Given a dict, Gymnasium would sort the keys.
    return Tuple(children.values())


def leaves_of(space: Space[Any], role: str, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    """Yield each leaf with its path, in the space's own order.

    `role` is "observation" or "action", and names the space in errors.
    """
    if len(path) > MAX_DEPTH:
        raise InputError(f"The {role} space nests over {MAX_DEPTH} deep. Flatten part of it.")
    children = children_of(space)
    if not children:
        yield path, space
    for key, child in children.items():
        if not isinstance(key, str | int):
            raise InputError(f"The {role} space has the key {key!r}. Make it a string.")
        yield from leaves_of(child, role, (*path, key))


def is_supported(leaf: Space[Any]) -> bool:
    """Say whether a leaf is one of the four plain kinds of space, and has at least one number."""
    if not isinstance(leaf, Box | Discrete | MultiDiscrete | MultiBinary):
        return False
    return 0 not in (leaf.shape or ())


def nest(space: Space[Any], leaves: Iterator[Any]) -> Any:
    """Put one value for each leaf, in the leaves' order, into the dicts and tuples of the space."""
    if isinstance(space, Dict):
        return {key: nest(child, leaves) for key, child in space.items()}
    if isinstance(space, Tuple):
        return tuple(nest(child, leaves) for child in space)
    return next(leaves)


def value_at(observation: Any, path: Path) -> Any:
    """Return what a nested observation holds at a path. Raises `ValueError` if there is nothing."""
    part = observation
    try:
        for key in path:
            part = part[key]
    except (LookupError, TypeError):
        shown = list(part) if isinstance(part, Mapping) else part
        raise ValueError(f"an observation has nothing{path_text(path)}: {shown!r:.80}") from None
    return part


def path_text(path: Path) -> str:
    """Write a path for a message, as in " at ['camera'][0]". The empty path gives no text."""
    if not path:
        return ""
    return " at " + "".join(f"[{key!r}]" for key in path)


# Images


def is_image(space: Space[Any]) -> bool:
    """Say whether a space holds images, which a policy reads with convolutions.

    It must be a Box whose height and width are at least `MIN_SIDE`. Such a Box holds images if its
    bounds are 0 and 255. If it has three axes or more, it is also enough that its type is uint8, or
    that its bounds are 0 and 1.
    """
    if not isinstance(space, Box) or len(space.shape) < 2 or 0 in space.shape:
        return False
    if min(sides_of(space.shape)) < MIN_SIDE:
        return False
    if _runs_from_zero_to(255, space):
        return True
    return len(space.shape) >= 3 and (space.dtype == np.uint8 or _runs_from_zero_to(1, space))


def _runs_from_zero_to(top: int, box: Box) -> bool:
    """Say whether every number of a Box has the bounds 0 and `top`."""
    return bool((box.low == 0).all() and (box.high == top).all())


def top_of(image: Any) -> float:
    """Return the brightest that a pixel of this Box may be, or 1 if that is 0."""
    return float(image.high.max()) or 1


def channels_last(shape: tuple[int, ...]) -> bool:
    """Guess whether an image's shape ends in `[height, width, channel]`, or has the channels first.

    Only the last three axes matter. If two neighbours among them are equally long, those are the
    height and the width, as in `(4, 84, 84)`. Otherwise the channels are the shorter of the first
    and the last, as in `(210, 160, 3)`. Earlier axes, such as stacked frames, are channels too.
    """
    if len(shape) < 3:
        return False
    first, middle, last = shape[-3:]
    if middle == last:
        return False
    if first == middle:
        return True
    return last < first


def sides_of(shape: tuple[int, ...]) -> tuple[int, ...]:
    """Return the height and the width of an image of this shape."""
    if channels_last(shape):
        return shape[-3:-1]
    return shape[-2:]
