"""Loads a trained agent, and starts a run from it: the `init` setting."""

from os import PathLike
from pathlib import Path

from upslope.backends import make_trunk
from upslope.config.algorithms import Algorithm
from upslope.config.run import UNNAMED
from upslope.envs.imports import find_network
from upslope.errors import InputError
from upslope.policy.file import open_agent, read_stored
from upslope.policy.model import Agent, MakeNetwork, mismatches
from upslope.policy.policy import Policy, agent_of
from upslope.storage.folder import policy_file

PathOrText = str | PathLike[str]


def load_agent(path: PathOrText, network: MakeNetwork | str | None) -> Agent:
    """Open the agent in a policy file or a run folder. A user's `network` is needed again."""
    file = policy_file(Path(path).expanduser())
    return open_agent(read_stored(file), file, find_network(network), make_trunk)


def initial_agent(
    init: Policy | PathOrText | None, network: MakeNetwork | str | None
) -> Agent | None:
    """Return the agent that `init` is or names, or None if the run starts from new weights."""
    if init is None:
        return None
    if init == UNNAMED:
        raise InputError("The init of the run was a Python object. Name it with --init.")
    if isinstance(init, str | PathLike):
        return load_agent(init, network)
    return agent_of(init)


def inherit_settings(settings: Algorithm, init: Agent) -> Algorithm:
    """Return the settings, with those that shape a policy taken from the agent `init`.

    Raises `InputError` if the user has explicitly given one of them another value.
    """
    inherited: dict[str, object] = {
        "hidden": init.network.architecture.hidden,
        "distribution": init.distribution.name,
        "frames": init.origin.frames,
        "recurrent": bool(init.network.lstm),
    }
    is_normalized = any(part.moments is not None for part in init.encoder.parts)
    # If no part of the observation can be normalized, the agent does not show what the setting was.
    if is_normalized or init.encoder.can_normalize:
        inherited["normalize_observations"] = is_normalized
    for name, value in inherited.items():
        given = getattr(settings, name)
        if name in settings.model_fields_set and given not in (value, "auto"):
            raise InputError(
                f"{name} is {given}, but the init policy was made with {value}. Leave {name} out."
            )
    return settings.replace(**inherited)


def copy_agent(init: Agent, agent: Agent) -> None:
    """Copy the weights and the statistics of `init` into `agent`, so that the two act alike.

    A critic that `init` lacks keeps its new weights.
    """
    for source, target in zip(init.encoder.parts, agent.encoder.parts, strict=True):
        if source.moments is not None:
            target.start_from(source.moments)
    weights = init.network.arrays()
    for name in mismatches(weights, agent.network.arrays()):
        if not name.startswith("critic."):
            raise InputError(
                f"The network is not the one that the init policy has: they differ at {name}. "
                "Leave network out, or give the same one."
            )
    agent.network.load(weights)
