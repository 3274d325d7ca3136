"""The search, the final and the confirmation, on objectives whose answers are known."""

import math
import os
import signal
import sys
import time
from contextlib import closing, contextmanager
from pathlib import Path

import pytest
from optuna.storages import InMemoryStorage

import upslope
from upslope.config.run import RunConfig
from upslope.parallel.processes import job_number
from upslope.tuning import scheduler as scheduler_module
from upslope.tuning import study as study_module
from upslope.tuning.job import Job, Result
from upslope.tuning.results import Results
from upslope.tuning.scheduler import Scheduler
from upslope.tuning.search import read_search
from upslope.tuning.study import Study
from upslope.tuning.tuner import Confirmation, Tuner

pytestmark = pytest.mark.usefixtures("no_worker_is_left")

DEFAULTS = {"clip": 0.2, "lr": 1e-3}
CONFIG = RunConfig(algorithm=upslope.PPO(), env="Maze-v0")


@pytest.fixture(autouse=True)
def without_libraries(monkeypatch):
    """These objectives train nothing, so their workers need not load the trainer."""
    monkeypatch.setattr(scheduler_module, "LIBRARIES", ())


def new_study(storage=None, search="lr=1e-5:1 clip=0.1:0.4"):
    dimensions = read_search([search], upslope.PPO())
    return Study(storage or InMemoryStorage(), "study", dimensions, DEFAULTS, seed=0)


@contextmanager
def tuner_of(study, objective, jobs=1):
    with closing(Scheduler(objective, jobs)) as scheduler:
        yield Tuner(study, scheduler, lambda *_: None)


def tuned(objective, trials, study=None, jobs=1):
    with tuner_of(study := study or new_study(), objective, jobs) as tuner:
        return Results.of(CONFIG, study, tuner.tune(trials, 5))


def test_it_finds_the_peak_prunes_and_survives_failures():
    def objective(job, report):
        with Path("log").open("a") as log:
            print(os.getppid(), job.seed, job.episode_set, file=log)
        if job.settings["lr"] > 0.2:
            raise FloatingPointError("<diverged>")
        score = -abs(math.log10(job.settings["lr"] / 0.03))
        if job.may_prune:
            report(1, score)
        return score + job.seed % 3 / 100

    results = tuned(objective, 40)
    assert (results.trials[0].is_default, results.trials[0].settings) == (True, DEFAULTS)
    assert {trial.state for trial in results.trials} == {"finished", "pruned", "failed"}
    assert 0.02 < results.chosen["lr"] < 0.045
    assert results.is_better
    assert results.importance["lr"] > 2 * results.importance["clip"]

    workers, seeds, episodes = zip(
        *map(str.split, Path("log").read_text().splitlines()), strict=True
    )
    assert (len(set(workers)), len(seeds)) == (1, 40 + 4 * 2 + 2 * 5)
    for column in seeds, episodes:  # The confirmation's had no part in the choice.
        assert (len(set(column[-10:])), set(column[-10:]) & set(column[:-10])) == (5, set())
    results.write(Path())
    assert "FloatingPointError: &lt;diverged&gt;" in Path("report.html").read_text()
    assert f"lr = {results.chosen['lr']}" in Path("best.toml").read_text()


def test_a_winner_by_luck_is_called_no_better_and_the_defaults_are_kept():
    def objective(job, report):
        is_lucky = job.seed < 2_000_000
        return 0.0 if job.settings["lr"] == 1e-3 else 1.0 if is_lucky else -job.seed % 3 - 2.0

    results = tuned(objective, 4, jobs=2)
    assert not results.conclusion.winner.is_default
    assert (results.headline, results.chosen) == ("No better than the defaults", DEFAULTS)
    assert "keeps the defaults" in results.details


def test_the_final_passes_over_a_trial_that_was_good_on_one_seed():
    def objective(job, report):
        return {0.1: 5.0 if job.may_prune else 0.0, 0.2: 2.0}[job.settings["clip"]]

    results = tuned(objective, 3, new_study(search="lr=1e-3 clip=0.1"))  # Not the defaults' clip.
    assert [trial.result.score for trial in results.trials] == [2, 5, 5]
    assert (results.conclusion.winner.is_default, results.conclusion.confirmation) == (True, None)


@pytest.mark.parametrize(
    ("winner", "defaults", "is_ahead", "is_better"),
    [
        ([5, 6, 7], [1, 2, 3.1], True, True),
        ([9, 1, 3], [1, 2, 3], True, False),
        ([1, 2, 3], [1, 2, 3], False, False),
        ([9, 9.1, None], [1, 1, 1], False, False),
        ([1, 1, 1], [None] * 3, True, True),
        ([None] * 3, [None] * 3, False, False),
    ],
)
def test_a_verdict_counts_the_runs_that_failed(winner, defaults, is_ahead, is_better):
    confirmation = Confirmation([0, 1, 2], winner, defaults)
    assert (confirmation.is_ahead, confirmation.is_better) == (is_ahead, is_better)


