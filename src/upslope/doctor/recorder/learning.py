"""Records the calls by which a script learns: backward passes, `zero_grad` and optimizer steps."""

from __future__ import annotations

from typing import Any, Callable

import torch
from torch.optim import Optimizer
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)

from .births import before_each_call, built_at
from .calls import tensors_among
from .events import Asides, OptimizerStep
from .frames import users_site, users_stack
from .parameters import parameters_of, size_of_grad
from .recording import Recording, current
from .tensors import tensors_of
from .watch import watch_of


def install() -> None:
    """Put hooks on every optimizer. Backward passes come here through `run_backward`."""
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_after_step)
    before_each_call(torch.nn.Module, "zero_grad", _note_clearing)
    before_each_call(Optimizer, "zero_grad", _note_clearing)
    # Every optimizer's constructor calls `add_param_group`, once for each group of parameters.
    before_each_call(Optimizer, "add_param_group", _note_optimizer)


def run_backward(
    recording: Recording,
    function: Callable[..., Any],
    args: tuple[Any, ...],
    kwargs: dict[str, Any],
) -> Any:
    """Make the script's call of `backward` or `torch.autograd.grad`, and record it."""
    parameters = parameters_of(recording)
    site = users_site()
    recording.backward_passes += 1
    try:
        losses = []
        for loss in tensors_among(args[:1]):  # The first argument is one loss, or a list of them.
            losses.append(tensors_of(recording).tag_input(loss, site).node)
        prior_sizes = parameters.begin_pass(is_by_hand=function.__name__ == "grad")
    except Exception:
        recording.add_trouble()
        return function(*args, **kwargs)
    try:
        return function(*args, **kwargs)
    finally:
        parameters.end_pass(site, losses, prior_sizes)
        recording.has_learned_since_step = True
        # An attempt is all the learning between two env steps. With no env, each pass is one.
        if not recording.env_steps:
            recording.attempts += 1
        recording.flush_if_due()


def _before_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    """Record an optimizer's step, and pause the recording of torch's calls until it is over."""
    recording = current()
    recording.optimizer_steps[id(optimizer)] += 1
    try:
        if not recording.pauses:
            _record_step(recording, optimizer)
    except Exception:
        recording.add_trouble()
    recording.pauses += 1


def _record_step(recording: Recording, optimizer: Optimizer) -> None:
    """Add an optimizer's step to the trace, with its learning rate and its gradients' sizes."""
    parameters = parameters_of(recording)
    site = users_site()
    gradient_sizes = {}
    rates = []
    with torch._C.DisableTorchFunction():
        for group in optimizer.param_groups:
            for tensor in group["params"]:
                node = parameters.note_stepped(tensor, site)
                gradient_sizes[node] = size_of_grad(tensor)
            rates.append(float(group.get("lr") or 0))
    step = OptimizerStep(
        site=site,
        built_at=built_at(optimizer),
        cleared_at=recording.cleared_at,
        name=type(optimizer).__name__,
        rate=max(rates),
        gradient_sizes=gradient_sizes,
    )
    recording.add(step)
    recording.has_learned_since_step = True
    parameters.may_have_moved = True


def _after_step(optimizer: Optimizer, args: object, kwargs: object) -> None:
    """Resume the recording that `_before_step` paused, and check whether enough is recorded."""
    recording = current()
    recording.pauses -= 1
    try:
        if not recording.is_finished:
            watch_of(recording).after_optimizer_step()
            recording.flush_if_due()
    except Exception:
        recording.add_trouble()


def _note_clearing(args: tuple[Any, ...]) -> None:
    """Remember the user's line that is calling `zero_grad`, for the next optimizer step's event."""
    current().cleared_at = users_site()


def _note_optimizer(args: tuple[Any, ...]) -> None:
    """Record that the script builds an optimizer, which is a sign that it means to train.

    The supervisor then waits longer for a first backward pass. If the script ends without one, the
    report points at the user's lines that built the optimizer. Those lines go into the trace as
    `Asides`, the event for facts about the run as a whole.

    This runs before each `add_param_group`, so an optimizer with two groups of parameters is
    counted twice. That does no harm, because the supervisor asks only whether the count is zero.
    """
    recording = current()
    recording.optimizers_built += 1
    recording.add(Asides(optimizer_stack=users_stack()))
