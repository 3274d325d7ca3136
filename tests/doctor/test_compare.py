"""`upslope compare`: its statistics on made-up runs, and the command on real scripts."""

import json
import subprocess
from pathlib import Path

import numpy as np
import pytest
from doctor_cases import edited
from numpy_scripts import ENV, LEARNER, TRAINING
from scipy import stats

from upslope.doctor.experiments.comparison import Played
from upslope.doctor.experiments.episodes import Episodes
from upslope.doctor.experiments.side_by_side import compare_plays

SHORT = edited(LEARNER, "range(600)", "range(200)")
BROKEN = edited(SHORT, "weights += ", "weights -= ")


def scoring(score, **others):
    return Played(Episodes([10] * 8, [-1.0] * 5 + [float(score)] * 3), **others)


def varied(seed, gain=0):
    return Played(Episodes([10] * 4, [0.0, 1.0, 2.0, 3.0 + seed + gain]))


def constant(value):
    return Played(Episodes([10] * 4, [value] * 4))


def racing(seed):
    """Two workers that repeat themselves, and take turns in an order that timing decides."""
    if seed % 2:
        return Played(Episodes([10] * 4, [100.0, 200.0, 101.0, 201.0], processes=[1, 2] * 2))
    return Played(Episodes([10] * 4, [200.0, 100.0, 201.0, 101.0], processes=[3, 4] * 2))


def test_the_seeds_stop_at_the_first_interval_that_is_clear():
    comparison = compare_plays(scoring, lambda seed: scoring(2 * seed + 4), seconds=1)
    assert (comparison.answer, len(comparison.pairs)) == ("yes", 4)
    interval = stats.ttest_rel([4, 6, 8, 10], range(4)).confidence_interval(0.99)
    assert comparison.as_json()["interval"] == pytest.approx(interval)
    assert stats.ttest_rel([4, 6, 8], range(3)).confidence_interval(0.99).low < 0
    assert compare_plays(lambda seed: scoring(2 * seed + 4), scoring, seconds=1).answer == "no"


def count_answers(gain, comparisons):
    """Compare versions whose scores are noise around 0 and around `gain`."""
    answers = []
    for noise in np.random.default_rng(0).normal(size=(comparisons, 2, 10)):
        before, after = noise
        comparison = compare_plays(
            lambda seed: scoring(before[seed]),  # noqa: B023  It is called at once.
            lambda seed: scoring(after[seed] + gain),  # noqa: B023
            seconds=1,
        )
        answers.append(comparison.answer)
    return answers.count("yes")


def test_noise_is_called_better_less_than_once_in_twenty_and_a_real_gain_mostly_is():
    assert count_answers(gain=0, comparisons=300) < 15
    assert count_answers(gain=2.5, comparisons=50) > 45


def test_scores_are_taken_at_the_steps_that_both_versions_reached():
    def rising(episodes):
        return lambda seed: Played(
            Episodes([10] * episodes, [seed + float(n) for n in range(episodes)])
        )

    comparison = compare_plays(rising(8), rising(80), seconds=1)
    result = comparison.as_json()
    assert (result["steps"], result["difference"], result["learns_better"]) == ([80] * 3, 0, False)
    assert "very same episodes" in result["summary"]


def test_versions_that_train_alike_are_judged_by_the_play_that_follows():
    def evaluating(score):
        return lambda seed: scoring(seed, evaluation=Episodes([10], [score + seed / 100]))

    assert compare_plays(evaluating(0), evaluating(9), seconds=1).answer == "yes"


def test_a_version_that_only_trains_longer_is_scored_at_its_end():
    def rising(episodes, has_ended):
        def play(seed):
            returns = [seed + float(n) for n in range(episodes)]
            return Played(Episodes([10] * episodes, returns), has_ended)

        return play

    result = compare_plays(rising(8, True), rising(80, False), seconds=1).as_json()
    assert (result["answer"], result["difference"]) == ("yes", 69 - 6)
    assert "the old for 80 env steps and the new for 800" in result["summary"]
    assert compare_plays(rising(80, True), rising(8, True), seconds=1).answer == "no"
    assert compare_plays(rising(80, True), rising(8, False), seconds=1).answer == "not shown"


def test_a_version_that_crashes_is_never_better():
    comparison = compare_plays(scoring, lambda seed: scoring(99 + seed, failure="it broke"), 1)
    assert (comparison.answer, comparison.does_harm) == ("not shown", True)
    assert "crashed in 3 runs: it broke" in comparison.as_json()["summary"]


def test_another_time_limit_is_not_comparable():
    comparison = compare_plays(
        lambda seed: scoring(seed, time_limit=5), lambda seed: scoring(99 + seed), 1
    )
    assert (comparison.answer, len(comparison.pairs)) == ("not comparable", 2)


@pytest.mark.parametrize(
    ("original", "patched", "seeds", "answer"),
    [
        (lambda _: constant(1.0), lambda _: constant(2.0), 1, "unknown"),
        (lambda _: varied(0), lambda seed: varied(seed, 100), 1, "unknown"),
        (lambda _: constant(1.0), racing, 1, "unknown"),
        (
            lambda seed: varied(max(seed, 2) * bool(seed)),
            lambda seed: varied(max(seed, 2) * bool(seed), 100),
            3,
            "yes",
        ),
        (lambda _: constant(-200.0), varied, 3, "yes"),
    ],
)
def test_only_distinct_runs_count_towards_the_interval(original, patched, seeds, answer):
    comparison = compare_plays(original, patched, seconds=1)
    result = comparison.as_json()
    assert (result["seeds"], result["learns_better"]) == (seeds, answer == "yes")
    assert (result["interval"] is None) == (seeds == 1)
    assert f"Learns better: {answer}." in str(comparison)


