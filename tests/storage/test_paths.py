"""A path means what it meant at the start, and a resume loses nothing that it cannot make again."""

import json
import shutil
import sys
from pathlib import Path

import pytest
from folders import checkpoints_in, contents, outcome, rows_in, stopped, until
from homemade import Walk

import upslope
from upslope.errors import InputError, RunError
from upslope.storage import checkpoints
from upslope.text import command_line

SMALL = upslope.PPO(envs=2, horizon=4, epochs=1, hidden=(4,))
FLAGS = ["--envs=2", "--horizon=4", "--epochs=1", "--hidden=4"]

WANDERER = """
import os, numpy as np, torch, homemade

def wander(now):
    if now == {when!r}:
        os.chdir(os.path.dirname(__file__))

wander("import")

class Env(homemade.Walk):
    def __init__(self):
        wander("init")

    def step(self, action):
        wander("step")
        assert os.path.exists("env.py")
        return super().step(action)

    def render(self):
        return np.zeros((8, 8, 3))

def network(space):
    return torch.nn.Linear(1, 3)
"""


@pytest.fixture(params=["import", "init", "step"])
def wanderer(request):
    """An env that goes to its own folder, where another finished run has the same name."""
    upslope.train(Walk, SMALL, steps=800, seed=9, out="sim/runs/a")
    Path("sim/env.py").write_text(WANDERER.format(when=request.param))
    simulator = Path("sim").resolve()
    before = contents(simulator)
    yield "sim/env.py:Env"
    assert contents(simulator) == before


def test_the_commands_paths_stay_put_when_an_env_changes_directory(wanderer, command):
    own = "--network=sim/env.py:network"
    status, out, _ = command("train", "ppo", wanderer, *FLAGS, own, "--steps=16", "--out=runs/a")
    assert (status, "upslope eval runs/a" in out) == (0, True)
    assert "Resuming runs/a from step 16" in command("resume", "runs/a", "--steps=32")[2]
    assert [row["step"] for row in rows_in("runs/a")] == [8, 16, 24, 32]

    out = command("eval", "runs/a", own, "--episodes=1", "--gif=runs/a/play.gif", "--json")[1]
    assert json.loads(out)["report"] == "runs/a/report.html"
    assert Path("runs/a/play.gif").exists()
    assert command("train", "a2c", wanderer, own, "--init=runs/a", "--steps=1")[0] == 0
    assert f'init = "{Path.cwd()}/runs/a"' in Path("runs/a2c-Env-1/settings.toml").read_text()


def test_a_script_is_back_in_its_own_directory_after_each_call(wanderer, tmp_path):
    upslope.train(wanderer, SMALL, steps=96, out="whole", eval_every=32, eval_episodes=1)
    first = upslope.train(
        wanderer, SMALL, steps=96, out="runs/a", on_update=until(40), eval_every=32, eval_episodes=1
    )
    upslope.evaluate(upslope.load(first.path), wanderer, episodes=1)
    upslope.resume("runs/a")
    assert Path.cwd() == tmp_path
    assert outcome("runs/a") == outcome("whole")


def at_step(step, action):
    def listen(row):
        if row["step"] == step:
            action()

    return listen


@pytest.mark.parametrize(("old", "new"), [("runs/a", "runs/b"), ("runs", "kept")])
def test_a_renamed_folder_is_followed_and_its_old_name_is_free(old, new):
    def move():
        Path(old).rename(new)
        upslope.train(Walk, SMALL, steps=8, seed=1, out="runs/a")
        other.update(contents("runs/a"))

    other = {}
    upslope.train(Walk, SMALL, steps=80, out="whole")
    run = upslope.train(Walk, SMALL, steps=80, out="runs/a", on_update=at_step(24, move))
    assert run.path == Path("runs/a".replace(old, new))
    assert outcome(run.path) == outcome("whole")
    assert (run.path / "report.html").exists()
    assert contents("runs/a") == other


def test_a_folder_may_move_in_the_middle_of_a_save(monkeypatch):
    def move_first(*arguments):
        if "0080" in arguments[1].name and Path("old").exists():
            Path("old").rename("new")
        write(*arguments)

    write = checkpoints.write_stored
    upslope.train(Walk, SMALL, steps=80, out="whole")
    monkeypatch.setattr(checkpoints, "write_stored", move_first)
    upslope.train(Walk, SMALL, steps=80, out="old")
    assert outcome("new") == outcome("whole")
    assert not Path("old").exists()


