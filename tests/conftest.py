import math
import multiprocessing
import os
import runpy
import sys
import zlib
from collections import defaultdict
from pathlib import Path

import pytest
from hypothesis import settings

from upslope.checkpoint import action_log
from upslope.cli.main import main

START_UP = Path(__file__).parent / "helpers/start_up"
runpy.run_path(START_UP / "sitecustomize.py")
os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [os.getenv("PYTHONPATH"), str(START_UP)]))

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60)
settings.load_profile("seeded")


@pytest.hookimpl(tryfirst=True)  # Before `-m` selects.
def pytest_collection_modifyitems(items):
    """Mark all but a fixed third of the cases of each `sampled` test as `long`."""
    cases_by_test = defaultdict(list)
    for item in items:
        if item.get_closest_marker("sampled"):
            cases_by_test[item.path, item.originalname].append(item)
    for cases in cases_by_test.values():
        cases.sort(key=lambda case: zlib.crc32(case.name.encode()))
        for case in cases[math.ceil(len(cases) / 3) :]:
            case.add_marker(pytest.mark.long)


@pytest.fixture(params=["fused", "autograd"])
def backend(request):
    return request.param


@pytest.fixture(autouse=True)
def scratch_folder(tmp_path, monkeypatch):
    """Every test runs in an empty folder, so that it can tell what was written."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path.copy())


@pytest.fixture(autouse=True)
def own_home(tmp_path_factory, monkeypatch):
    """Every test starts as a user who has trained with nothing yet."""
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))


@pytest.fixture(autouse=True)
def experiments_on_request(request, monkeypatch):
    """The doctor's experiments take seconds, so a test gets them by asking for `experiments`."""
    if "experiments" not in request.fixturenames:
        monkeypatch.setattr("upslope.doctor.examination.EXPERIMENT_RULES", ())


@pytest.fixture
def experiments():
    """Have a doctor that runs in this process make its experiments, as it does for users."""


@pytest.fixture
def command(capsys):
    """Runs the command in this process, and returns its status, stdout and stderr."""
    return lambda *words: (main(words), *capsys.readouterr())


@pytest.fixture
def no_worker_is_left():
    yield
    assert multiprocessing.active_children() == []


@pytest.fixture(params=["often", "never"])
def saving_envs(request, monkeypatch):
    """Left alone, the clock decides when the envs are saved. Both extremes must be exact."""
    if request.param == "often":
        monkeypatch.setattr(action_log, "_MIN_GAP_SECONDS", 0)
        monkeypatch.setattr(action_log, "_SAVING_SHARE", math.inf)
    else:
        monkeypatch.setattr(action_log, "_MIN_GAP_SECONDS", math.inf)
