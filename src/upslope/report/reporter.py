"""The listener that keeps a run's status, and writes its report however the run ends."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

from upslope.errors import Error, describe
from upslope.report.pages import write_report
from upslope.storage.folder import RunFolder
from upslope.storage.logs import Ending, Status, write_status
from upslope.training.loop import Listener
from upslope.training.setup import Setup


@contextmanager
def reporting(setup: Setup, folder: RunFolder) -> Iterator[Listener]:
    """Enter it before the keeper, so that the run is saved before its report is written."""
    state, envs, noted = setup.state, setup.envs, None

    def note(ending: Ending | None = None, error: str | None = None) -> None:
        status = Status(
            env=envs.label,
            spaces=f"{envs.observation_space!s:.300} → {envs.action_space!s:.300}",
            ending=ending,
            error=error,
            warnings=list(state.warnings.values()),
        )
        folder.write(lambda path: write_status(path, status))

    def listen(_: object) -> None:
        nonlocal noted
        if noted != len(state.warnings):
            noted = len(state.warnings)
            note()

    failure = None
    try:
        yield listen
    except Exception as error:
        failure = describe(error)
        raise
    finally:
        reached: Ending = "finished" if (folder.step or 0) >= setup.config.steps else "stopped"
        try:
            if folder.step is not None:
                note("failed" if failure else reached, failure)
                folder.write(write_report)
        except (Error, OSError) as error:
            if failure is None:  # Otherwise, a full disk say, the run's own error tells it all.
                warnings.warn(f"The run is saved, but has no report: {error}", stacklevel=1)
