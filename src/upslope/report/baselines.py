"""`baselines.json`: what `eval --baseline` has measured, for the run's report to draw."""

from pathlib import Path

from pydantic import BaseModel, TypeAdapter

from upslope.files import replace_file
from upslope.stats import Difference
from upslope.storage.folder import BASELINES


class Baseline(BaseModel, frozen=True):
    policy: str
    """The file that it was compared with."""
    step: int
    """How far the run had trained then."""
    stochastic: bool
    differences: dict[str, Difference]
    """By a row's key."""


def read_baselines(folder: Path) -> dict[str, Baseline]:
    """By name. The file only repeats what `eval` printed, so a report can do without it."""
    try:
        return TypeAdapter(dict[str, Baseline]).validate_json((folder / BASELINES).read_bytes())
    except (OSError, ValueError):
        return {}


def add_baseline(folder: Path, name: str, baseline: Baseline) -> None:
    baselines = read_baselines(folder) | {name: baseline}
    replace_file(folder / BASELINES, TypeAdapter(dict[str, Baseline]).dump_json(baselines))
