"""`upslope doctor` as people run it: its output, its budget, and what it leaves behind."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import time
import venv
from pathlib import Path

import psutil
import pytest
from patients import CASES, ppo, reinforce

from upslope.cli.diagnostics import render
from upslope.cli.main import main
from upslope.cli.terminal import printable
from upslope.doctor.examination import examine
from upslope.doctor.pages import manual
from upslope.doctor.supervisor.notebook import read_notebook
from upslope.doctor.supervisor.process import Budget
from upslope.doctor.supervisor.scratch import copy_folder

ROOT = Path(__file__).parent.parent
COMMAND = [sys.executable, "-m", "upslope", "doctor"]
FAULTY = CASES["broadcast"][0]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / "my project"
    path.mkdir()
    monkeypatch.chdir(path)
    return path


def doctor(*arguments):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=False)
    return done.returncode, json.loads(done.stdout) if "--json" in arguments else done.stdout


def examined(script, **options):
    Path("train.py").write_text(script)
    return examine(Path("train.py"), **options)


def marked(script):
    return next(n for n, line in enumerate(script.splitlines(), 1) if "# here" in line)


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def running(word):
    processes = psutil.process_iter(["cmdline"])
    return [each for each in processes if word in " ".join(each.info["cmdline"] or ())]


def test_a_fault_in_a_module_is_shown_and_the_folder_is_untouched(folder):
    saves = "torch.save(actor.state_dict(), 'model.pt')\nopen('log.txt', 'w').write('new')\n"
    (folder / "agent.py").write_bytes(
        b"\xef\xbb\xbf" + (FAULTY + saves).replace("\n", "\r\n").encode()
    )
    (folder / "train.py").write_text(
        "import sys\nassert sys.argv[1:] == ['--lr', '1']\nimport agent"
    )
    (folder / "log.txt").write_text("old")
    before = contents(folder)
    status, text = doctor("--seconds", "50", "train.py", "--", "--lr", "1")
    assert status == 1
    assert text.startswith("error[broadcast]: every step is paired with every other step")
    assert f"--> agent.py:{marked(FAULTY)}\n" in text
    assert "weights[:, None]).mean()" in text
    assert contents(folder) == before


def test_a_notebook_is_placed_by_cell_and_line(folder):
    head, tail = FAULTY.split("for update", 1)
    sources = ["# Notes", f"%matplotlib inline\n{head}", "%%bash\nexit 1", f"!ls\nfor update{tail}"]
    kinds = ["markdown", "code", "code", "code"]
    cells = [
        {"cell_type": k, "source": s.splitlines(True)} for k, s in zip(kinds, sources, strict=True)
    ]
    (folder / "Train.IPYNB").write_text(json.dumps({"cells": cells}), encoding="utf-8-sig")
    status, report = doctor("--json", "Train.IPYNB")
    first = report["findings"][0]
    assert (status, first["rule"], first["file"]) == (1, "broadcast", "Train.IPYNB")
    assert (first["cell"], first["line"]) == (4, marked(sources[3]))
    assert "cell 2 line 1, cell 3 line 1, cell 4 line 1" in report["notes"][0]


def test_a_percent_sign_inside_a_statement_is_no_magic(folder):
    source = "x = (7\n     % 4)\nif x:\n    !echo\n"
    (folder / "a.ipynb").write_text(
        json.dumps({"cells": [{"cell_type": "code", "source": source}]})
    )
    notebook, names = read_notebook(folder / "a.ipynb"), {}
    exec(notebook.code, names)
    assert (names["x"], notebook.skipped) == (3, [(1, 4)])


def test_recording_leaves_the_weights_bit_identical(folder, tmp_path):
    script = (
        ppo()
        + "import sys\nopen(sys.argv[1], 'wb').write(actor[0].weight.detach().numpy().tobytes())"
    )
    report = examined(script, arguments=[str(tmp_path / "recorded")])
    subprocess.run([sys.executable, "train.py", tmp_path / "plain"], check=True)
    assert report.verdict == "healthy"
    assert (tmp_path / "recorded").read_bytes() == (tmp_path / "plain").read_bytes()


def test_another_python_needs_no_upslope_and_old_gym_has_a_stand_in(folder, tmp_path):
    venv.create(tmp_path / "theirs", symlinks=True)
    packages = next((tmp_path / "theirs").glob("lib/*/site-packages"))
    (packages / "rest.pth").write_text(sysconfig.get_path("purelib"))
    script = reinforce(
        *(
            "import gymnasium as gym",
            "import gym, importlib.util\nassert not importlib.util.find_spec('upslope')",
        ),
        *("env = Walk()", "env = gym.make('CartPole-v0')\nenv.seed(0)", "state, _ =", "state ="),
        *(
            "terminated, truncated, _ =",
            "done, _ =",
            "done = terminated or truncated",
            "env.render()",
        ),
        *("Linear(2, 16)", "Linear(4, 16)", "Linear(16, 3)", "Linear(16, 2)"),
    )
    (folder / "train.py").write_text(script)
    status, report = doctor("--json", "--python", str(tmp_path / "theirs/bin/python"), "train.py")
    assert (status, report["verdict"], report["recovered"]["gamma"]) == (0, "healthy", 0.9)
    assert "stood in for it, with 4 values" in report["notes"][0]


def test_a_crash_keeps_the_findings_so_far(folder):
    report = examined(f"{FAULTY}\nraise ValueError('my \\x1b[2J error')")
    assert (report.verdict, report.findings[0].rule) == ("faulty", "broadcast")
    assert f'File "train.py", line {FAULTY.count(chr(10)) + 2}' in report.crash
    assert "ValueError: my \x1b" in report.crash
    assert "\x1b" not in printable(render(report))


def test_a_traceback_that_the_script_outlives_is_no_crash(folder):
    handled = "import traceback\ntry: 1 / 0\nexcept ZeroDivisionError: traceback.print_exc()\n"
    ignored = "class Late:\n    def __del__(self): 1 / 0\nLate()\n"
    assert examined(handled + ignored).crash is None
    in_a_thread = "import threading\nthreading.Thread(target=lambda: 1 / 0).start()"
    assert "ZeroDivisionError" in examined(in_a_thread).crash


def test_only_the_folders_own_path_is_changed_in_an_argument(folder):
    (folder / "train.py").write_text("import sys\nsys.exit(' '.join(sys.argv[1:]))")
    crash = examine(Path("train.py"), [f"/data{folder}/a", f"--in={folder}/b"]).crash
    assert crash == f"/data{folder}/a --in=b"


def test_the_update_budget_stops_a_script_without_running_its_finally(folder, tmp_path):
    endless = reinforce("range(7)", "range(10**9)")
    report = examined(
        f"try:\n    exec(compile({endless!r}, __file__, 'exec'))\n"
        f"finally:\n    open({str(tmp_path / 'saved')!r}, 'w')",
        budget=Budget(updates=3),
    )
    assert report.observed["updates"] == 3
    assert not (tmp_path / "saved").exists()


@pytest.mark.parametrize("algorithm", ["REINFORCE", "A2C", "A3C", "PPO"])
def test_our_own_learner_is_healthy(folder, algorithm):
    report = examined(
        "import upslope\nif __name__ == '__main__':\n"
        f"    upslope.train('CartPole-v1', upslope.{algorithm}(gamma=0.97), backend='autograd')",
        budget=Budget(updates=3),
    )
    assert (report.verdict, report.findings, report.recovered["gamma"]) == ("healthy", [], 0.97)


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("while True: print('x' * 999)", "stopped after 1 second."),
        ("import sys\nwhile True: sys.stderr.write('x' * 999)", "stopped after 1 second."),
        ("input('Ready?')", "waits for input"),
        ("def broken(:", "SyntaxError"),
        ("import no_such_package", "--python"),
        ("import os\nos._exit(7)", "status 7"),
    ],
)
def test_a_script_that_shows_nothing_is_inconclusive(folder, script, words):
    report = examined(script, budget=Budget(seconds=1 if "while" in script else 60))
    assert report.verdict == "inconclusive"
    assert words in f"{report.reason} {report.notes} {report.crash}"


@pytest.mark.parametrize(
    "change",
    [
        "open(folder + '/best.txt', 'w')",
        "open(folder + '/.hidden/best.txt', 'w')",
        "import shutil; shutil.rmtree(folder)",
        "import os; os.rename(folder, folder + '-old')",
        "import torch; torch.save(1, folder + '/best.txt')",
    ],
)
def test_a_full_path_into_the_folder_is_refused(folder, change):
    (folder / ".hidden").mkdir()
    files = [folder / "best.txt", folder / ".hidden/best.txt"]
    for file in files:
        file.write_text("kept")
    assert "Use a relative path" in examined(f"folder = {str(folder)!r}\n{change}").crash
    assert [file.read_text() for file in files] == ["kept", "kept"]


def test_a_script_in_the_home_folder_may_still_write_caches(folder, monkeypatch):
    monkeypatch.setenv("HOME", str(folder))
    (folder / ".cache").mkdir()
    assert examined(f"open({str(folder / '.cache/fonts')!r}, 'w')").crash is None


def test_no_process_is_left_even_in_another_session(folder):
    word = f"stray-{os.getpid()}"
    child = [sys.executable, "-c", "import time; time.sleep(99)", word]
    script = f"import subprocess\nsubprocess.Popen({child}, start_new_session=True)"
    assert examined(script).crash is None
    assert psutil.wait_procs(running(word), timeout=5)[1] == []


@pytest.mark.parametrize("how", [signal.SIGTERM, signal.SIGKILL])
def test_the_script_ends_with_the_doctor(folder, tmp_path, how):
    word, started = f"orphan-{os.getpid()}", tmp_path / "started"
    (folder / "train.py").write_text(f"open({str(started)!r}, 'w')\nwhile True: pass")
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([*COMMAND, "train.py", "--", word], env=environment) as process:
        while not started.exists() and process.poll() is None:
            time.sleep(0.05)
        scripts = [each for each in running(word) if each.pid != process.pid]
        process.send_signal(how)
    assert len(scripts) == 1
    _, left = psutil.wait_procs(scripts, timeout=3)
    assert all(each.status() == psutil.STATUS_ZOMBIE for each in left)


def test_a_linked_folder_is_in_the_copy_under_both_names(folder, tmp_path):
    for name in "code/train.py", "data/x.csv":
        (folder / name).parent.mkdir()
        (folder / name).touch()
    (folder / "code/data").symlink_to("../data")
    copy = tmp_path / "scratch" / "copy"
    copy_folder(folder, folder / "code/train.py", copy, megabytes=1)
    assert sorted(copy.rglob("*.csv")) == [copy / "code/data/x.csv", copy / "data/x.csv"]


def test_a_timed_line_runs_and_a_long_shell_command_is_skipped_whole(folder):
    source = ["!pip install one \\\n", "    two\n", "%time answer = 42"]
    Path("n.ipynb").write_text(json.dumps({"cells": [{"cell_type": "code", "source": source}]}))
    notebook = read_notebook(Path("n.ipynb"))
    exec(notebook.code, names := {})
    assert (names["answer"], notebook.skipped) == (42, [(1, 1)])


def test_a_large_folder_is_copied_only_in_part(folder, tmp_path):
    for name, size in {
        "train.py": 9,
        "a/b.py": 9,
        "c.yaml": 9,
        "data.bin": 2**21,
        ".git/x": 9,
    }.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_bytes(b"#" * size)
    (folder / "loop").symlink_to(folder)
    copy = tmp_path / "scratch" / "copy"
    assert copy_folder(folder, folder / "train.py", copy, megabytes=1) == [Path("data.bin")]
    assert {path.name for path in copy.rglob("*") if path.is_file()} == {
        "train.py",
        "b.py",
        "c.yaml",
    }


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["doctor", "missing.py"], "missing.py does not exist"),
        (["doctor", "."], "is a folder"),
        (["doctor", "bad.ipynb"], "is not a notebook"),
        (["doctor", "bad.ipynb", "--python", "nowhere"], "is not a program"),
        (["doctor", "bad.ipynb", "--seconds", "nan"], "above 0"),
        (["doctor", "bad.ipynb", "--updates", "1.5"], "whole number"),
        (["doctor", "bad.ipynb", "--episodes", "3"], "after `--`"),
        (["explain", "softmax-axes"], "Did you mean 'softmax-axis'?"),
    ],
)
def test_wrong_usage_names_its_repair(folder, capsys, arguments, words):
    (folder / "bad.ipynb").write_text("{}")
    assert main(arguments) == 2
    assert words in capsys.readouterr().err


def test_explain_prints_the_rules_own_page(capsys):
    assert main(["explain", "Softmax_Axis"]) == 0
    assert capsys.readouterr().out in manual() + "\n"


def test_the_rules_page_is_current():
    assert (ROOT / "docs/rules.md").read_text() == manual() + "\n", "Run `make rules`."
