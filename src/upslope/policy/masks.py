"""Action masks: one truth value for each choice, true where it is legal.

A MultiDiscrete or MultiBinary action is several *groups* of choices, and its mask is the masks of
those groups, end to end: `MultiDiscrete([2, 3])` has a mask of five entries. The mask of a Dict or
Tuple action joins the masks of its parts in the same way. A Box has no choices, and an empty mask.

A *leaf* is a plain space within a Dict or a Tuple, and a *path* is the keys that lead to it. A
*row* is one observation's place in a batch.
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
    path_text,
)
from upslope.portable.env_conventions import MASK_NAME, MASKS_NAME
from upslope.portable.wording import counted

MASKED = -1e30
"""A masked choice's logit. Its probability is exactly 0, and unlike with −∞, so is `p log p`."""


class Choices:
    """The discrete choices of an action space. It reads and checks the masks that users write.

    Its methods raise `ValueError` for a mask that does not fit.
    """

    def __init__(self, space: Space[Any]) -> None:
        self.space = space
        counts_by_leaf = {}
        for path, leaf in leaves_of(space, "action"):
            counts_by_leaf[path] = _count_choices(leaf)
        counts = np.concatenate(list(counts_by_leaf.values()))
        if counts.sum() > MAX_CHOICES:
            raise InputError(
                f"The action space {space!s:.200} has over {MAX_CHOICES:,} choices, and each needs "
                "an output of its own. Split the action into parts, with MultiDiscrete, or if it "
                "is a quantity, use a Box."
            )
        self.counts = counts.astype(np.int64)
        """The number of choices in each group."""
        self.edges = np.concatenate([[0], self.counts.cumsum()])
        """Group g has the mask's entries from `edges[g]` up to `edges[g + 1]`."""
        self.size = int(self.edges[-1])
        self.sizes: dict[Path, int] = {}
        """The number of choices in each discrete leaf of the space."""
        for path, leaf_counts in counts_by_leaf.items():
            if leaf_counts.size:
                self.sizes[path] = int(leaf_counts.sum())

    def read(self, mask: Any) -> Array:
        """Return one state's mask as a flat array, whose values are not checked yet.

        Users may write it whole, as a sequence with a mask for each group, or in the dicts and
        tuples of the space. There, a part that is None or absent is all legal.
        """
        return self._read(mask, self.space, ())

    def by_row(self, batch: Any) -> list[Any]:
        """Split a batch of masks into one mask for each row.

        The batch is a sequence of masks, or dicts and tuples with a batch at each leaf, as a vector
        env gives them.
        """
        return _split_into_rows(batch, self.space)

    def legal(self, numbers: Array) -> Array:
        """Check a batch of masks, `[batch, size]`, and return it as truth values.

        Every entry must be 0 or 1, and every group must have at least one legal choice.
        """
        self._require_size(numbers.shape[1], path=())
        masks: Array = numbers == 1
        valid_entry_count = np.count_nonzero(masks) + np.count_nonzero(numbers == 0)
        if valid_entry_count < masks.size:
            stray = numbers[~masks & (numbers != 0)][0]
            raise ValueError(
                f"an action mask holds {stray}. It should hold 1 or True for each legal action, "
                "and 0 or False for the rest"
            )
        group_has_legal_choice = np.logical_or.reduceat(masks, self.edges[:-1], axis=1)
        if not group_has_legal_choice.all():
            raise ValueError(
                "an action mask leaves no legal action. End the episode in such a state, or keep "
                "one action legal"
            )
        return masks

    def _read(self, mask: Any, space: Space[Any], path: Path) -> Array:
        """Flatten the mask for `space`, which is the part of the action space at `path`.

        The path is empty for the whole action space.
        """
        if mask is None and path:  # A part of the action that is given no mask is all legal.
            return np.ones(self._size_at(path))
        child_masks = _masks_by_child(mask, space)
        if child_masks is not None:
            return self._read_children(child_masks, space, path)
        if isinstance(mask, dict | set):
            raise ValueError(f"an action mask should be a list or an array, and not {mask!r:.80}")

        is_list_of_masks = isinstance(mask, tuple | list) and mask and np.ndim(mask[0]) > 0
        if is_list_of_masks:  # Such as `[[1, 0], [1, 1, 0]]` for `MultiDiscrete([2, 3])`.
            groups = [np.ravel(group) for group in mask]
            if not path:
                self._require_order(groups)
            mask = np.concatenate(groups)
        numbers = np.asarray(mask).reshape(-1)
        self._require_size(len(numbers), path)
        return numbers

    def _read_children(self, masks: Mapping[Any, Any], space: Space[Any], path: Path) -> Array:
        """Join the masks for the children of a Dict or Tuple space, in the space's order."""
        children = children_of(space)
        for key in masks:
            if key not in children:
                known_keys = ", ".join(repr(known) for known in children)
                raise ValueError(
                    f"an action mask has the key {key!r}{path_text(path)}, but the action has "
                    f"{known_keys}"
                )
        flat_masks = []
        for key, child in children.items():
            flat_masks.append(self._read(masks.get(key), child, (*path, key)))
        return np.concatenate(flat_masks)

    def _size_at(self, path: Path) -> int:
        """Return the number of choices in the part of the space at this path."""
        if not path:
            return self.size
        size = 0
        for leaf_path, leaf_size in self.sizes.items():
            if leaf_path[: len(path)] == path:
                size += leaf_size
        return size

    def _require_order(self, masks: list[Array]) -> None:
        """Refuse masks that have the sizes of the groups, or of the leaves, in another order.

        An example is masks of 3 and 2 entries for `MultiDiscrete([2, 3])`. Their total length is
        right, so no later check would notice the mistake.
        """
        given_sizes = [len(mask) for mask in masks]
        group_sizes = self.counts.tolist()
        leaf_sizes = list(self.sizes.values())
        for sizes in group_sizes, leaf_sizes:
            if given_sizes != sizes and sorted(given_sizes) == sorted(sizes):
                raise ValueError(
                    f"the parts of an action mask have {given_sizes} entries, but those of "
                    f"{self.space!s:.200} have {sizes} choices. Follow that order, or for a Dict, "
                    "give a dict"
                )

    def _require_size(self, entries: int, path: Path) -> None:
        """Refuse a mask with this many entries, unless the space has as many choices at `path`."""
        size = self._size_at(path)
        if entries == size:
            return
        if path and size == 0:
            raise ValueError(
                f"an action mask has entries{path_text(path)}, where the action is a Box. Masks "
                "apply to the discrete parts: give None there"
            )
        message = (
            f"an action mask needs one entry for each of the {counted(size, 'action')}"
            f"{path_text(path)}, and this one has {entries}"
        )
        looks_stacked = entries > size > 1 and entries % size == 0
        if looks_stacked:
            message += ". If a wrapper stacks frames, use the frames setting in its place"
        raise ValueError(message)


