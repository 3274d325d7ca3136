"""Backward passes, optimizer steps, and when the weights move.

Movement is found by comparing the weights themselves, so updates written by hand and copies from a
shared model count like an optimizer's.
"""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable

import numpy as np
import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook as after_steps
from torch.optim.optimizer import register_optimizer_step_pre_hook as before_steps
from torch.utils.hooks import unserializable_hook

from . import watch
from .events import Asides, Move, MoveSize, OpEvent, OptimizerStep, ParameterOrigin
from .recording import Recording, as_array, current, packed, site, stack

_CHECKSUM_SAMPLES = 256
_MAX_LAYERS = 40
_FIRST_MOVES = 2
"""By then, each of an actor's and its critics' optimizers has stepped."""
_NOISE = 1e-6
"""A smaller gradient is only rounding, as that of a policy's KL divergence from itself."""
_births: dict[int, Any] = {}


def made_at(thing: object) -> tuple[str, int] | None:
    """The user's line that built a module, a parameter or an optimizer."""
    return next(iter(_birth(thing)), None)


def _birth(thing: object) -> Any:
    reference, lines = _births.get(id(thing), (None, None))
    return lines if reference is not None and reference() is thing else ()


class _Parameter:
    def __init__(self, tensor: Tensor, node: int) -> None:
        self.tensor, self.node = weakref.ref(tensor), node
        self.values: Any = None
        """Kept from its first gradient or optimizer step on. An initializer is no update."""
        self.gradient: Any = None
        self.unused = False
        """Whether it has not moved since that gradient."""
        self.address = 0
        self.samples: Any = None
        """A view of some of its values, for as long as they stay at that address."""
        self.is_stepped = False
        """Whether an optimizer has stepped it."""

    def watch(self) -> None:
        if self.values is None:
            self.values = as_array(self.tensor()).copy()

    def keep(self, parameters: Parameters, gradient: Any) -> None:
        if gradient is not None and not current().is_resting:
            self.watch()
            array = _dense(gradient)
            parameters.fresh[self.node] = _size(array)
            # TRPO takes the policy's gradient, and then many products with a Hessian.
            if not (parameters.by_hand and self.unused):
                self.gradient, self.unused = array.copy(), _size(array) > _NOISE


class Parameters:
    def __init__(self, recording: Recording) -> None:
        self._recording = recording
        self._known: dict[int, _Parameter] = {}
        self._first_samples: dict[int, tuple[Tensor, bytes] | None] = {}
        """Of the weights that layers have used since learning began, until they change."""
        self.has_copy = False
        """Whether one of them has no optimizer, and the shape of one that has."""
        self.may_have_moved = False
        self.by_hand = False
        """Whether the pass in progress is one of `torch.autograd.grad`."""
        self.gradients: dict[int, Any] = {}
        """Of the nodes that the backward pass in progress has reached."""
        self.fresh: dict[int, float] = {}
        """The size of what that pass has sent to each parameter."""

    def node(self, tensor: Tensor, line: Any) -> int:
        known = self._known.get(id(tensor))
        if known is None or known.tensor() is not tensor:
            shared = tensor.is_shared()  # type: ignore[no-untyped-call]
            origin = ParameterOrigin(stack=_birth(tensor), is_shared=shared, address=id(tensor))
            live = tensor.requires_grad
            event = OpEvent(
                name="parameter",
                parents=(),
                site=made_at(tensor) or line,
                shape=tuple(tensor.shape),
                requires_grad=live,
                parameter=origin,
            )
            known = _Parameter(tensor, self._recording.add(event))
            self._known[id(tensor)] = known
            if live:
                hook = functools.partial(known.keep, self)
                tensor.register_hook(unserializable_hook(hook))  # type: ignore[no-untyped-call]
        return known.node

    def watch(self, tensor: Tensor, line: Any) -> int:
        node = self.node(tensor, line)
        self._known[id(tensor)].watch()
        self._known[id(tensor)].is_stepped = True
        return node

    def samples(self, tensor: Tensor) -> Any:
        """Some of a weight's values. They are the same for a copy, in any process."""
        known = self._known.get(id(tensor))
        if known is None or known.tensor() is not tensor:
            return _samples(tensor)
        if known.address != tensor.data_ptr():
            known.samples = _samples(tensor)
            is_view = known.samples.ctypes.data == tensor.data_ptr()
            known.address = tensor.data_ptr() if is_view else 0
        if self._recording.moves > _FIRST_MOVES and known.node not in self._first_samples:
            shapes = {other.shape for each, other in self._alive() if each.is_stepped}
            is_copy = not known.is_stepped and tensor.shape in shapes
            self._first_samples[known.node] = (tensor, known.samples.tobytes()) if is_copy else None
            self.has_copy |= is_copy
        return known.samples

    def idle_copies(self) -> list[int]:
        """The copies of trained weights that are in use, and have never changed."""
        with torch._C.DisableTorchFunction():
            for node, first in self._first_samples.items():
                if first and _samples(first[0]).tobytes() != first[1]:
                    self._first_samples[node] = None
        return [node for node, first in self._first_samples.items() if first]

    def trained(self) -> dict[int, Any]:
        """Some of the values of each layer's weight that an optimizer steps."""
        with torch._C.DisableTorchFunction():
            ours = [pair for pair in self._alive() if pair[0].is_stepped and pair[1].ndim > 1]
            return {known.node: packed(_samples(tensor)) for known, tensor in ours[:_MAX_LAYERS]}

    def catch_up(self) -> None:
        """After a rest of the tape, so that all the steps in it do not count as one."""
        self.gradients.clear()
        self.fresh.clear()
        for known, tensor in self._alive():
            known.values = None if known.values is None else as_array(tensor).copy()

    def _alive(self) -> list[tuple[_Parameter, Any]]:
        self._known = {key: one for key, one in self._known.items() if one.tensor() is not None}
        return [(known, known.tensor()) for known in self._known.values()]

    def held(self) -> dict[int, float]:
        """The size of each `.grad` that this thread has added to. Reading any other could crash
        torch, if its own thread were clearing it just then."""
        ours = (pair for pair in self._alive() if pair[0].gradient is not None)
        return {known.node: _held(tensor) for known, tensor in ours}

    def notice_changes(self) -> None:
        """Record which parameters moved, and how far along their last gradient."""
        if not self.may_have_moved:
            return
        self.may_have_moved = False
        moved, sizes = {}, {}
        for known, tensor in self._alive():
            if known.values is None:
                continue
            values = as_array(tensor)
            if values.tobytes() != known.values.tobytes():
                with np.errstate(all="ignore"):
                    change = values - known.values
                    along = np.sum(change * _or_zero(known.gradient))
                    sizes[known.node] = MoveSize(
                        squared_change=float(np.sum(change**2)),
                        squared_values=float(np.sum(known.values**2)),
                    )
                moved[known.node], known.values = float(along), values.copy()
                known.unused = False
        if moved:
            self._recording.add(Move(along_gradient=moved, sizes=sizes))
            self._recording.weights_moved = True
            self._recording.moves += 1


