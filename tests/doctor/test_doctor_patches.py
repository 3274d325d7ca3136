"""Edits to a file's text, and patches on the disk. No script is run."""

import itertools
import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
from doctor_edits import edited, offered, op

import upslope
from upslope.doctor.candidates import make_candidates
from upslope.doctor.edits import env_loop, memory, network, training
from upslope.doctor.edits.gradients import detach
from upslope.doctor.edits.masks import invert_mask, mask_only_terminals
from upslope.doctor.edits.signs import negate
from upslope.doctor.edits.writing import write_patch
from upslope.doctor.locations import Sources
from upslope.doctor.patch import FileChange, Patch
from upslope.doctor.rules.rule import Fault


def clearing(backward, step):
    return lambda at: training.clear_gradients(at(backward), [at(step)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "latin-1"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("end", ["", "\n"])
def test_only_the_edit_changes_and_the_diff_applies(encoding, newline, end):
    def saved(*lines):
        head = "# coding: latin-1" if encoding == "latin-1" else "# é\x0c"
        return "\n".join([head, "if é:", *lines]).replace("\n", newline).encode(encoding)

    rest = "\tloss.backward( )  # é", f"\topt . step()  # last{end}"
    [patch] = offered(saved(*rest), clearing(3, 4), name="my agent.py")
    expected = saved("\topt.zero_grad()", *rest)
    assert list(patch.contents.values()) == [expected]
    if shutil.which("patch"):
        subprocess.run(["patch", "-p0", "--binary"], input=patch.diff(), check=True)
        assert Path("my agent.py").read_bytes() == expected


def test_a_call_is_found_by_its_columns_which_count_bytes():
    text = "x = f('é', a * b, a * b)\n"
    second = op("mul", None, span=(1, 19, 1, 24), inputs=2)

    def detaching(at, span=second.span):
        second.site, second.span = at(1), span
        return detach([(second, second.parents[1])])

    assert edited(text, detaching) == "x = f('é', a * b, a * b.detach())\n"
    # An old Python records no columns. Then it has to be the only such call.
    assert offered(text, lambda at: detaching(at, None)) == []
    assert (
        edited("x = a * (b - c)\n", lambda at: detaching(at, None)) == "x = a * (b - c).detach()\n"
    )


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("y = a * b", "y = -a * b"),
        ("y = (a * b).mean()", "y = -(a * b).mean()"),
        ("y = torch.sum(a * b) / n", "y = -torch.sum(a * b) / n"),
        ("y = v + (a * b).sum()", "y = v - (a * b).sum()"),
        ("y = (v  # a + b\n     - a * b)", "y = (v  # a + b\n     + a * b)"),
        ("y = (a * b).mean() ** 2", "y = (-(a * b).mean()) ** 2"),
    ],
)
def test_brackets_keep_the_meaning(before, after):
    assert edited(before, lambda at: negate(op("mul", at(1)))) == after


@pytest.mark.parametrize(
    "layers",
    [
        "n = S(A(), Dropout(0.5), B())\n",
        "n = S(A(), Dropout(0.5),  # why\n      B())\n",
        "layers.append(Dropout(0.5))\n",
        "self.drop = Dropout(0.5)\n",
    ],
)
def test_a_layer_leaves_its_place_filled_so_that_the_others_keep_their_keys(layers):
    text = f"from torch import nn\n{layers}"
    after = edited(text, lambda at: network.remove_layers([op("dropout", None, made=at(2))]))
    assert after == text.replace("Dropout(0.5)", "nn.Identity()")


@pytest.mark.parametrize(
    ("line", "left"), [("x = F.dropout(x)", ""), ("x = F.dropout(x)  # why", "    # why\n")]
)
def test_a_line_that_is_taken_out_leaves_its_comment(line, left):
    text = f"import F\nif y:\n    x = a(x)\n    {line}\nz = x\n"
    after = edited(text, lambda at: network.remove_layers([op("dropout", at(4))]))
    assert after == f"import F\nif y:\n    x = a(x)\n{left}z = x\n"


