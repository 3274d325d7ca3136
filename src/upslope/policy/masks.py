"""Action masks: one truth value for each choice, true where it is legal.

A MultiDiscrete or MultiBinary action is several *groups* of choices, and its mask is theirs, end to
end. So is the mask of a Dict or Tuple action. A Box has no choices, so its mask is empty.
"""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from upslope.arrays import Array
from upslope.errors import InputError
from upslope.policy.observation_layout import (
    MAX_CHOICES,
    Layout,
    Path,
    children_of,
    columns,
    leaves_of,
    place_of,
)
from upslope.text import counted

KEY, PLURAL_KEY = "action_mask", "action_masks"

MASKED = -1e30
"""A masked choice's logit. Its probability is exactly 0, and unlike with −∞, so is `p log p`."""


class Choices:
    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        groups = {path: _counts(leaf) for path, leaf in leaves_of(space, "action")}
        counts = np.concatenate(list(groups.values()))
        if np.sum(counts, dtype=float) > MAX_CHOICES:
            raise InputError(
                f"The action space {space!s:.200} has over {MAX_CHOICES:,} choices, and each needs "
                "an output of its own. Split the action into parts, with MultiDiscrete, or if it "
                "is a quantity, use a Box."
            )
        self.counts = counts.astype(np.int64)
        """The choices in each group."""
        self.edges = np.concatenate([[0], self.counts.cumsum()])
        self.size = int(self.edges[-1])
        self.sizes = {path: int(each.sum()) for path, each in groups.items() if each.size}
        """The choices in each discrete leaf of the space."""

    def read(self, mask: Any) -> Array:
        """One state's mask as users write it: whole, as a sequence of one for each group, or in the
        dicts and tuples of the space. There, a part that is None or absent is all legal."""
        return self._read(mask, self.space, ())

    def by_row(self, batch: Any) -> list[Any]:
        """Splits a batch of masks: a sequence of them, or dicts and tuples with a batch at each
        leaf, as a vector env gives them."""
        return _by_row(batch, self.space)

    def legal(self, numbers: Array) -> Array:
        """`[batch, size]` of 0 and 1, as truth values, with a legal choice in every group."""
        self._require_size(numbers.shape[1], ())
        masks: Array = numbers == 1
        if np.count_nonzero(masks) + np.count_nonzero(numbers == 0) < masks.size:
            stray = numbers[~masks & (numbers != 0)][0]
            raise ValueError(
                f"an action mask holds {stray}. It should hold 1 or True for each legal action, "
                "and 0 or False for the rest"
            )
        if not np.logical_or.reduceat(masks, self.edges[:-1], axis=1).all():
            raise ValueError(
                "an action mask leaves no legal action. End the episode in such a state, or keep "
                "one action legal"
            )
        return masks

    def _read(self, mask: Any, space: Space[Any], path: Path) -> Array:
        if mask is None and path:
            return np.ones(self._size_at(path))
        if (parts := _parts_of(mask, space)) is not None:
            children = children_of(space)
            for key in parts.keys() - children.keys():
                raise ValueError(
                    f"an action mask has the key {key!r}{place_of(path)}, but the action has "
                    f"{', '.join(map(repr, children))}"
                )
            return np.concatenate(
                [self._read(parts.get(key), child, (*path, key)) for key, child in children.items()]
            )
        if isinstance(mask, dict | set):
            raise ValueError(f"an action mask should be a list or an array, and not {mask!r:.80}")
        if isinstance(mask, tuple | list) and mask and np.ndim(mask[0]) > 0:
            groups = [np.ravel(group) for group in mask]
            self._require_order([len(group) for group in groups], path)
            mask = np.concatenate(groups)
        numbers = np.asarray(mask).reshape(-1)
        self._require_size(len(numbers), path)
        return numbers

    def _size_at(self, path: Path) -> int:
        return sum(size for leaf, size in self.sizes.items() if leaf[: len(path)] == path)

    def _require_order(self, given: list[int], path: Path) -> None:
        """Masks of the right sizes in another order would have the right total."""
        for sizes in () if path else (self.counts.tolist(), list(self.sizes.values())):
            if given != sizes and sorted(given) == sorted(sizes):
                raise ValueError(
                    f"the parts of an action mask have {given} entries, but those of "
                    f"{self.space!s:.200} have {sizes} choices. Follow that order, or for a Dict, "
                    "give a dict"
                )

    def _require_size(self, entries: int, path: Path) -> None:
        if entries == (size := self._size_at(path) if path else self.size):
            return
        if path and size == 0:
            raise ValueError(
                f"an action mask has entries{place_of(path)}, where the action is a Box. Masks "
                "apply to the discrete parts: give None there"
            )
        is_stack = entries > size > 1 and entries % size == 0
        raise ValueError(
            f"an action mask needs one entry for each of the {counted(size, 'action')}"
            f"{place_of(path)}, and this one has {entries}"
            + ". If a wrapper stacks frames, use the frames setting in its place"
            * is_stack
        )


