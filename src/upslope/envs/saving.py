"""Saving and restoring copies of an env: their attributes, and for what those cannot hold, a tape
of each episode in progress."""

from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

from upslope.envs.attributes import SMALL_BYTES, Attributes, Scan
from upslope.envs.checksums import Reading, is_lock_or_outlet, is_simulator
from upslope.envs.objects import SHARED, Objects, Slot, root_of
from upslope.envs.protocol import Saved
from upslope.envs.taping import Taped


class Watch(NamedTuple):
    """What a taped env notes before each reset. A scan of all its attributes would be too slow."""

    stored: list[Slot]
    with_handles: list[Slot]


class Opening(NamedTuple):
    """What it noted before its last reset."""

    stored: list[Slot]
    handles: dict[Slot, Reading]


class Saver:
    """For envs that are fresh from their first reset. Any env can be saved, if only in part."""

    def __init__(self, envs: list[Any], count: int, layers: list[list[Any]] | None = None) -> None:
        """Given each env's `layers`, it may put a `Taped` in that env's place in `envs`."""
        self._envs, self._layers = envs, layers or []
        self._objects = Objects(envs, count)
        self._attributes = Attributes(self._objects)
        self._tapes: list[Taped] = []
        self._watches: dict[str, Watch] = defaultdict(lambda: Watch([], []))
        self._openings: dict[str, Opening] = defaultdict(lambda: Opening([], {}))

    def save(self, at_start: bool) -> Saved:
        objects, attributes = self._objects, self._attributes
        if at_start:
            return Saved({"attributes": attributes.shared_at_start()}, replayable=True)
        attributes.follow_late_imports()
        scan = attributes.scan()
        data: dict[str, Any] = {"attributes": scan.changes, "imports": [*objects.code.imported]}
        if not scan.left_out:
            return Saved(data, replayable=True)

        self._watch(scan)
        episodes = [tape.save() for tape in self._start_taping()]
        replayable = bool(episodes) and all(episodes) and self._openings_suffice()
        if replayable:
            data["episodes"] = episodes
        data["left_out"] = [
            [*slot, objects.label(slot), objects.portable_checksum(slot)]
            for slot, reading in scan.left_out.items()
            if not self._holds(slot, is_lock_or_outlet)
            if not (replayable and self._made_by_replay(slot, reading.handles))
        ]
        return Saved(data, replayable)

    def restore(self, data: dict[str, Any], discrete: bool = False) -> list[str]:
        """Returns the names of what is not known to be as it was."""
        attributes, changes = self._attributes, data.get("attributes", [])
        self._objects.code.import_now(data.get("imports", ()))
        attributes.follow_late_imports()
        if "episodes" in data:
            try:
                with attributes.undone_on_error():
                    attributes.apply(changes)  # For those that were too large to note at a reset.
                    self._replay(data["episodes"], discrete, with_attributes=True)
            except Exception:  # An attribute may say "connected", of a connection that is gone.
                self._replay(data["episodes"], discrete, with_attributes=False)
        missed = attributes.apply(changes, keep_equal="episodes" in data)
        for name, key, label, checksum in data.get("left_out", ()):
            if checksum is None or checksum != self._objects.portable_checksum((name, key)):
                missed.append(label)
        return missed

    def _replay(self, episodes: list[Any], discrete: bool, with_attributes: bool) -> None:
        for tape, episode in zip(self._start_taping(), episodes, strict=True):
            if with_attributes:
                self._attributes.apply(episode.get("attributes", []))
            tape.restore(episode, discrete)

    def _start_taping(self) -> list[Taped]:
        if not self._tapes:
            for index, layers in enumerate(self._layers):
                self._tapes.append(
                    Taped(self._envs[index], layers, partial(self._open, str(index)))
                )
                self._envs[index] = self._tapes[-1]
        return self._tapes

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
        for root in map(str, range(len(self._tapes))):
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
        """Handles are, if the episode made them. A simulator is judged by the observations that it
        then gives: its memory holds timers and scratch space, which no checksum would match."""
        if not handles and self._holds(slot, is_simulator):
            return True
        before = self._openings[root_of(slot[0])].handles.get(slot)
        if not handles or before is None or (before.checksum is None and not before.handles):
            return False
        return {*map(id, before.handles)}.isdisjoint(map(id, handles))