def test_gradients_that_are_added_up_are_cleared_after_the_step():
    text = "for each in parts:\n    each.backward()\nopt.step()\n"
    assert edited(text, clearing(2, 3)) == text + "opt.zero_grad()\n"
    assert offered("loss.backward(); opt.step()\n", clearing(1, 1)) == []


def test_only_the_lists_behind_the_loss_are_emptied():
    text = (
        "logps, scores = [], []\nwhile True:\n    env.step(a)\n    logps.append(p)\n"
        "    scores.append(r)\n    if mean(scores) > 9:\n        break\n"
        "    loss = stack(logps).sum()\n    loss.backward()\n    opt.step()\n"
    )
    assert edited(text, lambda at: memory.empty_memory([], at(10))) == text + "    logps.clear()\n"


def test_code_that_the_rerun_may_not_reach_is_left_working():
    loop = "for _ in x:\n    s, r, done, _, _ = env.step(a)\n    if done:\n        break\n"
    ours = loop.replace("_, _ =", "truncated, _ =").replace("if done", "if done or truncated")
    assert edited(loop * 2, lambda at: env_loop.end_on_both_flags(at(2))) == ours + loop


def test_an_edit_that_crashes_is_reported_and_spoils_no_other():
    def crashing():
        yield {}["missing"]

    here = Path.cwd()
    Path("train.py").write_text("loss.backward()\nopt.step()\n")
    working = clearing(1, 2)(lambda line: (str(here / "train.py"), line))
    fault = Fault("", "", {}, [], edits=[crashing(), working])
    [patch], [error] = make_candidates("broadcast", fault, Sources(here, here, Path()))
    assert patch.preview == "+ opt.zero_grad()"
    assert error.startswith("KeyError('missing') in crashing (test_doctor_patches.py:")


def test_brackets_beside_a_keyword_stay():
    text = "s, r, a, b, _ = env.step(x)\ndone = a or b\nmasks.append(not(done))\n"
    assert "not(a)" in edited(text, lambda at: mask_only_terminals(at(1)))


def test_a_mask_is_mended_where_it_is_made():
    text = "s, r, done, _ = env.step(a)\nmasks.append(done)\nR = r + g * R * mask\n"
    after = edited(text, lambda at: invert_mask([at(3)], at(1)))
    assert after == text.replace("append(done)", "append(1 - done)")


def test_a_state_advances_after_its_last_use_and_is_converted_as_the_first_was():
    text = (
        "s = encode(env.reset()[0])\nwhile True:\n    s2, r, done, cut, _ = env.step(a)\n"
        "    memory.add(s, s2)\n    if done:\n        break\n"
    )
    after = edited(text, lambda at: env_loop.advance_state(at(3)))
    assert after == text.replace("    if done", "    s = encode(s2)\n    if done")


def test_reset_gets_the_constructors_value_or_a_copy():
    text = (
        "class Env:\n    def __init__(self, fuel):\n        self.t, self.home = 0, [0, 0]\n"
        "        self.tank = self.fuel = fuel\n\n    def reset(self):\n        super().reset()\n"
        "        self.at = self.home\n        return self.at\n"
    )
    evidence = {"attributes": ["self.t", "self.fuel", "self.home"]}
    after = edited(text, lambda _: iter(()), rule="incomplete-reset", evidence=evidence)
    new = "self.t = 0\n        self.fuel = self.tank\n        self.at = self.home.copy()"
    assert after == text.replace("self.at = self.home", new)


@pytest.mark.parametrize("layout", [{}, {"indent": 1, "ensure_ascii": False}, {"indent": "\t"}])
@pytest.mark.parametrize("split", [lambda text: text.splitlines(True), str])
def test_a_notebook_is_patched_in_its_cell_and_nowhere_else(layout, split):
    def saved(last):
        twin = "for x in y:\n    x.backward()  # é\nopt.step()"
        cells = [
            {"cell_type": "markdown", "source": split('"source": []')},
            {"cell_type": "code", "source": split(f"%matplotlib inline\n{twin}")},
            {"cell_type": "code", "outputs": [{"source": 1.50}], "source": split(twin + last)},
            {"cell_type": "code", "source": split("print(1)\n")},
        ]
        return json.dumps({"cells": cells}, **layout).encode("utf-8-sig")

    assert edited(saved(""), clearing(7, 8), name="a.ipynb") == saved("\nopt.zero_grad()")


