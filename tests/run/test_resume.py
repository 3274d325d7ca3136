"""A resumed run is the run that was never stopped, or says that it is not."""

import json
import re
import subprocess
import sys
import tomllib
import warnings
from functools import partial
from pathlib import Path

import gymnasium
import homemade
import numpy as np
import pytest
import torch
from folders import checkpoints_in, contents, outcome, rows_in, stopped, until, weights
from homemade import Brittle, Walk
from mixed_envs import OpaqueShop, Shop
from tiny_envs import MODES, TAXI, Aim, vectorized

import upslope
from upslope.checkpoint import action_log, conditions
from upslope.cli.main import main
from upslope.errors import InputError

SMALL = upslope.PPO(envs=3, horizon=8, epochs=2, hidden=(8,))
WAITING = upslope.REINFORCE(envs=3, horizon=4, hidden=(8,))
REUSING = upslope.GePPO(envs=3, horizon=8, hidden=(8,))


def assert_exact(env, algorithm, **arguments):
    """Stopped twice, so that a resumed run's checkpoint is tried too. A warning would raise."""
    stopped(env, algorithm, 300, steps=700, **arguments)
    again = {"env": env, "network": arguments.get("network")}
    upslope.resume("run", on_update=until(330), **again)
    run = upslope.resume("run", **again)
    assert outcome("run") == outcome("whole")
    assert run.metrics == rows_in("run")
    assert weights(run.policy) == weights(upslope.load("run", network=again["network"]))


@pytest.mark.parametrize("env", ["CartPole-v1", "Pendulum-v1", TAXI])
@pytest.mark.parametrize("algorithm", [SMALL, WAITING, upslope.A2C(envs=2, horizon=3, frames=3)])
@pytest.mark.sampled
def test_every_synchronous_algorithm_resumes_exactly(env, algorithm, saving_envs):
    if algorithm is WAITING:
        algorithm = WAITING.replace(max_pending=50)
    assert_exact(env, algorithm)


@pytest.mark.parametrize(
    ("env", "backend"),
    [("MountainCarContinuous-v0", "fused"), (Shop, "autograd"), (homemade.Pictured, "fused")],
)
def test_geppo_resumes_exactly_with_its_rollouts_bases_and_visits(env, backend):
    assert_exact(env, REUSING, backend=backend)


@pytest.mark.parametrize(
    "name", ["Globals", "OwnGenerators", "Endless", "Rich", "Compiled", "Locked"]
)
def test_home_made_envs_resume_exactly(name, saving_envs):
    assert_exact(getattr(homemade, name), SMALL)


@pytest.mark.parametrize(
    ("env", "algorithm"),
    [
        (Shop, SMALL),
        (OpaqueShop, SMALL.replace(recurrent=True)),
        (vectorized(Shop, MODES[1], 3), WAITING.replace(recurrent=True, frames=2)),
        (homemade.Pictured, WAITING.replace(recurrent=True)),
    ],
)
@pytest.mark.sampled
def test_mixed_actions_and_memory_resume_exactly(env, algorithm, saving_envs):
    assert_exact(env, algorithm)


