"""The policy file: safetensors, with a JSON description in its header. See docs/files.md."""

import json
from pathlib import Path
from typing import Any

import numpy as np
import safetensors.numpy
import torch
from gymnasium.spaces import Box, Discrete
from safetensors import SafetensorError, safe_open

from upslope.arrays import Array
from upslope.errors import InputError, RunError, describe
from upslope.policy.agent import Agent, architecture_for
from upslope.policy.distributions import distribution_for
from upslope.policy.moments import Moments
from upslope.policy.network import Network
from upslope.policy.observations import encoder_for
from upslope.settings.options import restored, stored

FORMAT = 1
HEADER_KEY = "upslope"


def write_agent(agent: Agent, path: Path) -> None:
    """Write beside the path and then rename, so that an earlier file is never half replaced."""
    weights = agent.network.state_dict()
    tensors = {f"network.{name}": part.cpu().contiguous().numpy() for name, part in weights.items()}
    moments = agent.encoder.moments
    if moments is not None:
        tensors |= {"moments.mean": moments.mean, "moments.variance": moments.variance}
    description = {
        "format": FORMAT,
        "observations": _store_space("observations", agent.encoder.space, tensors),
        "actions": _store_space("actions", agent.distribution.space, tensors),
        "distribution": agent.distribution.name,
        "hidden": agent.network.architecture.hidden,
        "critic": agent.network.architecture.critic,
        "moments": None if moments is None else moments.count,
        "env": agent.env,
        "env_options": stored(agent.env_options),
    }
    partial = path.parent / f"{path.name}.partial"
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        partial.write_bytes(safetensors.numpy.save(tensors, {HEADER_KEY: json.dumps(description)}))
        partial.replace(path)
    except OSError as error:
        raise RunError(f"The policy cannot be saved as {path}: {error.strerror}.") from error


def read_agent(path: Path) -> Agent:
    try:
        with safe_open(path, framework="numpy") as file:
            description = json.loads((file.metadata() or {})[HEADER_KEY])
            if description["format"] > FORMAT:
                raise InputError(
                    f"{path} has format {description['format']}, and this Upslope reads up to "
                    f"{FORMAT}. Upgrade Upslope."
                )
            return _rebuild(description, {name: file.get_tensor(name) for name in file.keys()})  # noqa: SIM118
    except (OSError, SafetensorError, KeyError, TypeError, ValueError, RuntimeError) as error:
        raise InputError(
            f"{path} is damaged, or is not an Upslope policy ({describe(error):.200}). "
            "Give a run folder, or a file that Policy.save wrote."
        ) from error


def _rebuild(description: dict[str, Any], tensors: dict[str, Array]) -> Agent:
    count = description["moments"]
    encoder = encoder_for(_load_space("observations", description, tensors), count is not None)
    if count is not None:
        encoder.moments = Moments(count, tensors["moments.mean"], tensors["moments.variance"])
    actions = _load_space("actions", description, tensors)
    distribution = distribution_for(actions, description["distribution"])
    hidden = tuple(description["hidden"])
    architecture = architecture_for(encoder, distribution, hidden, description["critic"])
    weights = {
        name.removeprefix("network."): torch.tensor(array)
        for name, array in tensors.items()
        if name.startswith("network.")
    }
    if architecture.size != sum(tensor.numel() for tensor in weights.values()):
        raise ValueError("its weights do not match its description")
    with torch.random.fork_rng(devices=[]):  # Loading must not advance the caller's generator.
        network = Network(architecture)
    network.load_state_dict(weights)
    if not isinstance(description["env"], str | None):
        raise TypeError("its env is not a name")
    return Agent(
        encoder=encoder,
        network=network,
        distribution=distribution,
        env=description["env"],
        env_options=restored(dict(description["env_options"])),
    )


def _store_space(
    role: str, space: Box | Discrete[Any], tensors: dict[str, Array]
) -> dict[str, Any]:
    if isinstance(space, Discrete):
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start)}
    # Bounds go among the tensors, since JSON has no infinity.
    tensors[f"{role}.low"] = np.ravel(space.low)
    tensors[f"{role}.high"] = np.ravel(space.high)
    return {"type": "Box", "shape": space.shape}


def _load_space(
    role: str, description: dict[str, Any], tensors: dict[str, Array]
) -> Box | Discrete[Any]:
    space = description[role]
    if space["type"] == "Discrete":
        return Discrete(space["n"], start=space["start"])
    low, high = (tensors[f"{role}.{bound}"].reshape(space["shape"]) for bound in ("low", "high"))
    return Box(low, high, dtype=low.dtype.type)
