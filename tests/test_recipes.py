"""The examples of docs/recipes.md run. `benchmarks/applied.py` measures them in full."""

import runpy
import shlex
from pathlib import Path

import numpy as np
import pytest
import torch
from test_docs import ROOT, blocks

import upslope
from upslope.report.learning import learning_of
from upslope.report.run_data import read_run_data
from upslope.run import imitation


@pytest.fixture(autouse=True)
def examples():
    Path("examples").symlink_to(ROOT / "examples")


def test_the_split_finds_the_planted_signal():
    exec(blocks("docs/recipes.md", "python")[0], {})
    learning = learning_of(read_run_data(Path("runs/market")))
    assert (learning.is_better, learning.is_held_out) == (True, True)


@pytest.mark.long
def test_the_curriculum_reaches_the_exit():
    assert runpy.run_path("examples/maze.py")["train"]().metrics[-1]["eval_return"] == 1


def test_self_play_soon_holds_a_perfect_player_to_a_draw_in_most_games():
    example = runpy.run_path("examples/self_play.py")
    perfect = example["AgainstPerfectPlay"]
    assert set(example["values_of_moves"]((0,) * 9).values()) == {0}
    assert upslope.evaluate("random", perfect, episodes=50).info["lost"] > 0.7
    run = upslope.train(
        example["TicTacToe"], upslope.PPO(), steps=16_000, on_update=example["join_league"]
    )
    assert upslope.evaluate(run.policy, perfect, episodes=100).info["lost"] < 0.3


def test_the_job_shop_starts_from_its_rule(command, monkeypatch):
    monkeypatch.setattr(imitation, "LESSON_STEPS", 512)
    monkeypatch.setattr(imitation, "FEWEST_LESSONS", 2)
    monkeypatch.setattr(imitation, "_GRADIENT_STEPS", 30)
    train, evaluate = blocks("docs/recipes.md", "sh")[0].replace("\\\n", "").splitlines()
    status, _, log = command(*shlex.split(train)[1:], "--steps=1")
    assert (status, "makes the rule's choice" in log) == (0, True)
    assert "Against the baseline most_work_remaining" in command(*shlex.split(evaluate)[1:])[1]


def test_the_job_scorer_ignores_the_order_of_the_jobs():
    example = runpy.run_path("examples/job_shop.py")
    table = torch.tensor(example["JobShop"]().reset(seed=0)[0])
    scorer = example["JobScorer"](example["JobShop"].observation_space)
    with torch.no_grad():
        logits, values = scorer(torch.stack([table, table.flip(0)]))
    np.testing.assert_allclose(logits[0], logits[1].flip(0), atol=1e-6)
    np.testing.assert_allclose(values[0], values[1], atol=1e-6)
