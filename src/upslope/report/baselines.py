"""`baselines.json`: what `eval --baseline` has measured, for the run's report to draw."""

from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from upslope.files import replace_file
from upslope.stats import Difference
from upslope.storage.folder import BASELINES


class Baseline(BaseModel, frozen=True):
    """How one of the run's policies compared with a baseline, on the same seeds."""

    policy: str
    """The policy's file."""
    step: int
    """How many env steps the run had trained for when the comparison was made."""
    stochastic: bool
    """Whether the policy sampled its actions, or took the likeliest."""
    differences: dict[str, Difference]
    """The policy's lead over the baseline in each metric, such as `return` or `info/cost`."""


def read_baselines(folder: Path) -> dict[str, Baseline]:
    """Read a run's baselines, by name.

    A file that cannot be read counts as empty. It only repeats what `eval` printed, so a report can
    do without it.
    """
    try:
        return TypeAdapter(dict[str, Baseline]).validate_json((folder / BASELINES).read_bytes())
    except (OSError, ValueError):
        return {}


def add_baseline(folder: Path, name: str, baseline: Baseline) -> None:
    """Record a baseline in a run's folder, in place of any earlier one of the same name."""
    baselines = read_baselines(folder)
    baselines[name] = baseline
    replace_file(folder / BASELINES, TypeAdapter(dict[str, Baseline]).dump_json(baselines))
