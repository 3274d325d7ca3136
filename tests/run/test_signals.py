"""Real signals, sent to real processes. A shell sends Ctrl-C to the whole process group."""

import os
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest
import torch
from folders import checkpoints_in, outcome, rows_in, weights
from homemade import Walk
from processes import has_rows, launched, wait_for

import upslope
from upslope import signals
from upslope.cli.main import main
from upslope.errors import InputError

UPSLOPE = ["-m", "upslope"]
STATUSES = {signal.SIGINT: 130, signal.SIGTERM: 143, signal.SIGHUP: 129, signal.SIGKILL: -9}
SMALL = upslope.PPO(envs=2, horizon=4)


def saved_step():
    return int(checkpoints_in("run")[-1].stem[5:])


@pytest.mark.parametrize(
    ("env", "backend", "steps", "first"),
    [
        ("CartPole-v1", "fused", 150_000, signal.SIGKILL),
        ("Pendulum-v1", "autograd", 25_000, signal.SIGTERM),
        ("Acrobot-v1", "fused", 30_000, signal.SIGINT),
    ],
)
@pytest.mark.sampled
def test_a_run_that_is_signalled_ends_as_one_that_was_not(env, backend, steps, first):
    """benchmarks/kills.py tries every env and learner with every signal."""
    train = ["train", "ppo", env, f"--backend={backend}", f"--steps={steps}"]
    with launched(*UPSLOPE, *train, "--out=run") as process:
        wait_for(has_rows("run", 5), process)
        os.killpg(process.pid, first)
        err = process.communicate(timeout=30)[1]
    assert process.returncode == STATUSES[first]
    if first != signal.SIGKILL:
        assert saved_step() == rows_in("run")[-1]["step"] < steps
        assert f"saved at step {saved_step():,}. To go on: upslope resume run\n" in err
        assert "Traceback" not in err
    assert main([*train, "--out=whole"]) == main(["resume", "run"]) == 0
    assert outcome("run") == outcome("whole")


SLOW = """
import time, homemade

class Slow(homemade.Walk):
    def step(self, action):
        time.sleep(0.002)
        return super().step(action)
"""


def test_a_kill_loses_only_what_came_after_the_last_periodic_checkpoint():
    Path("slow.py").write_text(SLOW)
    train = ["train", "a2c", "slow.py:Slow", "--envs=2", "--steps=1e6", "--out=run"]
    with launched(*UPSLOPE, *train) as process:
        wait_for(lambda: checkpoints_in("run") and saved_step() > 100, process)
        before = Path("run/settings.toml").read_bytes()
        for words in ["resume", "run"], train:
            assert main(words) == 2
        with pytest.raises(InputError, match="run is in use by another process"):
            upslope.resume("run")
        assert process.poll() is None
        process.kill()
    assert Path("run/settings.toml").read_bytes() == before
    step, new = saved_step(), []
    upslope.resume("run", on_update=lambda row: new.append(row) or False)
    assert [row["step"] for row in new] == [step + 32]
    assert [row["step"] for row in rows_in("run")] == list(range(32, step + 64, 32))


def test_a_kill_while_the_command_is_still_loading_loses_nothing():
    upslope.train("CartPole-v1", upslope.PPO(hidden=(5,)), steps=1, out="init")
    train = ["train", "ppo", "CartPole-v1", "--steps=3000", "--init=init", "--seed=4"]
    with launched(*UPSLOPE, *train, "--out=run") as process:
        wait_for(Path("run/request.toml").exists, process)
        process.kill()
    assert not Path("run/settings.toml").exists()
    assert main([*train, "--out=whole"]) == main(["resume", "run"]) == 0
    assert outcome("run") == outcome("whole")
    assert not Path("run/request.toml").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a3c_is_saved_and_leaves_no_process(number):
    with launched(*UPSLOPE, "train", "a3c", "CartPole-v1", "--steps=1e9", "--out=run") as process:
        wait_for(has_rows("run", 20), process)
        children = psutil.Process(process.pid).children(recursive=True)
        os.killpg(process.pid, number)
        err = process.communicate(timeout=30)[1]  # It ends once no process holds the pipes.
    assert (process.returncode, len(children) >= 2) == (STATUSES[number], True)
    assert err.splitlines()[-2].endswith("To go on: upslope resume run")
    assert "Traceback" not in err
    assert saved_step() == rows_in("run")[-1]["step"]


