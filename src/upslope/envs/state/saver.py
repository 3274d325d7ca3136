"""Saves and restores copies of an env.

Most state is in attributes, and is stored as it is. The rest, such as MuJoCo's, is restored by
replaying the episode in progress. Recording for that starts at the first save that needs it.

A *slot* is an attribute of a named object, or the contents of a named container. Its *root* is the
number of its env, or `SHARED` for globals and the like. A *handle* is an object whose state cannot
be read, such as a socket or a simulator.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

from upslope.envs.interface import EnvState
from upslope.envs.state.attributes import SMALL_BYTES, AttributeStore, Scan, as_entries
from upslope.envs.state.caches import CacheWatch
from upslope.envs.state.checksums import Reading, is_lock_or_outlet, is_simulator
from upslope.envs.state.constants import ConstantWatch
from upslope.envs.state.discovery import discover
from upslope.envs.state.marks import find_first_handle, portable_checksum
from upslope.envs.state.objects import SHARED, Slot
from upslope.envs.state.replay import EpisodeRecorder
from upslope.policy.action_layout import ActionLayout


@dataclass
class _SlotsToNote:
    """The slots of one root that are noted before each reset. Scanning all would be too slow."""

    changed: list[Slot] = field(default_factory=list)
    with_handles: list[Slot] = field(default_factory=list)


@dataclass
class _EpisodeStart:
    """What was noted of one env just before its latest reset."""

    changed: list[Slot] = field(default_factory=list)
    first_handles: dict[Slot, Reading] = field(default_factory=dict)


class StateSaver:
    """Saves the state of some envs, and gives it to others that were made in the same way.

    Any env can be saved, if only in part. `restore` names what it could not bring back.

    Args:
        envs: The envs, fresh from their first reset, or one vector env.
        count: How many copies that is.
        actions: How their actions are stored as arrays.
        layers: For each env, its wrappers and the env inside. If these are given, the saver may
            replace each entry of `envs` by an `EpisodeRecorder`. If not, nothing is replayed.
    """

    def __init__(
        self,
        envs: list[Any],
        count: int,
        actions: ActionLayout,
        layers: list[list[Any]] | None = None,
    ) -> None:
        self._envs = envs
        self._action_layout = actions
        self._layers = layers or []
        self._objects = discover(envs, count)
        self._attributes = AttributeStore(self._objects)
        self._constants = ConstantWatch(self._objects)
        self._caches = CacheWatch(self._objects)
        self._recorders: list[EpisodeRecorder] = []
        self._slots_to_note: dict[str, _SlotsToNote] = defaultdict(_SlotsToNote)
        self._episode_starts: dict[str, _EpisodeStart] = defaultdict(_EpisodeStart)

    def save(self, at_start: bool) -> EnvState:
        """Return the envs' state now, or with `at_start`, their state when they were fresh."""
        if at_start:
            return self._save_start()
        self._attributes.follow_late_imports()
        scan = self._attributes.scan()
        data: dict[str, Any] = {
            "attributes": as_entries(scan.changed),
            "constants": self._constants.save(scan.unchanged, at_start=False),
            "imports": list(self._objects.code.imported_late),
            "caches": self._caches.find_caches_with_state(),
        }
        if not scan.left_out:
            return EnvState(data, replayable=True)

        # Some slots could not be stored, so a resume has to replay the episodes in progress.
        self._choose_slots_to_note(scan)
        self._start_recording()
        episodes = [recorder.save() for recorder in self._recorders]
        can_replay = bool(episodes) and all(episodes) and self._were_all_slots_noted()
        if can_replay:
            data["episodes"] = episodes
        data["left_out"] = self._list_unrestorable(scan, can_replay)
        return EnvState(data, can_replay)

    def restore(self, data: dict[str, Any]) -> list[str]:
        """Give the fresh envs a saved state. Return the labels of what may not be as it was."""
        doubtful = list(data.get("caches", ()))
        if "constants" in data:
            doubtful += self._constants.find_differences(data["constants"])
        self._objects.code.import_now(data.get("imports", ()))
        self._attributes.follow_late_imports()

        entries = data.get("attributes", [])
        has_episodes = "episodes" in data
        if has_episodes:
            self._replay(data["episodes"], entries)
        doubtful += self._attributes.apply(entries, keep_equal=has_episodes)

        for owner, attribute, label, saved_checksum in data.get("left_out", ()):
            slot = Slot(owner, attribute)
            if saved_checksum is None or saved_checksum != portable_checksum(self._objects, slot):
                doubtful.append(label)
        return doubtful

    def _save_start(self) -> EnvState:
        """Return what new envs need to start as these did: only the globals that have changed."""
        first_values = self._attributes.first_values_of_changed_globals()
        constants = self._constants.save(self._attributes.scan().unchanged, at_start=True)
        data = {"attributes": as_entries(first_values), "constants": constants}
        return EnvState(data, replayable=True)

    def _list_unrestorable(self, scan: Scan, can_replay: bool) -> list[Any]:
        """List `[owner, attribute, label, checksum]` for each slot that a resume has to check."""
        entries = []
        for slot, reading in scan.left_out.items():
            if self._value_passes(slot, is_lock_or_outlet):  # A lock or a log holds no state.
                continue
            if can_replay and self._is_recreated_by_replay(slot, reading):
                continue
            checksum = portable_checksum(self._objects, slot)
            entries.append([slot.owner, slot.attribute, self._objects.label(slot), checksum])
        return entries

    def _replay(self, episodes: list[Any], entries: list[Any]) -> None:
        """Play each env's episode again, from the attributes that it began with if that works."""
        self._start_recording()
        try:
            with self._attributes.undone_on_error():
                # The latest values stand in for those that were too large to note at a reset.
                self._attributes.apply(entries)
                for recorder, episode in zip(self._recorders, episodes, strict=True):
                    self._attributes.apply(episode.get("attributes", []))
                    recorder.replay(episode)
        except Exception:
            # A saved attribute may mislead the env, as `connected = True` does once the connection
            # is gone. The attributes are those of fresh envs again, so replay from there.
            for recorder, episode in zip(self._recorders, episodes, strict=True):
                recorder.replay(episode)

    def _start_recording(self) -> None:
        """Put a recorder in each env's place, unless that has been done."""
        if self._recorders:
            return
        for index, layers in enumerate(self._layers):
            note_start = partial(self._note_episode_start, str(index))
            recorder = EpisodeRecorder(self._envs[index], layers, note_start, self._action_layout)
            self._envs[index] = recorder
            self._recorders.append(recorder)

    def _choose_slots_to_note(self, scan: Scan) -> None:
        """From now on, note the slots that this scan found changed or holding a handle."""
        self._slots_to_note.clear()
        for slot in scan.changed:
            self._slots_to_note[slot.root].changed.append(slot)
        for slot, reading in scan.left_out.items():
            if reading.handles:
                self._slots_to_note[slot.root].with_handles.append(slot)

    def _changed_slots(self, root: str) -> list[Slot]:
        """List the changed slots that an env's episode may depend on: its own, and the shared."""
        return self._slots_to_note[root].changed + self._slots_to_note[SHARED].changed

    def _note_episode_start(self, root: str) -> list[Any]:
        """Note an env's handles just before its reset, and return its small changed attributes."""
        start = _EpisodeStart(changed=self._changed_slots(root))
        for slot in self._slots_to_note[root].with_handles:
            start.first_handles[slot] = find_first_handle(self._objects, slot, SMALL_BYTES)
        self._episode_starts[root] = start
        return as_entries(self._attributes.write_small(start.changed))

    def _were_all_slots_noted(self) -> bool:
        """Return False if an episode began before one of its slots was known to need noting."""
        for index in range(len(self._recorders)):
            root = str(index)
            start = self._episode_starts[root]
            if not set(self._changed_slots(root)).issubset(start.changed):
                return False
            if not set(self._slots_to_note[root].with_handles).issubset(start.first_handles):
                return False
        return True

    def _is_recreated_by_replay(self, slot: Slot, reading: Reading) -> bool:
        """Return whether replaying the episode brings back a slot that could not be stored.

        It does if the slot's handles were all made during the episode, and none before its reset.
        A simulator is assumed to come back too, and is checked by its observations: its memory
        holds timers and scratch space, which no checksum would match.
        """
        if not reading.handles:
            return self._value_passes(slot, is_simulator)
        before_reset = self._episode_starts[slot.root].first_handles.get(slot)
        if before_reset is None:
            return False
        if before_reset.checksum is None and not before_reset.handles:
            return False  # It was too large to read, and may have held these handles already.
        return set(before_reset.handle_ids()).isdisjoint(reading.handle_ids())

    def _value_passes(self, slot: Slot, test: Callable[[Any], bool]) -> bool:
        """Return whether a slot's value passes a test. One that makes the test raise does not."""
        try:
            return test(self._objects.value(slot))
        except Exception:
            return False
