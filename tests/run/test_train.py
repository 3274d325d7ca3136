import json
import random
import tomllib
from functools import partial
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from folders import contents, timeless, weights
from gymnasium.spaces import Box, Dict, Text
from tiny_envs import Aim, Faulty, Ladder, Match, Spaces

import upslope
from upslope.errors import InputError, RunError

SMALL = upslope.PPO(envs=2, horizon=4, epochs=2)
each_algorithm = pytest.mark.parametrize("kind", [upslope.REINFORCE, upslope.A2C, upslope.PPO])


@each_algorithm
def test_discrete_spaces_are_learned(kind, backend):
    policy = upslope.train(Match, kind(envs=8, horizon=8), steps=3000, backend=backend).policy
    assert policy.act([5, 6, 7]).tolist() == [-1, 0, 1]


@each_algorithm
@pytest.mark.sampled
def test_box_spaces_are_learned_whatever_their_scale(kind, backend):
    options = {"offset": 1e6, "pay": 1e6}
    # The deviation has to shrink: while samples are clipped, the best mean lies further out.
    algorithm = kind(envs=8, horizon=8, lr=2e-3, entropy=0)
    run = upslope.train(Aim, algorithm, steps=20_000, env_options=options, backend=backend)
    x = np.array([[-0.7], [0], [0.7]])
    actions = run.policy.act(1e6 + x)
    np.testing.assert_allclose(actions[:, :1], 20 + 5 * x, atol=1)
    np.testing.assert_allclose(actions[:, 1:], -x, atol=0.1)


def test_reinforce_learns_without_a_baseline(backend):
    algorithm = upslope.REINFORCE(envs=8, horizon=8, baseline=False)
    policy = upslope.train(Match, algorithm, steps=3000, backend=backend).policy
    assert upslope.evaluate(policy, Match, episodes=30).mean == 1


@each_algorithm
@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1"])
def test_a_seed_fixes_every_bit(env, kind, backend):
    first, again, other = (
        upslope.train(env, kind(envs=4, horizon=70), steps=1000, seed=seed, backend=backend)
        for seed in (3, 3, 4)
    )
    assert weights(first.policy) == weights(again.policy) != weights(other.policy)
    assert timeless(first.metrics) == timeless(again.metrics)


def test_the_two_learners_take_the_same_path():
    fused, reference = (
        upslope.train("Pendulum-v1", upslope.PPO(envs=4, horizon=32), steps=500, backend=backend)
        for backend in ("fused", "autograd")
    )
    for ours, theirs in zip(timeless(fused.metrics), timeless(reference.metrics), strict=True):
        assert ours == pytest.approx(theirs, rel=1e-3, abs=1e-5)


def test_global_generators_are_seeded_for_the_env_and_put_back():
    class Noisy(Ladder):
        def step(self, action):
            noise = random.random() + np.random.random() + torch.rand(1).item()
            return 0, noise * action, True, False, {}

    def draws_around(work, seed):
        random.seed(seed), np.random.seed(seed), torch.manual_seed(seed)
        return work(), random.random(), np.random.random(), torch.rand(1).item()

    def work():
        policy = upslope.train(Noisy, SMALL, steps=50).policy
        return weights(policy), upslope.evaluate(policy, Noisy, episodes=9, deterministic=False)

    threads = torch.get_num_threads()
    assert draws_around(work, 1)[0] == draws_around(work, 2)[0]
    assert draws_around(work, 1)[1:] == draws_around(list, 1)[1:]
    assert torch.get_num_threads() == threads


def test_the_learning_rate_falls_in_a_line():
    run = upslope.train(Match, SMALL.replace(lr=0.005, lr_final=0.001), steps=32)
    assert [row["step"] for row in run.metrics] == [8, 16, 24, 32]
    assert [row["lr"] for row in run.metrics] == pytest.approx([0.005, 0.004, 0.003, 0.002])


@pytest.mark.parametrize(("target_kl", "steps"), [(1e-12, 1), (np.inf, 8)])
def test_target_kl_stops_an_update(target_kl, steps, backend):
    run = upslope.train(Aim, SMALL.replace(target_kl=target_kl), steps=16, backend=backend)
    assert [row["gradient_steps"] for row in run.metrics] == [steps, steps]


def test_the_entropy_bonus_holds_the_policy_open():
    algorithm = upslope.A2C(envs=8, horizon=8, normalize_advantages=False, normalize_rewards=False)
    policy = upslope.train(Match, algorithm.replace(entropy=0.5), steps=30_000).policy
    # Reward plus entropy / 2 is greatest where probabilities are in proportion to exp(2 reward).
    best = np.exp(2 * np.eye(3)) / (np.exp(2) + 2)
    np.testing.assert_allclose(policy.probabilities([5, 6, 7]), best, atol=0.04)


