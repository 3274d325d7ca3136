"""The record of a study, kept by Optuna, which also picks each trial's settings and prunes.

Several commands may share one study. None leads: each asks for a trial while some are wanted, and
leaves a *beat* on its running trials every few seconds to show that it is alive.

Optuna keeps these *user attributes* of ours on a trial:

- `settings` and `result`: its settings, and once it has ended, its `Result`.
- `default`: present only on the trial of the default settings. It lists the names of the parameters
  that were queued for that trial, and is empty if any default lies outside the search.
- `beat`: its latest beat, which is any number that differs from the one before.
"""

import math
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import optuna
from optuna.exceptions import ExperimentalWarning, UpdateFinishedTrialError
from optuna.importance import PedAnovaImportanceEvaluator
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from upslope.tuning.job import Result
from upslope.tuning.search import Choice, Dimension, Settings

BEAT_SECONDS = 5.0
SILENT_SECONDS = 30.0
"""A running trial that has had no new beat for this long is given up."""

_RANDOM_TRIALS = 10
"""The sampler draws this many trials at random, before it starts to learn from their scores."""
_UNPRUNED_TRIALS = 5
"""The first few trials always run to their end."""
_FEWEST_FOR_IMPORTANCE = 8

_ENDED = TrialState.COMPLETE, TrialState.PRUNED
"""The states of a trial that has a result. A trial whose training failed is recorded as COMPLETE,
with the worst possible score. Optuna's state FAIL is used only for a trial that was interrupted."""

_STATES_WORST_FIRST = ("failed", "pruned", "finished")


class Rank(NamedTuple):
    """What trials are sorted by. Higher is better. The state counts first, since a pruned trial's
    score is from earlier in training."""

    state: int
    score: float


@dataclass(frozen=True)
class Trial:
    """A trial that has ended."""

    number: int
    settings: Settings
    is_default: bool
    result: Result

    @property
    def state(self) -> Literal["finished", "pruned", "failed"]:
        if self.result.error:
            return "failed"
        if self.result.pruned:
            return "pruned"
        return "finished"

    @property
    def rank(self) -> Rank:
        return Rank(_STATES_WORST_FIRST.index(self.state), self.result.score or 0.0)


def finished_among(trials: Sequence[Trial]) -> list[Trial]:
    """Return the trials that trained to their end: those that neither failed nor were pruned."""
    return [trial for trial in trials if trial.state == "finished"]


class _HeardBeat(NamedTuple):
    """A running trial's latest beat, and when this process first saw it, by its own clock."""

    beat: float | None
    heard_at: float


