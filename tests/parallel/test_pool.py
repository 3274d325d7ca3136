"""The pool of processes, on jobs that train nothing."""

import os
import signal
import time
from contextlib import closing
from pathlib import Path

import pytest

from upslope.errors import InputError, RunError
from upslope.parallel.child import Died
from upslope.parallel.jobs import Raised, Returned
from upslope.parallel.pool import Pool

pytestmark = pytest.mark.usefixtures("no_worker_is_left")


@pytest.fixture(params=[None, lambda: None], ids=["spawned", "preloaded"])
def preload(request):
    return request.param


def ending_of(pool, job):
    pool.start("job", job)
    while True:
        for _, ending in pool.poll(lambda key, question: f"{key} asked {question}"):
            return ending


def test_every_ending_is_a_value_and_the_next_job_still_runs(preload):
    def refuse(ask):
        raise InputError("No.")

    def fail(ask):
        raise RunError("error: Oops.")

    def kill_the_launcher(ask):
        os.kill(os.getppid(), signal.SIGKILL)
        time.sleep(60)

    with closing(Pool(1, preload=preload)) as pool:
        assert ending_of(pool, refuse) == Raised("No.", is_refusal=True)
        assert ending_of(pool, fail) == Raised("error: Oops.")
        assert ending_of(pool, lambda ask: os._exit(2)) == Died(2)
        assert ending_of(pool, kill_the_launcher) == Died(-9)
        assert ending_of(pool, lambda ask: ask("why")) == Returned("job asked why")


def test_the_last_words_of_a_crash_are_passed_on(preload):
    def crash(ask):
        os.write(2, b"error: one\ntwo")
        os.kill(os.getpid(), signal.SIGKILL)

    printed = []
    with closing(Pool(1, preload=preload, on_output=lambda *line: printed.append(line))) as pool:
        assert ending_of(pool, crash) == Died(-9)
    assert printed == [("job", "error: one"), ("job", "two")]


@pytest.mark.parametrize(("seconds_to_save", "is_saved"), [(0.2, True), (60, False)])
def test_closing_waits_for_a_job_to_save_but_only_so_long(preload, seconds_to_save, is_saved):
    def work(ask):
        try:
            Path("began").touch()
            time.sleep(60)
        finally:
            time.sleep(seconds_to_save)
            Path("saved").touch()

    with closing(Pool(1, preload=preload, grace_seconds=2)) as pool:
        pool.start("job", work)
        while not Path("began").exists():
            assert list(pool.poll()) == []
    assert Path("saved").exists() == is_saved


def test_a_users_file_does_not_replace_a_standard_module():
    Path("selectors.py").write_text("raise SystemExit(7)")
    with closing(Pool(1)) as pool:
        assert ending_of(pool, lambda ask: os.environ.get("PYTHONSAFEPATH")) == Returned(None)
