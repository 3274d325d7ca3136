"""Records what a script computes, from inside the script's own processes.

The supervisor copies this package beside a `sitecustomize` that calls `install`. It therefore
imports nothing from Upslope but what is copied with it, keeps to Python 3.8, and needs only NumPy
and torch, neither of which it imports before the script does.

Each thread of the script gets a `Recording` (`recording.py`), which holds its counts and writes its
*trace*: a file (`trace_file.py`) of the events that `events.py` defines. `settings.py` holds what
the supervisor asks for, and `frames.py` finds the user's line behind an event.

Three sources add events.

- The *tape* follows torch. `tape.py` and `distributions.py` intercept the calls, and `tensors.py`
  makes a graph of them, with the help of `calls.py`, `layers.py` and `rearranging.py`.
  `learning.py` records backward passes and optimizer steps, `parameters.py` notices when the
  weights move, and `births.py` remembers which line built each module.
- `env_classes.py` wraps `step` and `reset` on every class that has them. `envs.py` records those
  calls, as `env_steps.py` and `transitions.py` read them. `bounds.py` tests actions that leave the
  env's space. `env_copy.py` and `watched_env.py` learn how the script calls its env, so that
  `forked_experiments.py` can run the env rules on a copy, through `script_driver.py`.
  Where there is no such class, `instrumenting.py` and `env_finder.py` find the function that is the
  env, and `step_forms.py` reads its results. `loop_env.py` serves a loop that is the env itself.
- `lines.py` follows the user's own lines for a while, for what never passes through torch.
  `gates.py` follows the conditions that hold learning back. Both read values through `peek.py`.

Taping is slow, so `watch.py` decides when the tape runs, when it rests, and when the script has
shown enough. For that, `loops.py` reads how far the training loop has come.

`reruns/` runs the script again for the doctor's experiments, and for the most part with no trace.

The remaining modules let a script run unattended and do no harm. `write_guard/` sends its writes
to `overlay.py`, `headless.py` closes its windows, and `old_gym.py` and `gpu_code.py` stand in for a
missing `gym` and a missing GPU.

A failure of the recorder must never reach the script. So each hook catches its own exceptions,
and adds them to the trace as *troubles*.
"""

from __future__ import annotations

import os
from types import ModuleType

OLDEST_PYTHON = 3, 8
OLDEST_TORCH = 2


def install() -> None:
    """Put all the hooks in place. Those on torch wait until the script imports it."""
    # The doctor's own process imports this package too, and should not load these.
    from ...portable.import_hooks import after_import
    from . import env_classes, headless, instrumenting, old_gym, recording, write_guard
    from .settings import SETTINGS

    write_guard.install()
    recording.install()
    after_import("torch", _refuse_old_torch)
    if SETTINGS.assumes_gpu:
        after_import("torch", _stand_in_for_gpu)
    if SETTINGS.watches_envs:
        env_classes.install()
        instrumenting.install()
    headless.install()
    old_gym.install()
    install_for_plan(is_first_process=False)


def install_for_plan(is_first_process: bool) -> None:
    """Put in place the hooks that the settings call for: the tape, and those of a rerun.

    The first process of a rerun is a fork, which calls this again once it has its own settings.
    """
    from ...portable.import_hooks import after_import
    from . import env_classes
    from .settings import SETTINGS

    if SETTINGS.is_recorded:
        after_import("torch", _install_tape)
    if SETTINGS.plan:
        from .reruns.hook import RerunHook

        env_classes.rerun_hook = RerunHook(SETTINGS.plan, is_first_process)


def _refuse_old_torch(torch: ModuleType) -> None:
    """End the script if its torch is too old to be taped, and say so in the trace."""
    from .events import Asides
    from .recording import current

    version = str(torch.__version__)
    major_version = int(version.partition(".")[0])
    if major_version < OLDEST_TORCH:
        current().add(Asides(old_torch=version))  # `Asides` holds facts about the whole run.
        os._exit(1)


def _stand_in_for_gpu(torch: ModuleType) -> None:
    from . import gpu_code

    gpu_code.stand_in_for_gpu()


def _install_tape(torch: ModuleType) -> None:
    from . import births, distributions, gpu_code, learning, tape

    gpu_code.switch_off_mixed_precision()
    tape.install()
    distributions.install()
    births.install()
    learning.install()
