"""Going on from what a run folder holds, and saying so where that cannot be exact."""

import logging
import warnings
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from upslope.config.algorithms import A3C
from upslope.config.file import ENV_SOURCE, NETWORK_SOURCE, fingerprints_in
from upslope.config.run import RunConfig
from upslope.envs.random_state import seed_globals, set_global_states
from upslope.errors import InputError
from upslope.policy.file import DamagedError, StoredAgent, read_stored
from upslope.storage.checkpoints import Checkpoint, newest_checkpoint, retire_after
from upslope.storage.folder import BEST, CHECKPOINTS, METRICS, POLICY, SETTINGS, RunFolder
from upslope.storage.logs import Row, damaged_lines, read_rows
from upslope.text import command_line
from upslope.training.journal import Journal
from upslope.training.keeper import conditions_of
from upslope.training.setup import Setup, first_observations

_FIXED = (
    "algorithm",
    "envs",
    "baseline",
    "hidden",
    "distribution",
    "frames",
    "normalize_observations",
)
"""The settings that give a checkpoint its shape."""

_MOST_NAMES = 12


@dataclass(frozen=True)
class Past:
    """Plain data, which can be sent to other ranks."""

    agent: StoredAgent
    file: Path
    checkpoint: Checkpoint | None
    """None if only the policy is left."""
    step: int
    rows: list[Row]
    """Those up to `step`. Later ones will be made again."""

    @property
    def fingerprints(self) -> dict[str, str]:
        """Of the user's code when the checkpoint was made, as far as it records them."""
        return fingerprints_in(self.checkpoint.training["conditions"]) if self.checkpoint else {}


def read_past(folder: RunFolder) -> Past | None:
    """None if the run has saved nothing."""
    rows, policy = list(read_rows(folder.path / METRICS)), folder.path / POLICY
    if checkpoint := newest_checkpoint(folder.path / CHECKPOINTS):
        _require_same_shape(folder.config, checkpoint)
        step = checkpoint.training["state"]["step"]
        rows = [row for row in rows if row["step"] <= step]
        return Past(checkpoint.agent, checkpoint.path, checkpoint, step, rows)
    if not policy.exists():
        if rows or (folder.path / BEST).exists():
            raise InputError(_nothing_to_go_on_from(folder))
        return None
    return Past(read_stored(policy), policy, None, rows[-1]["step"] if rows else 0, rows)


def make_way(folder: RunFolder, past: Past | None) -> None:
    """Before training writes over the folder, keep what the checkpoint cannot make again."""
    checkpoint = past.checkpoint if past else None
    metrics, reason = folder.path / METRICS, None
    if past is not None and not _holds_the_policy(checkpoint, folder.path / POLICY):
        reason = f"{POLICY} is missing, or is not that of a whole checkpoint"
    elif damaged_lines(metrics):
        reason = f"Some of {METRICS} is damaged"
    if past is not None and past.step and not metrics.exists():
        logging.getLogger("upslope").warning(
            "%s is missing, so the earlier rows are lost.", METRICS
        )
    if reason:
        aside = folder.set_aside([POLICY, BEST, METRICS])
        logging.getLogger("upslope").warning(
            "%s, so the policies and the metrics are kept, as they were, in %s.",
            reason,
            aside,
        )
    retire_after(folder.path / CHECKPOINTS, checkpoint)


def restore_state(setup: Setup, past: Past) -> None:
    """The agent is the past's already."""
    state, last = setup.state, past.rows[-1] if past.rows else {}
    if past.checkpoint is None:
        state.step, state.seconds = past.step, last.get("seconds", 0.0)
        state.episodes.count = last.get("episodes", 0)
    else:
        _require_same_shape(setup.config, past.checkpoint)  # A vector env sets `envs` itself.
        state.restore(past.checkpoint.training["state"])


