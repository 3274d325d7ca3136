"""The record of a study, kept by Optuna, which also picks each trial's settings and prunes.

Several commands may share one. None leads: each asks for a trial while some are wanted.
"""

import hashlib
import json
import math
import time
import warnings
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.exceptions import ExperimentalWarning, UpdateFinishedTrialError
from optuna.storages import BaseStorage
from optuna.trial import FrozenTrial, TrialState

from upslope.tuning.search import Choice, Dimension, Settings, typed
from upslope.tuning.worker import Result

BEAT_SECONDS = 5.0
SILENT_SECONDS = 30.0
"""A running trial is marked at each beat. One whose mark stands still this long is given up."""

_RANDOM_TRIALS = 10
_UNPRUNED_TRIALS = 5
_FEWEST_FOR_IMPORTANCE = 8

_ENDED = TrialState.COMPLETE, TrialState.PRUNED
"""Optuna's FAIL is for an interrupted trial. One that failed is COMPLETE, with the worst score."""


@dataclass(frozen=True)
class Trial:
    number: int
    settings: Settings
    is_default: bool
    result: Result

    @property
    def state(self) -> Literal["finished", "pruned", "failed"]:
        return "failed" if self.result.error else "pruned" if self.result.pruned else "finished"

    @property
    def rank(self) -> tuple[int, float]:
        """Higher is better. A pruned trial's score is from earlier in training."""
        return ["failed", "pruned", "finished"].index(self.state), self.result.score or 0.0


def study_name(experiment: dict[str, Any]) -> str:
    """Equal experiments share a study, and others in the same database never do."""
    digest = hashlib.sha256(json.dumps(experiment, sort_keys=True).encode()).hexdigest()
    return f"upslope-{digest[:12]}"


