"""The policy file: safetensors, with a JSON description in its header. See docs/files.md.

An agent goes to a file and back in two steps:

    Agent  --store-->    StoredAgent  --write_stored-->  file
    Agent  <--rebuild--  StoredAgent  <--read_stored--   file

A *trunk* is the torch module in front of the actor and the critic: convolutions, or a user's own
network. *Moments* are the statistics by which one part of the observation is normalized.
"""

import json
import zipfile
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from gymnasium.spaces import Space
from safetensors import safe_open

from upslope.arrays import Array
from upslope.config.env_options import restored, stored
from upslope.errors import InputError, describe
from upslope.files import replace_file
from upslope.policy.architecture import Architecture
from upslope.policy.distributions import Joint, distribution_for
from upslope.policy.model import (
    Agent,
    AgentSnapshot,
    MakeNetwork,
    Network,
    Origin,
    Trunk,
    architecture_for,
    mismatches,
)
from upslope.policy.normalization import Moments
from upslope.policy.observation_encoder import Encoder
from upslope.policy.stored_spaces import load_space, store_space

FORMAT = 2
"""The newest format. A policy that format 1 can hold is still written in that."""

HEADER_KEY = "upslope"

_DEFAULTS: dict[str, Any] = {
    "images": [],
    "own_network": False,
    "frames": 1,
    "preprocessing": {},
    "lstm": 0,
    "wrappers": [],
}
"""What it means if a description lacks these keys."""

MakeTrunk = Callable[[Encoder, MakeNetwork | None], Trunk | None]
"""`backends.make_trunk`. It is passed in, since this package knows nothing of torch."""


class StoredAgent(NamedTuple):
    """An agent as plain data."""

    description: dict[str, Any]
    tensors: dict[str, Array]


class DamagedError(InputError):
    """The file is not as Upslope wrote it."""


# Between plain data and a file


def write_stored(agent: StoredAgent, path: Path) -> None:
    """Write a policy file with a checksum, replacing any file at `path` in one step."""
    description = json.dumps({**agent.description, "checksum": _checksum(agent)})
    contiguous_tensors = {}
    for name, array in agent.tensors.items():
        contiguous_tensors[name] = np.asarray(array, order="C")
    replace_file(path, safetensors.numpy.save(contiguous_tensors, {HEADER_KEY: description}))


def read_stored(path: Path) -> StoredAgent:
    """Read a policy file. Raises `InputError` if it is damaged, or of too new a format."""
    _refuse_sb3_archive(path)
    with reading_policy_file(path), safe_open(path, framework="numpy") as file:
        header = file.metadata() or {}
        description = json.loads(header[HEADER_KEY])
        if description["format"] > FORMAT:
            raise InputError(
                f"{path} has format {description['format']}, and this Upslope reads up to "
                f"{FORMAT}. Upgrade Upslope."
            )
        written_checksum = description.pop("checksum", None)
        names = file.keys()
        tensors = {}
        for name in names:
            tensors[name] = file.get_tensor(name)
        agent = StoredAgent(description, tensors)
        # A file that has no checksum is accepted.
        if written_checksum not in (None, _checksum(agent)):
            raise ValueError("its contents do not match its checksum")
    return agent


def _refuse_sb3_archive(path: Path) -> None:
    """Raise `InputError` for a model that Stable-Baselines3 has saved. Only its index is read."""
    try:
        with zipfile.ZipFile(path) as archive:
            names = archive.namelist()
    except Exception:  # Whatever else the file is, reading it as a policy will say so.
        return
    if "policy.pth" in names:
        raise InputError(
            f"{path} is a Stable-Baselines3 (SB3) model. It holds pickles, which Upslope never "
            "opens. Load it with SB3, and convert it: "
            f"upslope.from_sb3(PPO.load({str(path)!r})).save('policy.safetensors')"
        )


@contextmanager
def reading_policy_file(path: Path) -> Iterator[None]:
    """Turn any failure within, except an `InputError`, into a `DamagedError` about this file.

    A damaged file may hold anything, so reading it may raise an exception of any type.
    """
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise DamagedError(
            f"{path} is damaged, or is not an Upslope policy ({describe(error):.200}). "
            "Give a run folder, or a file that Policy.save wrote."
        ) from error


