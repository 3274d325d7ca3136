"""`upslope doctor` as people run it: its output, its budget, and what it leaves behind."""

import json
import os
import signal
import subprocess
import sys
import sysconfig
import tempfile
import time
import venv
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from doctor_cases import FAULTY, HEALTHY, edited, examined, marked, script
from script_messages import Inbox

import upslope
from upslope.cli.main import main
from upslope.doctor.examination import examine
from upslope.doctor.pages import manual
from upslope.doctor.supervisor.budget import Budget
from upslope.doctor.supervisor.scratch import copy_folder
from upslope.errors import InputError

ROOT = Path(__file__).parents[2]
COMMAND = [sys.executable, "-m", "upslope", "doctor"]


@pytest.fixture
def folder(tmp_path, monkeypatch):
    path = tmp_path / "my project"
    path.mkdir()
    (path / "walk.py").write_text(script("walk"))
    monkeypatch.chdir(path)
    return path


def doctor(*arguments):
    done = subprocess.run([*COMMAND, *arguments], capture_output=True, text=True, check=False)
    return done.returncode, json.loads(done.stdout) if "--json" in arguments else done.stdout


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def running(word):
    processes = psutil.process_iter(["cmdline"])
    return [each for each in processes if word in " ".join(each.info["cmdline"] or ())]


@pytest.mark.long
def test_a_fault_in_a_module_is_shown_and_the_folder_is_untouched(folder, monkeypatch):
    monkeypatch.delenv("PYTHONPATH")  # Every process then starts just as a user's does.
    saves = "torch.save(actor.state_dict(), 'model.pt')\nopen('log.txt', 'w').write('new')\n"
    (folder / "agent.py").write_bytes(
        b"\xef\xbb\xbf" + (FAULTY + saves).replace("\n", "\r\n").encode()
    )
    (folder / "train.py").write_text(
        "import sys\nassert sys.argv[1:] == ['--lr', '1']\nimport agent"
    )
    (folder / "log.txt").write_text("old")
    before = contents(folder)
    status, text = doctor("train.py", "--seconds", "50", "--", "--lr", "1")
    assert status == 1
    assert text.startswith("Answer: ")
    assert "\nNext: Mend broadcast at agent.py:" in text
    assert "\nVerdict: faulty. 1 error." in text
    assert "\nerror[broadcast]: every step is paired with every other step\n" in text
    assert f"--> agent.py:{marked(FAULTY)}\n" in text
    assert "weights[:, None]).mean()" in text
    assert contents(folder) == before


def test_recording_leaves_the_weights_bit_identical(folder):
    with Inbox() as inbox:
        report = examined(script("clip/healthy") + inbox.sending("actor[0].weight.tolist()"))
        subprocess.run([sys.executable, "-B", "train.py"], check=True)
        recorded, plain = inbox.messages()
    assert report.verdict == "healthy"
    assert recorded == plain


def test_another_python_needs_no_upslope_and_old_gym_has_a_stand_in(folder, tmp_path):
    venv.create(tmp_path / "theirs", symlinks=True)
    packages = next((tmp_path / "theirs").glob("lib/*/site-packages"))
    (packages / "rest.pth").write_text(sysconfig.get_path("purelib"))
    start = "import importlib.util\nassert not importlib.util.find_spec('upslope')\n"
    (folder / "train.py").write_text(start + script("old_gym"))
    status, report = doctor("--json", "--python", str(tmp_path / "theirs/bin/python"), "train.py")
    assert (status, report["verdict"], report["recovered"]["gamma"]) == (0, "healthy", 0.9)
    assert "stood in for it, with 4 values" in report["notes"][0]


def test_the_stand_in_for_five_values_has_gyms_attributes_and_vector_envs(folder):
    report = examined(
        "import gym, gym.spaces.box\nfrom gym.wrappers.time_limit import TimeLimit\n"
        "env = TimeLimit(gym.make('CartPole-v1'), 1)\n"
        "assert env.reward_range[1] > 0 and env.x_threshold == 2.4\n"
        "envs = gym.vector.SyncVectorEnv([lambda: env])\nenvs.reset()\n"
        "state, reward, terminated, truncated, info = envs.step([0])\n"
        "assert truncated[0] and (info['final_observation'][0] != state[0]).all()"
    )
    assert report.crash is None


def test_four_values_in_code_that_never_runs_do_not_choose_the_old_interface(folder):
    report = examined(
        "import gym\nenv = gym.make('CartPole-v1')\nenv.reset()\n"
        "if False: a, b, c, d = env.step(0)\nif True: a, b, c, d, e = env.step(0)"
    )
    assert report.crash is None


def test_a_gap_in_the_stand_in_is_the_doctors_fault(folder):
    report = examined("import gym\ngym.make('CartPole-v1').monitor.start()")
    assert "the doctor's fault" in report.reason
    assert examined("import gym\n1 / 0").reason == "The script crashed."