def _count_choices(leaf: Space[Any]) -> Array:
    """Return the number of choices in each group of a leaf. A Box has no groups.

    The counts are floats, because the sum of huge integers could overflow.
    """
    if isinstance(leaf, Discrete):
        return np.ravel(leaf.n).astype(float)
    if isinstance(leaf, MultiDiscrete):
        return np.ravel(leaf.nvec).astype(float)
    if isinstance(leaf, MultiBinary):
        return np.full(math.prod(leaf.shape), 2.0)
    return np.zeros(0)


def _masks_by_child(mask: Any, space: Space[Any]) -> Mapping[Any, Any] | None:
    """Return the mask of each child of a Dict or Tuple space, by the child's key or index.

    The user may have written a dict, or for a Tuple space, a sequence with one mask for each child.
    Returns None for any other form, such as one flat list of numbers, and for a space that is a
    leaf.
    """
    if children_of(space) and isinstance(mask, Mapping):
        return mask
    if not isinstance(space, Tuple) or not isinstance(mask, tuple | list):
        return None
    if len(mask) != len(space) or any(np.isscalar(entry) for entry in mask):
        return None
    return dict(enumerate(mask))


def _split_into_rows(batch: Any, space: Space[Any]) -> list[Any]:
    """Split a batch of masks into a list with the mask of each row.

    For a Dict or Tuple space, the batch may hold a batch for each child. Each row's mask is then a
    dict: `{"move": [a, b], "fire": [c, d]}` gives `[{"move": a, "fire": c}, {"move": b, ...}]`.
    """
    if isinstance(space, Tuple) and _is_tuple_of_batches(batch):
        batch = dict(enumerate(batch))
    if not isinstance(batch, Mapping):
        return list(batch)

    # In a vector env's info, each entry such as "move" comes with an entry "_move", which says for
    # each env whether that env gave a value. The rows of the other envs get None, for no mask.
    was_given = {}
    for key in batch:
        if _is_presence_key(key, batch):
            was_given[key[1:]] = batch[key]

    children = children_of(space)
    rows_by_child = {}
    for key, child_batch in batch.items():
        if child_batch is None or _is_presence_key(key, batch):
            continue
        rows = _split_into_rows(child_batch, children.get(key, space))
        if key in was_given:
            for row in range(len(rows)):
                if not was_given[key][row]:
                    rows[row] = None
        rows_by_child[key] = rows

    masks = []
    for child_masks in zip(*rows_by_child.values(), strict=True):
        masks.append(dict(zip(rows_by_child, child_masks, strict=True)))
    return masks


