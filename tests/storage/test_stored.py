"""Run folders from each release still open. The fixtures are never written again."""

import shutil
import tomllib
import warnings
from pathlib import Path

import numpy as np
import pytest
from folders import rows_in

import upslope
from upslope.cli.main import main
from upslope.policy.file import read_stored

FIRST = Path(__file__).parents[1] / "fixtures" / "format-1"
SECOND = FIRST.with_name("format-2")


def test_policies_act_as_they_did_when_they_were_saved():
    actions = upslope.load(FIRST / "pendulum").act([[1, 0, 0.5], [0, -1, 3]])
    np.testing.assert_allclose(actions, [[-0.05222164], [-0.05029673]], atol=1e-6)
    probabilities = upslope.load(FIRST / "lake").probabilities(9)
    np.testing.assert_allclose(probabilities, [0.2494927, 0.24883, 0.2504476, 0.2512297], atol=1e-6)


@pytest.mark.parametrize("name", ["pendulum", "lake", "cartpole"])
def test_folders_are_scored_repeated_and_trained_on(name):
    folder = FIRST / name
    assert main(["eval", str(folder), "--episodes=1"]) == 0
    assert main(["train", f"--config={folder / 'settings.toml'}", f"--init={folder}"]) == 0


def test_a_stopped_run_ends_where_its_release_would_have_ended_it():
    shutil.copytree(FIRST / "cartpole", "run")
    best = upslope.load("run/best.safetensors").probabilities([0, 0, 0.1, 0])
    np.testing.assert_allclose(best, [0.4392055, 0.5607945], atol=1e-6)
    with warnings.catch_warnings():  # Package versions may differ. Nothing else may.
        warnings.filterwarnings("ignore", r".*not exact: ([\w ]+ was \S+, and is now \S+ ?)+$")
        run = upslope.resume("run")
    last = run.metrics[-1]
    assert (last["step"], last["episodes"], last["return"]) == (1602, 62, 27.5625)
    probabilities = run.policy.probabilities([0, 0, 0.1, 0])
    np.testing.assert_allclose(probabilities, [0.4335069, 0.5664931], atol=1e-5)


@pytest.mark.parametrize("name", ["pendulum", "lake"])
def test_a_folder_without_checkpoints_is_extended_from_its_policy(name):
    shutil.copytree(FIRST / name, "run")
    before = rows_in("run")
    with pytest.warns(UserWarning, match="only the policy is carried on"):
        rows = upslope.resume("run", steps=2 * before[-1]["step"]).metrics
    assert rows[: len(before)] == before
    assert rows[-1]["step"] >= 2 * before[-1]["step"]


@pytest.mark.parametrize(
    ("name", "episodes", "score"), [("rich", 34, -5.8369393), ("compiled", 48, -5.0306229)]
)
def test_home_made_envs_that_a_release_saved_go_on_where_they_stood(name, episodes, score):
    """One was saved by its attributes, and the other by its episodes' actions."""
    shutil.copytree(FIRST.with_name("format-1-envs") / name, "run")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*not exact: ([\w ]+ was \S+, and is now \S+ ?)+$")
        last = upslope.resume("run").metrics[-1]
    assert (last["episodes"], last["return"]) == (episodes, pytest.approx(score, abs=1e-4))


def test_a_recurrent_run_with_a_wrapper_ends_where_it_would_have_ended():
    shutil.copytree(SECOND / "cartpole", "run")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", r".*not exact: ([\w ]+ was \S+, and is now \S+ ?)+$")
        run = upslope.resume("run")
    assert (run.metrics[-1]["step"], run.metrics[-1]["episodes"]) == (608, 30)
    _, state = run.policy.step([0, 0, 0.1, 0], run.policy.initial_state())
    np.testing.assert_allclose(state[[0, 1, 7]], [-0.146966, 0.189745, 0.533045], atol=1e-4)


def test_a_recurrent_policy_with_mixed_actions_steps_as_it_did():
    policy = upslope.load(SECOND / "shop.safetensors")
    state = policy.initial_state()
    for wish, price in (2, 10.657646), (0, 6.270816), (1, 9.65694):
        action, state = policy.step({"wish": [wish]}, state, {"wrap": [1, 0]})
        order = pytest.approx([price], abs=1e-4), wish + 1
        assert action == {"order": order, "item": wish + 1, "wrap": 0}


@pytest.mark.parametrize(
    ("words", "formats"),
    [
        (["CartPole-v1", "--frames=2", "--no-recurrent"], (1, 1)),
        (["CartPole-v1", "--recurrent"], (2, 2)),
        (["CartPole-v1", "--wrapper=gymnasium.wrappers:FlattenObservation"], (2, 2)),
        (["mixed_envs:Shop", "--std-floor=0"], (1, 2)),
    ],
)
def test_format_2_is_written_only_where_it_is_needed(words, formats):
    assert main(["train", "a2c", *words, "--steps=1", "--out=run"]) == 0
    settings = tomllib.loads(Path("run/settings.toml").read_text())
    description = read_stored(Path("run/policy.safetensors")).description
    assert (settings["format"], description["format"]) == formats
    assert bool(settings.keys() & {"recurrent", "wrappers"}) == (formats[0] == 2)
