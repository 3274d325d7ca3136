"""The tape: sees every torch call that the script makes, and records those that compute something.

It is a `TorchFunctionMode`, of which each thread has its own. While the tape *rests*, it records
nothing and only counts backward passes.
"""

from __future__ import annotations

import functools
import sys
import threading
from pathlib import Path
from types import FrameType
from typing import Any, Callable

import numpy as np
import torch
from torch.overrides import TorchFunctionMode

from . import watch
from .births import built_at
from .calls import read_call
from .events import Asides, NumpyError, Stored
from .frames import site_of, span_of, users_site
from .learning import run_backward
from .recording import Recording, current, end_thread, is_users, packed
from .tensors import tensors_of

_TORCH = Path(torch.__file__).parent
_MODULES_FOLDER = str(_TORCH / "nn/modules")
_HOUSEKEEPING_FILES = (
    str(_TORCH / "optim"),
    str(_TORCH / "nn/utils/clip_grad"),
    str(_TORCH / "nn/init"),
    str(_TORCH / "serialization"),
    str(_TORCH / "multiprocessing"),
)
_HOUSEKEEPING_FUNCTIONS = {"load_state_dict", "_apply", "__deepcopy__"}
"""`_apply` is behind `.to(device)`, `.share_memory()` and the like."""

_TENSOR_PROPERTIES = {"data", "T", "mT"}
"""The properties that give a tensor, unlike `shape` or `dtype`."""
_IGNORED_NAMES = {"size", "dim", "numel", "stride", "__len__", "__set__", "__repr__", "__format__"}
_IGNORED_PREFIXES = ("_foreach", "is_", "_has", "_set", "register")

_ORIGINAL_BACKWARD = torch.autograd.backward
_BACKWARD_FUNCTIONS = {torch.Tensor.backward, _ORIGINAL_BACKWARD, torch.autograd.grad}

_recorded_names: dict[object, str] = {}
"""What `_recorded_name` gave for each function so far."""


def install() -> None:
    """Start a tape in this thread, and in each thread that starts from now on."""
    run_thread = threading.Thread._bootstrap_inner  # type: ignore[attr-defined]

    def run_thread_with_tape(thread: threading.Thread) -> None:
        _start_tape()
        try:
            run_thread(thread)
        finally:
            end_thread()

    threading.Thread._bootstrap_inner = run_thread_with_tape  # type: ignore[attr-defined]
    np.random.permutation = _noting_shuffles(np.random.permutation)
    # Compiled code would hide its operations. The script's numbers are those of the plain code.
    torch.jit._state.disable()
    torch.jit.script = _noting_jit(torch.jit.script)
    torch.jit.trace = _noting_jit(torch.jit.trace)
    _start_tape()


def _start_tape() -> None:
    """Tape this thread's torch calls, and note its floating-point errors in NumPy."""
    tape = Tape().__enter__()  # type: ignore[no-untyped-call]
    if threading.current_thread() is threading.main_thread():
        watch.on_switch = functools.partial(_leave_torch_while_resting, tape)
    np.seterrcall(_note_numpy_error)
    np.seterr(divide="call", over="call", invalid="call")


class Tape(TorchFunctionMode):
    """Torch hands each of its calls to `__torch_function__`, which makes it and records it."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        recording = current()
        if recording.pauses:  # The tape rests or has ended, or an outer call is recorded whole.
            if recording.is_resting and func in _BACKWARD_FUNCTIONS:
                recording.backward_passes += 1
            return func(*args, **kwargs)
        if func in _BACKWARD_FUNCTIONS:
            return run_backward(recording, func, args, kwargs)
        name = _recorded_names.get(func)
        if name is None:
            name = _recorded_names[func] = _recorded_name(func)
        result = func(*args, **kwargs)
        if name:
            try:
                _record(recording, name, func, args, kwargs, result)
            except Exception:
                recording.add_trouble()
        return result


def _recorded_name(function: Any) -> str:
    """Return torch's name for a function or a property, or "" if it computes nothing."""
    name: str = getattr(function, "__name__", "")
    if name == "__get__":  # This is how torch hands over the reading of a property.
        property_name: str = getattr(function.__self__, "__name__", "")
        if property_name in _TENSOR_PROPERTIES:
            return property_name
        return ""
    if name in _IGNORED_NAMES or name.startswith(_IGNORED_PREFIXES):
        return ""
    return name


