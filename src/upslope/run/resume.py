"""Continues a run from its folder, and warns where that cannot be exact."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from upslope.algorithm.fair_sample import FairSampler
from upslope.algorithm.state import OpenEpisodes
from upslope.backends import make_trunk
from upslope.config.algorithms import A3C
from upslope.config.env_options import restored, stored
from upslope.config.file import ENV_SOURCE, NETWORK_SOURCE, fingerprints_in, read_versions
from upslope.config.goal import Goal
from upslope.config.run import UNNAMED, RunConfig, Wrapper
from upslope.envs.imports import find_network, module_named
from upslope.envs.lookup import EnvLike, check_options
from upslope.envs.random_state import seed_globals, set_global_states
from upslope.envs.recipe import Recipe
from upslope.envs.state.fingerprint import file_of, is_same_code
from upslope.errors import InputError, log
from upslope.files import absolute, shown
from upslope.parallel.ranks import Ranks
from upslope.policy.file import DamagedError, StoredAgent, open_agent, read_stored
from upslope.policy.model import MakeNetwork
from upslope.run.action_log import ActionLog
from upslope.run.checkpointer import NORMALIZATION, conditions_of, restore_state, settings_of
from upslope.run.setup import Setup, reset_envs, set_up
from upslope.storage.checkpoints import Checkpoint, newest_checkpoint, retire_after
from upslope.storage.folder import (
    BEST,
    CHECKPOINTS,
    METRICS,
    POLICY,
    SETTINGS,
    RunFolder,
    require_trusted_run,
)
from upslope.storage.logs import Row, damaged_lines, read_rows
from upslope.text import command_line, counted

_FIXED = (
    "algorithm",
    "envs",
    "baseline",
    "hidden",
    "distribution",
    "frames",
    "recurrent",
    "normalize_observations",
)
"""The settings that give a checkpoint its shape."""

_MOST_NAMES = 12


@dataclass(frozen=True)
class SavedRun:
    """What a run folder holds, as plain data that can be sent to other ranks."""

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


@contextmanager
def set_up_resumed(
    folder: RunFolder | None,
    ranks: Ranks,
    steps: int | float | None,
    env: EnvLike | None,
    env_options: Mapping[str, Any] | None,
    wrappers: Sequence[Wrapper] | None,
    network: MakeNetwork | str | None,
) -> Iterator[tuple[Setup, SavedRun | None]]:
    """`set_up`, for the run in the first rank's folder. Arguments that are None come from it."""
    if folder is not None:
        require_trusted_run(
            folder.name,
            folder.config.env if env is None else None,
            folder.config.wrappers if wrappers is None else (),
            folder.config.network if network is None else None,
        )
    found: Any = folder and (folder.name, folder.config, _read_saved_run(folder))
    path, recorded, saved = ranks.gather(found)[0]
    changes = {"steps": steps, "env_options": env_options, "wrappers": wrappers}
    config = recorded.replace(**{name: new for name, new in changes.items() if new is not None})
    env = config.env if env is None else env
    wrappers = config.wrappers if wrappers is None else wrappers
    network = config.network if network is None else network
    if env is None:
        raise InputError(
            f"The env of {path} was a Python object, or had one as an option. Give it "
            "again: env=MyEnv in Python, or --env file.py:MyEnv."
        )
    if saved is not None and config.steps < min(saved.step, recorded.steps):
        raise InputError(
            f"{path} has taken {counted(saved.step, 'step')} already. steps is the new total, "
            f"and not what to add: for {config.steps:,} more, give {saved.step + config.steps}."
        )
    check_options(env, config.env_options, recorded.env_options)
    recipe = Recipe(env, config.env_options, tuple(wrappers), network)
    recipe.require_complete()
    start = saved and open_agent(saved.agent, saved.file, find_network(network), make_trunk)
    with set_up(config, recipe, ranks=ranks, resumed=start) as setup:
        state = setup.state
        if saved is not None and saved.checkpoint is not None:
            _require_same_shape(setup.config, saved.checkpoint)  # A vector env sets `envs` itself.
            restore_state(state, saved.checkpoint.training["state"])
            then = saved.checkpoint.training["conditions"]
            was = Goal.of(then.get("metric", "return"), config.stop_at, bool(then["eval_every"]))
            if was != config.goal and state.best is not None:
                state.best = None  # Its score is of another measure.
                if folder is not None:
                    aside = folder.set_aside([BEST])
                    log.warning("The best policy is chosen afresh. The last is kept in %s.", aside)
            if config.goal.info_key not in (None, was.info_key):
                state.open_episodes.sampler, state.candidate = FairSampler(), None
        elif saved is not None and saved.rows:
            state.step, state.seconds = saved.step, saved.rows[-1].get("seconds", 0.0)
            state.episodes = saved.rows[-1].get("episodes", 0)
        if folder is not None and saved is not None:
            _log_imports(setup, saved, folder)
        yield setup, saved