@pytest.mark.parametrize("saving_envs", ["often"], indirect=True)
class TestWithEnvsSaved:
    @pytest.mark.parametrize(
        ("name", "form"), [("Rich", "attributes"), ("Compiled", "episodes"), ("Locked", "episodes")]
    )
    def test_a_resume_steps_no_more_than_a_rollout_and_the_open_episodes(
        self, name, form, saving_envs, monkeypatch
    ):
        env, steps = getattr(homemade, name), []
        upslope.train(env, SMALL, steps=1e6, out="run", on_update=until(2400))
        step = Walk.step
        monkeypatch.setattr(Walk, "step", lambda *given: steps.append(1) or step(*given))
        upslope.resume("run", env=env, on_update=lambda _: False)
        assert 2 * 24 <= len(steps) <= 2 * 24 + 3 * 25 * (form == "episodes")

    @pytest.mark.parametrize("mode", MODES[1:])
    def test_a_users_vector_env_resumes_exactly(self, mode, saving_envs):
        assert_exact(vectorized(homemade.Rich, mode, 3), SMALL.replace(frames=2))

    def test_waiting_images_and_masks_resume_exactly(self, saving_envs):
        assert_exact(homemade.Pictured, WAITING.replace(frames=2, horizon=10))

    def test_wrappers_with_statistics_resume_exactly(self, saving_envs, monkeypatch):
        monkeypatch.setattr("upslope.envs.lookup.normalizer_fault", lambda _: None)
        assert_exact(lambda: gymnasium.wrappers.NormalizeObservation(Walk()), SMALL)

    def test_a_plain_class_with_masks_resumes_exactly(self, saving_envs):
        routing = f"{Path(__file__).parents[2]}/examples/routing.py"
        assert_exact(f"{routing}:masked", SMALL)

    def test_a_network_that_draws_noise_resumes_exactly(self, saving_envs):
        class Noisy(torch.nn.Linear):
            def forward(self, x):
                return super().forward(x) + torch.rand(4) / 99

        assert_exact(Walk, SMALL, network=lambda _: Noisy(1, 4))

    def test_evaluations_resume_exactly(self, saving_envs):
        assert_exact(homemade.Globals, SMALL, eval_every=100, eval_episodes=2)

    def test_a_repair_to_a_failed_env_is_not_undone(self, saving_envs):
        upslope.train(Brittle, SMALL, steps=700, out="whole")
        with pytest.raises(upslope.Error, match="licence server"):
            upslope.train(partial(Brittle, fails_after=99), SMALL, steps=700, out="run")
        with pytest.warns(UserWarning, match=r"Brittle\.fails_after"):
            upslope.resume("run", env=Brittle)
        assert outcome("run") == outcome("whole")

    @pytest.mark.parametrize("env", [homemade.Weather, homemade.Compiled])
    def test_saving_does_not_change_a_run(self, env, saving_envs, monkeypatch):
        monkeypatch.setattr(homemade.Weather, "noise", homemade.Globals.noise)
        saved, unsaved = (upslope.train(env, SMALL, steps=500, out=out) for out in ("run", None))
        assert weights(saved.policy) == weights(unsaved.policy)


@pytest.mark.parametrize("algorithm", [SMALL, WAITING])
def test_an_env_that_does_not_replay_goes_on_and_says_so(algorithm, saving_envs):
    first = upslope.train(homemade.Weather, algorithm, steps=700, out="run", on_update=until(300))
    with pytest.warns(UserWarning, match="not exact: Weather did not replay"):
        rows = upslope.resume("run", env=homemade.Weather).metrics
    assert rows[: len(first.metrics)] == first.metrics
    assert (np.diff([row["step"] for row in rows]) > 0).all()
    assert 700 <= rows[-1]["step"] < 724
    assert max(row["length"] or 0 for row in rows) <= 25


def test_after_an_inexact_resume_the_next_is_exact_again(saving_envs):
    upslope.train(homemade.Weather, SMALL, steps=700, out="run", on_update=until(100))
    with pytest.warns(UserWarning, match="not exact"):
        upslope.resume("run", env=Walk, on_update=until(300))
    assert upslope.resume("run", env=Walk).metrics[-1]["step"] == 720


def test_atari_is_exact_while_it_can_be_replayed_from_its_start(monkeypatch):
    options = {"img_height": 16, "img_width": 16}
    algorithm = upslope.A2C(envs=1, horizon=20)
    stopped("ALE/Pong-v5", algorithm, 40, steps=80, env_options=options)
    monkeypatch.setattr(action_log, "REPLAY_SECONDS", 0)
    upslope.resume("run")
    assert outcome("run") == outcome("whole")
    with pytest.warns(UserWarning, match="not exact: the state of ALE/Pong-v5 cannot be stored"):
        assert upslope.resume("run", steps=100).metrics[-1]["step"] == 100


def test_a3c_keeps_its_progress_and_says_that_it_is_not_exact():
    first = upslope.train("CartPole-v1", upslope.A3C(), steps=30_000, out="run").metrics
    with pytest.warns(UserWarning, match="not exact: A3C"):
        rows = upslope.resume("run", steps=40_000).metrics
    later = rows[len(first) :]
    assert rows[: len(first)] == first
    assert first[-1]["step"] < later[0]["step"] <= first[-1]["step"] + 256
    assert 40_000 <= later[-1]["step"] <= 40_000 + 512
    assert later[0]["lr"] == pytest.approx(1e-3 * (1 - first[-1]["step"] / 40_000))
    assert later[0]["episodes"] >= first[-1]["episodes"]
    assert later[0]["entropy"] < 0.68 < first[0]["entropy"]


