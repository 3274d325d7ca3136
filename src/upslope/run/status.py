"""Keeps a run's `status.json` up to date, and writes its report however the run ends."""

import inspect
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial

import gymnasium

from upslope.algorithm.loop import Update
from upslope.errors import Error, describe
from upslope.report.pages import write_report
from upslope.run.goal import has_finished
from upslope.run.held_out import judge_on_eval_env, lead_over_rule
from upslope.run.scores import Scores, final_scores, first_episodes, last_episodes
from upslope.run.setup import Setup
from upslope.storage.folder import RunFolder
from upslope.storage.logs import Ending, Status, write_status
from upslope.storage.trust import is_upslopes_factory


class StatusKeeper:
    """A callback that writes `status.json` after the first update, and after each new warning."""

    def __init__(self, setup: Setup, folder: RunFolder) -> None:
        self._setup = setup
        self._folder = folder
        self._warnings_written: int | None = None

    def __call__(self, update: Update) -> None:
        warning_count = len(self._setup.state.warnings)
        if warning_count != self._warnings_written:
            self._warnings_written = warning_count
            self._write_status(Scores(last_episodes=None))

    def finish(self, scores: Scores | None, failure: str | None) -> None:
        """Write the last status and the report, unless nothing was saved.

        `scores` is None if the run was cut short, and `failure` then describes any error.
        """
        if self._folder.step is None:
            return
        try:
            if scores is None:
                scores = Scores(last_episodes(self._setup.state))
            self._write_status(scores, self._ending(failure), failure)
            self._folder.write(write_report)
        except (Error, OSError) as error:
            # If the run has failed too, as on a full disk, its own error is explanation enough.
            if failure is None:
                warnings.warn(f"The run is saved, but has no report: {error}", stacklevel=1)

    def _ending(self, failure: str | None) -> Ending:
        """Say how the run has ended. It has finished only if its last step is saved."""
        if failure:
            return "failed"
        is_saved = self._folder.step == self._setup.state.step
        if is_saved and has_finished(self._setup):
            return "finished"
        return "stopped"

    def _write_status(
        self, scores: Scores, ending: Ending | None = None, failure: str | None = None
    ) -> None:
        """Write `status.json`. Without an `ending`, it says that the run is still training."""
        envs = self._setup.envs
        state = self._setup.state
        status = Status(
            env=_env_title(self._setup),
            spaces=f"{envs.observation_space!s:.300} → {envs.action_space!s:.300}",
            ending=ending,
            error=failure,
            warnings=list(state.warnings.values()),
            last_episodes=scores.last_episodes,
            random_play=scores.random_play,
            first_episodes=first_episodes(state),
            held_out=scores.held_out,
            against_rule=scores.against_rule,
        )
        self._folder.write(lambda path: write_status(path, status))


def _env_title(setup: Setup) -> str:
    """Name the env by its id or its class. A function's name, such as `make`, says little."""
    creator = setup.source.creator
    if isinstance(creator, partial):
        creator = creator.func
    is_registered = setup.source.label in gymnasium.registry
    if is_registered or not inspect.isroutine(creator) or is_upslopes_factory(creator):
        return setup.envs.label
    return setup.envs.class_name


@contextmanager
def reporting(setup: Setup, folder: RunFolder) -> Iterator[StatusKeeper]:
    """Yield the callback that keeps the status, and write the report on exit.

    If the block ends without an error, `final_scores` first plays episodes on the run's envs, which
    changes their state. So the run has to be saved inside the block.
    """
    keeper = StatusKeeper(setup, folder)
    scores = None
    failure = None
    try:
        yield keeper
        scores = final_scores(setup)._replace(
            held_out=judge_on_eval_env(setup), against_rule=lead_over_rule(setup)
        )
    except Exception as error:
        failure = describe(error)
        raise
    finally:
        keeper.finish(scores, failure)
