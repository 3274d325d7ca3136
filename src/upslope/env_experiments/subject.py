"""The env under test, and how an episode is played on it again and again from the same start."""

from __future__ import annotations

import copy
import math
import random
import signal
import sys
import time
import traceback
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Callable, Iterator, Protocol, Sequence

import numpy as np

from .snapshot import OwnCode, Snapshot
from .spaces import Array, RandomActions, flattened
from .variables import Value, Variable

LONGEST_EPISODE = 2_000
"""Where an episode is cut, unless an experiment says otherwise."""
_SUCCESS_KEYS = "is_success", "success"

Policy = Callable[[Any, Array], Any]
"""From the env's own observation, and the mask of legal actions or None, to an action."""
Watcher = Callable[[Any, str], None]
"""Gets the frame and the event at each line of the env's own code, as a trace function does."""


class Driver(Protocol):
    """How to call an env, whichever interface it has."""

    env: Any
    observation_space: Any
    actions: RandomActions
    renew: Callable[[], None] | None
    """Replaces `env` with a new instance, if it can."""

    def reset(self, seed: int | None) -> tuple[Any, Array]:
        """The observation, and the mask of legal actions or None."""

    def step(self, action: Any) -> tuple[Any, Array, float, bool, bool, Any]:
        """The observation, the mask, the reward, `terminated`, `truncated` and the info."""


class OutOfTimeError(Exception):
    def __init__(self, episode: Episode) -> None:
        self.episode = episode
        """As far as it got."""


class HangError(BaseException):
    """Raised inside a call that does not return. The env's `except Exception` lets it through."""


def raise_after(seconds: float) -> None:
    """Interrupt the main thread then, unless this is called again first. Zero calls it off."""

    def interrupt(*_: Any) -> None:
        raise HangError(f"still running here after {seconds:.3g} seconds")

    if hasattr(signal, "setitimer"):
        signal.signal(signal.SIGALRM, interrupt)
        signal.setitimer(signal.ITIMER_REAL, seconds)


@dataclass(eq=False)
class Episode:
    seed: int
    observations: list[Array] = field(default_factory=list)
    """Flat. The first is from `reset`, so there is one more than there are steps."""
    first_mask: Array = None
    actions: list[Any] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    values: list[dict[Variable, Value | None]] = field(default_factory=list)
    """Of the variables that were recorded, beside each observation."""
    terminated: bool = False
    truncated: bool = False
    success: bool | None = None
    """None unless the env's info says."""
    error: str | None = None
    """The traceback, if the env raised."""

    def __len__(self) -> int:
        return len(self.rewards)

    def __bool__(self) -> bool:
        return True

    @property
    def ended(self) -> bool:
        return self.terminated or self.truncated

    @property
    def total(self) -> float:
        return sum(self.rewards)

    def value(self, variable: Variable, time: int) -> Value | None:
        return variable.part_of(self.values[time].get(variable.whole))

    def pays_like(self, other: Episode) -> bool:
        """Whether the rewards and the endings agree, as far as both episodes were played."""
        steps = min(len(self), len(other))
        ends = [(e.terminated, e.truncated) if len(e) == steps else (0, 0) for e in (self, other)]
        return self.rewards[:steps] == other.rewards[:steps] and ends[0] == ends[1]

    def matches(self, other: Episode) -> bool:
        """The same, and the observations too."""
        return self.pays_like(other) and all(map(same, self.observations, other.observations))


def same(one: Array, other: Array) -> bool:
    return bool(np.asarray(one).tobytes() == np.asarray(other).tobytes())