class Study:
    def __init__(
        self,
        storage: BaseStorage,
        name: str,
        search: Sequence[Dimension],
        defaults: Settings,
        seed: int,
    ) -> None:
        """`defaults` has a value for each setting in `search`."""
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        self.name, self.search, self.defaults, self.seed = name, search, defaults, seed
        self._study = optuna.create_study(
            storage=storage,
            study_name=name,
            direction="maximize",
            # A median pruner compares only with survivors, so it soon prunes nearly everything.
            pruner=optuna.pruners.SuccessiveHalvingPruner(min_resource=1, reduction_factor=2),
            load_if_exists=True,
        )
        self._distributions = {each.name: _distribution(each) for each in search}
        self._own: dict[int, optuna.Trial] = {}
        self._beaten_at = -math.inf
        self._heard: dict[int, tuple[Any, float]] = {}
        """Each running trial's last mark, and when this process first saw it."""

    def trials(self) -> list[Trial]:
        """Those that have ended."""
        return [
            Trial(each.number, attrs["settings"], "default" in attrs, Result(**attrs["result"]))
            for each in self._in(*_ENDED)
            for attrs in [each.user_attrs]
        ]

    def count_running(self) -> int:
        return len(self._in(TrialState.RUNNING))

    def lacks_defaults(self) -> bool:
        return not any(
            "default" in each.user_attrs for each in self._in(*_ENDED, TrialState.RUNNING)
        )

    def ask(self) -> tuple[int, Settings]:
        """A new trial's number and settings. The defaults come first."""
        if self.lacks_defaults() and not self._in(TrialState.WAITING):
            known = {each.name: each.parameter_of(self.defaults[each.name]) for each in self.search}
            inside = {} if None in known.values() else known
            self._study.enqueue_trial(inside, user_attrs={"default": list(inside)})
        trial = self._study.ask()
        self._own[trial.number], attrs = trial, trial.user_attrs
        # Seeded for each trial, or every command and every restart would draw the same settings.
        with warnings.catch_warnings(action="ignore", category=ExperimentalWarning):
            self._study.sampler = optuna.samplers.TPESampler(
                seed=hash((self.seed, trial.number)) % 2**32,
                n_startup_trials=_RANDOM_TRIALS,
                multivariate=True,
                group=True,
                constant_liar=True,
            )
        drawn = {
            each.name: each.value_of(_suggest(trial, each))
            for each in self.search
            if each.name in attrs.get("default", self._distributions)
        }
        settings = self.defaults if "default" in attrs else drawn
        trial.set_user_attr("settings", settings)
        return trial.number, settings

    def should_prune(self, number: int, stage: int, score: float) -> bool:
        trial = self._own[number]
        try:
            trial.report(score, stage)
            is_poor = trial.should_prune()
        except UpdateFinishedTrialError:  # Another command has given it up.
            return True
        return is_poor and number >= _UNPRUNED_TRIALS and "default" not in trial.user_attrs

    def tell(self, number: int, result: Result) -> None:
        trial = self._own[number]
        with suppress(UpdateFinishedTrialError):
            trial.set_user_attr("result", result._asdict())
            if result.pruned:
                self._study.tell(trial, state=TrialState.PRUNED, skip_if_finished=True)
            else:
                score = -math.inf if result.score is None else result.score
                self._study.tell(trial, score, skip_if_finished=True)
        del self._own[number]

    def beat(self) -> None:
        """Marks this command's trials as alive, and gives up those of a command that has died.
        Optuna's own heartbeat misses a trial that was killed before its first beat."""
        if (now := time.monotonic()) - self._beaten_at < BEAT_SECONDS:
            return
        self._beaten_at = now
        for trial in self._own.values():
            with suppress(UpdateFinishedTrialError):
                trial.set_user_attr("beat", now)
        for other in self._in(TrialState.RUNNING):
            mark = other.user_attrs.get("beat")
            if other.number not in self._heard or self._heard[other.number][0] != mark:
                self._heard[other.number] = mark, now
            elif now - self._heard[other.number][1] > SILENT_SECONDS:
                self._give_up(other.number)

    def give_up_running(self, own_only: bool) -> None:
        """Other trials take their places."""
        for number in self._own if own_only else [t.number for t in self._in(TrialState.RUNNING)]:
            self._give_up(number)

    def reruns(self) -> dict[tuple[int, int], Result]:
        """By a trial's number and another seed."""
        stored = (
            value for key, value in self._study.user_attrs.items() if key.startswith("rerun ")
        )
        return {(number, seed): Result(**result) for number, seed, result in stored}

    def add_rerun(self, number: int, seed: int, result: Result) -> None:
        self._study.set_user_attr(f"rerun {number} {seed}", [number, seed, result._asdict()])

    def importance(self) -> dict[str, float]:
        """Shares that sum to 1, by PED-ANOVA (Watanabe and others, 2023): how much more narrowly
        the best quarter of the trials lies in each setting than all of them do."""
        parameters = {each.number: each.params for each in self._in(*_ENDED) if each.params}
        ranks = {trial.number: trial.rank for trial in self.trials() if trial.number in parameters}
        places = {rank: place for place, rank in enumerate(sorted(set(ranks.values())))}
        if len(ranks) < _FEWEST_FOR_IMPORTANCE or len(places) < 2:
            return {}
        ranked = optuna.create_study(direction="maximize")  # So that pruned trials count too.
        ranked.add_trials(
            optuna.create_trial(
                params=parameters[number], distributions=self._distributions, value=places[rank]
            )
            for number, rank in ranks.items()
        )
        with warnings.catch_warnings(action="ignore"):
            shares = optuna.importance.PedAnovaImportanceEvaluator(target_quantile=0.25).evaluate(
                ranked
            )
        total = sum(shares.values())
        return {name: share / total for name, share in shares.items()} if total > 1e-9 else {}

    def _in(self, *states: TrialState) -> list[FrozenTrial]:
        return self._study.get_trials(deepcopy=False, states=states)

    def _give_up(self, number: int) -> None:
        with suppress(UpdateFinishedTrialError):
            self._study.tell(number, state=TrialState.FAIL, skip_if_finished=True)


def _distribution(dimension: Dimension) -> BaseDistribution:
    if isinstance(dimension, Choice):
        return CategoricalDistribution(list(map(typed, dimension.values)))
    low, high = dimension.ends
    kind = IntDistribution if isinstance(low, int) else FloatDistribution
    return kind(low, high, log=dimension.is_log)


def _suggest(trial: optuna.Trial, dimension: Dimension) -> Any:
    if isinstance(dimension, Choice):
        return trial.suggest_categorical(dimension.name, list(map(typed, dimension.values)))
    low, high = dimension.ends
    suggest = trial.suggest_int if isinstance(low, int) else trial.suggest_float
    return suggest(dimension.name, low, high, log=dimension.is_log)
