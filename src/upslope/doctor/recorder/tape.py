"""Sees every torch call that the script makes, and passes on those that compute something."""

from __future__ import annotations

import functools
import sys
import threading
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from . import parameters, tensors, watch
from .events import Asides, BackwardEvent, NumpyError, Stored
from .recording import Recording, current, end_thread, is_users, packed, site, span

_TORCH = Path(torch.__file__).parent
_HOUSEKEEPING = tuple(
    str(_TORCH / part)
    for part in ("optim", "nn/utils/clip_grad", "nn/init", "serialization", "multiprocessing")
)
_CHORES = {"load_state_dict", "_apply", "__deepcopy__"}
"""Behind `.to(device)`, `.share_memory()` and the like."""
_MODULES = str(_TORCH / "nn/modules")
_PROPERTIES = {"data", "T", "mT"}
_QUESTIONS = {"size", "dim", "numel", "__len__", "__set__", "__repr__", "__format__", "stride"}
_BACKWARD = torch.autograd.backward
_BACKWARD_FUNCTIONS = {torch.Tensor.backward, _BACKWARD, torch.autograd.grad}

_names: dict[Any, str] = {}


def _name(function: Any) -> str:
    """Such as `mul` for `torch.mul`, `Tensor.__rmul__` and `Tensor.mul_`; empty to ignore it."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":
        name = getattr(function.__self__, "__name__", "")
        return name if name in _PROPERTIES else ""
    if name in _QUESTIONS or name.startswith(("_foreach", "is_", "_has", "_set", "register")):
        return ""
    return name


class Tape(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recording = current()
        if recording.paused:
            recording.backwards += recording.is_resting and func in _BACKWARD_FUNCTIONS
            return func(*args, **kwargs)
        name = _names.get(func)
        if name is None:
            name = _names[func] = _name(func)
        if func in _BACKWARD_FUNCTIONS:
            return _backward(recording, func, args, kwargs)
        result = func(*args, **kwargs)
        if name:
            try:
                _record(recording, name, func, args, kwargs, result)
            except Exception:
                recording.trouble()
        return result


def _record(recording: Any, name: str, func: Any, args: Any, kwargs: Any, result: Any) -> None:
    frame: Any = sys._getframe(2)
    module = None
    while frame is not None and not is_users(frame.f_code.co_filename):
        code = frame.f_code
        if code.co_filename.startswith(_HOUSEKEEPING) or code.co_name in _CHORES:
            return
        if module is None and code.co_name == "forward" and code.co_filename.startswith(_MODULES):
            module = frame.f_locals["self"]
        frame = frame.f_back
    line = frame and (frame.f_code.co_filename, frame.f_lineno)
    call = tensors.Call(name, func, args, kwargs, line, parameters.made_at(module))
    graph = tensors.of(recording)
    graph.span = span(frame)
    graph.record(call, result)


def _backward(recording: Recording, function: Any, args: Any, kwargs: Any) -> Any:
    watched, line = parameters.of(recording), site()
    recording.backwards += 1
    try:
        losses = [tensors.of(recording).tag(loss, line).node for loss in tensors.within(args[:1])]
        watched.may_have_moved = True
        watched.notice_changes()
        watched.by_hand = function.__name__ == "grad"
        before = {} if watched.by_hand else watched.held()
    except Exception:
        recording.trouble()
        return function(*args, **kwargs)
    try:
        return function(*args, **kwargs)
    finally:
        gradients, fresh = dict(watched.gradients), dict(watched.fresh)
        recording.add(
            BackwardEvent(
                site=line,
                losses=losses,
                gradients=gradients,
                gradient_sizes=fresh,
                prior_gradient_sizes=before,
            )
        )
        watched.gradients.clear()
        watched.fresh.clear()
        watched.may_have_moved = recording.learned = True
        recording.attempts += not recording.steps  # With no env, each pass stands alone.
        recording.flush_if_due()


def _noting_jit(compiler: Any) -> Any:
    @functools.wraps(compiler)
    def noted(*args: Any, **kwargs: Any) -> Any:
        if is_users(sys._getframe(1).f_code.co_filename):
            current().add(Asides(uses_jit=True))
        return compiler(*args, **kwargs)

    return noted


def _noting_shuffle(permutation: Any) -> Any:
    """A library's lines are not followed, and Stable-Baselines3 shuffles its minibatches so."""

    @functools.wraps(permutation)
    def noted(*args: Any, **kwargs: Any) -> Any:
        order, recording = permutation(*args, **kwargs), current()
        if not recording.paused and order.ndim == 1 and order.dtype.kind == "i":
            recording.add(Stored(site=site() or ("", 0), values=[packed(order)]))
        return order

    return noted


def _numpy_error(kind: str, _: int) -> None:
    current().add(NumpyError(site=site(), kind=kind))


def _step_aside(tape: Tape, resting: bool) -> None:
    """Even a mode that does nothing makes small networks twice as slow. Without it, backward
    passes are counted on their way through `torch.autograd`."""
    if resting and torch.overrides._get_current_function_mode() is tape:  # type: ignore[no-untyped-call]
        tape.__exit__(None, None, None)
        torch.autograd.backward = _counted_backward
    elif not resting and torch.autograd.backward is _counted_backward:
        torch.autograd.backward = _BACKWARD
        tape.__enter__()  # type: ignore[no-untyped-call]


def _counted_backward(*args: Any, **kwargs: Any) -> Any:
    current().backwards += 1
    return _BACKWARD(*args, **kwargs)


def _watch_this_thread() -> None:
    tape = Tape().__enter__()  # type: ignore[no-untyped-call]
    if threading.current_thread() is threading.main_thread():
        watch.on_switch = functools.partial(_step_aside, tape)
    np.seterrcall(_numpy_error)
    np.seterr(divide="call", over="call", invalid="call")


def install() -> None:
    start = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def start_watched(thread: threading.Thread) -> None:
        _watch_this_thread()
        try:
            start(thread)
        finally:
            end_thread()

    threading.Thread._bootstrap_inner = start_watched  # type: ignore[attr-defined]
    np.random.permutation = _noting_shuffle(np.random.permutation)
    # Compiled code would hide its operations. The script's numbers are those of the plain code.
    torch.jit._state.disable()
    torch.jit.script, torch.jit.trace = map(_noting_jit, (torch.jit.script, torch.jit.trace))
    _watch_this_thread()
