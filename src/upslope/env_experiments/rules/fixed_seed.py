"""Finds a `reset` that draws random numbers, but always the same ones.

The experiment resets the env twice without a seed, each time with all generators in other states,
and notes every generator's state after each line of `reset`. A line that leaves a generator in the
same state both times has seeded it with a constant. That is a fault if the env then draws from the
generator, and either all episodes start alike or the repeated draws go on after the start.
"""

from __future__ import annotations

import pickle
import random
import sys
from dataclasses import dataclass, field
from types import FrameType
from typing import Any, NamedTuple

import numpy as np

from ...portable.attributes import attributes_of
from ...portable.generators import GENERATORS, state_of
from .. import thresholds
from ..episode import PlayedEpisode
from ..excuses import ScriptUse, excuse_if_script_sets_attributes
from ..results import Fault, Page, Pass, Result, Site, Skip
from ..subject import Subject, TraceRequest
from ..survey import Survey

_RESETS = 4 * thresholds.MIN_TRIALS
_STEPS = 20
"""This many steps follow a watched `reset`, to see which generators they draw from."""
_MAX_TRACE_EVENTS = 300
"""Reading every generator is slow. After this many lines, it is done only as `reset` returns."""
_GLOBAL_GENERATORS = {"random": random, "np.random": np.random}
_TWISTER_POSITION_WHEN_SEEDED = 624
"""A Mersenne Twister's state is 624 words and a position in them. Seeding puts the position at the
end, and the next draw takes it back to the start."""


class _Change(NamedTuple):
    """A line of `reset`, and the pickled state in which it left a generator."""

    site: Site
    state: bytes


@dataclass
class _Use:
    """How one generator was used at the start of an episode."""

    generator: Any
    name: str | None = None
    """None for one that the env does not keep."""
    changes: list[_Change] = field(default_factory=list)
    drawn_in_reset: bool = False
    """Whether `reset` drew from it after it was last seeded."""
    drawn_in_steps: bool = False


class _FixedSeeding(NamedTuple):
    """A generator, and the line that gives it the same state in every episode."""

    use: _Use
    site: Site


def check(survey: Survey) -> Result:
    """Count the different starts of unseeded resets, and look for a line that fixes a seed."""
    subject = survey.subject
    # Training seeds only the first reset. Like its later ones, these get no seed, and each finds
    # the generators in another state.
    distinct_starts = set()
    has_raised = False
    for seed in range(_RESETS):
        episode = subject.play(seed, steps=0, seeded=False, record=survey.variables)
        if episode.error:
            has_raised = True
        else:
            distinct_starts.add(_describe_start(episode))
    if has_raised:
        return Skip("`reset` raised")

    evidence = {"resets": _RESETS, "distinct_starts": len(distinct_starts)}
    seedings = _find_fixed_seedings(subject)
    if len(distinct_starts) == 1:
        if seedings:
            return _same_start_fault(seedings[0], evidence)
        return Pass(f"{_RESETS} resets gave one start, and none drew from a fixed seed", evidence)
    for seeding in seedings:
        # A generator of the env's own that only `reset` draws from is meant to repeat: it builds
        # something constant, such as the level.
        if seeding.use.drawn_in_steps or seeding.use.name in _GLOBAL_GENERATORS:
            return _same_noise_fault(seeding, evidence)
    return Pass(f"{_RESETS} resets gave {len(distinct_starts)} different starts", evidence)


def excuse(fault: Fault, use: ScriptUse) -> Skip | None:
    """Set the fault aside if it may come from an attribute that the script sets between calls."""
    return excuse_if_script_sets_attributes(fault, use)


def _same_start_fault(seeding: _FixedSeeding, evidence: dict[str, int]) -> Fault:
    """Describe a fixed seed that makes every episode start alike."""
    name = seeding.use.name
    return Fault(
        "`reset` draws the same random numbers every time",
        f"{_RESETS} resets all gave the same start, since {_blame_seeding(name)}",
        {**evidence, "generator": name},
        [seeding.site],
        severity="error" if name else "warning",  # It has a name only if it outlives `reset`.
    )