def test_nothing_is_written_without_out():
    assert upslope.train(Match, SMALL, steps=8).path is None
    assert not any(Path().iterdir())


def test_the_run_folder_holds_settings_metrics_and_policy():
    lines_on_disk = []

    def count_lines(row):
        lines_on_disk.append(len(Path("a/b/metrics.jsonl").read_text().splitlines()))
        row.clear()

    run = upslope.train("CartPole-v1", SMALL, steps=20, out="a/b", on_update=count_lines)
    assert lines_on_disk == [1, 2, 3]
    rows = [json.loads(line) for line in (run.path / "metrics.jsonl").read_text().splitlines()]
    assert rows == run.metrics
    assert {"entropy", "approx_kl", "clip_fraction", "explained_variance", "grad_norm"} < {*rows[0]}
    assert weights(upslope.load("a/b")) == weights(run.policy)
    settings = tomllib.loads((run.path / "settings.toml").read_text())
    assert (settings["format"], settings["backend"], settings["device"]) == (1, "fused", "cpu")
    assert "auto" not in settings.values()


@pytest.mark.parametrize(
    ("env", "options"), [(Ladder, {"length": 2}), ("tiny_envs:Aim", {"offset": np.zeros(1)})]
)
def test_an_env_that_cannot_be_written_down_is_not_half_recorded(env, options):
    upslope.train(env, SMALL, steps=8, out="run", env_options=options)
    assert "env" not in tomllib.loads(Path("run/settings.toml").read_text())


@pytest.mark.parametrize("no", [False, np.False_])
def test_on_update_stops_and_saves(no):
    run = upslope.train(
        Match, SMALL, out="run", on_update=lambda row: 0 if row["step"] < 24 else no
    )
    assert run.metrics[-1]["step"] == 24
    assert weights(upslope.load("run")) == weights(run.policy)


@pytest.mark.parametrize(("env_workers", "timed"), [(0, 0), ("auto", 1)])
def test_envs_are_closed_after_a_run_and_after_a_refusal(env_workers, timed, monkeypatch):
    # An env that shares a list with its script would not be timed.
    monkeypatch.setattr("upslope.run.isolation.EnvCode.is_isolated", lambda *_: True)
    closed, algorithm = [], SMALL.replace(env_workers=env_workers)

    class Closing(Spaces):
        def close(self):
            closed.append(self)

    upslope.train(Closing, algorithm, steps=8)
    with pytest.raises(InputError):
        upslope.train(partial(Closing, Text(3)), algorithm)
    # The refusal comes before a second copy is made to train on.
    assert len(set(closed)) == (timed + 2) + (timed + 1)


def test_an_env_that_cannot_close_costs_no_result():
    class Stuck(Ladder):
        def close(self):
            raise AttributeError("no viewer")

    with pytest.warns(UserWarning, match="could not be closed.*no viewer"):
        assert upslope.train(Stuck, SMALL, steps=8).metrics[-1]["return"] == 3


def test_a_time_limit_option_means_the_same_as_in_gymnasium_make():
    run = upslope.train("CartPole-v1", steps=1, env_options={"max_episode_steps": -1})
    assert run.metrics[-1]["length"] > 8


def test_an_env_file_sees_its_own_neighbours_and_its_edits(monkeypatch):
    Path("near").mkdir()
    Path("near/rungs.py").write_text("LENGTH = 2")
    Path("rungs.py").write_text("LENGTH = 1")
    monkeypatch.syspath_prepend(Path.cwd())
    for extra in 0, 1:
        source = "import rungs, tiny_envs\n"
        source += f"make = lambda: tiny_envs.Ladder(length=rungs.LENGTH + {extra})"
        Path("near/env.py").write_text(source)
        assert upslope.train("near/env.py:make", SMALL, steps=8).metrics[-1]["length"] == 2 + extra


def test_options_are_recorded_as_they_were_given():
    Path("deck.py").write_text(
        "import tiny_envs\nmake = lambda cards: tiny_envs.Ladder(length=cards.pop())"
    )
    upslope.train("deck.py:make", SMALL, steps=8, out="run", env_options={"cards": [1, 2, 3]})
    settings = tomllib.loads(Path("run/settings.toml").read_text())
    assert settings["env_options"] == {"cards": [1, 2, 3]}


SHARED = Ladder()


