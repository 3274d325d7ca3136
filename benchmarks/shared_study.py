"""Two `tune` commands share one study on a PostgreSQL server, and one of them is killed.

It starts a server of its own on the loopback address, from Debian's `postgresql` package.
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
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory
from urllib.parse import quote

import optuna
from optuna.trial import TrialState

TRIALS = 24
TUNE = ["tune", "ppo", "CartPole-v1", f"--trials={TRIALS}", "--steps=2e4", "--jobs=1", "--json"]


@contextmanager
def server(password: str) -> Iterator[str]:
    """Yields its URL."""
    programs = max(Path("/usr/lib/postgresql").glob("*/bin"))
    user = "postgres" if os.geteuid() == 0 else None  # It refuses to run as root.
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    with TemporaryDirectory() as folder:
        Path(folder, "password").write_text(password)
        if user:
            shutil.chown(folder, user)
        run = partial(subprocess.run, check=True, user=user, cwd=folder, stdout=subprocess.DEVNULL)
        run([programs / "initdb", "data", "-U", "me", "-A", "scram-sha-256", "--pwfile=password"])
        options = f"-h 127.0.0.1 -p {port} -k {folder}"
        run([programs / "pg_ctl", "start", "-D", "data", "-l", "log", "-o", options])
        try:
            yield f"postgresql://me:{quote(password, safe='')}@127.0.0.1:{port}/postgres"
        finally:
            run([programs / "pg_ctl", "stop", "-D", "data", "-m", "immediate"])


def main() -> None:
    secret = secrets.token_hex(8)
    with server(f"{secret}@/%{{") as url, TemporaryDirectory() as folder:

        def start(name: str, url: str = url) -> subprocess.Popen[str]:
            words = [sys.executable, "-m", "upslope", *TUNE, f"--out={name}", f"--storage={url}"]
            pipes = dict.fromkeys(["stdout", "stderr"], subprocess.PIPE)
            return subprocess.Popen(words, cwd=folder, text=True, **pipes)

        victim, survivor, before = start("victim"), start("survivor"), ""
        while len(re.findall("(?m)^Trial ", before)) < TRIALS // 3:
            before += (line := victim.stderr.readline())
            assert line, before
        study = optuna.load_study(study_name=None, storage=url)
        while len(study.get_trials(states=[TrialState.RUNNING])) < 2:  # Until each is in a trial.
            time.sleep(0.05)
        victim.kill()
        before += victim.communicate()[1]
        out, err = survivor.communicate()
        assert survivor.returncode == 0, err
        result, (again, again_err) = json.loads(out), start("victim").communicate()
        refusal = start("wrong", url.replace(secret, f"{secret}x")).communicate()[1]

        numbers = [trial["number"] for trial in result["trials"]]
        ended = {int(number) for number in re.findall(r"(?m)^Trial (\d+)", before)}
        files = [path.read_text() for path in Path(folder).rglob("*") if path.is_file()]
        everything = "".join([before, out, err, again, again_err, refusal, *files])
        print(f"Trials that had ended at the kill: {len(ended)}. Lost: {len(ended - {*numbers})}.")
        print(
            f"In the end: {len(numbers)} of {TRIALS}. Replaced: {max(numbers) + 1 - len(numbers)}."
        )
        print("The killed command, run again, agrees:", json.loads(again)["best"] == result["best"])
        print("The password was printed or saved:", secret in everything)
        print("With a wrong password:", refusal.strip())


if __name__ == "__main__":
    main()