def _same_noise_fault(seeding: _FixedSeeding, evidence: dict[str, int]) -> Fault:
    """Describe a fixed seed that repeats some draws, although episodes start differently."""
    name = seeding.use.name
    return Fault(
        "some of the random numbers are the same in every episode",
        f"episodes start differently, but {_blame_seeding(name)}, and the env draws from it",
        {**evidence, "generator": name},
        [seeding.site],
        severity="warning",
    )


def _blame_seeding(generator_name: str | None) -> str:
    generator = f"`{generator_name}`" if generator_name else "a generator"
    return f"this line seeds {generator} with the same number each time"


def _describe_start(episode: PlayedEpisode) -> tuple[Any, ...]:
    """Return an episode's first observation and the env's attributes then, in a hashable form."""
    parts = [episode.observations[0].tobytes()]
    if episode.values:
        for variable in episode.values[0]:
            parts.append(episode.key(variable, 0))
    return tuple(parts)


def _find_fixed_seedings(subject: Subject) -> list[_FixedSeeding]:
    """Find the generators that a line of `reset` gives a constant state, and that are drawn from.

    Two episodes are compared, which begin with all their generators different.
    """
    uses = _watch_generators(subject, seed=1)
    changes_in_other_episode = set()
    for use in _watch_generators(subject, seed=2):
        changes_in_other_episode.update(use.changes)

    seedings = []
    for use in uses:
        if not use.drawn_in_reset and not use.drawn_in_steps:
            continue
        for change in use.changes:
            if change in changes_in_other_episode:
                seedings.append(_FixedSeeding(use, change.site))
                break
    return seedings


def _watch_generators(subject: Subject, seed: int) -> list[_Use]:
    """Play an unseeded `reset` and a few steps, and return how each generator was used."""
    watcher = _ResetWatcher(subject)
    default_rng = np.random.default_rng

    def default_rng_in_python(*args: Any, **kwargs: Any) -> Any:
        """Return the generator from a Python function, so that the profiler sees it returned.

        Nothing else would show the one in `default_rng(0).uniform()`, which no variable holds.
        """
        return default_rng(*args, **kwargs)

    previous_profiler = sys.getprofile()
    np.random.default_rng = default_rng_in_python
    sys.setprofile(watcher.on_profile_event)
    try:
        trace_reset = TraceRequest(time=0, on_event=watcher.on_trace_event)
        subject.play(seed, steps=_STEPS, seeded=False, watch=trace_reset)
    finally:
        np.random.default_rng = default_rng
        sys.setprofile(previous_profiler)

    for name, generator in _named_generators(subject).items():
        if id(generator) in watcher.uses:
            watcher.uses[id(generator)].name = name
    for use in watcher.uses.values():
        state_after_reset = use.changes[-1].state
        use.drawn_in_steps = _pickled_state(use.generator) != state_after_reset
    return list(watcher.uses.values())


