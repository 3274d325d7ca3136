"""What ranks have to agree on before they train together."""

import warnings

from upslope.config.algorithms import A3C
from upslope.config.run import RunConfig
from upslope.errors import InputError
from upslope.policy.agent import Agent
from upslope.ranks import Ranks
from upslope.text import counted


def shared_by(ranks: Ranks, config: RunConfig) -> RunConfig:
    """Resolve `ranks`."""
    if ranks.count > 1 and isinstance(config.algorithm, A3C):
        raise InputError("A3C starts workers of its own. Run it without torchrun, or use A2C.")
    if config.ranks and config.ranks != ranks.count and ranks.first:
        warnings.warn(
            f"These settings are from a run of {counted(config.ranks, 'rank')}, and this one has "
            f"{ranks.count}, so its batches differ. For the same, give torchrun that number.",
            stacklevel=1,
        )
    return config.replace(ranks=ranks.count if ranks.count > 1 else None)


def require_same_run(config: RunConfig, agent: Agent, ranks: Ranks) -> None:
    """Ranks that disagree would wait for each other for ever. Paths and workers may differ."""
    free = ("env", "env_options", "network", "init", "env_workers", "device")
    own = {name: value for name, value in config.flat().items() if name not in free}
    flat = agent.network.flat
    own |= {"the number of weights": len(flat), "the kind of device": flat.device.type}
    first, *others = ranks.gather(own)
    for rank, settings in enumerate(others, 1):
        for name, value in first.items():
            if settings.get(name) != value:
                raise InputError(
                    f"{name} is {value} on rank 0, and {settings.get(name)} on rank {rank}. Give "
                    "every rank the same env and settings: each derives its own env seeds."
                )