class Study:
    """One command's view of a study. Trials are known by their numbers."""

    def __init__(
        self,
        storage: BaseStorage,
        name: str,
        search: Sequence[Dimension],
        defaults: Settings,
        seed: int,
    ) -> None:
        """Load the study, or create it. `defaults` has a value for each setting in `search`."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.name = name
        self.search = search
        self.defaults = defaults
        self.seed = seed
        self._study = optuna.create_study(
            storage=storage,
            study_name=name,
            direction="maximize",
            # A median pruner compares only with survivors, so it soon prunes nearly everything.
            pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2),
            load_if_exists=True,
        )
        self._running_here: dict[int, optuna.Trial] = {}
        """The trials that this command has asked for, and not yet told the result of."""
        self._last_beat_at = -math.inf
        self._heard: dict[int, _HeardBeat] = {}

    def trials(self) -> list[Trial]:
        """List the trials that have ended, in any command."""
        return [_read_trial(stored) for stored in self._trials_in(*_ENDED)]

    def count_running(self) -> int:
        """Count the trials that are running, in any command."""
        return len(self._trials_in(TrialState.RUNNING))

    def lacks_defaults(self) -> bool:
        """Return whether no trial of the default settings has ended or is running."""
        for trial in self._trials_in(*_ENDED, TrialState.RUNNING):
            if "default" in trial.user_attrs:
                return False
        return True

    def ask(self) -> tuple[int, Settings]:
        """Start a trial, and return its number and its settings. The defaults come first."""
        # Only the defaults are ever queued, so a WAITING trial means that they are queued already.
        if self.lacks_defaults() and not self._trials_in(TrialState.WAITING):
            self._enqueue_defaults()
        trial = self._study.ask()
        self._running_here[trial.number] = trial
        self._seed_sampler(trial.number)

        attributes = trial.user_attrs
        is_trial_of_defaults = "default" in attributes
        if is_trial_of_defaults:
            settings = self.defaults
            queued_names = attributes["default"]
            for dimension in self.search:
                if dimension.name in queued_names:
                    # The value is known already, but Optuna records a queued parameter for the
                    # sampler only once it has been requested.
                    _suggest(trial, dimension)
        else:
            settings = {}
            for dimension in self.search:
                settings[dimension.name] = dimension.value_of(_suggest(trial, dimension))
        trial.set_user_attr("settings", settings)
        return trial.number, settings

    def should_prune(self, number: int, stage: int, score: float) -> bool:
        """Record a trial's score at a stage of its training, and return whether to stop it."""
        trial = self._running_here[number]
        try:
            trial.report(score, stage)
            is_poor = trial.should_prune()
        except UpdateFinishedTrialError:  # Another command has given it up.
            return True
        is_protected = number < _UNPRUNED_TRIALS or "default" in trial.user_attrs
        return is_poor and not is_protected

    def tell(self, number: int, result: Result) -> None:
        """Record a trial's result, unless another command has given the trial up meanwhile."""
        trial = self._running_here[number]
        with suppress(UpdateFinishedTrialError):
            trial.set_user_attr("result", result._asdict())
            if result.pruned:
                self._study.tell(trial, state=TrialState.PRUNED, skip_if_finished=True)
            else:
                score = -math.inf if result.score is None else result.score
                self._study.tell(trial, score, skip_if_finished=True)
        del self._running_here[number]

    def beat(self) -> None:
        """Mark this command's trials as alive, and give up those of a command that has died.

        Optuna's own heartbeat would miss a trial that was killed before its first beat.
        """
        now = time.monotonic()
        if now - self._last_beat_at < BEAT_SECONDS:
            return
        self._last_beat_at = now
        for trial in self._running_here.values():
            with suppress(UpdateFinishedTrialError):
                trial.set_user_attr("beat", now)

        for running in self._trials_in(TrialState.RUNNING):
            beat = running.user_attrs.get("beat")
            heard = self._heard.get(running.number)
            if heard is None or heard.beat != beat:
                self._heard[running.number] = _HeardBeat(beat, heard_at=now)
            elif now - heard.heard_at > SILENT_SECONDS:
                self._give_up(running.number)

    def give_up_running_here(self) -> None:
        """Give up this command's running trials, so that other trials take their places."""
        for number in self._running_here:
            self._give_up(number)

    def give_up_all_running(self) -> None:
        """Give up every command's running trials, so that other trials take their places."""
        for trial in self._trials_in(TrialState.RUNNING):
            self._give_up(trial.number)

    def reruns(self) -> dict[tuple[int, int], Result]:
        """Return the results that `add_rerun` has recorded, by trial number and seed offset."""
        results = {}
        for key, stored in self._study.user_attrs.items():
            if key.startswith("rerun "):
                number, seed_offset, result = stored
                results[number, seed_offset] = Result(**result)
        return results

    def add_rerun(self, number: int, seed_offset: int, result: Result) -> None:
        """Record a run of a trial's settings on another seed: the study's plus `seed_offset`."""
        stored = [number, seed_offset, result._asdict()]
        self._study.set_user_attr(f"rerun {number} {seed_offset}", stored)

    def importance(self) -> dict[str, float]:
        """Return how much each setting mattered, as shares that sum to 1, or {} if that is unknown.

        The measure is PED-ANOVA (Watanabe and others, 2023): how much more narrowly the best
        quarter of the trials lies in a setting than all of them do.
        """
        placed_trials = self._trials_valued_by_place()
        places = {trial.value for trial in placed_trials}
        if len(placed_trials) < _FEWEST_FOR_IMPORTANCE or len(places) < 2:
            return {}
        placed_study = optuna.create_study(direction="maximize")
        placed_study.add_trials(placed_trials)
        with warnings.catch_warnings(action="ignore"):
            shares = PedAnovaImportanceEvaluator(target_quantile=0.25).evaluate(placed_study)
        total = sum(shares.values())
        if total > 1e-9:
            return {name: share / total for name, share in shares.items()}
        return {}

    def _trials_valued_by_place(self) -> list[FrozenTrial]:
        """Return a copy of each ended trial, whose value is its place in the ranking.

        The worst trial has place 0, and ties share a place. Optuna leaves pruned trials out of its
        analysis of importance, but these copies are all complete, so it counts every one.
        """
        # The trial of the defaults has no parameters if they lie outside the search.
        originals = [stored for stored in self._trials_in(*_ENDED) if stored.params]
        ranks = sorted({_read_trial(stored).rank for stored in originals})
        copies = []
        for stored in originals:
            place = ranks.index(_read_trial(stored).rank)
            copy = optuna.create_trial(
                params=stored.params, distributions=stored.distributions, value=place
            )
            copies.append(copy)
        return copies

    def _enqueue_defaults(self) -> None:
        """Queue the trial of the default settings. The sampler learns from it only if all of them
        lie within the search."""
        parameters = {}
        for dimension in self.search:
            parameters[dimension.name] = dimension.parameter_of(self.defaults[dimension.name])
        if None in parameters.values():
            parameters = {}
        self._study.enqueue_trial(parameters, user_attrs={"default": list(parameters)})

    def _seed_sampler(self, trial_number: int) -> None:
        """Give the study a sampler that is seeded for this trial. With one seed for all, every
        command and every restart would draw the same settings."""
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            self._study.sampler = optuna.samplers.TPESampler(
                seed=hash((self.seed, trial_number)) % 2**32,
                n_startup_trials=_RANDOM_TRIALS,
                multivariate=True,
                group=True,
                constant_liar=True,
            )

    def _trials_in(self, *states: TrialState) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=states)

    def _give_up(self, number: int) -> None:
        """Mark a trial as interrupted, unless it has just ended."""
        with suppress(UpdateFinishedTrialError):
            self._study.tell(number, state=TrialState.FAIL, skip_if_finished=True)


def _read_trial(stored: FrozenTrial) -> Trial:
    """Read an ended trial out of the user attributes of Optuna's record."""
    attributes = stored.user_attrs
    return Trial(
        number=stored.number,
        settings=attributes["settings"],
        is_default="default" in attributes,
        result=Result(**attributes["result"]),
    )


def _suggest(trial: optuna.Trial, dimension: Dimension) -> Any:
    """Have the sampler draw the trial's parameter in one dimension."""
    if isinstance(dimension, Choice):
        return trial.suggest_categorical(dimension.name, dimension.parameters)
    low, high = dimension.parameter_bounds
    if isinstance(low, int):
        return trial.suggest_int(dimension.name, low, high, log=dimension.is_log)
    return trial.suggest_float(dimension.name, low, high, log=dimension.is_log)
