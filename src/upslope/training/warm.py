"""A trained agent on another env: whether it fits, and the warm start of `init`."""

from upslope.config.algorithms import Algorithm
from upslope.envs.interface import Envs
from upslope.errors import InputError
from upslope.policy.agent import Agent
from upslope.policy.observations import Layout, top_of
from upslope.policy.spaces import alike


def check_spaces(agent: Agent, envs: Envs) -> None:
    """An observation's bounds play no part in a policy, unless it is an image. An action's set its
    scale."""
    for role, own, given, bounds in [
        ("observation", agent.encoder.space, envs.observation_space, False),
        ("action", agent.distribution.space, envs.action_space, True),
    ]:
        if not alike(own, given, bounds=bounds):
            raise InputError(
                f"The policy's {role} space is {own!s:.200}, but that of {envs.label} is "
                f"{given!s:.200}. Use an env with the spaces that it was trained on."
            )
    leaves = list(Layout(envs.observation_space).leaves.values())
    for index, image in agent.encoder.images.items():
        if (top := top_of(leaves[index])) != image.top:
            raise InputError(
                f"The policy reads pixels from 0 to {image.top:g}, but those of {envs.label} run "
                f"to {top:g}. Scale them with a gymnasium.ObservationWrapper."
            )


def inherit(settings: Algorithm, init: Agent) -> Algorithm:
    """The settings that shape a policy come from `init`. Any that is given must agree."""
    shaped: dict[str, object] = {
        "hidden": init.network.architecture.hidden,
        "distribution": init.distribution.name,
        "frames": init.origin.frames,
    }
    if init.encoder.can_normalize:
        shaped["normalize_observations"] = bool(init.encoder.tallies)
    for name, value in shaped.items():
        given = getattr(settings, name)
        if name in settings.model_fields_set and given not in (value, "auto"):
            raise InputError(
                f"{name} is {given}, but the init policy was made with {value}. Leave {name} out."
            )
    return settings.replace(**shaped)


def copy(init: Agent, agent: Agent) -> None:
    """The weights and the statistics, so that `agent` acts just as `init` does. A critic that
    `init` lacks starts afresh."""
    for source, target in zip(init.encoder.parts, agent.encoder.parts, strict=True):
        if source.moments is not None:
            target.start_from(source.moments)
    theirs, ours = init.network.state_dict(), agent.network.state_dict()
    for name in sorted({*theirs, *ours}):
        fits = name in theirs and name in ours and theirs[name].shape == ours[name].shape
        if not fits and not name.startswith("critic."):
            raise InputError(
                f"The network is not the one that the init policy has: they differ at {name}. "
                "Leave network out, or give the same one."
            )
    agent.network.load_state_dict(theirs, strict=False)