def _read_saved_run(folder: RunFolder) -> SavedRun | None:
    """None if the run has saved nothing."""
    rows, policy = list(read_rows(folder.path / METRICS)), folder.path / POLICY
    if checkpoint := newest_checkpoint(folder.path / CHECKPOINTS):
        _require_same_shape(folder.config, checkpoint)
        step = checkpoint.training["state"]["step"]
        rows = [row for row in rows if row["step"] <= step]
        return SavedRun(checkpoint.agent, checkpoint.path, checkpoint, step, rows)
    if not policy.exists():
        if rows or (folder.path / BEST).exists():
            raise InputError(_nothing_to_go_on_from(folder))
        return None
    return SavedRun(read_stored(policy), policy, None, rows[-1]["step"] if rows else 0, rows)


def prepare_folder(folder: RunFolder, saved: SavedRun | None) -> None:
    """Before training writes over the folder, keep what the checkpoint cannot make again."""
    checkpoint = saved.checkpoint if saved else None
    metrics, reason = folder.path / METRICS, None
    if saved is not None and not _holds_the_policy(checkpoint, folder.path / POLICY):
        reason = f"{POLICY} is missing, or is not that of a whole checkpoint"
    elif damaged_lines(metrics):
        reason = f"Some of {METRICS} is damaged"
    if saved is not None and saved.step and not metrics.exists():
        log.warning("%s is missing, so the earlier rows are lost.", METRICS)
    if reason:
        aside = folder.set_aside([POLICY, BEST, METRICS])
        log.warning(
            "%s, so the policies and the metrics are kept, as they were, in %s.", reason, aside
        )
    retire_after(folder.path / CHECKPOINTS, checkpoint)


def _log_imports(setup: Setup, saved: SavedRun, folder: RunFolder) -> None:
    """Says which file the env and the network come from. A run records absolute paths, so a copied
    project would otherwise run the original's code unnoticed."""
    for role, key in ("env", ENV_SOURCE), ("network", NETWORK_SOURCE):
        name = getattr(setup.config, role)
        module = module_named(name)
        if name is None or module is None or (file := file_of(module)) is None:
            continue
        verdict = "The run does not record whether its code has changed."
        if key in saved.fingerprints and key in setup.fingerprints:
            same = is_same_code(saved.fingerprints[key], setup.fingerprints[key])
            verdict = f"Its code has {'not ' * same}changed since the run was saved."
        location, _, member = name.rpartition(":")
        if location.endswith(".py") and (copy := _nearer_copy(file, folder.path)):
            flag = command_line(f"--{role}", f"{shown(copy)}:{member}")
            verdict += f" To use the copy that is nearer to the run, add {flag}"
        log.warning("The %s is imported from %s. %s", role, file, verdict)


def fingerprints_so_far(setup: Setup, saved: SavedRun | None, folder: RunFolder) -> dict[str, str]:
    """A run that goes on after an edit is of neither version, so it records both, as `old+new`."""
    if saved is None or saved.step == 0:
        return setup.fingerprints
    recorded = fingerprints_in(read_versions(folder.path / SETTINGS))
    if saved.step < setup.config.steps:
        for key, old in recorded.items():
            new = setup.fingerprints.get(key, "none")
            if not is_same_code(old.rpartition("+")[2], new):
                recorded[key] = f"{old}+{new}"
    return recorded


def _nearer_copy(file: Path, run: Path) -> Path | None:
    """A file whose path ends like this one's, under a folder that holds the run but not it."""
    for folder in run.parents:
        if file.is_relative_to(folder):
            break
        for first in range(1, len(file.parts)):
            if (copy := folder.joinpath(*file.parts[first:])).is_file() and absolute(copy) != file:
                return copy
    return None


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


def _require_same_shape(config: RunConfig, checkpoint: Checkpoint) -> None:
    then, now = checkpoint.training["conditions"], settings_of(config)
    then = {"recurrent": False} | then  # An earlier release did not record it.
    for name in _FIXED:
        if then.get(name) != now.get(name):
            raise InputError(
                f"{name} was {then.get(name)}, and cannot change to {now.get(name)} within a run. "
                f"Put it back in {SETTINGS}, or start a new run from this one with --init."
            )


