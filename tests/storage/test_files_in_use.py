"""Windows neither renames nor deletes a file that another process reads. This imitates that."""

from collections import Counter
from pathlib import Path

import pytest
from folders import checkpoints_in, outcome
from tiny_envs import Ladder

import upslope
from upslope import files
from upslope.policy.file import read_stored
from upslope.storage.checkpoints import KEPT, write_checkpoint

SMALL = upslope.PPO(envs=2, horizon=8)


def in_use(code):
    error = PermissionError(13, "The file is being used by another process")
    error.winerror = code
    return error


def test_a_run_waits_for_a_reader_of_each_file(monkeypatch):
    upslope.train(Ladder, SMALL, steps=32, out="undisturbed")
    tries, replace = Counter(), Path.replace

    def replace_at_the_second_try(path, target):
        tries[target] += 1
        if tries[target] % 2:
            raise in_use(5)
        return replace(path, target)

    monkeypatch.setattr(Path, "replace", replace_at_the_second_try)
    upslope.train(Ladder, SMALL, steps=32, out="run")
    assert outcome("run") == outcome("undisturbed")


def test_a_file_that_is_never_released_keeps_its_content(monkeypatch):
    def refuse(*_):
        raise in_use(32)

    Path("file").write_bytes(b"old")
    monkeypatch.setattr(Path, "replace", refuse)
    monkeypatch.setattr(files, "RELEASE_SECONDS", 0.05)
    with pytest.raises(upslope.Error, match="cannot be saved: The file is being used"):
        files.replace_file(Path("file"), b"new")
    assert [path.read_bytes() for path in Path().iterdir()] == [b"old"]


def test_an_old_checkpoint_that_is_being_read_goes_later(monkeypatch):
    upslope.train(Ladder, SMALL, steps=1, out="trained")
    agent, folder = read_stored(Path("trained/policy.safetensors")), Path("run/checkpoints")
    folder.mkdir(parents=True)

    def refuse(*_):
        raise in_use(32)

    with monkeypatch.context() as patch:
        patch.setattr(Path, "unlink", refuse)
        for step in range(KEPT + 1):
            write_checkpoint(folder, step, agent, {})
    assert len(checkpoints_in("run")) == KEPT + 1
    write_checkpoint(folder, KEPT + 1, agent, {})
    assert [int(path.stem[5:]) for path in checkpoints_in("run")] == [2, 3, 4]
