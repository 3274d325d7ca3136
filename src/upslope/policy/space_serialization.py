"""Gymnasium spaces as JSON and tensors, for the policy file and for comparing two of them."""

from typing import Any

import numpy as np
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple

from upslope.arrays import Array


def store_space(space: Space[Any], name: str, tensors: dict[str, Array]) -> dict[str, Any]:
    """A description. Arrays go into `tensors`, under `name`, since JSON has no infinity."""
    if isinstance(space, Dict | Tuple):
        children = space.values() if isinstance(space, Dict) else space
        parts = [store_space(child, f"{name}.{i}", tensors) for i, child in enumerate(children)]
        if isinstance(space, Dict):
            return {"type": "Dict", "keys": list(space), "spaces": parts}
        return {"type": "Tuple", "spaces": parts}
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiDiscrete):
        tensors[f"{name}.n"], tensors[f"{name}.start"] = np.ravel(space.nvec), np.ravel(space.start)
        return {"type": "MultiDiscrete", "shape": space.shape}
    if isinstance(space, Box):
        tensors[f"{name}.low"], tensors[f"{name}.high"] = np.ravel(space.low), np.ravel(space.high)
        return {"type": "Box", "shape": space.shape}
    kind = "MultiBinary" if isinstance(space, MultiBinary) else type(space).__name__
    return {"type": kind, "shape": space.shape}


def load_space(stored: dict[str, Any], name: str, tensors: dict[str, Array]) -> Space[Any]:
    def arrays(*roles: str) -> list[Array]:
        return [tensors[f"{name}.{role}"].reshape(stored["shape"]) for role in roles]

    children = enumerate(stored.get("spaces", ()))
    parts = [load_space(child, f"{name}.{i}", tensors) for i, child in children]
    match stored["type"]:
        case "Dict":
            return Dict(list(zip(stored["keys"], parts, strict=True)))
        case "Tuple":
            return Tuple(parts)
        case "Discrete":
            return Discrete(stored["n"], start=stored["start"])
        case "MultiDiscrete":
            counts, starts = arrays("n", "start")
            return MultiDiscrete(counts, counts.dtype.type, start=starts)
        case "MultiBinary":
            return MultiBinary(stored["shape"][0] if len(stored["shape"]) == 1 else stored["shape"])
        case "Box":
            low, high = arrays("low", "high")
            return Box(low, high, dtype=low.dtype.type)
    raise ValueError(f"it holds a space of the unknown type {stored['type']!r}")


def alike(first: Space[Any], second: Space[Any], *, bounds: bool) -> bool:
    """Whether the two mean the same to a policy, with or without a Box's bounds."""

    def outline(space: Space[Any]) -> object:
        tensors: dict[str, Array] = {}
        description = store_space(space, "", tensors)
        skipped = () if bounds else (".low", ".high")
        return description, {k: v.tolist() for k, v in tensors.items() if not k.endswith(skipped)}

    return outline(first) == outline(second)