@pytest.mark.parametrize(
    ("answer", "words"),
    [
        ("python 3.7 True", "is Python 3.7, which is too old"),
        ("python 3.12 False", "ignores PYTHONPATH"),
        ("hello", "does not answer as Python does"),
    ],
)
def test_a_python_that_cannot_be_recorded_is_refused(folder, answer, words):
    (folder / "python").write_text(f"#!/bin/sh\necho {answer}")
    (folder / "python").chmod(0o755)
    with pytest.raises(InputError, match=words):
        examined("", python="./python")


def test_an_old_torch_is_refused(folder):
    (folder / "torch.py").write_text("__version__ = '1.13.1+cpu'")
    with pytest.raises(InputError, match=r"has torch 1\.13\.1\+cpu, which is too old"):
        examined("import torch")


@pytest.mark.parametrize("start", [["-m", "agents.train", "--", "1"], ["agents/train.py", "1"]])
@pytest.mark.sampled
def test_a_module_of_a_package_runs(folder, command, start):
    (folder / "agents").mkdir()
    (folder / "agents/loop.py").write_text(FAULTY)
    (folder / "agents/train.py").write_text(
        "import sys\nassert sys.argv[1:] == ['1']\nfrom . import loop"
    )
    status, out, _ = command("doctor", "--json", *start)
    first = json.loads(out)["findings"][0]
    assert (status, first["file"], first["focus"]) == (1, "agents/loop.py", marked(FAULTY))


def test_a_script_may_import_from_the_folder_above(folder, monkeypatch):
    (folder / "chapter").mkdir()
    monkeypatch.chdir(folder / "chapter")
    (folder / "agent.py").write_text(FAULTY)
    report = examined("import os, sys\nsys.path.append(os.path.abspath('..'))\nimport agent")
    assert (report.crash, report.findings[0].file) == (None, "../agent.py")


@pytest.mark.parametrize(("name", "repair"), [("big.bin", "--copy-mb"), (".data/x", "hidden")])
def test_a_file_that_the_copy_lacks_is_read_or_explained(folder, name, repair):
    (folder / name).parent.mkdir(exist_ok=True)
    (folder / name).write_bytes(bytes(2**21))
    assert examined(f"print(len(open({name!r}).read()))", megabytes=1).output == str(2**21)
    reads = f"import subprocess\nsubprocess.run(['test', '-f', {name!r}], check=True)"
    reason = examined(reads, megabytes=1).reason
    assert f"did not copy {folder / name}" in reason
    assert repair in reason
    assert examined("open('nowhere.bin')").reason == "The script crashed."


@pytest.mark.parametrize(
    ("ending", "words"),
    [
        ("input('Press Enter')", "waits for input"),
        ("torch.jit.script(actor).save('actor.pt')", "TorchScript"),
        ("torch.jit.save(torch.jit.trace(actor, torch.ones(2)), 'actor.pt')", "TorchScript"),
    ],
)
@pytest.mark.sampled
def test_what_the_doctor_breaks_after_training_does_not_void_it(folder, ending, words):
    report = examined(HEALTHY + ending)
    assert report.verdict == "healthy"
    assert words in report.notes[0]


@pytest.mark.parametrize("status", [0, 1])
def test_a_scripts_usage_is_shown(folder, status):
    report = examined(f"print('usage: train.py ENV')\nraise SystemExit({status})")
    assert (report.verdict, report.output) == ("inconclusive", "usage: train.py ENV")
    assert "usage: train.py ENV" in str(report)


def test_sockets_fit_in_the_scripts_temporary_folder(folder, tmp_path, monkeypatch):
    (long := tmp_path / ("x" * 80)).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(long))
    assert examined("import multiprocessing\nmultiprocessing.Manager().shutdown()").crash is None


@pytest.mark.long
def test_a_script_that_never_learns_is_not_given_the_whole_limit(folder):
    report = examined(
        edited(
            HEALTHY, "range(7)", "range(10**9)", "optimizer", "# optimizer", "loss.backward()", ""
        )
    )
    assert report.reason == "No backward pass was seen."
    assert "with no backward pass" in report.notes[0]


@pytest.mark.parametrize(
    ("name", "flags", "status", "verdict"),
    [
        ("truncation/faulty", [], 1, "faulty"),
        ("truncation/faulty", ["--fail-on", "error"], 0, "faulty"),
        ("stale_gradients/faulty", ["--fail-on", "error"], 1, "faulty"),
        ("truncation/faulty", ["--ignore", "clip,Truncation", "ratio"], 0, "healthy"),
    ],
)
@pytest.mark.sampled
def test_flags_choose_what_fails(folder, command, name, flags, status, verdict):
    (folder / "train.py").write_text(script(name))
    returned, out, _ = command("doctor", "--json", *flags, "train.py")
    report = json.loads(out)
    assert (returned, report["verdict"]) == (status, verdict)
    assert ("A finding of truncation was ignored." in report["notes"]) == ("--ignore" in flags)