def _counts(leaf: Space[Any]) -> Array:
    if isinstance(leaf, Discrete | MultiDiscrete):
        return np.ravel(leaf.n if isinstance(leaf, Discrete) else leaf.nvec).astype(float)
    return np.full(math.prod(leaf.shape) if isinstance(leaf, MultiBinary) else 0, 2.0)


def _parts_of(mask: Any, space: Space[Any]) -> Mapping[Any, Any] | None:
    """The mask of each child of the space, if it is written so."""
    if children_of(space) and isinstance(mask, Mapping):
        return mask
    if isinstance(space, Tuple) and isinstance(mask, tuple | list) and len(mask) == len(space):
        return None if any(map(np.isscalar, mask)) else dict(enumerate(mask))
    return None


def _by_row(batch: Any, space: Space[Any]) -> list[Any]:
    if isinstance(space, Tuple) and isinstance(batch, tuple):
        batch = dict(enumerate(batch)) if all(map(_is_part_of_a_batch, batch)) else batch
    if not isinstance(batch, Mapping):
        return list(batch)
    # Beside each key of a vector env's info, `_key` says which envs gave it.
    given = {key[1:]: batch[key] for key in batch if str(key)[:1] == "_" and key[1:] in batch}
    parts, children = {}, children_of(space)
    for key, part in batch.items():
        if part is not None and not (str(key)[:1] == "_" and key[1:] in given):
            rows = enumerate(_by_row(part, children.get(key, space)))
            parts[key] = [mask if key not in given or given[key][i] else None for i, mask in rows]
    return [dict(zip(parts, row, strict=True)) for row in zip(*parts.values(), strict=True)]


def _is_part_of_a_batch(part: Any) -> bool:
    """A Tuple's masks may be a tuple of batches, or a tuple with one whole mask for each row."""
    return part is None or isinstance(part, Mapping) or getattr(part, "ndim", 0) > 1


def masked(outputs: Array, masks: Array) -> Array:
    """The actor's outputs, which begin with the logits, with the masks applied."""
    outputs = outputs.copy()
    outputs[:, : masks.shape[1]][~masks] = MASKED
    return outputs


def mask_leaves(layout: Layout, choices: Choices, frames: int = 1) -> list[int]:
    """The leaves of a Dict observation that, end to end, are the mask. Under the plural name, a
    leaf of another size is only an observation: it may hold several agents' masks."""
    paths = list(layout.leaves)
    sizes = {path: math.prod(leaf.shape or ()) // frames for path, leaf in layout.leaves.items()}

    def at(path: Path) -> list[Path]:
        """The leaf there, or those of a Tuple with a mask for each group."""
        return [p for p in paths if p == path or (p[:-1] == path and isinstance(p[-1], int))]

    for key in (KEY, PLURAL_KEY) if choices.size else ():
        if (key,) in sizes and (key == KEY or sizes[key,] == choices.size):
            return [paths.index((key,))]
        parts = {path: at((key, *path)) for path in choices.sizes}
        misfits = [
            p for p, own in parts.items() if sum(map(sizes.__getitem__, own)) != choices.sizes[p]
        ]
        if not misfits:
            return [paths.index(path) for own in parts.values() for path in own]
        if misfits[0] and any(path[:1] == (key,) and path[1:] for path in paths):
            entries = counted(choices.sizes[misfits[0]], "entry", "entries")
            raise InputError(
                f"The observation needs a mask of {entries}{place_of((key, *misfits[0]))}. Give "
                "one for each discrete part of the action."
            )
    return []


def mask_in(observations: Array, leaves: list[int], frames: int = 1) -> Array:
    """The masks that a batch of Dict observations carries; in a stack, the newest frame's."""
    fields = columns(observations)
    newest = [fields[leaf][:, -1] if frames > 1 else fields[leaf] for leaf in leaves]
    return np.concatenate([part.reshape(len(part), -1) for part in newest], axis=1)
