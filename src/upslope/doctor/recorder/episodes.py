"""Notes each episode's return for `--compare`, and nothing of what torch computes.

It listens to the innermost env, whose rewards no wrapper has scaled. If a wrapper ends an episode
at a time limit, the innermost env is not told. So a reset also counts as the end of an episode.

Each process writes a file with a line `time steps return` for each episode. A line with no steps
marks the process's first env step.
"""

from __future__ import annotations

import os
import sys
import threading
import time
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Callable, TextIO

from .settings import SETTINGS
from .transitions import transition

SUFFIX = ".episodes"
IS_ON = SETTINGS.seed is not None
"""Whether the script runs under `--compare`, which is the only case with a seed."""
_SEED_RANGE = 2**63


@dataclass
class _Episode:
    """An episode under way."""

    steps: int = 0
    total_reward: float = 0.0


@dataclass
class _EnvCall:
    """A call of `step` or `reset` that is under way."""

    env: Any
    has_called_another_env: bool = False


class _Tally:
    """Adds up the rewards of one env, which may be a vector env."""

    def __init__(self, env: Any) -> None:
        self._env = env  # Held, so that a later one cannot take its address.
        self._episodes: dict[int, _Episode] = {}
        """By the index within a vector env."""
        self._reset_count = 0
        self._awaits_reset = False
        """Whether the episode has ended, in an env that the script resets by hand."""

    def note_reset(self) -> None:
        """Start afresh. A single env's episode that was under way has met a time limit."""
        if len(self._episodes) == 1:
            self._end_episode(0)
        self._episodes = {}
        self._reset_count += 1
        self._awaits_reset = False

    def note_step(self, result: Any) -> None:
        """Add a step's rewards to the episodes, and write out those that it ends."""
        if self._awaits_reset:  # The script steps an env that has ended.
            return
        rewards, ends = self._rewards_and_ends(result)
        if os.getpid() not in _files:
            _write_line(_Episode())  # A line with no steps marks the process's first env step.
        for index, reward in enumerate(rewards):
            if index not in self._episodes:
                self._episodes[index] = _Episode()
            episode = self._episodes[index]
            episode.steps += 1
            episode.total_reward += reward
            if ends[index]:
                self._end_episode(index)
                # A single env that the script has reset more than once does not reset itself.
                self._awaits_reset = len(rewards) == 1 and self._reset_count > 1

    def _rewards_and_ends(self, result: Any) -> tuple[list[float], list[bool]]:
        """Return each env's reward, and whether its episode ended. Raises if it is no step."""
        is_usual = type(result) is tuple and len(result) == 5 and not hasattr(self._env, "num_envs")
        if is_usual:  # This is a shortcut, since `transition` would cost more than the step did.
            _, reward, terminated, truncated, _ = result
            return [float(reward)], [terminated or truncated]
        outcome = transition(result)
        if outcome is None:
            raise TypeError("`step` returned no transition.")
        return outcome.reward.tolist(), outcome.ends.any(axis=0).tolist()

    def _end_episode(self, index: int) -> None:
        _write_line(self._episodes.pop(index))


_tallies: dict[int, _Tally] = {}
"""By the env's `id`."""
_files: dict[int, TextIO] = {}
"""By the id of the process, since a forked worker inherits its parent's."""
_this_thread = threading.local()
"""Its `innermost_call` is the `_EnvCall` that began last and has not returned."""


def run_and_tally(
    name: str, method: Callable[..., Any], env: Any, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Make a call of `step` or `reset`, as `name` says, and tally it if the env wraps no other."""
    outer_call = getattr(_this_thread, "innermost_call", None)
    if outer_call is not None:
        if outer_call.env is env:  # Its `step` calls its own `reset`, say.
            return method(env, *args, **kwargs)
        outer_call.has_called_another_env = True
    call = _this_thread.innermost_call = _EnvCall(env)
    try:
        result = method(env, *args, **kwargs)
    finally:
        _this_thread.innermost_call = outer_call
    # An `AsyncVectorEnv` has `processes`, which note their own episodes.
    is_innermost = not call.has_called_another_env and not hasattr(env, "processes")
    if is_innermost and "numpy" in sys.modules:
        _tally(name, env, result)
    return result


def _tally(name: str, env: Any, result: Any) -> None:
    tally = _tallies.get(id(env))
    if tally is None:
        tally = _tallies[id(env)] = _Tally(env)
    try:
        if name == "reset":
            tally.note_reset()
        else:
            tally.note_step(result)
    except Exception:  # It is no env after all.
        _tallies.pop(id(env), None)


def _write_line(episode: _Episode) -> None:
    process = os.getpid()
    if process not in _files:
        _files[process] = _open_by_lines(Path(SETTINGS.traces, f"{process}{SUFFIX}"))
    _files[process].write(f"{time.time()} {episode.steps} {episode.total_reward}\n")


def _open_by_lines(file: Path) -> TextIO:
    """Open a file to append to. Each line is flushed, since the script will be killed mid-run."""
    return file.open("a", buffering=1)


def shift_seeds(torch: Any) -> None:
    """Give each run of a comparison its own torch seed, whether or not the script seeds torch.

    The script's other seeds may define its task, and are left alone.
    """
    manual_seed = torch.manual_seed
    shift = SETTINGS.seed
    assert shift is not None

    def seed_with_shift(seed: Any) -> Any:
        return manual_seed((int(seed) + shift) % _SEED_RANGE)

    manual_seed(shift)
    torch.manual_seed = torch.random.manual_seed = seed_with_shift