def restore_envs(setup: Setup, past: Past, journal: Journal | None) -> None:
    """Bring the envs to where they stood, or else start new episodes."""
    training = past.checkpoint.training if past.checkpoint else {}
    label, reasons = setup.envs.label, []
    if past.checkpoint is None:
        reasons.append("there is no whole checkpoint, so only the policy is carried on")
    elif setup.config.ranks or training["conditions"].get("ranks"):
        reasons.append("the envs of several ranks are not saved, and are made afresh")
    elif journal is None:
        reasons.append("A3C's workers race, and their envs are made afresh")
    elif training["journal"] is None:
        if training.get("envs"):
            journal.restore(training["envs"])
        reasons.append(f"the state of {label} cannot be stored, so it starts new episodes")
    elif not journal.replay(training["journal"]):
        reasons.append(f"{label} did not replay its last steps, so it starts new episodes")
    if training.get("generators"):
        set_global_states(training["generators"])
    if reasons and not isinstance(setup.config.algorithm, A3C):
        _start_new_episodes(setup)
        if journal is not None:
            journal.restart()

    if journal is not None and journal.left_out:
        reasons.append(
            f"{_listed(journal.left_out)} could not be restored, and may differ (to avoid that, "
            "keep state in numbers, arrays, lists or dicts)"
        )
    reasons += _other_code(setup, past)
    then = training.get("conditions", {})
    reasons += [
        f"{name} was {then[name]}, and is now {value}"
        for name, value in conditions_of(setup.config).items()
        if then.get(name, value) != value
    ]
    if setup.config.device != "cpu":
        reasons.append("a GPU does not repeat its arithmetic")
    if reasons and setup.ranks.first:
        text = (
            f"Resuming from step {past.step:,}, but the resume is not exact: {'; '.join(reasons)}."
        )
        setup.state.warnings["resume"] = text
        warnings.warn(text, stacklevel=1)


def _other_code(setup: Setup, past: Past) -> list[str]:
    """A file that has only moved is the same env. Without a fingerprint, that cannot be told."""
    then, reasons = past.fingerprints, []
    was, now = past.agent.description["env"], setup.config.env
    if was and now and was != now:
        comparable = ENV_SOURCE in then and ENV_SOURCE in setup.fingerprints
        if not comparable or was.rpartition(":")[2] != now.rpartition(":")[2]:
            reasons.append(f"env was {was}, and is now {now}")
    for key, role in (ENV_SOURCE, "env"), (NETWORK_SOURCE, "network"):
        if key in then and key in setup.fingerprints and then[key] != setup.fingerprints[key]:
            reasons.append(f"the {role}'s code has changed")
    return reasons


def _listed(names: list[str]) -> str:
    distinct = list(dict.fromkeys(names))
    rest = len(distinct) - _MOST_NAMES
    return ", ".join(distinct[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def _holds_the_policy(checkpoint: Checkpoint | None, file: Path) -> bool:
    if checkpoint is None:
        return False
    try:
        policy = read_stored(file)
    except DamagedError:  # Or absent, as after an early kill.
        return not file.with_name(BEST).exists()
    held = checkpoint.agent.tensors
    return all(np.array_equal(held.get(name, ()), array) for name, array in policy.tensors.items())


def _nothing_to_go_on_from(folder: RunFolder) -> str:
    again: list[str | Path] = ["upslope", "train", "--config", folder.name / SETTINGS]
    if (folder.path / BEST).exists():
        again += ["--init", folder.name / BEST]
    return (
        f"{folder.name} has trained, but has no whole checkpoint and no {POLICY} to go on from. "
        f"Put those back, or start a new run beside it: {command_line(*again)}"
    )


def _start_new_episodes(setup: Setup) -> None:
    state = setup.state
    seeds = np.random.SeedSequence([setup.config.seed, state.step, setup.ranks.rank])
    for_globals, for_envs, for_actions = seeds.spawn(3)
    seed_globals(for_globals)
    state.rng = np.random.default_rng(for_actions)
    state.observations = first_observations(setup.envs, state.agent.encoder, for_envs)
    state.pending, state.episodes.unfinished = None, np.zeros_like(state.episodes.unfinished)


def _require_same_shape(config: RunConfig, checkpoint: Checkpoint) -> None:
    then, now = checkpoint.training["conditions"], conditions_of(config)
    for name in _FIXED:
        if then.get(name) != now.get(name):
            raise InputError(
                f"{name} was {then.get(name)}, and cannot change to {now.get(name)} within a run. "
                f"Put it back in {SETTINGS}, or start a new run from this one with --init."
            )
