"""Continues a run from its folder, and warns where that cannot be exact."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from upslope.algorithm.fair_sample import FairSampler
from upslope.algorithm.open_episodes import OpenEpisodes
from upslope.backends import make_trunk
from upslope.checkpoint.action_log import ActionLog
from upslope.checkpoint.code_changes import code_changes, log_imports
from upslope.checkpoint.conditions import (
    Conditions,
    changed_conditions,
    conditions_of,
    eval_env_record,
    require_same_shape,
)
from upslope.checkpoint.saved_run import SavedRun, read_saved_run
from upslope.checkpoint.stored_calls import read_call
from upslope.checkpoint.stored_state import restore_state
from upslope.config.algorithms import A3C
from upslope.config.goal import Goal
from upslope.config.run import RunConfig, Wrapper
from upslope.envs.calls import CallEnvs
from upslope.envs.imports import find_network
from upslope.envs.lookup import EnvLike, check_options
from upslope.envs.random_state import seed_globals, set_global_states
from upslope.envs.recipe import Recipe
from upslope.errors import InputError, log
from upslope.files import delete_file
from upslope.parallel.ranks import Ranks
from upslope.policy.file import open_agent
from upslope.policy.model import MakeNetwork
from upslope.portable.wording import counted
from upslope.run.held_out import RULE_RETURNS
from upslope.run.setup import Seeds, Setup, reset_envs, set_up
from upslope.run.start import set_up_new
from upslope.storage.folder import BASELINES, BEST, RunFolder, require_trusted_run

_MAX_LISTED_NAMES = 12
"""A warning names at most this many attributes that could not be restored."""


@dataclass(frozen=True, kw_only=True)
class Overrides:
    """What the user gives to a resumed run. Whatever is None comes from the run's folder."""

    steps: int | float | None
    env: EnvLike | None
    env_options: Mapping[str, Any] | None
    wrappers: tuple[Wrapper, ...] | None
    network: MakeNetwork | str | None
    eval_env: EnvLike | None = None
    eval_env_options: Mapping[str, Any] | None = None


class _FolderContents(NamedTuple):
    """What the first rank reads from the run folder, and sends to the others."""

    name: Path
    config: RunConfig
    saved: SavedRun | None


@contextmanager
def set_up_resumed(
    folder: RunFolder | None, ranks: Ranks, overrides: Overrides
) -> Iterator[tuple[Setup, SavedRun | None]]:
    """Set up the run in a folder, with its state as it was saved. Only the first rank has `folder`.

    Also yields what was saved, if anything. The envs are still new: `restore_envs` moves them on.
    """
    contents = _read_folder(folder, ranks, overrides)
    saved = contents.saved
    config = _overridden_config(contents.config, overrides)
    recipe = _overridden_recipe(config, overrides, contents.name)
    _require_steps_ahead(config.steps, contents)
    check_options(recipe.env, recipe.options, contents.config.env_options)
    recipe.require_complete()
    config = recipe.recorded_in(config, config.init).with_evaluations()

    if saved is None:
        with set_up_new(config, recipe, ranks=ranks) as setup:
            yield setup, None
        return
    agent = open_agent(saved.agent, saved.file, find_network(recipe.network), make_trunk)
    with set_up(config, recipe, ranks=ranks, resumed=agent) as setup:
        _restore_training(setup, saved, folder)
        if folder is not None:
            log_imports(saved, setup.config, setup.fingerprints, folder)
        yield setup, saved


def _read_folder(folder: RunFolder | None, ranks: Ranks, overrides: Overrides) -> _FolderContents:
    """Read the run on the first rank, and return it on every rank."""
    contents = None
    if folder is not None:
        _require_trust(folder, overrides)
        contents = _FolderContents(folder.name, folder.config, read_saved_run(folder))
        if contents.saved is None:  # Only a run that has not begun needs its rule again.
            require_trusted_run(folder.name, init=folder.config.init)
    contents_by_rank = ranks.gather(contents)
    contents = contents_by_rank[0]
    assert contents is not None
    return contents


