"""Saves and restores copies of an env.

Most state is in attributes. The rest, such as MuJoCo's, is restored by replaying the episode in
progress.
"""

import time
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from copy import copy, deepcopy
from functools import partial
from random import SystemRandom
from typing import Any, NamedTuple

from upslope.envs.interface import EnvState
from upslope.envs.old_gym import start
from upslope.envs.random_state import Generator, global_states, set_global_states
from upslope.envs.state.attributes import SMALL_BYTES, Attributes, Scan
from upslope.envs.state.caches import Caches
from upslope.envs.state.checksums import Reading, is_lock_or_outlet, is_simulator
from upslope.envs.state.constants import Constants
from upslope.envs.state.generators import set_whole_state, whole_state_of
from upslope.envs.state.objects import SHARED, Objects, Slot, root_of
from upslope.policy.action_layout import ActionLayout

REPLAY_SECONDS = 300.0
"""What took longer than this to play is not kept for a replay, so that a resume stays quick."""

MAX_STEPS = 100_000


class EpisodeRecorder:
    """Stands in for one env. It notes the random generators and the attributes before each reset,
    and each action after it. Seeding every episode would make a saved run another run."""

    def __init__(
        self, env: Any, parts: list[Any], attributes: Callable[[], Any], layout: ActionLayout
    ) -> None:
        """`parts` are the objects that may hold a generator: the env and its wrappers."""
        self._env, self._parts, self._attributes = env, parts, attributes
        self._layout, self._copy = layout, deepcopy if layout.nested else copy
        self._opening: dict[str, Any] | None = None
        self._actions: list[Any] = []
        self._began = 0.0

    def reset(self, *, seed: int | None = None) -> tuple[Any, dict[str, Any]]:
        own = {name: whole_state_of(generator) for name, generator in self._generators().items()}
        self._opening = {"seed": seed, "generators": own, "globals": global_states()}
        self._opening["attributes"] = self._attributes()
        self._actions, self._began = [], time.monotonic()
        return start(self._env, seed)

    def step(self, action: Any) -> Any:
        if len(self._actions) < MAX_STEPS:
            self._actions.append(self._copy(action))  # The env may clip it in place.
        return self._env.step(action)

    def save(self) -> dict[str, Any] | None:
        too_slow = time.monotonic() - self._began > REPLAY_SECONDS
        if self._opening is None or len(self._actions) >= MAX_STEPS or too_slow:
            return None
        actions = self._layout.pack(self._actions)
        stored = self._layout.split(actions) if self._layout.nested else actions
        return {**self._opening, "actions": stored}

    def restore(self, saved: dict[str, Any]) -> None:
        for name, generator in self._generators().items():
            set_whole_state(generator, saved["generators"][name])
        set_global_states(saved["globals"])
        self.reset(seed=saved["seed"])
        leaves = saved["actions"] if self._layout.nested else [saved["actions"]]
        for action in self._layout.each(self._layout.join(leaves)):
            self.step(action)

    def _generators(self) -> dict[str, Generator]:
        return {
            f"{index}.{key}": value
            for index, part in enumerate(self._parts)
            for key, value in getattr(part, "__dict__", {}).items()
            if issubclass(type(value), Generator) and type(value) is not SystemRandom
        }


class Watch(NamedTuple):
    """What `EpisodeRecorder` notes before each reset. Scanning every attribute is too slow."""

    stored: list[Slot]
    with_handles: list[Slot]


class Opening(NamedTuple):
    """What it noted before its last reset."""

    stored: list[Slot]
    handles: dict[Slot, Reading]


