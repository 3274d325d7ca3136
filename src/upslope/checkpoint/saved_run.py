"""Reads the saved run in a folder, and sets aside any files that resuming it would destroy."""

from dataclasses import dataclass
from pathlib import Path

import numpy as np

from upslope.checkpoint.conditions import Conditions, require_same_shape
from upslope.config.file import fingerprints_in
from upslope.errors import InputError, log
from upslope.policy.file import DamagedError, StoredAgent, read_stored
from upslope.storage.checkpoints import Checkpoint, newest_checkpoint, retire_after
from upslope.storage.folder import BEST, CHECKPOINTS, METRICS, POLICY, SETTINGS, RunFolder
from upslope.storage.logs import Row, damaged_lines, read_rows
from upslope.text import command_line


@dataclass(frozen=True)
class SavedRun:
    """What a run folder holds, as plain data that can be sent to other ranks."""

    agent: StoredAgent
    file: Path
    """The checkpoint or the policy file that the agent was read from."""
    checkpoint: Checkpoint | None
    """None if only the policy is left."""
    step: int
    rows: list[Row]
    """The metrics up to `step`. Later ones will be made again."""

    @property
    def conditions(self) -> Conditions:
        """The settings and versions that the checkpoint was made under. Empty without one."""
        if self.checkpoint is None:
            return {}
        return dict(self.checkpoint.training["conditions"])

    @property
    def fingerprints(self) -> dict[str, str]:
        """The digests of the user's code when the checkpoint was made, as far as it has them."""
        return fingerprints_in(self.conditions)


def read_saved_run(folder: RunFolder) -> SavedRun | None:
    """Read the newest whole checkpoint, or else the policy. Returns None if nothing was saved yet.

    Refuses a run that has trained, and has lost both.
    """
    rows = list(read_rows(folder.path / METRICS))
    checkpoint = newest_checkpoint(folder.path / CHECKPOINTS)
    if checkpoint is not None:
        require_same_shape(checkpoint.training["conditions"], folder.config)
        step = checkpoint.training["state"]["step"]
        rows = [row for row in rows if row["step"] <= step]
        return SavedRun(checkpoint.agent, checkpoint.path, checkpoint, step, rows)

    policy_file = folder.path / POLICY
    if policy_file.exists():
        step = rows[-1]["step"] if rows else 0
        return SavedRun(read_stored(policy_file), policy_file, None, step, rows)
    if rows or (folder.path / BEST).exists():
        raise _nothing_to_go_on_from(folder)
    return None


def _nothing_to_go_on_from(folder: RunFolder) -> InputError:
    """Return the error for a run that has lost its weights, with the command to start again."""
    command: list[str | Path] = ["upslope", "train", "--config", folder.name / SETTINGS]
    if (folder.path / BEST).exists():
        command += ["--init", folder.name / BEST]
    return InputError(
        f"{folder.name} has trained, but has no whole checkpoint and no {POLICY} to go on from. "
        f"Put those back, or start a new run beside it: {command_line(*command)}"
    )


def prepare_folder(folder: RunFolder, saved: SavedRun | None) -> None:
    """Before training writes over the folder, keep what the checkpoint cannot make again."""
    checkpoint = None if saved is None else saved.checkpoint
    reason = _reason_to_keep_files(folder, saved)
    if saved is not None and saved.step and not (folder.path / METRICS).exists():
        log.warning("%s is missing, so the earlier rows are lost.", METRICS)
    if reason is not None:
        aside = folder.set_aside([POLICY, BEST, METRICS])
        log.warning(
            "%s, so the policies and the metrics are kept, as they were, in %s.", reason, aside
        )
    retire_after(folder.path / CHECKPOINTS, checkpoint)


def _reason_to_keep_files(folder: RunFolder, saved: SavedRun | None) -> str | None:
    """Say why writing over the policies and the metrics could lose something, if it could."""
    if saved is not None and not _can_make_again(folder.path / POLICY, saved.checkpoint):
        return f"{POLICY} is missing, or is not that of a whole checkpoint"
    if damaged_lines(folder.path / METRICS):
        return f"Some of {METRICS} is damaged"
    return None


def _can_make_again(policy_file: Path, checkpoint: Checkpoint | None) -> bool:
    """Say whether the checkpoint holds this very policy, or there is no policy to lose."""
    if checkpoint is None:
        return False
    try:
        policy = read_stored(policy_file)
    except DamagedError:
        # The file is damaged or absent. A run that was killed before it wrote either policy file
        # has nothing to lose. If the best policy's file is there, it has to be kept.
        return not policy_file.with_name(BEST).exists()
    for name, array in policy.tensors.items():
        if not np.array_equal(checkpoint.agent.tensors.get(name, ()), array):
            return False
    return True
