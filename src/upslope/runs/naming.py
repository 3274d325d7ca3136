"""What a run's settings say of its env, its network and its init. Nothing is imported to tell."""

from copy import deepcopy
from os import PathLike
from typing import Any

from upslope.errors import refusing
from upslope.paths import fixed
from upslope.settings.job import UNNAMED, Job
from upslope.settings.options import can_store


def described(job: Job, env: object, network: object, init: object) -> Job:
    """The job, with names that find each again from any folder."""
    # A copy, since the env may change a list that it is given.
    options = {
        name: deepcopy(value) if can_store({name: value}) else UNNAMED
        for name, value in job.env_options.items()
    }
    if isinstance(init, str | PathLike) and init != UNNAMED:
        init = str(fixed(init))
    job = job.replace(env_options=options)
    return job.replace(
        env=absolute(env) if isinstance(env, str) and not unnamed_options(job) else None,
        network=_or_unnamed(absolute(network) if isinstance(network, str) else network),
        init=_or_unnamed(init),
    )


def absolute(name: str) -> str:
    location, _, member = name.strip().rpartition(":")
    if location.endswith(".py"):
        with refusing(f"{location} is no path"):
            return f"{fixed(location)}:{member}"
    return name.strip()


def unnamed_options(job: Job) -> list[str]:
    options = job.env_options.items()
    return [name for name, value in options if isinstance(value, str) and value == UNNAMED]


def _or_unnamed(name: Any) -> str | None:
    return name if isinstance(name, str | None) else UNNAMED
