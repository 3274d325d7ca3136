"""Let two `tune` commands share one study on a PostgreSQL server, and kill one of them.

It starts a server of its own on the loopback address, from Debian's `postgresql` package. It also
checks that the server's password appears in no output and no file.
"""

import json
import os
import re
import secrets
import shutil
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

import optuna
from optuna.trial import TrialState

TRIALS = 24
TUNE = ["tune", "ppo", "CartPole-v1", f"--trials={TRIALS}", "--steps=2e4", "--jobs=1", "--json"]
AWKWARD_CHARACTERS = "@/%{"  # The password ends with these, which a URL has to escape.


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


@contextmanager
def postgres_server(password):
    """Run a server in a temporary folder while the block runs, and yield its URL."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
    port = free_port()
    with TemporaryDirectory() as folder:
        Path(folder, "password").write_text(password)
        user = None
        if os.geteuid() == 0:  # It refuses to run as root.
            user = "postgres"
            shutil.chown(folder, user)
        run = partial(subprocess.run, check=True, user=user, cwd=folder, stdout=subprocess.DEVNULL)
        run([programs / "initdb", "data", "-U", "me", "-A", "scram-sha-256", "--pwfile=password"])
        options = f"-h 127.0.0.1 -p {port} -k {folder}"
        run([programs / "pg_ctl", "start", "-D", "data", "-l", "log", "-o", options])
        try:
            yield f"postgresql://me:{quote(password, safe='')}@127.0.0.1:{port}/postgres"
        finally:
            run([programs / "pg_ctl", "stop", "-D", "data", "-m", "immediate"])


def start_tuning(folder, out, url):
    command = [sys.executable, "-m", "upslope", *TUNE, f"--out={out}", f"--storage={url}"]
    return subprocess.Popen(
        command, cwd=folder, text=True, stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )


def ended_trials(log):
    """Return the numbers of the trials whose end a command has logged."""
    return [int(number) for number in re.findall(r"^Trial (\d+)", log, re.MULTILINE)]


def kill_during_a_trial(process, url):
    """Kill a command once it has logged a third of the trials, and return all that it logged."""
    log = ""
    while len(ended_trials(log)) < TRIALS // 3:
        line = process.stderr.readline()
        assert line, log
        log += line
    study = optuna.load_study(study_name=None, storage=url)
    while len(study.get_trials(states=[TrialState.RUNNING])) < 2:  # Until both are in a trial.
        time.sleep(0.05)
    process.kill()
    _, last_lines = process.communicate()
    return log + last_lines


def print_trial_counts(result, victim_log):
    """Print how many trials the kill lost, and how many were started again."""
    kept = [trial["number"] for trial in result["trials"]]
    ended_at_kill = set(ended_trials(victim_log))
    lost = ended_at_kill - set(kept)
    replaced = max(kept) + 1 - len(kept)
    print(f"Trials that had ended at the kill: {len(ended_at_kill)}. Lost: {len(lost)}.")
    print(f"In the end: {len(kept)} of {TRIALS}. Replaced: {replaced}.")


def main():
    secret = secrets.token_hex(8)
    with postgres_server(secret + AWKWARD_CHARACTERS) as url, TemporaryDirectory() as folder:
        victim = start_tuning(folder, "victim", url)
        survivor = start_tuning(folder, "survivor", url)
        victim_log = kill_during_a_trial(victim, url)
        survivor_output, survivor_log = survivor.communicate()
        assert survivor.returncode == 0, survivor_log
        rerun_output, rerun_log = start_tuning(folder, "victim", url).communicate()
        wrong_url = url.replace(secret, f"{secret}x")
        _, refusal = start_tuning(folder, "wrong", wrong_url).communicate()

        texts = [victim_log, survivor_output, survivor_log, rerun_output, rerun_log, refusal]
        for path in Path(folder).rglob("*"):
            if path.is_file():
                texts.append(path.read_text())

    result = json.loads(survivor_output)
    print_trial_counts(result, victim_log)
    rerun_result = json.loads(rerun_output)
    print("The killed command, run again, agrees:", rerun_result["best"] == result["best"])
    print("The password was printed or saved:", secret in "".join(texts))
    print("With a wrong password:", refusal.strip())


if __name__ == "__main__":
    main()
