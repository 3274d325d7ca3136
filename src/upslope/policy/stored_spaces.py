"""Stores a Gymnasium space as plain data: a description in JSON's types, and named arrays.

Bounds and counts are among the arrays, since JSON has no infinity. Their names follow the space's
tree, so the lower bounds of the second child of "actions" are "actions.1.low".
"""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from upslope.arrays import Array
from upslope.policy.observation_layout import children_of


def store_space(space: Space[Any], name: str, tensors: dict[str, Array]) -> dict[str, Any]:
    """Return a space's description, and put its arrays into `tensors`, under this name."""
    children = []
    for index, child in enumerate(children_of(space).values()):
        children.append(store_space(child, f"{name}.{index}", tensors))

    if isinstance(space, Dict):
        return {"type": "Dict", "keys": list(space), "spaces": children}
    if isinstance(space, Tuple):
        return {"type": "Tuple", "spaces": children}
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiDiscrete):
        tensors[f"{name}.n"] = np.ravel(space.nvec)
        tensors[f"{name}.start"] = np.ravel(space.start)
        return {"type": "MultiDiscrete", "shape": space.shape}
    if isinstance(space, Box):
        tensors[f"{name}.low"] = np.ravel(space.low)
        tensors[f"{name}.high"] = np.ravel(space.high)
        return {"type": "Box", "shape": space.shape}
    if isinstance(space, MultiBinary):
        return {"type": "MultiBinary", "shape": space.shape}
    return {"type": type(space).__name__, "shape": space.shape}


def load_space(description: dict[str, Any], name: str, tensors: dict[str, Array]) -> Space[Any]:
    """Rebuild a space from its description, and from the `tensors` under this name."""
    children = []
    for index, child in enumerate(description.get("spaces", ())):
        children.append(load_space(child, f"{name}.{index}", tensors))

    match description["type"]:
        case "Dict":
            # Given a dict, Gymnasium would sort the keys.
            return Dict(list(zip(description["keys"], children, strict=True)))
        case "Tuple":
            return Tuple(children)
        case "Discrete":
            return Discrete(description["n"], start=description["start"])
        case "MultiDiscrete":
            counts = tensors[f"{name}.n"].reshape(description["shape"])
            starts = tensors[f"{name}.start"].reshape(description["shape"])
            return MultiDiscrete(counts, counts.dtype.type, start=starts)
        case "MultiBinary":
            shape = description["shape"]
            if len(shape) == 1:
                return MultiBinary(shape[0])
            return MultiBinary(shape)
        case "Box":
            low = tensors[f"{name}.low"].reshape(description["shape"])
            high = tensors[f"{name}.high"].reshape(description["shape"])
            return Box(low, high, dtype=low.dtype.type)
    raise ValueError(f"it holds a space of the unknown type {description['type']!r}")
