"""Resumes one run from the command line. `resume` does that, and so does each job of `--seeds`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import upslope
from upslope.cli.terminal import training_progress
from upslope.config.run import RunConfig
from upslope.parallel.ranks import Ranks
from upslope.storage.folder import read_run_config


@dataclass(frozen=True)
class ResumeFlags:
    """What the user has given in place of a run's recorded settings. None keeps the run's own."""

    steps: str | None = None
    """A new total, as it was typed."""
    env: str | None = None
    network: str | None = None
    wrappers: Sequence[str] | None = None
    eval_env: str | None = None
    env_options: dict[str, Any] = field(default_factory=dict)
    eval_env_options: dict[str, Any] = field(default_factory=dict)
    """These two are laid over the run's own options."""


def resume_with_progress(folder: Path, overrides: ResumeFlags, ranks: Ranks) -> "upslope.Run":
    """Train the run in the folder to its end, showing its progress."""
    config = _read_config_on_first_rank(folder, ranks)
    steps = None
    if overrides.steps is not None:
        steps = config.replace(steps=overrides.steps).steps  # Reads and checks text such as `1e6`.
    eval_options = None
    if overrides.eval_env_options:
        eval_options = (config.eval_env_options or {}) | overrides.eval_env_options
    with training_progress(steps or config.steps) as show_row:
        return upslope.resume(
            folder,
            steps=steps,
            env=overrides.env,
            network=overrides.network,
            env_options=config.env_options | overrides.env_options,
            wrappers=overrides.wrappers,
            eval_env=overrides.eval_env,
            eval_env_options=eval_options,
            on_update=show_row if ranks.is_first else None,
        )


def _read_config_on_first_rank(folder: Path, ranks: Ranks) -> RunConfig:
    """Return the run's config. Under `torchrun`, the first process reads it for all, since the
    others may be on machines that do not see the folder."""
    own_config = read_run_config(folder) if ranks.is_first else None
    config_by_rank = ranks.gather(own_config)
    config = config_by_rank[0]
    assert config is not None
    return config