def test_a_file_that_is_not_the_users_own_gets_no_patch(tmp_path, monkeypatch):
    for name in "library", "project":
        (tmp_path / name).mkdir()
    monkeypatch.chdir("project")
    Path("linked").symlink_to(tmp_path / "library")
    assert offered("loss.backward()\nopt.step()\n", clearing(1, 2), name="own.py")
    assert not offered("loss.backward()\nopt.step()\n", clearing(1, 2), name="linked/agent.py")


def written(**versions):
    files = {Path(name): FileChange(*pair, name) for name, pair in versions.items()}
    return write_patch(Patch(files))


def folder():
    return {path.name: path.read_bytes() for path in Path().iterdir()}


def test_applying_keeps_every_original_the_mode_and_a_link():
    Path("real").write_bytes(b"1")
    Path("real").chmod(0o751)
    Path("a").symlink_to("real")
    backups = [*written(a=(b"1", b"2")), *written(a=(b"2", b"3"))]
    assert {str(path): path.read_bytes() for path in backups} == {"a.orig": b"1", "a.orig.1": b"2"}
    assert (Path("a").is_symlink(), Path("real").read_bytes()) == (True, b"3")
    assert (Path("real").stat().st_mode & 0o777, len(list(Path().iterdir()))) == (0o751, 4)


def test_applying_keeps_hard_links_and_gives_the_backup_the_owner_and_mode():
    Path("a").write_bytes(b"long")
    Path("a").chmod(0o666)
    Path("b").hardlink_to("a")
    if os.getuid() == 0:
        os.chown("a", 1234, 4321)
    before = Path("a").stat()
    written(a=(b"long", b"2"))
    assert folder() == {"a": b"2", "b": b"2", "a.orig": b"long"}
    for status in Path("a").stat(), Path("a.orig").stat():
        assert status.st_mode == before.st_mode
        assert (status.st_uid, status.st_gid) == (before.st_uid, before.st_gid)


def test_nothing_is_written_if_a_file_has_changed_or_is_read_only():
    for name in "ab":
        Path(name).write_bytes(b"1")
    with pytest.raises(upslope.Error, match="b has changed"):
        written(a=(b"1", b"2"), b=(b"0", b"2"))

    Path("b").chmod(0o444)
    with pytest.raises(upslope.Error, match="b is read-only"):
        written(b=(b"1", b"2"))
    assert folder() == {"a": b"1", "b": b"1"}


def fail_writes(monkeypatch, numbers, error):
    """Make the writes with these numbers fail. The backups are written first."""
    counter = itertools.count(1)

    def fsync(_):
        if next(counter) in numbers:
            raise error

    monkeypatch.setattr(os, "fsync", fsync)


@pytest.mark.parametrize("number", [1, 2, 3, 4])
@pytest.mark.parametrize(
    ("error", "raised"),
    [(OSError("No space"), upslope.Error), (KeyboardInterrupt(), KeyboardInterrupt)],
)
def test_a_write_that_fails_leaves_every_file_as_it_was(monkeypatch, number, error, raised):
    for name in "ab":
        Path(name).write_bytes(b"1")
    fail_writes(monkeypatch, [number], error)
    with pytest.raises(raised, match=str(error) or None):
        written(a=(b"1", b"22"), b=(b"1", b"22"))
    assert folder() == {"a": b"1", "b": b"1"}


def test_a_file_that_cannot_be_put_back_keeps_its_backup(monkeypatch):
    Path("a").write_bytes(b"1")
    fail_writes(monkeypatch, [2, 3], OSError("No device"))
    with pytest.raises(upslope.Error, match=r"a may be damaged, and its original is a\.orig"):
        written(a=(b"1", b"2"))
    assert folder()["a.orig"] == b"1"