def _checksum(agent: StoredAgent) -> int:
    """Return a checksum of the description and of each tensor's name, type, shape and numbers.

    It leaves out the env's name, which may have to be edited once the env's file has moved.
    """
    description = json.dumps({**agent.description, "env": None}, sort_keys=True)
    checksum = zlib.crc32(description.encode())
    for name, array in sorted(agent.tensors.items()):
        checksum = zlib.crc32(f"{name} {array.dtype} {list(array.shape)}".encode(), checksum)
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum


# From an agent to plain data


def store(agent: Agent) -> StoredAgent:
    """Return the agent, as it is at this moment, as plain data."""
    frozen_parameters = agent.network.untrained(frozen=True)
    buffers = agent.network.untrained(frozen=False)
    return store_snapshot(agent, agent.snapshot(), frozen_parameters | buffers)


def store_snapshot(
    agent: Agent, snapshot: AgentSnapshot, untrained: dict[str, Array]
) -> StoredAgent:
    """Return the agent as plain data, with its numbers taken from copies that were made earlier.

    `snapshot` has the trained parameters and the observation statistics. `untrained` has the
    trunk's frozen parameters and buffers. `agent` supplies only the structure, such as the spaces
    and the layers' sizes. No weight is read from it, so this works after a GPU has failed.
    """
    tensors = {}
    network_arrays = agent.network.unflatten(snapshot.parameters) | untrained
    for name, array in network_arrays.items():
        tensors[f"network.{name}"] = array

    architecture = agent.network.architecture
    origin = agent.origin
    description = {
        "format": 1,
        "observations": store_space(agent.encoder.space, "observations", tensors),
        "actions": store_space(agent.distribution.space, "actions", tensors),
        "distribution": agent.distribution.name,
        "hidden": architecture.hidden,
        "critic": architecture.critic,
        "images": list(agent.encoder.images),
        "own_network": agent.make_network is not None,
        "env": origin.env,
        "env_options": stored(origin.env_options),
        "frames": origin.frames,
        "preprocessing": origin.preprocessing,
    }
    # Format 1 has no way to describe an LSTM, wrappers, or a joint action such as a Dict.
    if architecture.lstm or origin.wrappers or isinstance(agent.distribution, Joint):
        description["format"] = 2
        description["lstm"] = architecture.lstm
        description["wrappers"] = list(origin.wrappers)

    for key, moments in zip(_moments_keys(agent.encoder), snapshot.moments, strict=True):
        if moments is None:
            description[key] = None
        else:
            description[key] = moments.count  # The number of observations behind the statistics.
            tensors[f"{key}.mean"] = moments.mean
            tensors[f"{key}.variance"] = moments.variance
    return StoredAgent(description, tensors)


def _moments_keys(encoder: Encoder) -> list[str]:
    """Return the name under which each part of the encoder has its moments stored."""
    if not encoder.layout.nested:
        return ["moments"]
    return [f"moments.{index}" for index in range(len(encoder.parts))]


# From plain data to an agent


def open_agent(
    agent: StoredAgent, path: Path, make_network: MakeNetwork | None, make_trunk: MakeTrunk
) -> Agent:
    """Rebuild an agent that was read from `path`, with errors that name that file.

    The user must give `make_network` if, and only if, the agent was trained with one.
    """
    has_user_network = agent.description.get("own_network")
    if has_user_network and make_network is None:
        raise InputError(
            f"{path} was trained with a network of your own. Give it again: "
            "network=MyNetwork in Python, or --network file.py:MyNetwork."
        )
    if not has_user_network and make_network is not None:
        raise InputError(f"{path} has no network of your own. Leave network out.")
    with reading_policy_file(path):
        return rebuild(agent, make_network, make_trunk)


