"""Records each call on a `torch.distributions` object as one operation.

What torch computes inside such a call stays out of the trace. A *tag* is the recorder's note of a
tensor's place in the graph, and its *node* is the number of that place.
"""

from __future__ import annotations

import functools
from typing import Any, Callable

import torch
from torch import Tensor
from torch.distributions import Distribution

from .calls import tensors_among
from .events import DistributionCall, OpEvent, Site
from .frames import site_of, span_of, users_frame
from .recording import Recording, current
from .tensors import Tag, Tensors, tensors_of

_RECORDED_METHODS = ("__init__", "sample", "rsample", "log_prob", "entropy")
_ALIAS_ATTRIBUTE = "_param"
"""Torch keeps `probs` or `logits` a second time under this name, which is not recorded."""


def install() -> None:
    """Wrap the methods of every distribution that torch defines."""
    for member in vars(torch.distributions).values():
        if isinstance(member, type) and issubclass(member, Distribution):
            for name in _RECORDED_METHODS:
                if name in vars(member):
                    setattr(member, name, _recorded(vars(member)[name]))


def _recorded(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wrap a method, so that it runs unrecorded and is then recorded as a whole."""

    @functools.wraps(method)
    def run_and_record(distribution: Distribution, *args: Any, **kwargs: Any) -> Any:
        recording = current()
        if recording.pauses:  # Torch's calls are not being recorded just now.
            return method(distribution, *args, **kwargs)
        recording.pauses += 1
        try:
            with torch._C.DisableTorchFunction():
                result = method(distribution, *args, **kwargs)
                try:
                    inputs = tensors_among([*args, *kwargs.values()])
                    _record(recording, distribution, method.__name__, inputs, result)
                except Exception:
                    recording.add_trouble()
                return result
        finally:
            recording.pauses -= 1

    return run_and_record


def _record(
    recording: Recording, distribution: Distribution, name: str, inputs: list[Tensor], result: Any
) -> None:
    """Add to the graph the tensors that a distribution holds, and the result of its method."""
    frame = users_frame()
    site = site_of(frame)
    tensors = tensors_of(recording)
    tensors.span = span_of(frame)
    input_tags = [tensors.tag_input(tensor, site) for tensor in inputs]
    base, transforms = _unwrap(distribution)
    family = _family_of(base)

    if name == "__init__":  # It has no result, but may have computed tensors from its arguments.
        for attribute, tensor in _held_tensors(base).items():
            if tensors.known_tag(tensor) is None and attribute != _ALIAS_ATTRIBUTE:
                tensors.add(OpEvent(name=f"{family}.{attribute}", site=site), tensor, input_tags)
        return

    held_tags = _tag_held_tensors(tensors, base, site)
    nodes = {attribute: tag.node for attribute, tag in held_tags.items()}
    call = DistributionCall(family=family, transforms=transforms, parameters=nodes)
    event = OpEvent(name=name, site=site, distribution=call)
    tensors.add(event, result, [*held_tags.values(), *input_tags])


def _unwrap(distribution: Any) -> tuple[Distribution, list[str]]:
    """Return the innermost distribution, and the class names of the transforms around it.

    `Independent` and `TransformedDistribution` hold a `base_dist`, and `OneHotCategorical` holds a
    `_categorical`.
    """
    transforms = []
    while hasattr(distribution, "base_dist") or hasattr(distribution, "_categorical"):
        for transform in getattr(distribution, "transforms", ()):
            transforms.append(type(transform).__name__)
        distribution = getattr(distribution, "base_dist", None) or distribution._categorical
    return distribution, transforms


def _family_of(distribution: Distribution) -> str:
    """Return the name of the torch class that a distribution has, or that its class extends."""
    classes = type(distribution).__mro__
    return next(cls.__name__ for cls in classes if cls.__module__.startswith("torch."))


def _held_tensors(distribution: Distribution) -> dict[str, Tensor]:
    """Return the tensors that a distribution holds, by the names of their attributes."""
    inner = vars(distribution).get("_dirichlet", distribution)  # `Beta` keeps its tensors there.
    attributes = {**vars(inner), **vars(distribution)}
    return {name: value for name, value in attributes.items() if isinstance(value, Tensor)}


def _tag_held_tensors(
    tensors: Tensors, distribution: Distribution, site: Site | None
) -> dict[str, Tag]:
    """Return the tag of each tensor that a distribution holds, by its attribute.

    One that it has worked out since it was built, as `probs` from `logits`, is added to the graph
    as `derived` from the others.
    """
    held = _held_tensors(distribution)
    sources = []
    for tensor in held.values():
        tag = tensors.known_tag(tensor)
        if tag is not None:
            sources.append(tag)
    tags = {}
    for attribute, tensor in held.items():
        if attribute == _ALIAS_ATTRIBUTE:
            continue
        tag = tensors.known_tag(tensor)
        if tag is None:
            tag = tensors.add(OpEvent(name="derived", site=site), tensor, sources)
        tags[attribute] = tag
    return tags
