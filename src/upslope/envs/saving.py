"""Saving and restoring copies of an env: their attributes, and for what those cannot hold, a tape
of each episode in progress."""

from functools import partial
from typing import Any

from upslope.envs.attributes import SHARED, Attributes, Slot
from upslope.envs.protocol import Saved
from upslope.envs.taping import Taped


class Saver:
    """For envs that are fresh from their first reset. Any env may be saved, if only in part."""

    def __init__(self, envs: list[Any], count: int, layers: list[list[Any]] | None = None) -> None:
        """With each env's `layers`, it may put a `Taped` in that env's place in `envs`."""
        self._envs, self._layers = envs, layers
        self._tapes: list[Taped] = []
        self._with_handles: dict[Slot, None] = {}
        self._slots: dict[int, tuple[list[Slot], list[Slot]]] = {}
        """For each taped env: the slots to store at a reset, and those whose handles to note."""
        self._handles: dict[int, dict[Slot, list[Any] | None]] = {}
        """For each taped env: the handles that it held before its last reset."""
        self._covered: dict[int, tuple[list[Slot], list[Slot]]] = {}
        """`_slots`, as they were then."""
        self._attributes = Attributes(envs, count)

    def save(self, at_start: bool) -> Saved:
        if at_start:
            return Saved({"attributes": self._attributes.shared_at_start()}, replayable=True)
        changes, left_out = self._attributes.scan()
        data: dict[str, Any] = {"attributes": changes}
        if not left_out:
            return Saved(data, replayable=True)

        self._with_handles |= {slot: None for slot, reading in left_out.items() if reading.handles}
        self._tape()
        episodes = [tape.save() for tape in self._tapes]
        replayable = bool(episodes) and all(episodes) and self._covered == self._slots
        if replayable:
            data["episodes"] = episodes
        data["left_out"] = [
            [*slot, self._attributes.label(slot), self._attributes.checksum(slot)]
            for slot, reading in left_out.items()
            if not self._attributes.is_harmless(slot)
            if not (replayable and self._made_in_episode(slot, reading.handles))
        ]
        return Saved(data, replayable)

    def restore(self, data: dict[str, Any], discrete: bool = False) -> list[str]:
        """Returns the names of what is not known to be as it was."""
        attributes, changes = self._attributes, data.get("attributes", [])
        if "episodes" in data:
            try:
                with attributes.undone_on_error():
                    attributes.apply(changes)
                    self._replay(data["episodes"], discrete, with_attributes=True)
            except Exception:  # An attribute may say "connected", of a connection that is gone.
                self._replay(data["episodes"], discrete, with_attributes=False)
        missed = attributes.apply(changes, keep_equal="episodes" in data)
        for name, key, label, checksum in data.get("left_out", ()):
            if checksum is None or checksum != attributes.checksum((name, key)):
                missed.append(label)
        return missed

    def _replay(self, episodes: list[Any], discrete: bool, with_attributes: bool) -> None:
        self._tape()
        for tape, episode in zip(self._tapes, episodes, strict=True):
            if with_attributes:
                self._attributes.apply(episode.get("attributes", []))
            tape.restore(episode, discrete)

    def _tape(self) -> None:
        for index, layers in enumerate(self._layers or ()):
            if len(self._tapes) <= index:
                self._envs[index] = Taped(self._envs[index], layers, partial(self._opening, index))
                self._tapes.append(self._envs[index])
        by_root: dict[str, tuple[list[Slot], list[Slot]]] = {}
        for kind, slots in enumerate([self._attributes.watched, self._with_handles]):
            for slot in slots:
                by_root.setdefault(_root(slot), ([], []))[kind].append(slot)
        for index in range(len(self._tapes)):
            own, shared = (by_root.get(root, ([], [])) for root in (str(index), SHARED))
            self._slots[index] = own[0] + shared[0], own[1]

    def _opening(self, index: int) -> list[Any]:
        """Just before a reset: the attributes that the episode will start from."""
        self._covered[index] = stored, with_handles = self._slots[index]
        self._handles[index] = {slot: self._attributes.handles_in(slot) for slot in with_handles}
        return self._attributes.small_values(stored)

    def _made_in_episode(self, slot: Slot, handles: list[Any]) -> bool:
        """If so, playing the episode again makes them again."""
        root = _root(slot)
        before = None if root == SHARED else self._handles[int(root)].get(slot)
        return (
            bool(handles) and before is not None and {*map(id, before)}.isdisjoint(map(id, handles))
        )


def _root(slot: Slot) -> str:
    return slot[0].partition(".")[0]
