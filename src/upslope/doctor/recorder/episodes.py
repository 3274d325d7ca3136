"""For `--compare`: notes each episode's return, and nothing of what torch computes.

It listens to the innermost env, whose rewards no wrapper has scaled. That env may never see a time
limit, but it is reset after one.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from .settings import SETTINGS
from .transitions import transition

SUFFIX = ".episodes"
IS_ON = SETTINGS.seed is not None


class _Tally:
    """Of one env, which may be a vector env."""

    def __init__(self, env: Any) -> None:
        self.env = env  # Held, so that a later one cannot take its address.
        self.totals: dict[int, tuple[float, int]] = {}
        self.resets, self.is_over = 0, False


_tallies: dict[int, _Tally] = {}
_calls = threading.local()


def observe(name: str, method: Any, env: Any, args: Any, kwargs: Any) -> Any:
    outer = getattr(_calls, "innermost", None)
    if outer is not None and outer.env is env:  # Its `step` calls its own `reset`, say.
        return method(env, *args, **kwargs)
    _calls.innermost = call = SimpleNamespace(env=env, is_wrapper=False)
    if outer is not None:
        outer.is_wrapper = True
    try:
        result = method(env, *args, **kwargs)
    finally:
        _calls.innermost = outer
    # An AsyncVectorEnv's workers note their own episodes.
    if not (call.is_wrapper or hasattr(env, "processes")) and "numpy" in sys.modules:
        tally = _tallies.get(id(env)) or _tallies.setdefault(id(env), _Tally(env))
        try:
            _reset(tally) if name == "reset" else _step(tally, result)
        except Exception:  # It is no env after all.
            _tallies.pop(id(env), None)
    return result


def _reset(tally: _Tally) -> None:
    if len(tally.totals) == 1:
        _end(tally, 0)
    tally.totals, tally.resets, tally.is_over = {}, tally.resets + 1, False


def _step(tally: _Tally, result: Any) -> None:
    if tally.is_over:  # The script steps an env that has ended.
        return
    is_usual = type(result) is tuple and len(result) == 5 and not hasattr(tally.env, "num_envs")
    if is_usual:  # Reading it in full would cost more than the step did.
        rewards, ends = [float(result[1])], [result[2] or result[3]]
    else:
        found: Any = transition(result)
        rewards, ends = found.reward.tolist(), found.ends.any(axis=0).tolist()
    if not _began():
        _note(0, 0.0)
    for index, reward in enumerate(rewards):
        total, steps = tally.totals.get(index, (0.0, 0))
        tally.totals[index] = total + reward, steps + 1
        if ends[index]:
            _end(tally, index)
            tally.is_over = len(rewards) == 1 and tally.resets > 1


_files: dict[int, Any] = {}


def _began() -> bool:
    return os.getpid() in _files


def _end(tally: _Tally, index: int) -> None:
    total, steps = tally.totals.pop(index)
    _note(steps, total)


def _note(steps: int, total: float) -> None:
    """A line with no steps marks a process's first step."""
    if not _began():
        _files[os.getpid()] = Path(SETTINGS.traces, f"{os.getpid()}{SUFFIX}").open("a", 1)  # noqa: SIM115
    _files[os.getpid()].write(f"{time.time()} {steps} {total}\n")


def shift_seeds(torch: Any) -> None:
    """Makes each run another, whether or not the script seeds torch. Its other seeds may define
    its task, and are left alone."""
    seed, shift = torch.manual_seed, SETTINGS.seed or 0
    seed(shift)
    torch.manual_seed = torch.random.manual_seed = lambda own: seed((int(own) + shift) % 2**63)
