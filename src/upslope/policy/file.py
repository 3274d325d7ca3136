"""The policy file: safetensors, with a JSON description in its header. See docs/files.md."""

import json
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import safetensors.numpy
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Space, Tuple
from safetensors import safe_open

from upslope.arrays import Array
from upslope.config.env_options import restored, stored
from upslope.errors import InputError, describe
from upslope.files import replace_file
from upslope.policy.distributions import Joint, distribution_for
from upslope.policy.model import (
    Agent,
    MakeNetwork,
    Network,
    Origin,
    Snapshot,
    Trunk,
    architecture_for,
    mismatches,
)
from upslope.policy.normalization import Moments
from upslope.policy.observation_encoder import Encoder

FORMAT = 2
"""The newest. A policy that format 1 can hold is still written in it."""
HEADER_KEY = "upslope"

_OPTIONAL: dict[str, Any] = {
    "images": [],
    "own_network": False,
    "frames": 1,
    "preprocessing": {},
    "lstm": 0,
    "wrappers": [],
}
"""What the absence of these keys means."""

MakeTrunk = Callable[[Encoder, MakeNetwork | None], Trunk | None]
"""`backends.make_trunk`. It is passed in, since this package knows nothing of torch."""


class StoredAgent(NamedTuple):
    """An agent as plain data."""

    description: dict[str, Any]
    tensors: dict[str, Array]


class DamagedError(InputError):
    """The file is not as Upslope wrote it."""


def write_stored(agent: StoredAgent, path: Path) -> None:
    description = json.dumps({**agent.description, "checksum": _checksum(agent)})
    tensors = {name: np.asarray(array, order="C") for name, array in agent.tensors.items()}
    replace_file(path, safetensors.numpy.save(tensors, {HEADER_KEY: description}))