def _require_trust(folder: RunFolder, overrides: Overrides) -> None:
    """Refuse to import code that only the folder names, unless the user has trained with it.

    A run folder may come from someone else, and importing the code that it names would run that
    code. The parts that the user has given again are not taken from the folder, so they are left
    out.
    """
    recorded = folder.config
    if overrides.env is not None:
        recorded = recorded.replace(env=None)
    if overrides.wrappers is not None:
        recorded = recorded.replace(wrappers=())
    if overrides.network is not None:
        recorded = recorded.replace(network=None)
    if overrides.eval_env is not None:
        recorded = recorded.replace(eval_env=None)
    require_trusted_run(
        folder.name, recorded.env, recorded.wrappers, recorded.network, recorded.eval_env
    )


def _overridden_config(recorded: RunConfig, overrides: Overrides) -> RunConfig:
    """Return the recorded settings with the user's steps, options and wrappers, validated."""
    changes = {}
    for name in "steps", "env_options", "eval_env_options", "wrappers":
        value = getattr(overrides, name)
        if value is not None:
            changes[name] = value
    return recorded.replace(**changes)


def _overridden_recipe(config: RunConfig, overrides: Overrides, run_name: Path) -> Recipe:
    """Return the recipe that the config records, with any parts that the user has given again."""
    env = config.env if overrides.env is None else overrides.env
    if env is None:
        raise InputError(
            f"The env of {run_name} was a Python object, or had one as an option. Give it "
            "again: env=MyEnv in Python, or --env file.py:MyEnv."
        )
    wrappers = config.wrappers if overrides.wrappers is None else overrides.wrappers
    network = config.network if overrides.network is None else overrides.network
    eval_env = config.eval_env if overrides.eval_env is None else overrides.eval_env
    return Recipe(env, config.env_options, wrappers, network, eval_env, config.eval_env_options)


def _require_steps_ahead(steps: int, contents: _FolderContents) -> None:
    """Refuse a new total that the run has passed, which was probably meant as steps to add."""
    saved = contents.saved
    # The last rollout may have taken the run past its recorded total. That total is still accepted.
    if saved is not None and steps < min(saved.step, contents.config.steps):
        raise InputError(
            f"{contents.name} has taken {counted(saved.step, 'step')} already. steps is the new "
            f"total, and not what to add: for {steps:,} more, give {saved.step + steps}."
        )


def _restore_training(setup: Setup, saved: SavedRun, folder: RunFolder | None) -> None:
    """Load the checkpoint into the state, or without one, the counts in the last row of metrics."""
    state = setup.state
    if saved.checkpoint is not None:
        # This was checked when the folder was read, but a vector env may since have set `envs`.
        require_same_shape(saved.conditions, setup.config)
        restore_state(state, saved.checkpoint.training["state"])
        _drop_scores_of_other_metric(setup, saved.conditions, folder)
        for name in list(state.changed_settings):
            if saved.conditions[name] != getattr(setup.config.algorithm, name):
                del state.changed_settings[name]  # The user has edited it since, and that counts.
    elif saved.rows:
        state.step = saved.step
        state.seconds = saved.rows[-1].get("seconds", 0.0)
        state.episodes = saved.rows[-1].get("episodes", 0)


def _drop_scores_of_other_metric(
    setup: Setup, recorded: Conditions, folder: RunFolder | None
) -> None:
    """Forget the best policy and its score, if the run has another metric or evaluation env now.

    `recorded` holds the settings that the checkpoint was made under.
    """
    state = setup.state
    goal = setup.config.goal
    earlier_metric = recorded.get("metric", "return")
    earlier_goal = Goal.of(earlier_metric, goal.stop_at, evaluates=bool(recorded["eval_every"]))
    has_other_env = recorded.get("eval_env") != eval_env_record(setup.config)
    if has_other_env:
        _drop_baselines(setup, folder)
    if (earlier_goal != goal or has_other_env) and state.best is not None:
        state.best = None
        if folder is not None:
            aside = folder.set_aside([BEST])
            log.warning("The best policy is chosen afresh. The last is kept in %s.", aside)
    # The sampler keeps each episode's value of only one key of `info`, which is the earlier
    # metric's. For another key it has to start again, and no policy awaits its score.
    if goal.info_key is not None and goal.info_key != earlier_goal.info_key:
        state.open_episodes.sampler = FairSampler()
        state.candidate = None