def test_python_gets_the_json_as_attributes_and_a_notebook_gets_html(folder):
    (folder / "<b>.py").write_text(FAULTY)
    report = upslope.diagnose("<b>.py", args=[1], updates=3)
    as_json = json.loads(json.dumps(report.as_json()))
    assert as_json["verdict"] == report.verdict == "faulty"
    assert all(hasattr(report, key) for key in as_json)
    first = as_json["findings"][0]
    assert first == {key: getattr(report.findings[0], key) for key in first}
    assert "--> <b>.py:" in str(report)
    assert "--&gt; &lt;b&gt;.py:" in report._repr_html_()


@pytest.mark.parametrize(
    "options", [{"args": "--lr 1"}, {"seconds": 0}, {"seconds": "9"}, {"updates": 1.5}]
)
def test_a_wrong_argument_of_diagnose_is_named(options):
    with pytest.raises(InputError, match=f"{next(iter(options))} should be"):
        upslope.diagnose("train.py", **options)


def test_a_healthy_report_is_a_few_lines_with_the_answer_first(folder):
    lines = str(replace(examined(HEALTHY), unprotected=None)).splitlines()  # On any system.
    assert lines[0] == "Answer: Whether the script learns was not measured."
    labels = [line.partition(":")[0] for line in lines if line and not line.startswith(" ")]
    assert labels == ["Answer", "Next", "Verdict", "Observed", "Recovered", "Returns", "Ruled out"]
    assert len(lines) <= 13


def test_a_crash_keeps_the_findings_so_far(folder):
    report = examined(f"{FAULTY}\nraise ValueError('my \\x1b[2J error')")
    assert (report.verdict, report.findings[0].rule) == ("faulty", "broadcast")
    assert f'File "train.py", line {FAULTY.count(chr(10)) + 2}' in report.crash
    assert "ValueError: my \x1b" in report.crash
    assert "\x1b" not in str(report)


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


def test_the_update_budget_stops_a_script_without_running_its_finally(folder):
    endless = edited(HEALTHY, "range(7)", "range(10**9)")
    with Inbox() as inbox:
        report = examined(
            f"try:\n    exec(compile({endless!r}, __file__, 'exec'))\n"
            f"finally:\n    {inbox.sending('0')}",
            budget=Budget(updates=3),
        )
        assert inbox.messages() == []
    assert report.observed["updates"] == 3


@pytest.mark.parametrize("algorithm", ["REINFORCE", "A2C", "A3C", "PPO"])
@pytest.mark.sampled
def test_our_own_learner_is_healthy(folder, algorithm):
    report = examined(
        "import upslope\nif __name__ == '__main__':\n"
        f"    upslope.train('CartPole-v1', upslope.{algorithm}(gamma=0.97), backend='autograd')",
        budget=Budget(updates=3),
    )
    assert (report.verdict, report.findings, report.recovered["gamma"]) == ("healthy", [], 0.97)


@pytest.mark.long
def test_our_own_recurrent_ppo_is_healthy_and_its_memory_is_verified(folder):
    report = examined(
        "import upslope\nupslope.train('CartPole-v1', upslope.PPO(recurrent=True))",
        budget=Budget(updates=3),
    )
    assert (report.verdict, report.findings) == ("healthy", [])
    assert {"recurrent-state", "ratio"} <= {each.rule for each in report.verified}


@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("while True: print('x' * 999)", "stopped the script after 1 second."),
        (
            "import sys\nwhile True: sys.stderr.write('x' * 999)",
            "stopped the script after 1 second.",
        ),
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


def test_the_shells_working_directory_is_the_copy(folder, monkeypatch, tmp_path):
    monkeypatch.setenv("PWD", str(folder))
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    (folder / "best.txt").write_text("kept")
    report = examined("import os\nopen(os.environ['PWD'] + '/best.txt', 'w')")
    assert (report.crash, report.changed_files) == (None, [])
    assert (folder / "best.txt").read_text() == "kept"
    assert not list(tmp_path.glob("upslope-*"))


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
    word = f"orphan-{os.getpid()}"
    (folder / "train.py").write_text("open('started', 'w')\nwhile True: pass")
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    with subprocess.Popen([*COMMAND, "train.py", "--", word], env=environment) as process:
        while not any(tmp_path.glob("upslope-*/copy/started")) and process.poll() is None:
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
    assert (copy / "code/data/x.csv").samefile(copy / "data/x.csv")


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
        "walk.py",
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
        (["doctor", "bad.ipynb", "-x"], "after `--`"),
        (["doctor"], "Name a script"),
        (["doctor", "-m", "train.py"], "takes a module's name"),
        (["doctor", "--ignore", "clips", "bad.ipynb"], "Did you mean 'clip'?"),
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
