"""`reset` draws random numbers, but always the same ones."""

from __future__ import annotations

import pickle
import random
import sys
from typing import Any, Iterator, NamedTuple

import numpy as np

from ...portable.attributes import attributes_of
from ...portable.generators import GENERATORS, state_of
from .. import thresholds
from ..episode import PlayedEpisode
from ..excuses import ScriptUse, excuse_if_script_sets_attributes
from ..results import Fault, Page, Pass, Result, Site, Skip
from ..subject import Subject, TraceRequest
from ..survey import Survey

_STEPS = 20
_MAX_LINES = 300
_GLOBALS = {"random": random, "np.random": np.random}


class Draws(NamedTuple):
    """The use of one generator in the start of an episode."""

    name: str | None
    """None for one that the env does not keep."""
    states: list[tuple[Site, bytes]]
    """After each line of `reset` that changed it."""
    in_reset: bool
    in_steps: bool


def check(survey: Survey) -> Result:
    subject = survey.subject
    # Training seeds only the first reset. Here the later ones find every generator changed.
    starts = [
        subject.play(seed, steps=0, seeded=False, record=survey.variables)
        for seed in range(4 * thresholds.MIN_TRIALS)
    ]
    if any(each.error for each in starts):
        return Skip("`reset` raised")
    distinct = len({_start(each) for each in starts})
    evidence = {"resets": len(starts), "distinct_starts": distinct}
    for draws, site in _fixed_seedings(subject):
        generator = f"`{draws.name}`" if draws.name else "a generator"
        cause = f"this line seeds {generator} with the same number each time"
        if distinct == 1:
            return Fault(
                "`reset` draws the same random numbers every time",
                f"{len(starts)} resets all gave the same start, since {cause}",
                {**evidence, "generator": draws.name},
                [site],
                severity="error" if draws.name else "warning",
            )
        if draws.in_steps or draws.name in _GLOBALS:
            return Fault(
                "some of the random numbers are the same in every episode",
                f"episodes start differently, but {cause}, and the env draws from it",
                {**evidence, "generator": draws.name},
                [site],
                severity="warning",
            )
    if distinct == 1:
        return Pass(
            f"{len(starts)} resets gave one start, and none drew from a fixed seed", evidence
        )
    return Pass(f"{len(starts)} resets gave {distinct} different starts", evidence)


def excuse(fault: Fault, use: ScriptUse) -> Skip | None:
    """Set the fault aside if it may come from an attribute that the script sets between calls."""
    return excuse_if_script_sets_attributes(fault, use)


def _start(episode: PlayedEpisode) -> Any:
    values = episode.values[0].values() if episode.values else ()
    return (episode.observations[0].tobytes(), *(value and value.key for value in values))


def _fixed_seedings(subject: Subject) -> Iterator[tuple[Draws, Site]]:
    """Each generator that a line of `reset` puts into the same state in two episodes that began
    with all generators different, and that is then drawn from."""
    one, other = (_watch_draws(subject, seed) for seed in (1, 2))
    repeated = {state for draws in other for state in draws.states}
    for draws in one:
        first = next((at for at, state in enumerate(draws.states) if state in repeated), None)
        if first is not None and (draws.in_reset or draws.in_steps):
            yield draws, draws.states[first][0]


def _watch_draws(subject: Subject, seed: int) -> list[Draws]:
    running: dict[Any, Site] = {}
    found: dict[int, tuple[Any, list[tuple[Site, bytes]]]] = {}
    drawn: dict[int, bool] = {}
    lines, make = 0, np.random.default_rng

    def note(generator: Any, site: Site) -> None:
        _, states = found.setdefault(id(generator), (generator, []))
        if not states or states[-1][1] != _state(generator):
            states.append((site, _state(generator)))
            drawn[id(generator)] = not _is_just_seeded(generator)

    def note_returned(_: Any, event: str, value: Any) -> None:
        """For `table.sample(random_state=0)`, whose generator is a library's."""
        if running and event == "return" and isinstance(value, GENERATORS):
            note(value, list(running.values())[-1])

    def make_in_python(*args: Any, **kwargs: Any) -> Any:
        """So that `default_rng(0).uniform()`, which leaves no variable behind, is seen too."""
        return make(*args, **kwargs)

    def watch(frame: Any, event: str) -> None:
        nonlocal lines
        site = running.pop(frame, None)
        if event == "line":
            # A helper that is given the seed is not at fault, but the line that calls it.
            code = frame.f_code
            is_helper = code.co_argcount > 1 and code.co_name != "reset" and running
            own_line = code.co_filename, frame.f_lineno
            running[frame] = list(running.values())[-1] if is_helper else own_line
        lines += 1
        if site and (lines < _MAX_LINES or not running):
            local = [each for each in frame.f_locals.values() if isinstance(each, GENERATORS)]
            known = [generator for generator, _ in found.values()]
            for generator in [*_generators(subject).values(), *local, *known]:
                note(generator, site)

    np.random.default_rng, profile = make_in_python, sys.getprofile()
    sys.setprofile(note_returned)
    try:
        subject.play(seed, steps=_STEPS, seeded=False, watch=TraceRequest(0, watch))
    finally:
        np.random.default_rng = make
        sys.setprofile(profile)
    names = {id(generator): name for name, generator in _generators(subject).items()}
    return [
        Draws(names.get(key), states, drawn[key], _state(generator) != states[-1][1])
        for key, (generator, states) in found.items()
    ]


def _generators(subject: Subject) -> dict[str, Any]:
    named = {}
    for root in subject.snapshot.roots():
        name = root.label.replace("_np_random", "np_random")
        named[name] = root.value
        if subject.snapshot.ownership.owns_class(type(root.value)):
            for key, value in attributes_of(root.value).items():
                named[f"{name}.{key}"] = value
    return {**_GLOBALS, **{n: each for n, each in named.items() if isinstance(each, GENERATORS)}}


def _is_just_seeded(generator: Any) -> bool:
    """A Mersenne Twister's position is 624 once it is seeded, and starts anew at the first draw."""
    if isinstance(generator, np.random.Generator):
        bits = generator.bit_generator
        return _state(np.random.Generator(type(bits)(bits._seed_seq))) == _state(generator)  # type: ignore[attr-defined]
    state = state_of(generator)
    if state is None:
        return True
    position = state["state"].get("pos") if isinstance(state, dict) else state[1][-1]
    return bool(position == 624)


def _state(generator: Any) -> bytes:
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
