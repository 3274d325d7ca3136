"""Stop runs with real signals, resume them, and compare each with a run that was never stopped.

First each env and learner gets each signal once. Then one kind of run is killed again and again: as
it starts, as it trains, and as it writes a file. A run is exact if it ends with the same policies
and the same metrics as the one that was never stopped.
"""

import argparse
import random
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from metrics import read_metrics
from tables import print_row

import upslope

STEPS = {
    ("CartPole-v1", "fused"): 400_000,
    ("CartPole-v1", "autograd"): 120_000,
    ("Pendulum-v1", "fused"): 200_000,
    ("Pendulum-v1", "autograd"): 90_000,
    ("Acrobot-v1", "fused"): 90_000,
    ("Acrobot-v1", "autograd"): 60_000,
}
SIGNALS = {"Ctrl-C": signal.SIGINT, "SIGTERM": signal.SIGTERM, "kill -9": signal.SIGKILL}

KILLED_COMMAND = ["train", "ppo", "CartPole-v1", "--steps=1e6"]
AIMED_SHARE = 0.6  # This share of the kills waits until a file is being written.
# An aimed kill draws one of these patterns, so checkpoints are drawn twice as often as the others.
AIMED_FILES = ["checkpoints/*", "checkpoints/*", "policy*", "best*", "settings*", "metrics*"]
AIMING_SECONDS = 8  # It waits no longer than this for such a file.


class Interruption(NamedTuple):
    """What came of stopping a run with one signal, and resuming it."""

    seconds_to_stop: float
    saved_step: int
    is_exact: bool


def launch(*arguments):
    """Start an `upslope` command, which heeds Ctrl-C even if this process ignores it."""
    return subprocess.Popen(
        [sys.executable, "-m", "upslope", *arguments],
        stdout=subprocess.DEVNULL,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )


def finish(process, allowed_statuses=(0,)):
    """Wait for a command to end. Give up the benchmark if it failed, or if it printed a warning."""
    _, messages = process.communicate()
    has_complained = "warning" in messages or "Traceback" in messages
    if process.returncode not in allowed_statuses or has_complained:
        sys.exit(f"{process.args} ended with status {process.returncode}:\n{messages}")


def wait_for(condition, process):
    """Wait until the condition holds, or the process has ended."""
    while process.poll() is None and not condition():
        time.sleep(0.0002)


def outcome(run):
    """Return what two equal runs share: their policies' bytes, and their metrics without times."""
    last_policy = (run / "policy.safetensors").read_bytes()
    best_policy = (run / "best.safetensors").read_bytes()
    rows = read_metrics(run)
    for row in rows:
        row["seconds"] = 0
    return last_policy, best_policy, rows


def saved_step(run):
    """Return the step of the latest checkpoint in a run's folder, or 0 if there is none."""
    latest = 0
    for checkpoint in run.glob("checkpoints/*.safetensors"):
        latest = max(latest, int(checkpoint.stem.removeprefix("step-")))
    return latest


def interrupt_and_resume(command, steps, signal_number, unbroken_run, rng):
    """Send a new run one signal, soon after its first checkpoint, and resume it to the end."""
    run = Path(f"{unbroken_run}-{signal_number}")
    process = launch(*command, "--out", run)
    wait_for(lambda: saved_step(run) > 0, process)
    time.sleep(rng.uniform(0, 1))
    process.send_signal(signal_number)
    sent = time.monotonic()
    finish(process, allowed_statuses=(128 + signal_number, -signal.SIGKILL))
    seconds_to_stop = time.monotonic() - sent

    step = saved_step(run)
    # After any signal that it can catch, a run must save its very last update.
    saved_enough = signal_number == signal.SIGKILL or step == read_metrics(run)[-1]["step"]
    finish(launch("resume", run))
    is_exact = saved_enough and step < steps and outcome(run) == outcome(unbroken_run)
    return Interruption(seconds_to_stop, step, is_exact)


