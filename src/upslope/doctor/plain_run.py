"""Runs a script that has crashed once more without the recorder, to see whose fault that was."""

import time
from dataclasses import replace

from upslope.doctor.recorder.settings import RerunPlan
from upslope.doctor.staging import Stage, staged
from upslope.doctor.supervisor import process
from upslope.doctor.supervisor.budget import Budget
from upslope.doctor.supervisor.ending import Ending

_SPARE_SECONDS = 2


def blame_by_plain_run(stage: Stage, crash: Ending, deadline: float) -> str | None:
    """Return a sentence for the report if the script gets further without the recorder.

    That run keeps only the guard on the user's files, and what stands in for a screen, `gym` and a
    GPU. It is faster than the recording, so it gets little more time. `deadline` is by
    `time.monotonic`.
    """
    seconds = crash.seconds + _SPARE_SECONDS
    if time.monotonic() + seconds > deadline:
        return None
    with staged(stage.launch) as plain:
        settings = replace(
            plain.recorder_settings, is_recorded=False, watches_envs=False, plan=RerunPlan()
        )
        ending = process.run(
            plain.command(),
            plain.cwd,
            plain.scratch,
            Budget(seconds),
            settings,
            plain.import_path(),
        )
    if ending.crashed:
        return None
    extent = "to its end" if ending.status == 0 else "for longer"
    return (
        f"The script crashed under the doctor's recorder, and ran {extent} without it. Unless it "
        "crashes only now and then, that is a fault of the doctor's, not the script's."
    )
