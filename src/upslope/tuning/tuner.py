"""A study's three stages: the search, a final among its best trials, and the confirmation.

The highest of many noisy scores is partly luck. So the best few trials are trained again before
one is chosen, and that one is compared with the defaults on seeds that had no part in the choice.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from upslope.errors import RunError
from upslope.stats import Difference, paired_difference, score_labels
from upslope.text import counted
from upslope.tuning.pool import Pool
from upslope.tuning.study import Study, Trial
from upslope.tuning.worker import Job

FINALISTS = 3
"""Or a tenth of the trials, if that is more."""
FINAL_SEEDS = 2
HOPELESS = 10
"""If this many trials have ended, and all have failed, the settings are not the cause."""

_FINAL, _CONFIRMATION = 1_000_000, 2_000_000
"""Added to the study's seed for each stage's first run. A trial adds its own number."""

OnProgress = Callable[[str, int, int], None]
"""Takes the stage, how many of its runs have ended, and how many it has."""


@dataclass(frozen=True)
class Confirmation:
    seeds: list[int]
    winner: list[float | None]
    defaults: list[float | None]
    """Scores, with None for a run that failed."""

    def difference(self, sign: int = 1) -> Difference | None:
        """Compare the seeds' scores. Seeds whose policies played the same episodes count once."""
        winner = [math.nan if score is None else sign * score for score in self.winner]
        defaults = [math.nan if score is None else sign * score for score in self.defaults]
        return paired_difference(winner, defaults, score_labels(winner, defaults))

    @property
    def is_ahead(self) -> bool:
        """The winner failed less often, or as often and has the higher mean."""
        extra_failures, gain = (
            self.winner.count(None) - self.defaults.count(None),
            self.difference(),
        )
        return extra_failures < 0 or (extra_failures == 0 and gain is not None and gain.mean > 0)

    @property
    def is_better(self) -> bool:
        """The winner never failed, and the defaults always did or scored clearly less."""
        gain = self.difference()
        return None not in self.winner and (gain is None or gain.is_above_zero)


@dataclass(frozen=True)
class Conclusion:
    winner: Trial
    finalists: dict[int, list[float | None]]
    """Each one's scores: from its trial, and then from the final."""
    confirmation: Confirmation | None
    """None if the defaults won."""
    errors: list[str]
    """Why runs failed in the final and the confirmation. Each is given once."""


class Tuner:
    def __init__(self, study: Study, pool: Pool, on_progress: OnProgress) -> None:
        self._study, self._pool, self._on_progress = study, pool, on_progress
        self._errors: dict[str, None] = {}

    def tune(self, trials: int, fresh_seeds: int) -> Conclusion:
        """It goes on from whatever the study already holds."""
        try:
            ended = self._search(trials)
        finally:
            with suppress(Exception):  # The database may be what failed.
                self._study.give_up_running(own_only=True)
        finished = [trial for trial in ended if trial.state == "finished"]
        if not finished:
            raise RunError(_hopeless(ended))
        finished.sort(key=lambda trial: trial.rank, reverse=True)
        finalists = finished[: max(FINALISTS, trials // 10)]
        seeds = range(_FINAL, _FINAL + FINAL_SEEDS * (len(finalists) > 1))
        again = self._rerun("Final", finalists, seeds)
        scores = {each.number: [each.result.score, *again[each.number]] for each in finalists}
        winner = max(finalists, key=lambda trial: _mean(scores[trial.number]))
        if winner.settings == self._study.defaults:
            return Conclusion(winner, scores, None, list(self._errors))
        defaults = next(trial for trial in ended if trial.is_default)
        seeds = range(_CONFIRMATION, _CONFIRMATION + fresh_seeds)
        fresh = self._rerun("Confirmation", [winner, defaults], seeds)
        used = [self._seed(offset) for offset in seeds]
        confirmation = Confirmation(used, fresh[winner.number], fresh[defaults.number])
        return Conclusion(winner, scores, confirmation, list(self._errors))

    def _search(self, wanted: int) -> list[Trial]:
        study, pool = self._study, self._pool
        while True:
            study.beat()
            running, ended = study.count_running(), study.trials()
            self._on_progress("Trials", len(ended), max(wanted, len(ended)))
            is_needed = len(ended) + running < wanted or study.lacks_defaults()
            is_over = not (is_needed or running or pool.keys)
            if len(ended) >= HOPELESS and all(trial.state == "failed" for trial in ended):
                raise RunError(_hopeless(ended))
            if is_over:
                return ended
            if is_needed and pool.has_room:
                number, settings = study.ask()
                pool.start(number, Job(settings, self._seed(number), 0, may_prune=True))
            else:
                for number, result in pool.poll(study.should_prune):
                    study.tell(number, result)

    def _rerun(
        self, stage: str, trials: Sequence[Trial], offsets: range
    ) -> dict[int, list[float | None]]:
        """Each trial's scores on those seeds."""
        study, pool = self._study, self._pool
        jobs = {
            (trial.number, offset): Job(trial.settings, self._seed(offset), _episode_set(offset))
            for offset in offsets
            for trial in trials
        }
        while jobs:
            results = study.reruns()
            missing = [key for key in jobs if key not in results]
            self._on_progress(stage, len(jobs) - len(missing), len(jobs))
            if not (missing or pool.keys):
                break
            for key in missing:
                if pool.has_room and key not in pool.keys:
                    pool.start(key, jobs[key])
            for (number, offset), result in pool.poll(lambda *_: False):
                study.add_rerun(number, offset, result)
        self._errors |= dict.fromkeys(filter(None, (results[key].error for key in jobs)))
        return {
            trial.number: [results[trial.number, offset].score for offset in offsets]
            for trial in trials
        }

    def _seed(self, offset: int) -> int:
        return (self._study.seed + offset) % 2**63


def _hopeless(ended: Sequence[Trial]) -> str:
    errors = [trial.result.error for trial in ended if trial.result.error]
    return f"None of {counted(len(ended), 'trial')} has finished. The first to fail: {errors[0]}"


def _episode_set(offset: int) -> int:
    """All trials are scored on set 0, and each later seed on a set of its own."""
    return 1 + (offset - _FINAL if offset < _CONFIRMATION else FINAL_SEEDS + offset - _CONFIRMATION)


def _mean(scores: list[float | None]) -> float:
    return statistics.fmean(-math.inf if score is None else score for score in scores)
