"""A study's three stages: the search, a final among its best trials, and the confirmation.

The highest of many noisy scores is partly luck. So the best few trials are trained again before
one is chosen, and that one is compared with the defaults on seeds that had no part in the choice.

Every run's seed is the study's seed plus an *offset*. In the search, that is the trial's number.
"""

import math
import statistics
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass

from upslope.errors import RunError
from upslope.portable.wording import counted
from upslope.stats import Difference, paired_difference, score_labels
from upslope.tuning.job import Job, Result
from upslope.tuning.scheduler import Scheduler
from upslope.tuning.study import Study, Trial, finished_among

FINALISTS = 3
"""The final has this many trials, or a tenth of them all if that is more."""
FINAL_SEEDS = 2
HOPELESS = 10
"""If this many trials have ended, and all have failed, the settings are not the cause."""

# The first seed offset of each later stage.
_FINAL_OFFSET = 1_000_000
_CONFIRMATION_OFFSET = 2_000_000

Scores = list[float | None]
"""One score for each seed, with None for a run that failed. Higher is better."""

OnProgress = Callable[[str, int, int], None]
"""Takes the stage's name, how many of its runs have ended, and how many it has."""


@dataclass(frozen=True)
class Confirmation:
    """The scores of the winner and of the defaults, on the same fresh seeds."""

    seeds: list[int]
    winner: Scores
    defaults: Scores

    def difference(self, sign: int = 1) -> Difference | None:
        """Return the winner's lead over the defaults, or None if no seed has a score for both.

        The scores are first multiplied by `sign`. A sign of −1 turns the scores of a metric to
        minimize back into its own values. Seeds whose scores are exact repeats, as a deterministic
        env can give, count as one.
        """
        winner = _as_numbers(self.winner, sign)
        defaults = _as_numbers(self.defaults, sign)
        return paired_difference(winner, defaults, score_labels(winner, defaults))

    @property
    def is_ahead(self) -> bool:
        """Whether the winner failed less often, or as often and has the higher mean."""
        winner_failures = self.winner.count(None)
        default_failures = self.defaults.count(None)
        if winner_failures != default_failures:
            return winner_failures < default_failures
        gain = self.difference()
        return gain is not None and gain.mean > 0

    @property
    def is_better(self) -> bool:
        """Whether the winner never failed, and the defaults always did or scored clearly less."""
        if None in self.winner:
            return False
        gain = self.difference()
        # The winner finished on every seed, so `gain` is None only if the defaults always failed.
        return gain is None or gain.is_above_zero


@dataclass(frozen=True)
class Conclusion:
    """What a finished study has found."""

    winner: Trial
    finalists: dict[int, Scores]
    """By trial number, each finalist's scores: from its trial, and then from the final."""
    confirmation: Confirmation | None
    """None if the defaults won."""
    errors: list[str]
    """Why runs failed in the final and the confirmation. Each reason is given once."""


