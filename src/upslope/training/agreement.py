"""What ranks have to agree on before they train together."""

import warnings

from upslope.errors import InputError
from upslope.policy.agent import Agent
from upslope.ranks import Ranks
from upslope.settings.algorithms import A3C
from upslope.settings.job import Job
from upslope.wording import counted


def shared_by(ranks: Ranks, job: Job) -> Job:
    """Resolve `ranks`."""
    if ranks.count > 1 and isinstance(job.algorithm, A3C):
        raise InputError("A3C starts workers of its own. Run it without torchrun, or use A2C.")
    if job.ranks and job.ranks != ranks.count and ranks.first:
        warnings.warn(
            f"These settings are from a run of {counted(job.ranks, 'rank')}, and this one has "
            f"{ranks.count}, so its batches differ. For the same, give torchrun that number.",
            stacklevel=1,
        )
    return job.replace(ranks=ranks.count if ranks.count > 1 else None)


def require_same_run(job: Job, agent: Agent, ranks: Ranks) -> None:
    """Ranks that disagree would wait for each other for ever. Paths and workers may differ."""
    free = ("env", "env_options", "network", "init", "env_workers", "device")
    own = {name: value for name, value in job.flat().items() if name not in free}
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
