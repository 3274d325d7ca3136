"""Remembers which of the user's lines built each torch module, parameter and optimizer."""

from __future__ import annotations

import functools
import weakref
from typing import Any, Callable, NamedTuple

import torch

from .events import Site
from .frames import users_stack


class _Birth(NamedTuple):
    thing: weakref.ref[Any]
    stack: tuple[Site, ...]


_births: dict[int, _Birth] = {}
"""By the thing's `id`, which a later one may get again."""


def birth_stack(thing: object) -> tuple[Site, ...]:
    """Return the user's lines that were running when a thing was built, innermost first."""
    birth = _births.get(id(thing))
    if birth is None or birth.thing() is not thing:
        return ()
    return birth.stack


def built_at(thing: object) -> Site | None:
    """Return the user's line that built a module, a parameter or an optimizer, if it is known."""
    stack = birth_stack(thing)
    if not stack:
        return None
    return stack[0]


def install() -> None:
    """Have torch's constructors, and its copying of parameters, note each birth."""
    before_each_call(torch.nn.Module, "__init__", _note_built)
    before_each_call(torch.optim.Optimizer, "__init__", _note_built)
    before_each_call(torch.nn.Module, "register_parameter", _note_registered)
    copy_parameter: Any = torch.nn.Parameter.__deepcopy__

    def copy_and_note(original: torch.nn.Parameter, memo: dict[int, Any]) -> Any:
        # The copy's stack starts with the line that built the original parameter, so `built_at`
        # gives that line. The lines that are making the copy follow it.
        copy = copy_parameter(original, memo)
        originals_line = birth_stack(original)[:1]
        _note_birth(copy, originals_line + users_stack())
        return copy

    torch.nn.Parameter.__deepcopy__ = copy_and_note  # type: ignore[method-assign, assignment]


def before_each_call(cls: type, method: str, note: Callable[[tuple[Any, ...]], None]) -> None:
    """Wrap a class's method, so that `note` first gets its positional arguments, `self` too."""
    original = getattr(cls, method)

    @functools.wraps(original)
    def note_and_call(*args: Any, **kwargs: Any) -> Any:
        note(args)
        return original(*args, **kwargs)

    setattr(cls, method, note_and_call)


def _note_built(args: tuple[Any, ...]) -> None:
    """Note the birth of `self`, from the arguments of `__init__`."""
    if args:
        _note_birth(args[0], users_stack())


def _note_registered(args: tuple[Any, ...]) -> None:
    """Note a parameter's birth, from the arguments of `register_parameter(self, name, param)`."""
    if len(args) > 2 and args[2] is not None:
        _note_birth(args[2], users_stack())


def _note_birth(thing: object, stack: tuple[Site, ...]) -> None:
    _births[id(thing)] = _Birth(weakref.ref(thing), stack)
