"""Atari, on the real emulator. Learning Pong takes too long for a test: see benchmarks/pong.py."""

import json
import subprocess
import sys
from pathlib import Path

import gymnasium
import numpy as np
import pytest

import upslope
from upslope.cli.main import main
from upslope.envs.lookup import find_env
from upslope.envs.make import make_envs
from upslope.errors import TrainingWarning

EXAMPLES = Path(__file__).parents[2] / "examples"
TINY = upslope.A2C(envs=2, horizon=4)
SMALL = {"img_height": 42, "img_width": 42}


@pytest.mark.parametrize(("env", "sticky"), [("PongNoFrameskip-v4", False), ("ALE/Pong-v5", True)])
def test_each_id_keeps_its_own_protocol(env, sticky):
    """Without no-ops at the start, only sticky actions can make two games differ."""
    with make_envs(find_env(env, {"noop_max": 1, "use_fire_reset": False}), 2) as envs:
        assert envs.reset(0).shape == (2, 4, 84, 84)
        moves = np.random.default_rng(0).integers(2, 4, 100)
        screens = [envs.step(np.full(2, move)).observations.copy() for move in moves]
    assert any((one != other).any() for one, other in screens) == sticky


@pytest.mark.parametrize("algorithm", ["ppo", "reinforce"])
def test_the_pong_examples_train_and_are_scored_in_whole_games(algorithm, capsys):
    config = str(EXAMPLES / f"pong-{algorithm}.toml")
    flags = ["--steps=1", "--envs=2", "--eval-episodes=1", "--out=run"]
    assert main(["train", "--config", config, *flags]) == 0
    capsys.readouterr()
    assert main(["eval", "run", "--episodes=2", "--json"]) == 0
    assert all(score <= -19 for score in json.loads(capsys.readouterr().out)["returns"])


def test_the_policy_records_its_preprocessing_and_brings_it_to_another_id():
    upslope.train("ALE/Pong-v5", TINY.replace(frames=2), steps=1, env_options=SMALL, out="run")
    policy = upslope.load("run")
    assert policy.act(np.zeros((2, 42, 42), np.uint8)) in range(6)
    assert upslope.evaluate(policy, "PongNoFrameskip-v4", episodes=1).mean <= -19
    assert upslope.train("PongNoFrameskip-v4", TINY, steps=1, init=policy).metrics


@pytest.mark.long
def test_a_score_is_unclipped_and_spans_all_lives_however_the_policy_was_trained():
    game, shaped = "ALE/MsPacman-v5", SMALL | {"reward_clipping": True, "episodic_life": True}
    policy = upslope.train(game, TINY, steps=1, env_options=shaped).policy
    plain, asked = (
        upslope.evaluate(policy, game, episodes=2, deterministic=False, env_options=options).returns
        for options in ({}, shaped)
    )
    assert plain == asked
    assert all(score >= 100 and score % 10 == 0 for score in plain)  # A dot is worth 10.


def lives_at_episode_starts(option):
    with make_envs(find_env("ALE/Breakout-v5", SMALL | {option: True}), 1) as envs:
        envs.reset(0)
        infos, step = [], envs._env.step
        envs._env.step = lambda actions: (result := step(actions), infos.append(result[4]))[0]
        starts = [not envs.step(np.ones(1, int)).valid[0] for _ in range(60)]
    return [int(info["lives"][0]) for info, start in zip(infos, starts, strict=True) if start][:2]


def test_episodic_life_is_said_to_restart_the_game_and_the_advised_option_does_not():
    assert lives_at_episode_starts("episodic_life") == [5, 5]
    assert lives_at_episode_starts("life_loss_info") == [4, 3]
    with pytest.warns(TrainingWarning, match="restarts the whole game.*life_loss_info=true"):
        upslope.train("ALE/Breakout-v5", TINY, steps=1, env_options={"episodic_life": True})


def test_ram_observations_use_the_plain_env():
    run = upslope.train("ALE/Pong-v5", TINY, steps=1, env_options={"obs_type": "ram"})
    assert run.policy.act(np.zeros(128)) in range(6)


def test_making_games_changes_no_other_vector_env():
    before = dict(gymnasium.vector.VectorEnv.metadata)
    upslope.train("ALE/Pong-v5", TINY, steps=1)
    assert gymnasium.vector.VectorEnv.metadata == before


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("Pong-v4", {}, "Use PongNoFrameskip-v4 or ALE/Pong-v5"),
        ("ALE/pong-v5", {}, "Did you mean 'ALE/Pong-v5'"),
        ("ALE/Pong-v5", {"img_height": 0}, "img_height cannot be 0"),
        ("ALE/Pong-v5", {"height": 42}, "height"),
    ],
)
def test_mistakes_are_named(env, options, message):
    with pytest.raises(upslope.Error, match=message):
        upslope.train(env, env_options=options)


@pytest.mark.parametrize("env", ["ALE/Pong-v5", "PongNoFrameskip-v4"])
def test_without_the_extra_the_error_says_how_to_install_it(env):
    code = (
        "import sys; sys.modules['ale_py'] = None; from upslope.cli.main import main; "
        f"sys.exit(main(['train', 'ppo', '{env}']))"
    )
    result = subprocess.run([sys.executable, "-c", code], capture_output=True, check=False)
    assert result.returncode == 2
    assert b"pip install 'upslope[atari]'" in result.stderr