def test_a_finished_run_is_extended_with_its_schedule_worked_out_again(capsys):
    flags = ["--envs=2", "--horizon=4", "--lr=0.008", "--out=run"]
    assert main(["train", "ppo", "Pendulum-v1", "--steps=16", *flags]) == 0
    before = contents("run")
    assert main(["resume", "run"]) == main(["resume", "run", "--steps=16"]) == 0
    assert "has finished" in capsys.readouterr().err
    assert contents("run") == before

    assert main(["resume", "run", "--steps", "3.2e1", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["step"] == 32
    assert [row["lr"] for row in rows_in("run")] == pytest.approx([0.008, 0.004, 0.004, 0.002])
    assert (np.diff([row["seconds"] for row in rows_in("run")]) > 0).all()
    assert tomllib.loads(Path("run/settings.toml").read_text())["steps"] == 32


def test_at_a_constant_rate_an_extended_run_is_the_longer_run():
    constant = SMALL.replace(lr_final=SMALL.lr)
    upslope.train("CartPole-v1", constant, steps=600, out="whole")
    upslope.train("CartPole-v1", constant, steps=200, out="run")
    upslope.resume("run", steps=600)
    assert outcome("run") == outcome("whole")


def test_a_warm_start_resumes_without_its_init():
    init = upslope.train(Walk, SMALL, steps=50).policy
    assert_exact(Walk, upslope.A2C(envs=2), init=init)


def test_options_come_back_for_an_env_that_is_passed_again():
    assert_exact(Aim, SMALL, env_options={"pay": 3.0})


def test_python_objects_are_asked_for_and_nothing_changes(caplog):
    given = {"network": lambda _: torch.nn.Linear(1, 4), "env_options": {"offset": np.ones(1)}}
    with pytest.raises(ZeroDivisionError):
        upslope.train(Aim, SMALL, steps=99, out="run", on_update=lambda _: 1 / 0, **given)
    command = "upslope.resume('run', env=..., network=..., env_options=...)"
    assert caplog.messages[-1] == f"The run is saved at step 24. To go on: {command}"
    before, given = contents("run"), given | {"env": Aim}
    for missing, words in [("env", "env of"), ("network", "network"), ("env_options", "'offset'")]:
        with pytest.raises(InputError, match=f"{words} .*was a Python object"):
            upslope.resume("run", **given | {missing: None})
    assert contents("run") == before
    assert upslope.resume("run", **given).metrics[-1]["step"] == 120


def edit_settings(old, new):
    path = Path("run/settings.toml")
    assert old in path.read_text()
    path.write_text(path.read_text().replace(old, new), "utf-8-sig", newline="\r\n")


def test_an_edited_setting_applies_and_is_reported():
    upslope.train("CartPole-v1", SMALL, steps=240, out="run", on_update=until(1))
    edit_settings("lr = 0.001", "lr = 0.0001")
    with pytest.warns(UserWarning, match=r"not exact: lr was 0\.001, and is now 0\.0001\.$"):
        assert upslope.resume("run").metrics[1]["lr"] < 1e-4


@pytest.mark.parametrize(
    ("words", "edit", "message"),
    [
        (["--steps=30"], None, "48 steps already.*for 30 more, give 78"),
        (["--steps=soon"], None, "steps cannot be 'soon'"),
        (["--env=Acrobot-v1"], None, "observation space"),
        (["--network=torch.nn:Flatten"], None, "no network of your own"),
        ([], ("envs = 3", "envs = 4"), "envs was 3, and cannot change to 4"),
        ([], ("    8,", "    9,"), r"hidden was \[8\]"),
        ([], ("format = 4", "format = 5"), "Upgrade Upslope"),
        ([], ('algorithm = "ppo"', ""), "names no algorithm"),
    ],
)
def test_a_mistaken_resume_is_refused_and_changes_nothing(words, edit, message, capsys):
    upslope.train("Pendulum-v1", SMALL, steps=240, out="run", on_update=until(48))
    if edit:
        edit_settings(*edit)
    before = contents("run")
    assert main(["resume", "run", *words]) == 2
    assert re.search(message, capsys.readouterr().err)
    assert contents("run") == before


def test_a_folder_can_be_moved_and_so_can_its_env():
    Path("é nv.py").write_text("from homemade import Rich")
    stopped("é nv.py:Rich", SMALL, 100, steps=200)
    Path("run").rename("mön run"), Path("é nv.py").rename("moved.py")
    assert main(["resume", "mön run"]) == 2
    assert main(["resume", "mön run", "--env", "moved.py:Rich"]) == main(["eval", "mön run"]) == 0
    assert outcome("mön run")[0] == outcome("whole")[0]


def test_the_last_three_checkpoints_are_kept_and_each_is_a_policy():
    upslope.train(Walk, SMALL, steps=24, out="run")
    for steps in 48, 72, 96:
        run = upslope.resume("run", env=Walk, steps=steps)
    assert [int(path.stem[5:]) for path in checkpoints_in("run")] == [48, 72, 96]
    assert weights(upslope.load(checkpoints_in("run")[-1])) == weights(run.policy)


def test_another_kind_of_cpu_is_not_exact(monkeypatch):
    upslope.train("CartPole-v1", SMALL, steps=100, out="run")
    monkeypatch.setattr("upslope.checkpoint.conditions.cpu_kind", lambda: "other")
    with pytest.warns(UserWarning, match="the CPU was .*, and is now other"):
        upslope.resume("run", steps=200)


def test_a_new_torch_matters_only_to_a_run_that_uses_it(backend, monkeypatch):
    upslope.train("CartPole-v1", SMALL, steps=100, backend=backend, out="run")
    newer = conditions.versions() | {"torch": "99.0"}
    monkeypatch.setattr(conditions, "versions", lambda: newer)
    with warnings.catch_warnings(record=True, action="always") as heard:
        upslope.resume("run", steps=200)
    is_told = any("torch was" in str(warning.message) for warning in heard)
    assert is_told == (backend == "autograd")


def test_the_best_policy_is_kept_when_the_metric_changes():
    upslope.train("CartPole-v1", SMALL, steps=2000, metric="length", out="run")
    best, settings = Path("run/best.safetensors").read_bytes(), Path("run/settings.toml")
    settings.write_text(settings.read_text().replace('"length"', '"-length"'))
    with pytest.warns(UserWarning, match="metric was length"):
        upslope.resume("run", steps=3000)
    assert Path("run/before-resume-1/best.safetensors").read_bytes() == best


@pytest.mark.parametrize("action", ["error", "ignore"])
def test_an_envs_filter_for_all_warnings_neither_hides_ours_nor_ends_the_run(action):
    Path("loud.py").write_text(
        "import gymnasium, warnings\n"
        f"warnings.filterwarnings({action!r})\n"
        "class Pole(gymnasium.Wrapper):\n"
        "    def __init__(self): super().__init__(gymnasium.make('CartPole-v1'))\n"
    )
    with warnings.catch_warnings():
        upslope.train("loud.py:Pole", SMALL, steps=100, out="run")
    settings = Path("run/settings.toml")
    settings.write_text(settings.read_text().replace("gamma = 0.99", "gamma = 0.9"))
    command = [sys.executable, "-m", "upslope", "resume", "run", "--steps=200"]
    errors = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "not exact: gamma was 0.99, and is now 0.9." in errors


def test_a_space_that_has_been_printed_is_the_same_space():
    Path("shared.py").write_text(
        "import gymnasium, numpy as np\n"
        "class Still(gymnasium.Env):\n"
        "    observation_space = gymnasium.spaces.Box(-9, 9, (1,))\n"
        "    action_space = gymnasium.spaces.Discrete(2)\n"
        "    def reset(self, **_): return np.zeros(1, 'f'), {}\n"
        "    def step(self, action): return np.zeros(1, 'f'), action, True, False, {}\n"
    )
    for folder in "first", "run":
        upslope.train("shared.py:Still", SMALL, steps=100, out=folder)
    command = [sys.executable, "-m", "upslope", "resume", "run", "--steps=200"]
    errors = subprocess.run(command, capture_output=True, text=True, check=True).stderr
    assert "not exact" not in errors