class Tuner:
    """Takes a study through its stages."""

    def __init__(self, study: Study, scheduler: Scheduler, on_progress: OnProgress) -> None:
        self._study = study
        self._scheduler = scheduler
        self._on_progress = on_progress
        self._rerun_errors: list[str] = []

    def tune(self, trial_count: int, fresh_seeds: int) -> Conclusion:
        """Run all three stages, going on from whatever the study already holds."""
        try:
            trials = self._search(trial_count)
        finally:
            with suppress(Exception):  # The database may be what failed.
                self._study.give_up_running_here()

        finished = finished_among(trials)
        if not finished:
            raise _nothing_finished(trials)
        finished.sort(key=lambda trial: trial.rank, reverse=True)
        finalists = finished[: max(FINALISTS, trial_count // 10)]
        final_scores = self._hold_final(finalists)
        winner = max(finalists, key=lambda trial: _mean_score(final_scores[trial.number]))

        confirmation = None
        if winner.settings != self._study.defaults:
            default_trial = next(trial for trial in trials if trial.is_default)
            confirmation = self._confirm(winner, default_trial, fresh_seeds)
        return Conclusion(winner, final_scores, confirmation, list(self._rerun_errors))

    def _search(self, trial_count: int) -> list[Trial]:
        """Run trials until that many have ended, here or in other commands, and return them."""
        while True:
            self._study.beat()
            running_count = self._study.count_running()
            ended = self._study.trials()
            self._on_progress("Trials", len(ended), max(trial_count, len(ended)))
            if len(ended) >= HOPELESS and all(trial.state == "failed" for trial in ended):
                raise _nothing_finished(ended)

            needs_another = len(ended) + running_count < trial_count or self._study.lacks_defaults()
            # The study counts the trials of every command, and the scheduler this command's jobs.
            is_idle = running_count == 0 and not self._scheduler.keys
            if not needs_another and is_idle:
                return ended
            if needs_another and self._scheduler.has_room:
                number, settings = self._study.ask()
                job = Job(settings, self._seed(number), episode_set=0, may_prune=True)
                self._scheduler.start(number, job)
            else:
                for number, result in self._scheduler.poll(self._study.should_prune):
                    self._study.tell(number, result)

    def _hold_final(self, finalists: Sequence[Trial]) -> dict[int, Scores]:
        """Train the finalists on more seeds, unless there is only one. Returns all their scores."""
        new_scores = {}
        if len(finalists) > 1:
            offsets = range(_FINAL_OFFSET, _FINAL_OFFSET + FINAL_SEEDS)
            new_scores = self._rerun("Final", finalists, offsets)
        scores = {}
        for trial in finalists:
            scores[trial.number] = [trial.result.score, *new_scores.get(trial.number, [])]
        return scores

    def _confirm(self, winner: Trial, default_trial: Trial, fresh_seeds: int) -> Confirmation:
        """Train the winner and the defaults on seeds that had no part in the choice."""
        offsets = range(_CONFIRMATION_OFFSET, _CONFIRMATION_OFFSET + fresh_seeds)
        scores = self._rerun("Confirmation", [winner, default_trial], offsets)
        seeds = [self._seed(offset) for offset in offsets]
        return Confirmation(seeds, scores[winner.number], scores[default_trial.number])

    def _rerun(self, stage: str, trials: Sequence[Trial], offsets: range) -> dict[int, Scores]:
        """Train each trial's settings on these seed offsets. Returns the scores by trial number."""
        jobs = {}
        for offset in offsets:
            for trial in trials:
                job = Job(trial.settings, self._seed(offset), _episode_set(offset))
                jobs[trial.number, offset] = job
        results = self._run_missing(stage, jobs)

        scores: dict[int, Scores] = {}
        for number, offset in jobs:
            result = results[number, offset]
            scores.setdefault(number, []).append(result.score)
            if result.error and result.error not in self._rerun_errors:
                self._rerun_errors.append(result.error)
        return scores

    def _run_missing(
        self, stage: str, jobs: dict[tuple[int, int], Job]
    ) -> dict[tuple[int, int], Result]:
        """Run those of the jobs that have no result in the study yet, and wait for them to end.

        Returns the results of all the study's reruns, including any from earlier commands. The keys
        of both `jobs` and the returned dict are `(trial number, seed offset)`.
        """
        while True:
            results = self._study.reruns()
            missing = [key for key in jobs if key not in results]
            self._on_progress(stage, len(jobs) - len(missing), len(jobs))
            if not missing and not self._scheduler.keys:
                return results
            for key in missing:
                if self._scheduler.has_room and key not in self._scheduler.keys:
                    self._scheduler.start(key, jobs[key])
            for (number, offset), result in self._scheduler.poll():
                self._study.add_rerun(number, offset, result)

    def _seed(self, offset: int) -> int:
        return (self._study.seed + offset) % 2**63


def _nothing_finished(trials: Sequence[Trial]) -> RunError:
    """Return the error for a study in which no trial has finished, with the first failure."""
    errors = [trial.result.error for trial in trials if trial.result.error]
    return RunError(
        f"None of {counted(len(trials), 'trial')} has finished. The first to fail: {errors[0]}"
    )


def _episode_set(offset: int) -> int:
    """Return the number of the set of evaluation episodes for a rerun with this seed offset.

    The search uses set 0. Each seed of the final, and then each seed of the confirmation, has the
    next set, so that no stage is scored on episodes that an earlier stage has used.
    """
    if offset < _CONFIRMATION_OFFSET:
        return 1 + offset - _FINAL_OFFSET
    return 1 + FINAL_SEEDS + offset - _CONFIRMATION_OFFSET


def _mean_score(scores: Scores) -> float:
    """Return the mean, or minus infinity if any run failed."""
    if None in scores:
        return -math.inf
    return statistics.fmean(_as_numbers(scores))


def _as_numbers(scores: Scores, sign: int = 1) -> list[float]:
    """Return the scores times the sign, with NaN for each run that failed."""
    return [math.nan if score is None else sign * score for score in scores]
