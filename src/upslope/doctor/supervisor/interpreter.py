"""Finds the Python that `--python` names, and checks that the recorder can run in it."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from upslope.doctor.recorder import OLDEST_PYTHON
from upslope.errors import InputError

_PROBE = "import sys; print('python %d.%d %s' % (sys.version_info[:2] + ('/probe' in sys.path,)))"
"""Prints the version, and whether PYTHONPATH was obeyed. It runs in Python 2 as well."""
_PROBE_ANSWER = re.compile(rb"python (?P<major>\d+)\.(?P<minor>\d+) (?P<obeys_path>\w+)")
_PROBE_SECONDS = 30


def find_python(name: str) -> str:
    """Return the full path of a Python. Raises `InputError` if the recorder cannot run in it."""
    program = shutil.which(os.path.expanduser(name))  # noqa: PTH111  A Path would drop the `./`.
    if program is None:
        raise InputError(f"--python {name} is not a program. Name one such as .venv/bin/python.")
    python = str(Path(program).absolute())
    if python == sys.executable:
        return python

    answer = _PROBE_ANSWER.search(_run_probe(python))
    oldest = f"{OLDEST_PYTHON[0]}.{OLDEST_PYTHON[1]}"
    if answer is None:
        raise InputError(
            f"--python {name} does not answer as Python does. Name a Python {oldest} or later, "
            "such as .venv/bin/python."
        )
    major = int(answer["major"])
    minor = int(answer["minor"])
    if (major, minor) < OLDEST_PYTHON:
        raise InputError(
            f"--python {name} is Python {major}.{minor}, which is too old to be "
            f"recorded. Install the script's packages in Python {oldest} or later, and name that."
        )
    if answer["obeys_path"] != b"True":
        raise InputError(
            f"--python {name} ignores PYTHONPATH, through which the doctor records a script. "
            "Name the Python itself, and not a wrapper around it."
        )
    return python


def _run_probe(python: str) -> bytes:
    """Return what a program prints when it is given the probe, or nothing if it fails or hangs."""
    try:
        finished = subprocess.run(
            [python, "-c", _PROBE],
            env=os.environ | {"PYTHONPATH": "/probe"},
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_PROBE_SECONDS,
            check=False,
        )
    except (OSError, subprocess.TimeoutExpired):
        return b""
    return finished.stdout
