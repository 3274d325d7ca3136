"""What the doctor sees before a script's first updates, and after them."""

import subprocess
import sys
import textwrap
from pathlib import Path

import pytest
from doctor_cases import edited, examined, marked, script
from script_messages import Inbox

from upslope.doctor.supervisor.budget import Budget

DQN = script("correct/dqn")
GATE = "if step > 40 and step % 4 == 0:"


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    (tmp_path / "project").mkdir()
    monkeypatch.chdir(tmp_path / "project")
    Path("walk.py").write_text(script("walk"))


@pytest.mark.long
def test_a_long_warm_up_is_waited_for_and_each_update_is_counted():
    text = edited(DQN, "STEPS = 160", "STEPS = 8400", "step > 40", "step >= 8000")
    report = examined(text)
    assert (report.findings, report.reason) == ([], None)
    assert report.recovered["gamma"] == 0.9
    assert report.observed == {"env_steps": 8400, "backward_passes": 100, "updates": 100}


@pytest.mark.parametrize(
    "edits",
    [
        (GATE, "if len(memory) > START:"),
        (
            GATE,
            "if True:",
            "def learn():",
            "def learn():\n    if len(memory) <= START:\n        return",
        ),
    ],
)
@pytest.mark.long
def test_a_warm_up_that_the_memory_cannot_hold_never_ends(edits):
    text = edited(DQN, "STEPS = 160", "STEPS = 10**9\nSTART = 600  # here", "5000", "500", *edits)
    report = examined(text)
    [found] = report.findings
    assert (found.rule, found.severity, found.focus) == ("not-optimized", "error", marked(text))
    assert (found.evidence["count"], found.evidence["limit"]) == (500, 600)
    assert report.observed["env_steps"] < 10_000


def test_a_warm_up_that_outlasts_the_run_is_an_error():
    text = edited(DQN, "step > 40", "step > START", "RATE =", "START = 1000  # here\nRATE =")
    [found] = examined(text).findings
    assert (found.rule, found.severity, found.focus) == ("not-optimized", "error", marked(text))


@pytest.mark.long
def test_a_warm_up_that_is_only_long_is_no_fault_and_its_end_is_foreseen():
    text = edited(DQN, "STEPS = 160", "STEPS = 10**9", "step > 40", "step > 10_000_000")
    report = examined(text, budget=Budget(seconds=10))
    assert (report.verdict, report.findings) == ("inconclusive", [])
    assert "learning should begin at about step 10,000,0" in report.reason


@pytest.mark.long
def test_an_evaluation_after_the_first_updates_is_seen_and_the_weights_stay_the_same(monkeypatch):
    # Or a fast machine would tape all 250 updates before its time for the first ones is up.
    monkeypatch.setattr("upslope.doctor.supervisor.environment.ENOUGH_EVENTS", 10_000)
    with Inbox() as inbox:
        record = inbox.sending("actor[0].weight.tolist()")
        text = edited(
            script("untrained_evaluated/faulty"),
            "range(7)",
            "range(250)",
            "\nplayer =",
            f"\n{record}\nplayer =",
        )
        report = examined(text)
        subprocess.run([sys.executable, "train.py"], check=True)
        recorded, plain = inbox.messages()
    assert (report.findings[0].rule, report.findings[0].focus) == (
        "untrained-evaluated",
        marked(text),
    )
    assert report.observed["updates"] < 250
    assert recorded == plain


@pytest.mark.long
def test_an_evaluation_that_is_out_of_reach_is_named_and_not_waited_for(monkeypatch):
    monkeypatch.setattr("upslope.doctor.supervisor.environment.ENOUGH_EVENTS", 10_000)
    text = edited(script("untrained_evaluated/faulty"), "range(7)", "range(10_000_000)")
    training, start, evaluation = text.partition("player =")
    # The call of the evaluation stands on a line that has already played, for the training.
    report = examined(
        f"def train():\n{textwrap.indent(training, '    ')}\n"
        f"def evaluate(_):\n{textwrap.indent(start + evaluation, '    ')}\nevaluate(train())"
    )
    assert report.verdict == "healthy"
    [note] = report.notes
    assert "No env step had yet come from train.py:" in note


def test_a_healthy_report_says_what_the_returns_did_and_promises_nothing():
    report = examined(edited(script("evaluation_gap/healthy"), "range(30)", "range(70)"))
    assert report.returns["episodes"] == 280
    assert report.returns["trend"] == "rising"
    text = " ".join(str(report).split())
    assert "does not show that it will learn" in text
    assert "the whole run. They are rising. Ruled out: known faults of shapes (2)" in text