def _samples(tensor: Tensor) -> Any:
    return as_array(tensor.detach().reshape(-1)[:: tensor.numel() // _CHECKSUM_SAMPLES | 1])


def _or_zero(gradient: Any) -> Any:
    return 0 if gradient is None else gradient


def _dense(gradient: Tensor) -> Any:
    return as_array(gradient.to_dense() if gradient.is_sparse else gradient)


def _size(array: Any) -> float:
    return float(np.abs(array).max(initial=0))


def _held(tensor: Tensor) -> float:
    return 0.0 if tensor.grad is None else _size(_dense(tensor.grad))


def of(recording: Recording) -> Parameters:
    if recording.parameters is None:
        recording.parameters = Parameters(recording)
    parameters: Parameters = recording.parameters
    return parameters


def _before_step(optimizer: Any, *_: Any) -> None:
    recording = current()
    recording.optimizer_steps[id(optimizer)] += 1
    try:
        if not recording.paused:
            _note_step(recording, optimizer)
    except Exception:
        recording.trouble()
    recording.paused += 1


def _note_step(recording: Recording, optimizer: Any) -> None:
    parameters, line = of(recording), site()
    with torch._C.DisableTorchFunction():
        held = {
            parameters.watch(tensor, line): _held(tensor)
            for group in optimizer.param_groups
            for tensor in group["params"]
        }
    rate = max(float(group.get("lr") or 0) for group in optimizer.param_groups)
    recording.add(
        OptimizerStep(
            site=line,
            built_at=made_at(optimizer),
            cleared_at=recording.cleared_at,
            name=type(optimizer).__name__,
            rate=rate,
            gradient_sizes=held,
        )
    )
    parameters.may_have_moved = recording.learned = True


def _after_step(*_: Any) -> None:
    recording = current()
    recording.paused -= 1
    try:
        if not recording.finished:
            watch.of(recording).after_optimizer_step()
            recording.flush_if_due()
    except Exception:
        recording.trouble()


def _before_each_call(cls: Any, method: str, note: Callable[[tuple[Any, ...]], None]) -> None:
    original = getattr(cls, method)

    @functools.wraps(original)
    def noted(*args: Any, **kwargs: Any) -> Any:
        note(args)
        return original(*args, **kwargs)

    setattr(cls, method, noted)


def _note_birth(args: tuple[Any, ...], position: int = 0) -> None:
    if len(args) > position and args[position] is not None:
        _births[id(args[position])] = weakref.ref(args[position]), stack()


def _note_clearing(_: object) -> None:
    current().cleared_at = site()


def _count_optimizer(_: object) -> None:
    current().optimizers += 1
    current().add(Asides(optimizer_stack=stack()))


def _note_copies() -> None:
    copy: Any = torch.nn.Parameter.__deepcopy__

    def copy_and_note(original: Any, memo: Any) -> Any:
        twin = copy(original, memo)
        _births[id(twin)] = weakref.ref(twin), (*_birth(original)[:1], *stack())
        return twin

    torch.nn.Parameter.__deepcopy__ = copy_and_note  # type: ignore[method-assign]


def install() -> None:
    before_steps(_before_step)
    after_steps(_after_step)
    module, optimizer = torch.nn.Module, torch.optim.Optimizer
    for cls in module, optimizer:
        _before_each_call(cls, "__init__", _note_birth)
        _before_each_call(cls, "zero_grad", _note_clearing)
    _before_each_call(module, "register_parameter", functools.partial(_note_birth, position=2))
    _before_each_call(optimizer, "add_param_group", _count_optimizer)
    _note_copies()