def try_each_signal(scratch, rng):
    """Print the table of envs, learners and signals. Return whether every run was exact."""
    print_row("Env", "Learner", *SIGNALS)
    print("|---|---|---|---|---|")
    slowest_stop = 0.0
    all_exact = True
    for (env, backend), steps in STEPS.items():
        command = ["train", "ppo", env, f"--backend={backend}", f"--steps={steps}"]
        unbroken_run = scratch / f"{env}-{backend}"
        finish(launch(*command, "--out", unbroken_run))
        cells = []
        for signal_number in SIGNALS.values():
            result = interrupt_and_resume(command, steps, signal_number, unbroken_run, rng)
            slowest_stop = max(slowest_stop, result.seconds_to_stop)
            if result.is_exact:
                cells.append(f"exact from {result.saved_step:,}")
            else:
                cells.append(f"NOT EXACT from {result.saved_step:,}")
                all_exact = False
        print_row(env, backend, *cells)
    print(f"\nFrom a signal to the process's end took at most {slowest_stop:.1f} s.\n")
    return all_exact


def is_being_written(run, pattern, since):
    """Say whether a file that matches the pattern has been left half written after a time."""
    with suppress(FileNotFoundError):  # It may get its final name at any moment.
        for path in run.glob(f"{pattern}.partial"):
            if path.stat().st_mtime > since:
                return True
    return False


def kill_once(run, rng):
    """Start or resume a run, and kill it. Return what it was doing, or None if it had finished."""
    started = time.time()
    is_aimed = rng.random() < AIMED_SHARE
    process = launch("resume", run) if run.exists() else launch(*KILLED_COMMAND, "--out", run)
    wait_for(lambda: any(run.glob("*.toml")), process)  # Without its settings, it cannot resume.
    if is_aimed:
        pattern = rng.choice(AIMED_FILES)
        deadline = started + AIMING_SECONDS
        wait_for(lambda: is_being_written(run, pattern, started) or time.time() > deadline, process)
        time.sleep(rng.uniform(0, 0.0005))
    else:
        time.sleep(rng.uniform(0, 7))
    process.kill()
    finish(process, allowed_statuses=(0, -signal.SIGKILL))

    if process.returncode == 0:
        return None
    if is_being_written(run, "**/*", started):
        return "with a file half written"
    metrics_file = run / "metrics.jsonl"
    if metrics_file.exists() and metrics_file.stat().st_mtime > started:
        return "in training"
    return "in start-up"


def check_files(run, earlier_step):
    """Fail unless all of a killed run's policies and checkpoints load, and none has been lost."""
    for path in run.glob("**/*.safetensors"):
        upslope.load(path)
    if saved_step(run) < earlier_step:
        sys.exit(f"{run} has lost the checkpoint of step {earlier_step}.")


def unsaved_seconds(run):
    """Return how long a killed run had trained after its latest checkpoint."""
    seconds_at_step = {0: 0.0}
    for row in read_metrics(run):
        seconds_at_step[row["step"]] = row["seconds"]
    return max(seconds_at_step.values()) - seconds_at_step[saved_step(run)]


def try_many_kills(scratch, rng, kills):
    """Kill and resume one run after another, `kills` times in all. Return whether all are exact."""
    unbroken_run = scratch / "whole"
    finish(launch(*KILLED_COMMAND, "--out", unbroken_run))
    moments = Counter()
    most_lost = 0.0
    is_exact = []
    while moments.total() < kills:
        run = scratch / f"killed-{len(is_exact)}"
        while moments.total() < kills:
            earlier_step = saved_step(run)
            moment = kill_once(run, rng)
            if moment is None:
                break
            moments[moment] += 1
            check_files(run, earlier_step)
            most_lost = max(most_lost, unsaved_seconds(run))
        finish(launch("resume", run))
        is_exact.append(outcome(run) == outcome(unbroken_run))

    counts = ", ".join(f"{count} {moment}" for moment, count in moments.most_common())
    print(f"{kills} kills: {counts}.")
    print(
        f"{sum(is_exact)} of {len(is_exact)} runs were exact. "
        f"A kill lost at most {most_lost:.1f} s."
    )
    return all(is_exact)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--kills", type=int, default=100)
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    with tempfile.TemporaryDirectory() as scratch:
        exact_after_signals = try_each_signal(Path(scratch), rng)
        exact_after_kills = try_many_kills(Path(scratch), rng, arguments.kills)
    if not (exact_after_signals and exact_after_kills):
        sys.exit("A resumed run differs from the one that was never stopped.")


if __name__ == "__main__":
    main()
