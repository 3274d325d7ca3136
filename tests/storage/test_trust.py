"""Someone else's folder runs no code, and a user's own files are never replaced."""

import shutil
from pathlib import Path

import pytest
from folders import contents, invented

import upslope
from upslope.policy.file import StoredAgent, read_stored, write_stored

TINY = upslope.PPO(envs=2, horizon=4)
MARKING = """
import pathlib, tiny_envs
pathlib.Path("marker").mkdir(exist_ok=True)
make = tiny_envs.Ladder
def wrap(env): return env
"""
COMMANDS = [
    ["eval", "download", "--episodes=1"],
    ["resume", "download"],
    ["check", "download", "--no-train", "--seconds=3"],
    ["train", "--config=download/settings.toml"],
]


def download(env, wrapper=None, options=None):
    """A copy of a run, whose files name other code."""
    upslope.train("tiny_envs:Ladder", TINY, steps=1, out="original")
    shutil.copytree("original", "download")
    names = {"env": env, "wrappers": [wrapper] if wrapper else [], "env_options": options or {}}
    description, tensors = read_stored(policy := Path("download/policy.safetensors"))
    write_stored(StoredAgent(description | names, tensors), policy)
    settings = Path("download/settings.toml")
    text = settings.read_text().replace(
        '"tiny_envs:Ladder"', f"{env!r}\nwrappers = {names['wrappers']}"
    )
    lines = "".join(f"\n{name} = {value!r}" for name, value in names["env_options"].items())
    settings.write_text(text.replace("[env_options]", f"[env_options]{lines}"))


def assert_refused(command, flag):
    for words in COMMANDS:
        status, _, err = command(*words)
        assert (status, flag in err, Path("marker").exists()) == (2, True, False), words
    with pytest.raises(upslope.Error, match="name it yourself"):
        upslope.resume("download")


@pytest.mark.parametrize("function", ["os:mkdir", "numpy.lib:os", "upslope:load"])
def test_a_function_that_makes_no_env_is_not_called(function, command):
    download(function, options={"path": "marker"})
    assert_refused(command, f"--env {function}")


@pytest.mark.parametrize("place", ["download/theirs.py", "beside.py", "{here}/beside.py", "beside"])
@pytest.mark.parametrize("role", ["env", "wrapper"])
def test_code_that_came_with_the_folder_is_not_run(place, role, command, monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())  # As under `python -m upslope`.
    place = place.format(here=Path.cwd())
    name = f"{place}:make" if role == "env" else f"{place}:wrap"
    download(*([name] if role == "env" else ["tiny_envs:Ladder", name]))
    for file in "download/theirs.py", "beside.py":
        Path(file).write_text(MARKING)
    assert_refused(command, f"--{role} {name}")
    if place.endswith(".py"):
        assert command(*COMMANDS[0], f"--{role}", name)[0] == 0
        assert Path("marker").exists()


def test_ones_own_run_needs_no_flag_wherever_it_is_copied(command):
    Path("mine.py").write_text(MARKING)
    upslope.train("mine.py:make", TINY, steps=1, wrappers=["mine.py:wrap"], out="original")
    shutil.copytree("original", "download")
    for words in COMMANDS:
        assert command(*words)[0] != 2, words


def test_a_run_of_an_earlier_release_needs_no_flag_where_it_was_made(command, monkeypatch):
    Path("mine.py").write_text(MARKING)
    upslope.train("mine.py:make", TINY, steps=1, out="original")
    monkeypatch.setenv("XDG_STATE_HOME", str(Path("empty").resolve()))
    shutil.copytree("original", "download")
    Path("original").rename("renamed")
    assert command("eval", "download")[0] == 2
    assert command("eval", "renamed")[0] == command("resume", "renamed", "--steps=20")[0] == 0


def test_the_command_that_a_run_suggests_works_for_its_best_policy(command):
    Path("mine.py").write_text(MARKING)
    flags = ["--wrapper=mine.py:wrap", "--metric=length", "--steps=1"]
    out = command("train", "ppo", "mine.py:make", *flags)[1]
    [line] = [line for line in out.splitlines() if line.startswith("To score it")]
    assert command(*line.split()[4:])[0] == 0


@pytest.mark.parametrize("name", ["report.html", "status.json", "baselines.json", "request.toml"])
def test_train_does_not_replace_a_file_of_the_users(name, command):
    Path("results").mkdir()
    Path("results", name).write_text("mine")
    status, _, err = command("train", "ppo", "CartPole-v1", "--steps=1", "--out=results")
    assert (status, name in err) == (2, True)
    assert contents("results") == {Path("results", name): b"mine"}


def test_a_comparison_replaces_only_a_page_of_its_own(command):
    runs = [invented(f"runs/seed-{seed}", [1.0], seed=seed) for seed in (1, 2)]
    assert command("report", "runs")[0] == command("report", "runs")[0] == 0
    pages = [Path("runs/report.html"), Path("comparison.html")]
    for page in pages:
        page.write_text("mine")
    seeds = ["train", "ppo", "CartPole-v1", "--steps=1", "--seeds", "3", "--out=runs"]
    for words in ["report", "runs"], ["report", *runs], seeds, ["resume", "runs"]:
        assert command(*words)[0] == 2
    assert [page.read_text() for page in pages] == ["mine", "mine"]