def _is_presence_key(key: Any, batch: Mapping[Any, Any]) -> bool:
    """Say whether a key is `_name`, in a batch that also has the key `name`."""
    return str(key).startswith("_") and key[1:] in batch


def _is_tuple_of_batches(batch: Any) -> bool:
    """Say whether a Tuple's masks are a batch for each child, and not a whole mask for each row."""
    if not isinstance(batch, tuple):
        return False
    for part in batch:
        is_batch = part is None or isinstance(part, Mapping) or getattr(part, "ndim", 0) > 1
        if not is_batch:
            return False
    return True


def masked(outputs: Array, masks: Array) -> Array:
    """Return a copy of the actor's outputs in which the logits of illegal choices are `MASKED`."""
    outputs = outputs.copy()
    logits = outputs[:, : masks.shape[1]]  # The logits come first.
    logits[~masks] = MASKED
    return outputs


def mask_leaves(layout: Layout, choices: Choices, frames: int = 1) -> list[int]:
    """Return the indices of the leaves of a Dict observation that, end to end, are its mask.

    The list is empty if the observation has no mask. Raises `InputError` if it has masks for only
    some discrete parts of the action. With several `frames`, each leaf is a stack of that many.
    """
    if choices.size == 0:
        return []
    entries_by_leaf = {}
    for path, leaf in layout.leaves.items():
        entries_by_leaf[path] = math.prod(leaf.shape or ()) // frames

    for key in MASK_NAME, MASKS_NAME:
        mask_paths = _mask_paths_under(key, entries_by_leaf, choices)
        if mask_paths:
            paths = list(layout.leaves)
            return [paths.index(path) for path in mask_paths]
    return []


def _mask_paths_under(key: str, entries_by_leaf: dict[Path, int], choices: Choices) -> list[Path]:
    """Return the paths of the observation's leaves that hold the mask in `observation[key]`.

    `key` is "action_mask" or "action_masks", and `entries_by_leaf` has the size of each leaf of the
    observation. The mask is either one leaf, or a tree in the shape of the action space, with a
    mask for each discrete leaf of the action. The list is empty if there is no mask under `key`.
    """
    whole = (key,)
    # A leaf named "action_mask" is always the mask. One named "action_masks" is the mask only if it
    # has the right size. Otherwise it is an ordinary observation, such as several agents' masks.
    if whole in entries_by_leaf and (key == MASK_NAME or entries_by_leaf[whole] == choices.size):
        return [whole]

    is_tree = any(path[:1] == whole and len(path) > 1 for path in entries_by_leaf)
    mask_paths = []
    for action_path, size in choices.sizes.items():
        wanted = (key, *action_path)
        entries = 0
        for path, leaf_entries in entries_by_leaf.items():
            # A leaf's mask may also be a Tuple, with a mask for each of its groups.
            if path == wanted or (path[:-1] == wanted and isinstance(path[-1], int)):
                mask_paths.append(path)
                entries += leaf_entries
        if entries == size:
            continue
        # This leaf of the action has no mask of its size. That is a mistake if both the action and
        # `observation[key]` are a Dict or a Tuple. Otherwise the observation just has no mask.
        if action_path and is_tree:
            raise InputError(
                f"The observation needs a mask of {counted(size, 'entry', 'entries')}"
                f"{path_text(wanted)}. Give one for each discrete part of the action."
            )
        return []
    return mask_paths


def mask_in(observations: Array, leaves: list[int], frames: int = 1) -> Array:
    """Return the masks, `[batch, entry]`, that these leaves of a batch of observations hold.

    `leaves` is the result of `mask_leaves`. If each observation is a stack of several `frames`, the
    mask is read from the newest frame, which is the last.
    """
    fields = columns(observations)
    pieces = []
    for leaf in leaves:
        piece = fields[leaf]
        if frames > 1:
            piece = piece[:, -1]
        pieces.append(piece.reshape(len(piece), -1))
    return np.concatenate(pieces, axis=1)