def restore_envs(setup: Setup, saved: SavedRun, action_log: ActionLog | None) -> None:
    """Bring the envs to where they stood, or else start new episodes."""
    training = saved.checkpoint.training if saved.checkpoint else {}
    label, reasons = setup.envs.label, []
    if saved.checkpoint is None:
        reasons.append("there is no whole checkpoint, so only the policy is carried on")
    elif setup.config.ranks or training["conditions"].get("ranks"):
        reasons.append("the envs of several ranks are not saved, and are made afresh")
    elif action_log is None:
        reasons.append("A3C's workers race, and their envs are made afresh")
    elif training["journal"] is None:
        if training.get("envs"):
            action_log.restore_attributes(training["envs"])
        reasons.append(f"the state of {label} cannot be stored, so it starts new episodes")
    elif not action_log.replay(training["journal"]):
        reasons.append(f"{label} did not replay its last steps, so it starts new episodes")
    if training.get("generators"):
        set_global_states(training["generators"])
    if reasons and not isinstance(setup.config.algorithm, A3C):
        _start_new_episodes(setup)
        if action_log is not None:
            action_log.restart()

    if action_log is not None and action_log.left_out:
        reasons.append(
            f"{_listed(action_log.left_out)} could not be restored, and may differ (to avoid that, "
            "keep state in numbers, arrays, lists or dicts, and seed what the constructor draws)"
        )
    reasons += _code_changes(setup, saved)
    if saved.checkpoint is not None:
        reasons += _changed_conditions(setup, training["conditions"])
    if setup.config.device != "cpu":
        reasons.append("a GPU does not repeat its arithmetic")
    if reasons and setup.ranks.first:
        text = (
            f"Resuming from step {saved.step:,}, but the resume is not exact: {'; '.join(reasons)}."
        )
        setup.state.warnings["resume"] = text
        warnings.warn(text, stacklevel=1)


def _changed_conditions(setup: Setup, recorded: dict[str, Any]) -> list[str]:
    # An earlier release stored secrets, and let the statistics of a warm start move on.
    then = {NORMALIZATION: "moving"} | recorded
    then["env_options"] = stored(restored(recorded.get("env_options", {})))
    reasons = []
    for name, value in conditions_of(setup).items():
        if then.get(name, value) != value:
            reasons.append(f"{name} was {then[name]}, and is now {value}")
    return reasons


def _code_changes(setup: Setup, saved: SavedRun) -> list[str]:
    """A file that has only moved is the same env. Without a fingerprint, that cannot be told."""
    then, reasons = saved.fingerprints, []
    was, now = saved.agent.description["env"], setup.config.env
    if was and now and was != now:
        comparable = ENV_SOURCE in then and ENV_SOURCE in setup.fingerprints
        if not comparable or was.rpartition(":")[2] != now.rpartition(":")[2]:
            reasons.append(f"env was {was}, and is now {now}")
    wrapped = saved.agent.description.get("wrappers", []), setup.config.wrappers
    was, now = (", ".join(name.rpartition(":")[2] for name in names) for names in wrapped)
    if was != now and UNNAMED not in was + now:
        reasons.append(f"the wrappers were {was or 'none'}, and are now {now or 'none'}")
    for key, role in (ENV_SOURCE, "env"), (NETWORK_SOURCE, "network"):
        current = setup.fingerprints.get(key)
        if key in then and current is not None and not is_same_code(then[key], current):
            reasons.append(f"the {role}'s code has changed")
    return reasons


def _listed(names: list[str]) -> str:
    distinct = list(dict.fromkeys(names))
    rest = len(distinct) - _MOST_NAMES
    return ", ".join(distinct[:_MOST_NAMES]) + (f" and {rest} more" if rest > 0 else "")


def _start_new_episodes(setup: Setup) -> None:
    state = setup.state
    seeds = np.random.SeedSequence([setup.config.seed, state.step, setup.ranks.rank])
    for_globals, for_envs, for_actions = seeds.spawn(3)
    seed_globals(for_globals)
    state.rng = np.random.default_rng(for_actions)
    observations = reset_envs(setup.envs, state.agent.encoder, for_envs)
    state.open_episodes = OpenEpisodes.starting_at(observations, state.agent)
    state.candidate = None