def _record(
    recording: Recording,
    name: str,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
    result: Any,
) -> None:
    """Record a finished call, unless torch made it for its own housekeeping, as in an optimizer.

    The frames between the call and the user's code show whether it is housekeeping. They also show
    which of torch's modules, such as a `Linear`, made the call.
    """
    frame: FrameType | None = sys._getframe(2)  # The caller of `__torch_function__`.
    module = None
    while frame is not None and not is_users(frame.f_code.co_filename):
        filename = frame.f_code.co_filename
        function_name = frame.f_code.co_name
        if filename.startswith(_HOUSEKEEPING_FILES) or function_name in _HOUSEKEEPING_FUNCTIONS:
            return
        if module is None and function_name == "forward" and filename.startswith(_MODULES_FOLDER):
            module = frame.f_locals["self"]
        frame = frame.f_back
    call = read_call(name, function, args, kwargs, site_of(frame), built_at(module))
    tensors = tensors_of(recording)
    tensors.span = span_of(frame)
    tensors.record(call, result)
    if not recording.env_steps:
        watch.watch_of(recording).rest_if_only_preparing()


def _leave_torch_while_resting(tape: Tape, is_resting: bool) -> None:
    """Take the tape out of torch when a rest begins, and put it back when the rest ends.

    Even a mode that does nothing makes small networks twice as slow. Without it, backward passes
    are counted on their way through `torch.autograd.backward`.
    """
    if is_resting:
        # A mode that the script has entered since, such as `torch.device`, must be left first.
        if torch.overrides._get_current_function_mode() is tape:  # type: ignore[no-untyped-call]
            tape.__exit__(None, None, None)
            torch.autograd.backward = _counted_backward
    elif torch.autograd.backward is _counted_backward:  # The tape was taken out for this rest.
        torch.autograd.backward = _ORIGINAL_BACKWARD
        tape.__enter__()  # type: ignore[no-untyped-call]


def _counted_backward(*args: Any, **kwargs: Any) -> Any:
    current().backward_passes += 1
    return _ORIGINAL_BACKWARD(*args, **kwargs)


def _noting_jit(compiler: Callable[..., Any]) -> Any:
    """Wrap a function of `torch.jit`, so that the trace says if the user's own code calls it.

    The recorder turns TorchScript off. If the script then crashes, the report can name that cause.
    """

    @functools.wraps(compiler)
    def note_and_compile(*args: Any, **kwargs: Any) -> Any:
        if is_users(sys._getframe(1).f_code.co_filename):
            current().add(Asides(uses_jit=True))
        return compiler(*args, **kwargs)

    return note_and_compile


def _noting_shuffles(permutation: Callable[..., Any]) -> Any:
    """Wrap `np.random.permutation`, to note each order of indices that it draws.

    Stable-Baselines3 shuffles its minibatches with it, and a library's lines are not followed.
    """

    @functools.wraps(permutation)
    def permute_and_note(*args: Any, **kwargs: Any) -> Any:
        order = permutation(*args, **kwargs)
        recording = current()
        if not recording.pauses and order.ndim == 1 and order.dtype.kind == "i":
            recording.add(Stored(site=users_site() or ("", 0), values=[packed(order)]))
        return order

    return permute_and_note


def _note_numpy_error(kind: str, status_flag: int) -> None:
    current().add(NumpyError(site=users_site(), kind=kind))