@pytest.mark.parametrize(
    ("env", "arguments", "message"),
    [
        ("CartPole-v2", {}, "Did you mean 'CartPole-v1'"),
        ("cartpole-v0", {}, "Did you mean 'CartPole-v0'"),
        ("Pendulum-v0", {}, "Did you mean 'Pendulum-v1'"),
        ("Acrobot", {}, "Did you mean 'Acrobot-v1'"),
        ("Acrobat-v1", {}, "Did you mean 'Acrobot-v1'"),
        ("Warehouse-v0", {}, "PACKAGE:ID"),
        ("no_such_module:Env", {}, "No module named 'no_such_module'"),
        ("tiny_envs:Lader", {}, "Did you mean 'Ladder'"),
        ("missing.py:Env", {}, "There is no file"),
        ("env.py", {}, "env.py:MyEnv"),
        (SHARED, {}, "makes a new env each time"),
        (lambda: SHARED, {}, "the same env each time"),
        (dict, {}, "not a Gymnasium env"),
        (gymnasium.Env, {}, "observation_space"),
        ("Pendulum-v1", {"env_options": {"gravity": 1}}, "gravity"),
        (partial(Spaces, Dict(a=Text(3))), {}, r"Text.* at \['a'\] is not supported"),
        (partial(Spaces, Dict()), {}, "observation space Dict.* not supported"),
        (partial(Spaces, None, Dict(a=Text(3))), {}, "action space Text"),
        (Aim, {"algorithm": upslope.PPO(distribution="squashed")}, "needs finite bounds"),
        (Aim, {"algorithm": upslope.PPO(distribution="circular")}, "needs finite bounds"),
        (partial(Spaces, None, Box(0, 5, (0,), np.int64)), {}, "of one number or more"),
        (partial(Aim, np.nan), {}, "not a finite number"),
        (Match, {"algorithm": upslope.PPO(distribution="gaussian")}, "does not fit"),
        (Match, {"algorithm": upslope.PPO}, r"upslope\.PPO\(\)"),
        (Match, {"algorithm": upslope.PPO(horizon=1e9)}, "Lower envs or horizon"),
        (Match, {"algorithm": upslope.PPO(hidden=(1e5, 1e5))}, "Lower hidden"),
        (Match, {"steps": 0}, "steps cannot be 0"),
        (Match, {"seed": -1}, "seed cannot be -1"),
        (Match, {"backend": "numba"}, "'auto', 'fused' or 'autograd'"),
        (Match, {"device": "gpu"}, "no device 'gpu'"),
        (Match, {"device": "cuda:99"}, "no device 'cuda:99'"),
        (Match, {"device": "cuda", "backend": "fused"}, "runs on the CPU"),
        (Match, {"on_update": 3}, "on_update should be a function"),
    ],
)
def test_a_mistake_is_refused_before_anything_is_written(env, arguments, message):
    with pytest.raises(InputError, match=message):
        upslope.train(env, out="run", **arguments)
    assert not any(Path().iterdir())


def test_an_earlier_run_is_never_overwritten():
    upslope.train(Match, SMALL, steps=8, out="run")
    before = contents("run")
    with pytest.raises(upslope.Error, match="already holds a run"):
        upslope.train(Match, SMALL, steps=8, seed=1, out="run")
    with pytest.raises(upslope.Error, match="cannot be written"):
        upslope.train(Match, SMALL, steps=8, out="run/metrics.jsonl")
    assert contents("run") == before


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("raise", r"OSError: the simulator is gone \(.*tiny_envs.py, line \d+\)"),
        ("nan", "an observation .* nan"),
        ("final", "an observation .* inf"),
        ("two", "should return .obs, reward, terminated, truncated, info"),
        ("reward", "a reward .* inf"),
        ("shape", r"shape \(1,\), but its space says \(2,\)"),
    ],
)
def test_a_failing_env_stops_the_run_and_keeps_the_last_good_policy(fault, cause, backend):
    train = partial(upslope.train, Faulty, SMALL, env_options={"fault": fault}, backend=backend)
    with pytest.raises(RunError, match=f"Faulty failed after 20 steps: .*{cause}"):
        train(out="failed")
    train(out="stopped", on_update=lambda row: row["step"] < 16)
    saved = [Path(run, "policy.safetensors").read_bytes() for run in ("failed", "stopped")]
    assert saved[0] == saved[1]


def test_a_loss_that_overflows_stops_the_run_with_finite_weights(backend):
    algorithm = SMALL.replace(normalize_rewards=False)
    with pytest.raises(RunError, match="no longer finite"):
        upslope.train(Aim, algorithm, env_options={"pay": 1e30}, out="run", backend=backend)
    assert np.isfinite(upslope.load("run").act([0])).all()