@pytest.fixture
def default_handlers():
    """A test runner in the background may have been told to ignore these."""
    defaults = {signal.SIGINT: signal.default_int_handler}
    numbers = signal.SIGINT, signal.SIGTERM, signal.SIGHUP
    before = [signal.signal(number, defaults.get(number, signal.SIG_DFL)) for number in numbers]
    yield
    after = [signal.signal(number, old) for number, old in zip(numbers, before, strict=True)]
    assert after == [signal.default_int_handler, signal.SIG_DFL, signal.SIG_DFL]


def signalling(number, at, then):
    """An env of which one copy raises the signal in its `at`th step."""
    sent = []

    class Signalling(Walk):
        steps = 0

        def step(self, action):
            self.steps += 1
            if self.steps == at and not sent:
                sent.append(number)
                then(lambda: signal.pthread_kill(threading.main_thread().ident, number))
            return super().step(action)

    return Signalling


def hanging(send):
    threading.Timer(0.05, send).start()
    time.sleep(600)


def swallowing(send):
    try:
        send()
    except BaseException:
        return


def wrapping(send):
    try:
        send()
    except BaseException as error:
        raise RuntimeError("the simulator failed") from error


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
@pytest.mark.parametrize(("then", "step"), [(hanging, 16), (swallowing, 24), (wrapping, 16)])
def test_a_signal_stops_a_run_whatever_the_env_does_with_it(number, then, step, default_handlers):
    env = signalling(number, 10, then)
    with pytest.raises(KeyboardInterrupt if number == signal.SIGINT else SystemExit) as caught:
        upslope.train(env, SMALL, steps=80, out="run")
    assert getattr(caught.value, "code", 130) == STATUSES[number]
    assert saved_step() == rows_in("run")[-1]["step"] == step
    # The env noted its signal after the last saved update, and nothing else may differ.
    with pytest.warns(UserWarning, match=r"not exact: sent \([^)]*\) could not be restored[^;]*$"):
        upslope.resume("run", env=env)
    upslope.train(Walk, SMALL, steps=80, out="whole")
    assert outcome("run") == outcome("whole")


def test_a_swallowed_signal_also_stops_a_run_with_no_folder(default_handlers):
    rows, env = [], signalling(signal.SIGINT, 10, swallowing)
    with pytest.raises(KeyboardInterrupt):
        upslope.train(env, SMALL, steps=80, on_update=rows.append)
    assert rows[-1]["step"] == 24


def test_ctrl_c_in_the_middle_of_an_update_saves_the_one_before(default_handlers):
    passes = []

    class Interrupting(torch.nn.Linear):
        def forward(self, x):
            passes.extend([1] * torch.is_grad_enabled())
            if len(passes) == 30:  # An update makes 24.
                passes.append(1)
                signal.raise_signal(signal.SIGINT)
            return super().forward(x)

    algorithm, network = SMALL.replace(target_kl=1e9), lambda _: Interrupting(1, 4)
    with pytest.raises(KeyboardInterrupt):
        upslope.train(Walk, algorithm, steps=40, out="run", network=network)
    assert saved_step() == 8
    upslope.resume("run", env=Walk, network=network)
    upslope.train(Walk, algorithm, steps=40, out="whole", network=network)
    assert outcome("run") == outcome("whole")


def test_more_ctrl_c_does_not_cut_the_saving_short(default_handlers, monkeypatch):
    def impatient(row):
        monkeypatch.setattr(os, "fsync", lambda _: signal.raise_signal(signal.SIGINT))
        signal.raise_signal(signal.SIGINT)

    monkeypatch.setattr(signals, "_UNWINDING_SECONDS", 0)
    with pytest.raises(KeyboardInterrupt):
        upslope.train(Walk, SMALL, out="run", on_update=impatient)
    assert saved_step() == 8
    assert weights(upslope.load("run")) == weights(upslope.load(checkpoints_in("run")[-1]))


def test_a_programs_own_handler_is_left_alone_and_any_thread_can_train(default_handlers):
    heard, env = [], signalling(signal.SIGTERM, 2, lambda send: send())
    signal.signal(signal.SIGTERM, lambda *_: heard.append(1))
    assert len(upslope.train(env, SMALL, steps=16, out="run").metrics) == 2
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    assert heard == [1]
    with ThreadPoolExecutor() as pool:
        assert len(pool.submit(upslope.resume, "run", env=env, steps=24).result().metrics) == 3