def test_a_link_that_is_pointed_elsewhere_does_not_take_the_run_along():
    def repoint():
        Path("latest").unlink()
        Path("latest").symlink_to("second")

    Path("first").mkdir(), Path("second").mkdir(), Path("latest").symlink_to("first")
    upslope.train(Walk, SMALL, steps=80, out="latest", on_update=at_step(24, repoint))
    assert (len(rows_in("first")), contents("second")) == (10, {})


def empty(folder):
    for path in Path(folder).iterdir():
        shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("lose", [shutil.rmtree, empty])
def test_a_run_whose_folder_is_gone_stops_and_is_saved_whole_beside_it(lose, monkeypatch, caplog):
    upslope.train("CartPole-v1", SMALL, steps=80, out="whole")
    monkeypatch.setattr("upslope.checkpoint.checkpointer.FIRST_GAP_SECONDS", 0)
    with pytest.raises(RunError, match="run was deleted, or moved to another disk"):
        upslope.train(
            "CartPole-v1", SMALL, steps=80, out="run", on_update=at_step(24, lambda: lose("run"))
        )
    assert caplog.messages[-1].endswith("To go on: upslope resume run-rescued-1")
    assert len(rows_in("run-rescued-1")) == 4
    assert contents("run") == {}
    upslope.resume("run-rescued-1")
    assert outcome("run-rescued-1") == outcome("whole")


@pytest.mark.parametrize("replace", [True, False])
def test_metrics_that_are_replaced_or_deleted_meanwhile_are_written_again(replace):
    def disturb():
        content = file.read_bytes()
        file.unlink()
        if replace:
            file.write_bytes(content)

    file = Path("run/metrics.jsonl")
    run = upslope.train(Walk, SMALL, steps=80, out="run", on_update=at_step(24, disturb))
    assert rows_in("run") == run.metrics


def test_a_resume_keeps_damaged_metrics_and_tells_of_missing_ones(caplog):
    upslope.train(Walk, SMALL, steps=24, out="run")
    file = Path("run/metrics.jsonl")
    file.write_text(damaged := file.read_text().replace('{"step": 16', '"step": 16'))
    upslope.resume("run", env=Walk, steps=32)
    assert Path("run/before-resume-1/metrics.jsonl").read_text() == damaged
    file.unlink()
    upslope.resume("run", env=Walk, steps=40)
    assert caplog.messages[-1] == "metrics.jsonl is missing, so the earlier rows are lost."


def results(folder):
    names = "policy.safetensors", "best.safetensors", "metrics.jsonl"
    return [Path(folder, name).read_bytes() for name in names]


@pytest.mark.filterwarnings("ignore:.*(is damaged|not exact)")
@pytest.mark.parametrize("loss", ["all", "all but the first", "the last is damaged"])
def test_what_no_checkpoint_holds_is_kept(loss, caplog):
    upslope.train(Walk, SMALL, steps=2000, out="run")
    before, (first, *later) = results("run"), checkpoints_in("run")
    if loss == "the last is damaged":
        later[-1].write_bytes(b"")
    else:
        for path in later + [first] * (loss == "all"):
            path.unlink()
    upslope.resume("run", env=Walk, steps=4000, on_update=lambda _: False)
    assert results("run/before-resume-1") == before
    assert "run/before-resume-1" in caplog.text


@pytest.mark.parametrize("best", [True, False])
def test_a_resume_with_nothing_to_go_on_from_is_refused(best):
    stopped("CartPole-v1", SMALL, 24, steps=80)
    shutil.rmtree("run/checkpoints")
    for name in ["policy"] if best else ["policy", "best"]:
        Path(f"run/{name}.safetensors").unlink()
    before = contents("run")
    with pytest.raises(InputError, match=r"no whole checkpoint.*--config run/settings") as caught:
        upslope.resume("run")
    assert ("--init run/best.safetensors" in str(caught.value)) == best
    assert contents("run") == before


@pytest.mark.parametrize(
    ("platform", "folder", "quoted"),
    [
        ("linux", "my runs/a", "'my runs/a'"),
        ("linux", "-a", "./-a"),
        ("win32", r"runs\a", r"runs\a"),
        ("win32", r"C:\my runs\a", r'"C:\my runs\a"'),
        ("win32", "R&D's", '''"R&D's"'''),
    ],
)
def test_a_printed_command_is_quoted_for_the_systems_shell(platform, folder, quoted, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", platform)
        line = command_line("upslope", "resume", Path(folder))
    assert line == f"upslope resume {quoted}"
