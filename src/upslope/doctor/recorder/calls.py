"""Reads one torch call: its name, the tensors that it was given, and its other arguments."""

from __future__ import annotations

from typing import Any, Callable, Iterable, NamedTuple

import numpy as np
import torch
from torch import Tensor

from .events import Arguments, Site
from .recording import as_array, packed

_SYNONYMS = {
    "radd": "add",
    "iadd": "add",
    "isub": "sub",
    "subtract": "sub",
    "rmul": "mul",
    "imul": "mul",
    "multiply": "mul",
    "truediv": "div",
    "itruediv": "div",
    "idiv": "div",
    "divide": "div",
    "true_divide": "div",
    "clip": "clamp",
    "minimum": "min",
    "maximum": "max",
    "negative": "neg",
}


class TorchCall(NamedTuple):
    """A call of a torch function or of a tensor's method."""

    name: str
    """One name for all spellings, such as `mul` for `torch.mul`, `__rmul__` and `mul_`."""
    may_work_in_place: bool
    function: Callable[..., Any]
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    inputs: list[Tensor]
    """The tensors among `args` and `kwargs`."""
    site: Site | None
    """The user's line that led to the call."""
    module_site: Site | None
    """Where the torch module that made the call was built."""


def read_call(
    torch_name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    site: Site | None,
    module_site: Site | None,
) -> TorchCall:
    """Describe a call of the function that torch names `torch_name`."""
    bare_name = torch_name.strip("_")
    return TorchCall(
        name=_SYNONYMS.get(bare_name, bare_name),
        may_work_in_place=torch_name.endswith("_") or bool(kwargs.get("inplace")),
        function=function,
        args=args,
        kwargs=kwargs,
        inputs=tensors_among([*args, *kwargs.values()]),
        site=site,
        module_site=module_site,
    )


def tensors_among(values: Iterable[Any]) -> list[Tensor]:
    """List the tensors among some values, and in any lists or tuples among them."""
    tensors = []
    for value in values:
        if isinstance(value, Tensor):
            tensors.append(value)
        # A list that starts with a float is data, and may be long.
        elif isinstance(value, (list, tuple)) and value and not isinstance(value[0], float):
            tensors += tensors_among(value)
    return tensors


def is_parameter(tensor: Tensor | None) -> bool:
    """Tell whether a tensor is a `Parameter`, or any other leaf that requires a gradient."""
    if tensor is None:
        return False
    return isinstance(tensor, torch.nn.Parameter) or (tensor.requires_grad and tensor.is_leaf)


def notable_arguments(call: TorchCall) -> Arguments | None:
    """Return the arguments that the analysis needs, for the few functions that have any."""
    name = call.name
    if name == "clamp":
        low = _number_argument(call, position=1, keyword="min")
        high = _number_argument(call, position=2, keyword="max")
        return Arguments(bounds=(low, high))
    if name in ("softmax", "log_softmax"):
        return Arguments(dim=_number_argument(call, position=1, keyword="dim"))
    if "dropout" in name:
        return Arguments(dropout_share=_number_argument(call, position=1, keyword="p"))
    if name == "batch_norm":
        training = _number_argument(call, position=5, keyword="training")
        return Arguments(uses_batch_statistics=bool(training))
    if name == "getitem" and isinstance(call.args[1], (np.ndarray, list)):
        index = np.array([as_array(part) for part in call.args[1]])
        return Arguments(array_index=packed(index))
    return None


def _number_argument(call: TorchCall, position: int, keyword: str) -> float | None:
    """Return an argument given by position or by keyword, or None unless it is a single number."""
    value = call.args[position] if position < len(call.args) else call.kwargs.get(keyword)
    if value is None or (isinstance(value, Tensor) and value.numel() != 1):
        return None
    return float(as_array(value).item())