class _ResetWatcher:
    """Notes each change to a generator while `reset` runs, with the line to blame for it."""

    def __init__(self, subject: Subject) -> None:
        self.uses: dict[int, _Use] = {}
        """By the `id` of the generator."""
        self._subject = subject
        self._site_by_frame: dict[FrameType, Site] = {}
        """The line to blame in each running call of the env's code, with the innermost last."""
        self._events = 0

    def on_trace_event(self, frame: FrameType, event: str) -> None:
        """Read the generators, as the line that has just run in this frame left them."""
        finished_site = self._site_by_frame.pop(frame, None)
        if event == "line":
            self._site_by_frame[frame] = self._site_to_blame(frame)
        self._events += 1
        reset_is_over = not self._site_by_frame
        if finished_site and (self._events < _MAX_TRACE_EVENTS or reset_is_over):
            for generator in self._generators_in_reach(frame):
                self._note(generator, finished_site)

    def on_profile_event(self, _frame: FrameType, event: str, value: Any) -> None:
        """Note a generator that any function returns during `reset`.

        This finds one that a library makes, as in `table.sample(random_state=0)`.
        """
        if self._site_by_frame and event == "return" and isinstance(value, GENERATORS):
            self._note(value, self._innermost_site())

    def _site_to_blame(self, frame: FrameType) -> Site:
        """Return a frame's line, or its caller's if it is a helper that may be given the seed."""
        code = frame.f_code
        takes_more_than_self = code.co_argcount > 1
        is_helper_with_arguments = takes_more_than_self and code.co_name != "reset"
        if is_helper_with_arguments and self._site_by_frame:
            return self._innermost_site()
        return code.co_filename, frame.f_lineno

    def _innermost_site(self) -> Site:
        return list(self._site_by_frame.values())[-1]

    def _generators_in_reach(self, frame: FrameType) -> list[Any]:
        """List the global generators, the env's, the frame's local ones, and any seen before."""
        generators = list(_named_generators(self._subject).values())
        for value in frame.f_locals.values():
            if isinstance(value, GENERATORS):
                generators.append(value)
        for use in self.uses.values():
            generators.append(use.generator)
        return generators

    def _note(self, generator: Any, site: Site) -> None:
        """If a generator's state has changed, record that the line at `site` changed it."""
        use = self.uses.setdefault(id(generator), _Use(generator))
        state = _pickled_state(generator)
        if not use.changes or use.changes[-1].state != state:
            use.changes.append(_Change(site, state))
            use.drawn_in_reset = not _is_just_seeded(generator)


def _named_generators(subject: Subject) -> dict[str, Any]:
    """Return the global generators, and those that the env or one of its objects holds, by name."""
    values = {}
    for root in subject.snapshot.roots():
        name = root.label.replace("_np_random", "np_random")  # Users know Gymnasium's property.
        values[name] = root.value
        if subject.snapshot.ownership.owns_class(type(root.value)):
            for attribute, value in attributes_of(root.value).items():
                values[f"{name}.{attribute}"] = value

    generators: dict[str, Any] = dict(_GLOBAL_GENERATORS)
    for name, value in values.items():
        if isinstance(value, GENERATORS):
            generators[name] = value
    return generators


def _is_just_seeded(generator: Any) -> bool:
    """Return whether nothing has been drawn from a generator since it was seeded."""
    if isinstance(generator, np.random.Generator):
        bit_generator: Any = generator.bit_generator
        unused_twin = np.random.Generator(type(bit_generator)(bit_generator._seed_seq))
        return _pickled_state(unused_twin) == _pickled_state(generator)

    state = state_of(generator)
    if state is None:  # A `SystemRandom` has no state to repeat.
        return True
    if isinstance(state, dict):  # NumPy's `RandomState`
        return bool(state["state"].get("pos") == _TWISTER_POSITION_WHEN_SEEDED)
    words_and_position = state[1]  # Python's `Random`
    return bool(words_and_position[-1] == _TWISTER_POSITION_WHEN_SEEDED)


def _pickled_state(generator: Any) -> bytes:
    return pickle.dumps(state_of(generator))


PAGE = Page(
    summary="`reset` draws random numbers, but always the same ones",
    verified="episodes do not all draw the same random numbers",
    measures="The starts of 20 resets that get no seed, and the state of every generator after "
    "each line of `reset`. An env with no randomness passes, and so does one that builds a fixed "
    "level from a seed and then starts at random. It is a warning if only the noise of `step` "
    "repeats, or if the generator is a local variable.",
    why="The agent then meets one case again and again, learns it by heart, and fails on any "
    "other. Seeding a global generator also repeats whatever else draws from it, such as "
    "exploration.",
    fix="Seed only with the `seed` that `reset` is given, which is None after the first call.",
    bad="super().reset(seed=0)",
    good="super().reset(seed=seed)",
)
