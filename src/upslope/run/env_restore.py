"""Brings a resumed run's envs back to where they stood, and warns where that is not exact."""

import warnings

import numpy as np

from upslope.algorithm.state import OpenEpisodes
from upslope.config.algorithms import A3C
from upslope.config.file import ENV_SOURCE, NETWORK_SOURCE
from upslope.envs.random_state import seed_globals, set_global_states
from upslope.run.action_log import ActionLog
from upslope.run.checkpointer import conditions_of
from upslope.run.resume import SavedRun
from upslope.run.setup import Setup, reset_envs

_MOST_NAMES = 12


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
            "keep state in numbers, arrays, lists or dicts)"
        )
    reasons += _code_changes(setup, saved)
    then = training.get("conditions", {})
    reasons += [
        f"{name} was {then[name]}, and is now {value}"
        for name, value in conditions_of(setup.config, setup.threads).items()
        if then.get(name, value) != value
    ]
    if setup.config.device != "cpu":
        reasons.append("a GPU does not repeat its arithmetic")
    if reasons and setup.ranks.first:
        text = (
            f"Resuming from step {saved.step:,}, but the resume is not exact: {'; '.join(reasons)}."
        )
        setup.state.warnings["resume"] = text
        warnings.warn(text, stacklevel=1)


def _code_changes(setup: Setup, saved: SavedRun) -> list[str]:
    """A file that has only moved is the same env. Without a fingerprint, that cannot be told."""
    then, reasons = saved.fingerprints, []
    was, now = saved.agent.description["env"], setup.config.env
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


def _start_new_episodes(setup: Setup) -> None:
    state = setup.state
    seeds = np.random.SeedSequence([setup.config.seed, state.step, setup.ranks.rank])
    for_globals, for_envs, for_actions = seeds.spawn(3)
    seed_globals(for_globals)
    state.rng = np.random.default_rng(for_actions)
    observations = reset_envs(setup.envs, state.agent.encoder, for_envs)
    state.open_episodes = OpenEpisodes.starting_at(observations)