class Subject:
    def __init__(self, driver: Driver, patience: float) -> None:
        self.driver, self.actions = driver, driver.actions
        self.patience, self._alarm_set = patience, 0.0
        """The seconds after which a call of the env counts as hanging."""
        self.hangs = False
        self.deadline = math.inf
        """By `time.monotonic`. Past it, `play` raises OutOfTimeError."""
        self.steps = 0
        self.crash: str | None = None
        """The first traceback from an episode that no experiment had tampered with."""
        self._entropy = random.Random(0)
        # NumPy seeds a generator from the system if it is given no seed, which no replay could
        # repeat. This process is ours, so it can be given another source.
        vars(np.random.bit_generator)["randbits"] = self._entropy.getrandbits
        self._own = OwnCode(self.env)
        self.play(0, steps=0, rewind=False)  # Some envs build their state in the first reset.
        self.snapshot = Snapshot(self.env)
        self.can_restore = self.snapshot.resource is None
        """Putting back half of an env's state, with the rest behind a socket, could confuse it."""
        self.renews = False
        """Whether each episode gets a new instance, since the old one cannot be put back."""

    @property
    def env(self) -> Any:
        return self.driver.env

    def random_policy(self, seed: int, repeat: float = 0) -> Policy:
        """It keeps its last action with the probability `repeat`, and so travels further."""
        rng = np.random.default_rng([seed, 1])
        last: list[Any] = []

        def act(_: Any, mask: Array) -> Any:
            if not repeat:
                return self.actions.draw(rng, mask)
            if not last or mask is not None or rng.random() > repeat:
                last[:] = [self.actions.draw(rng, mask)]
            return copy.deepcopy(last[0])

        return act

    def rewind(self, seed: int) -> None:
        """Make the env as it was when it was new, with every generator seeded by `seed`."""
        if self.can_restore:
            self.snapshot.restore()
        if self.renews and self.driver.renew:
            self._seed_generators(0)  # So that each instance is built alike.
            self.driver.renew()
            self.snapshot = Snapshot(self.env)
        self._seed_generators(seed)

    def _seed_generators(self, seed: int) -> None:
        self._entropy.seed(seed)
        for generator in [random, np.random, *self.snapshot.generators]:
            own_seed = self._entropy.getrandbits(32)
            if isinstance(generator, np.random.Generator):
                generator.bit_generator.state = type(generator.bit_generator)(own_seed).state
            else:
                generator.seed(own_seed)
        if "torch" in sys.modules:
            sys.modules["torch"].default_generator.manual_seed(seed)

    def play(
        self,
        seed: int,
        policy: Policy | None = None,
        *,
        steps: int = LONGEST_EPISODE,
        record: Sequence[Variable] = (),
        rewind: bool = True,
        seeded: bool = True,
        before: Callable[[], None] | None = None,
        watch: tuple[int, Watcher] | None = None,
    ) -> Episode:
        """One episode, by default with random actions. Equal arguments give equal episodes.

        Args:
            rewind: If False, it follows the last episode, as in training.
            seeded: Whether `reset` gets the seed. In training, only the first one does.
            before: Called just before `reset`.
            watch: A time, where 0 is `reset` and 1 the first step, and what to trace it with.
        """
        episode, policy = Episode(seed), policy or self.random_policy(seed)
        watched, watcher = watch or (-1, None)
        if rewind and time.monotonic() < self.deadline:
            self.rewind(seed)
        self._alarm_set = 0
        try:
            self._check_time(episode)
            if before:
                before()
            with self._tracing(watcher) if watched == 0 else nullcontext():
                observation, mask = self.driver.reset(seed if seeded else None)
            episode.first_mask = mask
            self._note(episode, observation, record)
            while len(episode) < steps and not episode.ended:
                self._check_time(episode)
                action = policy(observation, mask)
                episode.actions.append(action.copy() if type(action) is np.ndarray else action)
                with self._tracing(watcher) if watched == len(episode) + 1 else nullcontext():
                    observation, mask, reward, *ends, info = self.driver.step(action)
                self.steps += 1
                episode.rewards.append(reward)
                episode.terminated, episode.truncated = ends
                for key in _SUCCESS_KEYS if info else ():
                    if key in info and np.size(info[key]) == 1:
                        episode.success = bool(info[key])
                        break
                self._note(episode, observation, record)
        except OutOfTimeError:
            raise
        except (Exception, SystemExit, HangError) as error:
            episode.error = self.describe(error)
            if not before and not watch:
                self.hangs = isinstance(error, HangError)
                self.crash = self.crash or episode.error
        finally:
            raise_after(0)
        return episode

    def describe(self, error: BaseException) -> str:
        """A traceback that starts in the env's own code."""
        entry = error.__traceback__
        while entry and not self._is_own(entry.tb_frame):
            entry = entry.tb_next
        frames = [each for each in traceback.extract_tb(entry) if each.filename != __file__]
        lines = ["Traceback (most recent call last):\n", *traceback.format_list(frames)]
        name = "The env hangs" if isinstance(error, HangError) else type(error).__name__
        return f"{''.join(lines)}{name}: {error}" if frames else str(error) or name

    def is_inside(self, error: BaseException) -> bool:
        """Whether it came through the env's own code."""
        return any(self._is_own(frame) for frame, _ in traceback.walk_tb(error.__traceback__))

    def _note(self, episode: Episode, observation: Any, record: Sequence[Variable]) -> None:
        episode.observations.append(flattened(self.driver.observation_space, observation))
        if record:
            last = episode.values[-1] if episode.values else {}
            episode.values.append({each: each.read(last.get(each)) for each in record})

    def _check_time(self, episode: Episode) -> None:
        now = time.monotonic()
        if now > self.deadline or self.hangs:
            raise OutOfTimeError(episode)
        if now - self._alarm_set > 0.1:
            raise_after(self.patience)
            self._alarm_set = now

    def _is_own(self, frame: Any) -> bool:
        return self._own.has_code(frame.f_code.co_filename, frame.f_globals.get("__name__"))

    @contextmanager
    def _tracing(self, watcher: Any) -> Iterator[None]:
        def on_event(frame: Any, event: str, _: Any) -> Any:
            if event == "call" and (frame.f_code.co_name[0] == "<" or not self._is_own(frame)):
                return None
            watcher(frame, event)
            return on_event

        previous = sys.gettrace()
        sys.settrace(on_event)
        try:
            yield
        finally:
            sys.settrace(previous)
