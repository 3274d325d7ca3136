"""Records what a script computes, from inside the script's own processes.

The supervisor copies this package beside a `sitecustomize` that calls `install`. It therefore
imports nothing from Upslope, keeps to the syntax of Python 3.8, and needs only NumPy and torch,
neither of which it imports before the script does.
"""

from __future__ import annotations

import os
from typing import Any

OLDEST_PYTHON = 3, 8
OLDEST_TORCH = 2


def install() -> None:
    from ...portable.import_hooks import after_import
    from . import envs, episodes, headless, old_gym, recording, write_guard
    from .events import Asides

    def refuse_old_torch(torch: Any) -> None:
        if int(torch.__version__.partition(".")[0]) < OLDEST_TORCH:
            recording.current().add(Asides(old_torch=str(torch.__version__)))
            os._exit(1)

    def watch_torch(_: object) -> None:
        from . import distributions, parameters, tape

        tape.install()
        distributions.install()
        parameters.install()

    write_guard.install()
    recording.install()
    after_import("torch", refuse_old_torch)
    envs.install()
    headless.install()
    old_gym.install()
    after_import("torch", episodes.shift_seeds if episodes.IS_ON else watch_torch)