def test_runs_that_fail_after_the_search_give_their_cause_and_no_verdict():
    results = tuned(lambda job, _: job.seed if job.seed < 2_000_000 else 1 / 0, 2)
    [error] = results.as_json()["errors"]
    assert (results.headline, "ZeroDivisionError" in error) == ("Not confirmed", True)
    results.write(Path())
    assert error in Path("report.html").read_text()


def test_a_crash_costs_one_trial_and_a_single_kill_none():
    def objective(job, report):
        if job.seed == 1 or (job.seed == 2 and not Path("killed").exists()):
            Path("killed").touch() if job.seed == 2 else None
            os._exit(9)
        return 1.0

    trials = tuned(objective, 3).trials
    assert [trial.state for trial in trials] == ["finished", "failed", "finished"]
    assert "exited with status 9" in trials[1].result.error


def results_of(objective, count, jobs):
    """The results of the jobs with the seeds up to `count`."""
    results, seeds = {}, list(range(count))
    with closing(Scheduler(objective, jobs)) as scheduler:
        while seeds or scheduler.keys:
            while seeds and scheduler.has_room:
                seed = seeds.pop(0)
                scheduler.start(seed, Job({}, seed, 0))
            results.update(scheduler.poll())
    return [results[seed] for seed in range(count)]


def test_each_job_starts_with_fresh_globals_and_ends_as_a_program_does(monkeypatch):
    monkeypatch.delenv("PYTHONPATH")  # It leads to `start_up/`, which cuts a process's exit short.
    Path("counting.py").write_text(
        "import atexit\n"
        "log = open('log', 'a')\n"
        "atexit.register(log.write, 'ended ')\n"
        "class Env:\n"
        "    steps = 0\n"
    )
    sys.path.append(str(Path.cwd()))

    def objective(job, report):
        from counting import Env

        Env.steps += 1
        os.environ["MARKS"] = os.environ.get("MARKS", "") + "x"
        return Env.steps + len(os.environ["MARKS"])

    assert [result.score for result in results_of(objective, 3, jobs=1)] == [2, 2, 2]
    assert Path("log").read_text() == "ended " * 3


@pytest.mark.parametrize("is_killed", [False, True])
def test_a_job_whose_memory_the_others_took_runs_again_and_fewer_run_at_once(is_killed):
    def objective(job, report):
        """There is memory for the first worker only, and job 4 is too large even for that."""
        worker = job_number()
        with Path("tries").open("a") as log:
            log.write(str(worker))
        while job.seed == 0 and "1" not in Path("tries").read_text():
            time.sleep(0.01)
        if worker == 1 or job.seed == 4:
            if is_killed:
                os.kill(os.getpid(), signal.SIGKILL)
            raise RuntimeError("CUDA out of memory. Tried to allocate 2.00 GiB")
        return worker

    results = results_of(objective, 6, jobs=2)
    assert [result.score for result in results] == [0, 0, 0, 0, None, 0]
    assert ("signal 9" if is_killed else "out of memory") in results[4].error
    assert Path("tries").read_text().count("1") == 1


def test_a_study_in_which_nothing_works_ends_early_with_the_cause():
    study = new_study()
    with pytest.raises(upslope.Error, match=r"None of 10 trials has finished.*ZeroDivisionError"):
        tuned(lambda *_: 1 / 0, 500, study)
    assert len(study.trials()) == 10


def test_a_dead_commands_trials_are_replaced_and_a_live_ones_are_not(monkeypatch):
    clock, storage = [0.0], InMemoryStorage()
    monkeypatch.setattr(study_module.time, "monotonic", lambda: clock[0])
    dead, live, watcher = (new_study(storage) for _ in range(3))
    (lost, defaults), (kept, drawn) = dead.ask(), live.ask()
    assert defaults == DEFAULTS != drawn != live.ask()[1]
    for clock[0] in range(0, 60, 6):
        live.beat()
        watcher.beat()
        assert watcher.count_running() == (3 if clock[0] <= study_module.SILENT_SECONDS else 2)
    assert watcher.ask()[1] == DEFAULTS
    dead.tell(lost, Result(9.0, 1.0))  # It was only asleep, and comes too late.
    live.tell(kept, Result(1.0, 1.0))
    assert [trial.number for trial in watcher.trials()] == [kept]
