"""Records each call on a `torch.distributions` object as one operation."""

from __future__ import annotations

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributions import Distribution

from . import tensors
from .events import DistributionCall
from .recording import Recording, current, site, span, users_frame

_METHODS = ("__init__", "sample", "rsample", "log_prob", "entropy")


def install() -> None:
    for family in vars(torch.distributions).values():
        if isinstance(family, type) and issubclass(family, Distribution):
            for name in set(_METHODS) & set(vars(family)):
                setattr(family, name, _watched(vars(family)[name]))


def _watched(method: Any) -> Any:
    @functools.wraps(method)
    def watched(distribution: Distribution, *args: Any, **kwargs: Any) -> Any:
        recording = current()
        if recording.paused:
            return method(distribution, *args, **kwargs)
        recording.paused += 1
        try:
            with torch._C.DisableTorchFunction():
                result = method(distribution, *args, **kwargs)
                try:
                    _record(recording, distribution, method.__name__, (args, kwargs), result)
                except Exception:
                    recording.trouble()
                return result
        finally:
            recording.paused -= 1

    return watched


def _record(recording: Recording, distribution: Any, name: str, given: Any, result: Any) -> None:
    graph, line = tensors.of(recording), site()
    graph.span = span(users_frame())
    args, kwargs = given
    arguments = [graph.tag(tensor, line) for tensor in tensors.within([*args, *kwargs.values()])]
    transforms, base = [], distribution
    while hasattr(base, "base_dist") or hasattr(base, "_categorical"):
        transforms += [type(each).__name__ for each in getattr(base, "transforms", ())]
        base = getattr(base, "base_dist", None) or base._categorical
    family = next(cls for cls in type(base).__mro__ if cls.__module__.startswith("torch."))

    held = {**vars(vars(base).get("_dirichlet", base)), **vars(base)}
    held = {key: value for key, value in held.items() if isinstance(value, Tensor)}
    sources = (
        arguments if name == "__init__" else list(filter(None, map(graph.known, held.values())))
    )
    own = {}
    for key, tensor in held.items():
        made = f"{family.__name__}.{key}" if name == "__init__" else "derived"
        if key != "_param":
            own[key] = graph.known(tensor) or graph.add(made, tensor, sources, line, {})
    if name != "__init__":
        nodes = {key: tag.node for key, tag in own.items()}
        details = {
            "distribution": DistributionCall(
                family=family.__name__, transforms=transforms, parameters=nodes
            )
        }
        graph.add(name, result, [*own.values(), *arguments], line, details)