def _drop_baselines(setup: Setup, folder: RunFolder | None) -> None:
    """Take the baselines' scores out of the run, since they are from another evaluation env."""
    setup.state.notes.pop(RULE_RETURNS, None)
    if folder is not None and (folder.path / BASELINES).exists():
        aside = folder.set_aside([BASELINES])
        delete_file(folder.path / BASELINES)
        log.warning("The baselines were played on another env. They are kept in %s.", aside)


def restore_envs(
    setup: Setup, saved: SavedRun, action_log: ActionLog | None, call_envs: CallEnvs
) -> None:
    """Bring the envs to where they stood, or else start new episodes. Warns if that is inexact."""
    why_not_replayed = _replay_envs(setup, saved, action_log)
    if saved.checkpoint is not None and saved.checkpoint.training.get("generators"):
        set_global_states(saved.checkpoint.training["generators"])

    reasons = []
    if why_not_replayed is not None:
        reasons.append(why_not_replayed)
        if setup.state.last_calls and (action_log is None or saved.conditions.get("ranks")):
            reasons.append("of on_update's calls, only the last of each method is made again")
            for written in setup.state.last_calls.values():
                call_envs(read_call(written, setup.state.agent))
        if not isinstance(setup.config.algorithm, A3C):  # Its workers make their own envs.
            _start_new_episodes(setup)
            if action_log is not None:
                action_log.restart()
    reasons += _other_inexactness(setup, saved, action_log)
    if reasons and setup.ranks.is_first:
        text = (
            f"Resuming from step {saved.step:,}, but the resume is not exact: {'; '.join(reasons)}."
        )
        setup.state.warnings["resume"] = text
        warnings.warn(text, stacklevel=1)


def _replay_envs(setup: Setup, saved: SavedRun, action_log: ActionLog | None) -> str | None:
    """Replay the envs to where they stood. Returns None if that worked, and otherwise why not.

    A checkpoint's `journal` is its stored action log. If it has none, its `envs` holds whatever
    part of the envs' state could be saved.
    """
    if saved.checkpoint is None:
        return "there is no whole checkpoint, so only the policy is carried on"
    if setup.config.ranks or saved.conditions.get("ranks"):
        return "the envs of several ranks are not saved, and are made afresh"
    if action_log is None:
        return "A3C's workers race, and their envs are made afresh"
    training = saved.checkpoint.training
    if training["journal"] is None:
        if training.get("envs"):
            action_log.restore_attributes(training["envs"])
        return f"the state of {setup.envs.label} cannot be stored, so it starts new episodes"
    if not action_log.replay(training["journal"]):
        return f"{setup.envs.label} did not replay its last steps, so it starts new episodes"
    return None


def _start_new_episodes(setup: Setup) -> None:
    """Reset the envs, with seeds that differ from those of the run's start."""
    state = setup.state
    parent_seed = np.random.SeedSequence([setup.config.seed, state.step, setup.ranks.rank])
    seeds = Seeds.spawned_from(parent_seed)
    seed_globals(seeds.global_generators)
    state.rng = np.random.default_rng(seeds.actions)
    observations = reset_envs(setup.envs, state.agent.encoder, seeds.envs)
    state.open_episodes = OpenEpisodes.starting_at(observations, state.agent)
    state.candidate = None


def _other_inexactness(setup: Setup, saved: SavedRun, action_log: ActionLog | None) -> list[str]:
    """List the reasons, besides a failed replay, why the run may now take another path."""
    reasons = []
    if action_log is not None and action_log.left_out:
        reasons.append(
            f"{_listed(action_log.left_out)} could not be restored, and may differ (to avoid that, "
            "keep state in numbers, arrays, lists or dicts, and seed what the constructor draws)"
        )
    reasons += code_changes(saved, setup.config, setup.fingerprints)
    if saved.checkpoint is not None:
        current = conditions_of(setup.config, setup.state.agent, setup.threads)
        reasons += changed_conditions(saved.conditions, current)
    if setup.config.device != "cpu":
        reasons.append("a GPU does not repeat its arithmetic")
    return reasons


def _listed(names: list[str]) -> str:
    """Join the distinct names with commas, and end a long list in "and 5 more"."""
    distinct = list(dict.fromkeys(names))
    text = ", ".join(distinct[:_MAX_LISTED_NAMES])
    if len(distinct) > _MAX_LISTED_NAMES:
        text += f" and {len(distinct) - _MAX_LISTED_NAMES} more"
    return text