def rebuild(agent: StoredAgent, make_network: MakeNetwork | None, make_trunk: MakeTrunk) -> Agent:
    """Build the agent that this plain data describes.

    Damaged data may raise any exception, so call this within `reading_policy_file`.
    """
    description = _DEFAULTS | agent.description
    observation_space = load_space(description["observations"], "observations", agent.tensors)
    action_space = load_space(description["actions"], "actions", agent.tensors)
    encoder = _rebuild_encoder(observation_space, description, agent.tensors)
    distribution = distribution_for(action_space, description["distribution"])

    arrays = {}
    for name, array in agent.tensors.items():
        if name.startswith("network."):
            arrays[name.removeprefix("network.")] = array
    trunk = make_trunk(encoder, make_network)
    if trunk is not None and make_network is not None:  # The trunk is the user's own network.
        _require_same_user_network(trunk, arrays)
    architecture = architecture_for(
        encoder,
        trunk,
        distribution,
        hidden=tuple(description["hidden"]),
        critic=description["critic"],
        lstm=description["lstm"],
    )
    return Agent(
        encoder=encoder,
        network=_rebuild_network(architecture, trunk, arrays),
        distribution=distribution,
        origin=_rebuild_origin(description),
        make_network=make_network,
    )


def _rebuild_encoder(
    space: Space[Any], description: dict[str, Any], tensors: dict[str, Array]
) -> Encoder:
    """Build an encoder that normalizes just those parts for which moments were stored."""
    encoder = Encoder(
        space,
        normalize=False,
        images=description["images"],
        for_own_network=description["own_network"],
    )
    for key, part in zip(_moments_keys(encoder), encoder.parts, strict=True):
        count = description[key]
        if count is not None:
            part.start_from(Moments(count, tensors[f"{key}.mean"], tensors[f"{key}.variance"]))
    return encoder


def _require_same_user_network(trunk: Trunk, network_arrays: dict[str, Array]) -> None:
    """Raise `InputError` unless the user's network has the stored trunk's names and shapes."""
    built = trunk.arrays()
    saved = {}
    for name, array in network_arrays.items():
        if name.startswith("trunk."):
            saved[name] = array
    differing_names = mismatches(built, saved)
    if not differing_names:
        return
    name = differing_names[0]
    built_shape = built[name].shape if name in built else "absent"
    saved_shape = saved[name].shape if name in saved else "absent"
    raise InputError(
        "This network is not the one that the policy was trained with: "
        f"{name.removeprefix('trunk.module.')} is {built_shape} in it, and {saved_shape} in the "
        "policy."
    )


def _rebuild_network(
    architecture: Architecture, trunk: Trunk | None, arrays: dict[str, Array]
) -> Network:
    """Build a network with these weights. Raises `ValueError` if they do not fit it."""
    stored_size = 0
    for name, array in arrays.items():
        if not name.startswith("trunk."):
            stored_size += array.size
    # The size is compared first, since a damaged description could ask for any amount of memory.
    if architecture.size == stored_size:
        network = Network(architecture, trunk)
        if not mismatches(network.arrays(), arrays):
            network.load(arrays)
            return network
    raise ValueError("its weights do not match its description")


def _rebuild_origin(description: dict[str, Any]) -> Origin:
    """Read from a description where the agent was trained."""
    if not isinstance(description["env"], str | None):
        raise TypeError("its env is not a name")
    for wrapper in description["wrappers"]:
        if not isinstance(wrapper, str):
            raise TypeError("its wrappers are not names")
    return Origin(
        env=description["env"],
        env_options=restored(dict(description["env_options"])),
        wrappers=tuple(description["wrappers"]),
        frames=int(description["frames"]),
        preprocessing=dict(description["preprocessing"]),
    )


# Comparing spaces


def spaces_match(first: Space[Any], second: Space[Any], *, bounds: bool) -> bool:
    """Say whether two spaces mean the same to a policy. A Box's bounds count only with `bounds`."""
    return _outline(first, bounds=bounds) == _outline(second, bounds=bounds)


def _outline(space: Space[Any], *, bounds: bool) -> tuple[dict[str, Any], dict[str, list[Any]]]:
    """Return what a policy file would store of a space, in a form that `==` can compare.

    That is the space's description, and its arrays as lists, by name. Without `bounds`, the arrays
    that hold a Box's bounds are left out.
    """
    tensors: dict[str, Array] = {}
    description = store_space(space, "", tensors)
    numbers = {}
    for name, array in tensors.items():
        if bounds or not name.endswith((".low", ".high")):
            numbers[name] = array.tolist()
    return description, numbers