def read_stored(path: Path) -> StoredAgent:
    with reading_policy_file(path), safe_open(path, framework="numpy") as file:
        description = json.loads((file.metadata() or {})[HEADER_KEY])
        if description["format"] > FORMAT:
            raise InputError(
                f"{path} has format {description['format']}, and this Upslope reads up to "
                f"{FORMAT}. Upgrade Upslope."
            )
        agent = StoredAgent(description, {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
        if description.pop("checksum", None) not in (None, _checksum(agent)):
            raise ValueError("its contents do not match its checksum")
    return agent


def open_agent(
    agent: StoredAgent, path: Path, make_network: MakeNetwork | None, make_trunk: MakeTrunk
) -> Agent:
    """`rebuild`, for what was read from `path`."""
    if make_network is None and agent.description.get("own_network"):
        raise InputError(
            f"{path} was trained with a network of your own. Give it again: "
            "network=MyNetwork in Python, or --network file.py:MyNetwork."
        )
    if make_network is not None and not agent.description.get("own_network"):
        raise InputError(f"{path} has no network of your own. Leave network out.")
    with reading_policy_file(path):
        return rebuild(agent, make_network, make_trunk)


@contextmanager
def reading_policy_file(path: Path) -> Iterator[None]:
    """What the file holds may be anything, and so may the way in which reading it fails."""
    try:
        yield
    except InputError:
        raise
    except Exception as error:
        raise DamagedError(
            f"{path} is damaged, or is not an Upslope policy ({describe(error):.200}). "
            "Give a run folder, or a file that Policy.save wrote."
        ) from error


def store(agent: Agent) -> StoredAgent:
    untrained = agent.network.untrained(frozen=True) | agent.network.untrained(frozen=False)
    return store_snapshot(agent, agent.snapshot(), untrained)


def store_snapshot(agent: Agent, snapshot: Snapshot, untrained: dict[str, Array]) -> StoredAgent:
    """The agent as it was when these copies were made. It works after a GPU has failed."""
    encoder, origin = agent.encoder, agent.origin
    entries = agent.network.unflatten(snapshot.parameters) | untrained
    tensors = {f"network.{name}": array for name, array in entries.items()}
    description = {
        "format": 1,
        "observations": store_space(encoder.space, "observations", tensors),
        "actions": store_space(agent.distribution.space, "actions", tensors),
        "distribution": agent.distribution.name,
        "hidden": agent.network.architecture.hidden,
        "critic": agent.network.architecture.critic,
        "images": list(encoder.images),
        "own_network": agent.make_network is not None,
        "env": origin.env,
        "env_options": stored(origin.env_options),
        "frames": origin.frames,
        "preprocessing": origin.preprocessing,
    }
    lstm = agent.network.architecture.lstm
    if lstm or origin.wrappers or isinstance(agent.distribution, Joint):
        description |= {"format": 2, "lstm": lstm, "wrappers": list(origin.wrappers)}
    for key, moments in zip(_moments_keys(encoder), snapshot.moments, strict=True):
        description[key] = None if moments is None else moments.count
        if moments is not None:
            tensors |= {f"{key}.mean": moments.mean, f"{key}.variance": moments.variance}
    return StoredAgent(description, tensors)


def rebuild(agent: StoredAgent, make_network: MakeNetwork | None, make_trunk: MakeTrunk) -> Agent:
    description, tensors = _OPTIONAL | agent.description, agent.tensors
    observations, actions = (
        load_space(description[role], role, tensors) for role in ("observations", "actions")
    )
    encoder = Encoder(
        observations,
        normalize=False,
        images=description["images"],
        for_own_network=description["own_network"],
    )
    for key, part in zip(_moments_keys(encoder), encoder.parts, strict=True):
        if (count := description[key]) is not None:
            part.start_from(Moments(count, tensors[f"{key}.mean"], tensors[f"{key}.variance"]))
    distribution = distribution_for(actions, description["distribution"])
    arrays = {
        name.removeprefix("network."): array
        for name, array in tensors.items()
        if name.startswith("network.")
    }
    of_trunk = {name: array for name, array in arrays.items() if name.startswith("trunk.")}
    trunk = make_trunk(encoder, make_network)
    if trunk is not None and make_network is not None:
        _check_user_trunk(trunk.arrays(), of_trunk)
    shape = (tuple(description["hidden"]), description["critic"], description["lstm"])
    architecture = architecture_for(encoder, trunk, distribution, *shape)
    # The size is compared first, since a damaged description could ask for any amount of memory.
    stored_size = sum(array.size for name, array in arrays.items() if name not in of_trunk)
    network = Network(architecture, trunk) if architecture.size == stored_size else None
    if network is None or mismatches(network.arrays(), arrays):
        raise ValueError("its weights do not match its description")
    network.load(arrays)
    if not isinstance(description["env"], str | None):
        raise TypeError("its env is not a name")
    if not all(isinstance(name, str) for name in description["wrappers"]):
        raise TypeError("its wrappers are not names")
    origin = Origin(
        env=description["env"],
        env_options=restored(dict(description["env_options"])),
        wrappers=tuple(description["wrappers"]),
        frames=int(description["frames"]),
        preprocessing=dict(description["preprocessing"]),
    )
    return Agent(
        encoder=encoder,
        network=network,
        distribution=distribution,
        origin=origin,
        make_network=make_network,
    )


def _checksum(agent: StoredAgent) -> int:
    """It leaves out the env's name, which may have to be edited once its file has moved."""
    checksum = zlib.crc32(json.dumps({**agent.description, "env": None}, sort_keys=True).encode())
    for name, array in sorted(agent.tensors.items()):
        checksum = zlib.crc32(f"{name} {array.dtype} {list(array.shape)}".encode(), checksum)
        checksum = zlib.crc32(array.tobytes(), checksum)
    return checksum


def _moments_keys(encoder: Encoder) -> list[str]:
    if not encoder.layout.nested:
        return ["moments"]
    return [f"moments.{index}" for index in range(len(encoder.parts))]


def _check_user_trunk(built: dict[str, Array], saved: dict[str, Array]) -> None:
    for name in mismatches(built, saved):
        now, then = (side[name].shape if name in side else "absent" for side in (built, saved))
        raise InputError(
            "This network is not the one that the policy was trained with: "
            f"{name.removeprefix('trunk.module.')} is {now} in it, and {then} in the policy."
        )


def store_space(space: Space[Any], name: str, tensors: dict[str, Array]) -> dict[str, Any]:
    """A description. Arrays go into `tensors`, under `name`, since JSON has no infinity."""
    if isinstance(space, Dict | Tuple):
        children = space.values() if isinstance(space, Dict) else space
        parts = [store_space(child, f"{name}.{i}", tensors) for i, child in enumerate(children)]
        if isinstance(space, Dict):
            return {"type": "Dict", "keys": list(space), "spaces": parts}
        return {"type": "Tuple", "spaces": parts}
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    if isinstance(space, MultiDiscrete):
        tensors[f"{name}.n"], tensors[f"{name}.start"] = np.ravel(space.nvec), np.ravel(space.start)
        return {"type": "MultiDiscrete", "shape": space.shape}
    if isinstance(space, Box):
        tensors[f"{name}.low"], tensors[f"{name}.high"] = np.ravel(space.low), np.ravel(space.high)
        return {"type": "Box", "shape": space.shape}
    kind = "MultiBinary" if isinstance(space, MultiBinary) else type(space).__name__
    return {"type": kind, "shape": space.shape}


def load_space(stored: dict[str, Any], name: str, tensors: dict[str, Array]) -> Space[Any]:
    def arrays(*roles: str) -> list[Array]:
        return [tensors[f"{name}.{role}"].reshape(stored["shape"]) for role in roles]

    children = enumerate(stored.get("spaces", ()))
    parts = [load_space(child, f"{name}.{i}", tensors) for i, child in children]
    match stored["type"]:
        case "Dict":
            return Dict(list(zip(stored["keys"], parts, strict=True)))
        case "Tuple":
            return Tuple(parts)
        case "Discrete":
            return Discrete(stored["n"], start=stored["start"])
        case "MultiDiscrete":
            counts, starts = arrays("n", "start")
            return MultiDiscrete(counts, counts.dtype.type, start=starts)
        case "MultiBinary":
            return MultiBinary(stored["shape"][0] if len(stored["shape"]) == 1 else stored["shape"])
        case "Box":
            low, high = arrays("low", "high")
            return Box(low, high, dtype=low.dtype.type)
    raise ValueError(f"it holds a space of the unknown type {stored['type']!r}")


def alike(first: Space[Any], second: Space[Any], *, bounds: bool) -> bool:
    """Whether the two mean the same to a policy, with or without a Box's bounds."""

    def outline(space: Space[Any]) -> object:
        tensors: dict[str, Array] = {}
        description = store_space(space, "", tensors)
        skipped = () if bounds else (".low", ".high")
        return description, {k: v.tolist() for k, v in tensors.items() if not k.endswith(skipped)}

    return outline(first) == outline(second)