class StateSaver:
    """For envs that are fresh from their first reset. Any env can be saved, if only in part."""

    def __init__(
        self,
        envs: list[Any],
        count: int,
        actions: ActionLayout,
        layers: list[list[Any]] | None = None,
    ) -> None:
        """Given each env's `layers`, it may replace that env in `envs` by an `EpisodeRecorder`."""
        self._envs, self._actions, self._layers = envs, actions, layers or []
        self._objects = Objects(envs, count)
        self._attributes = Attributes(self._objects)
        self._constants = Constants(self._objects)
        self._caches = Caches(self._objects)
        self._recorders: list[EpisodeRecorder] = []
        self._watches: dict[str, Watch] = defaultdict(lambda: Watch([], []))
        self._openings: dict[str, Opening] = defaultdict(lambda: Opening([], {}))

    def save(self, at_start: bool) -> EnvState:
        objects, attributes = self._objects, self._attributes
        data: dict[str, Any] = {}
        if at_start:
            data["attributes"] = attributes.shared_at_start()
            data["constants"] = self._constants.save(attributes.scan().unchanged, at_start)
            return EnvState(data, replayable=True)
        attributes.follow_late_imports()
        scan = attributes.scan()
        data["attributes"] = scan.changes
        data["constants"] = self._constants.save(scan.unchanged, at_start)
        data["imports"] = list(objects.code.imported)
        data["caches"] = self._caches.with_state()
        if not scan.left_out:
            return EnvState(data, replayable=True)

        self._watch(scan)
        episodes = [recorder.save() for recorder in self._start_recording()]
        replayable = bool(episodes) and all(episodes) and self._openings_suffice()
        if replayable:
            data["episodes"] = episodes
        data["left_out"] = [
            [*slot, objects.label(slot), objects.portable_checksum(slot)]
            for slot, reading in scan.left_out.items()
            if not self._holds(slot, is_lock_or_outlet)
            if not (replayable and self._made_by_replay(slot, reading.handles))
        ]
        return EnvState(data, replayable)

    def restore(self, data: dict[str, Any]) -> list[str]:
        """Returns the names of what is not known to be as it was."""
        attributes, changes = self._attributes, data.get("attributes", [])
        missed = list(data.get("caches", ()))
        if "constants" in data:
            missed += self._constants.differing(data["constants"])
        self._objects.code.import_now(data.get("imports", ()))
        attributes.follow_late_imports()
        if "episodes" in data:
            try:
                with attributes.undone_on_error():
                    attributes.apply(changes)  # For those that were too large to note at a reset.
                    self._replay(data["episodes"], with_attributes=True)
            except Exception:  # An attribute may say "connected", of a connection that is gone.
                self._replay(data["episodes"], with_attributes=False)
        missed += attributes.apply(changes, keep_equal="episodes" in data)
        for name, key, label, checksum in data.get("left_out", ()):
            if checksum is None or checksum != self._objects.portable_checksum((name, key)):
                missed.append(label)
        return missed

    def _replay(self, episodes: list[Any], with_attributes: bool) -> None:
        for recorder, episode in zip(self._start_recording(), episodes, strict=True):
            if with_attributes:
                self._attributes.apply(episode.get("attributes", []))
            recorder.restore(episode)

    def _start_recording(self) -> list[EpisodeRecorder]:
        if not self._recorders:
            for index, layers in enumerate(self._layers):
                attributes = partial(self._open, str(index))
                recorder = EpisodeRecorder(self._envs[index], layers, attributes, self._actions)
                self._envs[index] = recorder
                self._recorders.append(recorder)
        return self._recorders

    def _watch(self, scan: Scan) -> None:
        self._watches.clear()
        for name, key, _ in scan.changes:
            self._watches[root_of(name)].stored.append((name, key))
        for slot, reading in scan.left_out.items():
            if reading.handles:
                self._watches[root_of(slot[0])].with_handles.append(slot)

    def _open(self, root: str) -> list[Any]:
        """Just before a reset: the attributes that the episode will start from."""
        watch = self._watches[root]
        stored = watch.stored + self._watches[SHARED].stored
        handles = {
            slot: self._objects.first_handle(slot, SMALL_BYTES) for slot in watch.with_handles
        }
        self._openings[root] = Opening(stored, handles)
        return self._attributes.small_values(stored)

    def _openings_suffice(self) -> bool:
        """Not if an episode began before some attribute was known to change."""
        for root in map(str, range(len(self._recorders))):
            watch, opening = self._watches[root], self._openings[root]
            needed = {*watch.stored, *self._watches[SHARED].stored}
            if needed - {*opening.stored} or {*watch.with_handles} - {*opening.handles}:
                return False
        return True

    def _holds(self, slot: Slot, test: Callable[[Any], bool]) -> bool:
        with suppress(Exception):
            return test(self._objects.value(slot))
        return False

    def _made_by_replay(self, slot: Slot, handles: list[Any]) -> bool:
        """Whether replaying the episode recreates this attribute. It does for a handle that the
        episode made. A simulator is assumed to be, and is checked by its observations: its memory
        holds timers and scratch space, which no checksum would match."""
        if not handles and self._holds(slot, is_simulator):
            return True
        before = self._openings[root_of(slot[0])].handles.get(slot)
        if not handles or before is None or (before.checksum is None and not before.handles):
            return False
        return {*map(id, before.handles)}.isdisjoint(map(id, handles))