@pytest.mark.parametrize(
    ("new", "old", "status", "words"),
    [
        (SHORT, BROKEN, 0, "Learns better: yes"),
        (BROKEN, SHORT, 1, "Learns better: no."),
        (
            edited(SHORT, "Pays 1 for", "It pays 1 for", "class ", "\n# Moved.\nclass "),
            SHORT,
            3,
            "very same",
        ),
        (edited(SHORT, "reward = float(", "reward = 9 * float("), SHORT, 3, "`Signs.step` changed"),
    ],
    ids=["better", "worse", "same", "reward"],
)
def test_the_status_says_which_file_learns_better(command, new, old, status, words):
    Path("train.py").write_text(new)
    Path("train.py.orig").write_text(old)
    exit_status, out, _ = command("compare", "train.py", "--against", "train.py.orig")
    assert (exit_status, words in " ".join(out.split())) == (status, True)


def test_a_second_folder_runs_its_own_package_though_the_first_is_installed(
    command, monkeypatch, tmp_path
):
    start = f"import sys\nsys.path.append('{tmp_path}/new/src')\nfrom rates import RATE\n"
    training = edited(TRAINING, "0.1 *", "RATE *", "range(600)", "range(200)")
    for version, rate in ("old", -0.1), ("new", 0.1):
        Path(version, "scripts").mkdir(parents=True)
        Path(version, "scripts/train.py").write_text(start + ENV + training)
        Path(version, "src").mkdir()
        Path(version, "src/rates.py").write_text(f"RATE = {rate}\n")
    monkeypatch.chdir("new")
    assert command("compare", "scripts/train.py", "--against", "../old/scripts/train.py")[0] == 0


CONFIGURED = edited(
    SHORT,
    *("class Signs", "import argparse\nconfig = argparse.Namespace(pay=1, rate=0.1)\nclass Signs"),
    *("reward = float(", "reward = config.pay * float("),
    *("0.1 * (reward", "config.rate * (reward"),
)
LAKE = (
    "import gymnasium as gym\nenv = gym.make('FrozenLake-v1', is_slippery=True)\nenv.reset()\n"
    "for _ in range(200): env.step(1)[2] and env.reset()"
)


@pytest.mark.parametrize(
    ("old", "edits", "is_comparable"),
    [
        (CONFIGURED, ("pay=1", "pay=2"), False),
        (CONFIGURED, ("rate=0.1", "rate=0.2"), True),
        (LAKE, ("is_slippery=True", "is_slippery=False"), False),
        (SHORT, ("weights = np", "env.rng.normal()\nweights = np"), True),
    ],
    ids=["reward in a config", "rate in that config", "a library's option", "another start"],
)
@pytest.mark.sampled
def test_only_a_change_of_the_task_is_not_comparable(command, old, edits, is_comparable):
    Path("train.py").write_text(edited(old, *edits))
    Path("old.py").write_text(old)
    result = json.loads(command("compare", "train.py", "--against", "old.py", "--json")[1])
    assert (result["answer"] != "not comparable") == is_comparable


def test_a_backup_runs_as_the_module_that_it_was(command):
    Path("agents").mkdir()
    Path("agents/signs.py").write_text(ENV)
    for name, text in ("train.py", SHORT), ("train.py.orig", BROKEN):
        Path("agents", name).write_text(text.replace(ENV, "from .signs import env, np\n"))
    assert command("compare", "agents/train.py", "--against", "agents/train.py.orig")[0] == 0


def git(*words):
    identity = ["-c", "user.name=Test", "-c", "user.email=test@example.invalid"]
    return subprocess.run(["git", *identity, *words], check=True, capture_output=True).stdout


@pytest.mark.parametrize("is_installed", [False, True])
def test_a_revision_is_the_whole_project_as_it_was(command, monkeypatch, tmp_path, is_installed):
    """The change is in a module above the script, which may be imported by its real path."""
    root = repr(str(tmp_path)) if is_installed else "'..'"
    start = f"import sys\nsys.path.append({root})\nfrom rates import RATE\nopen('../data.csv')\n"
    Path("scripts").mkdir()
    training = edited(TRAINING, "0.1 *", "RATE * float(sys.argv[1]) *", "range(600)", "range(200)")
    Path("scripts/train.py").write_text(start + ENV + training)
    Path("rates.py").write_text("from gone import RATE\n")
    Path("gone.py").write_text("RATE = -0.1\n")
    git("init")
    git("add", ".")
    git("commit", "-m", "First")
    Path("data.csv").write_text("1")
    Path("rates.py").write_text("RATE = 0.1\n")
    Path("gone.py").unlink()
    changes = git("status", "--short")

    monkeypatch.chdir("scripts")
    status, out, _ = command("compare", "train.py", "--against", "HEAD", "--json", "--", "1")
    result = json.loads(out)
    assert (status, result["original"]["crashes"], result["patched"]["crashes"]) == (0, 0, 0)
    assert max(result["original"]["scores"]) < 3 < 7 < min(result["patched"]["scores"])
    assert git("-C", "..", "status", "--short") == changes


def test_what_cannot_be_compared_is_refused_by_name(command):
    Path("train.py").write_text(SHORT)
    status, _, err = command("compare", "train.py", "--against", "old.py")
    assert (status, "no git repository" in err) == (2, True)
    git("init")
    git("commit", "--allow-empty", "-m", "First")
    assert (
        "neither a file nor a git revision" in command("compare", "train.py", "--against=--all")[2]
    )
    assert "did not exist at HEAD" in command("compare", "train.py", "--against", "HEAD")[2]
