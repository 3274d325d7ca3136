"""Finds a replay memory from which only the newest steps are drawn, or only the oldest.

A *row* is one replayed step in a loss. It can be dated if only one env step began in its state, and
its *age* is then the number of training steps that were taken between that step and the loss.
"""

from dataclasses import dataclass

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.replay import Replay
from upslope.doctor.analysis.sites import settings_sites, storing_sites
from upslope.doctor.analysis.trace import Array, Site
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.portable.wording import counted


@dataclass(frozen=True, kw_only=True)
class _DatedRows:
    """The replayed rows that could be dated. All times are counted in training steps."""

    ages: Array
    newest_step: int
    """When the newest of them was played."""
    total_steps: int
    """When the last of them was replayed."""

    @property
    def memory_size(self) -> int:
        """How many steps a memory must hold for the oldest row to be in it."""
        return int(self.ages.max()) + 1


def check(facts: Facts) -> Result:
    """Check that both old and new steps are replayed."""
    replay = facts.replay
    assert replay is not None
    rows = _date_late_rows(facts, replay)
    if rows is None:
        return Skip("too few rows of the loss could be told to be one env step")

    first_regression = replay.audited_regressions[0]
    loss_site = first_regression.error.site  # The line that compares the values with the targets.
    if _memory_is_small(facts, rows):
        if facts.play.improves:
            return Skip("the memory is very small, but the returns rise")
        return _small_memory_fault(facts, rows, loss_site)
    if fault := _new_steps_never_replayed(facts, rows, loss_site):
        return fault
    return Pass(
        measured=f"after {rows.total_steps:,} steps, replayed rows are from {rows.ages.min():,} to "
        f"{rows.ages.max():,} steps old",
        evidence={"oldest": rows.memory_size, "steps": rows.total_steps},
    )


def _date_late_rows(facts: Facts, replay: Replay) -> _DatedRows | None:
    """Work out how old the replayed steps were, in the later half of the run.

    A replayed step's age is known only if just one env step began in its state. Return None if that
    holds for too few of them.
    """
    # For each env step, this counts the steps so far, without those of any evaluation.
    training_steps_at = np.cumsum(facts.play.is_training)
    # A batch's `end` is the number of env steps that were taken before it.
    steps_before_last_batch = replay.batches[-1].end
    ages = []
    is_dated = []
    newest_step = 0
    for batch in replay.batches:
        if batch.end < steps_before_last_batch / 2:
            continue
        dated_steps = batch.steps[batch.is_unique]
        played_at = training_steps_at[dated_steps]
        replayed_at = training_steps_at[batch.end - 1]
        ages.append(replayed_at - played_at)
        is_dated.append(batch.is_unique)
        newest_step = int(played_at.max(initial=newest_step))

    all_ages = np.concatenate(ages)
    dated_share = np.concatenate(is_dated).mean()
    if len(all_ages) < thresholds.MIN_STEPS or dated_share < thresholds.MOST_ROWS:
        return None
    total_steps = int(training_steps_at[steps_before_last_batch - 1])
    return _DatedRows(ages=all_ages, newest_step=newest_step, total_steps=total_steps)


def _memory_is_small(facts: Facts, rows: _DatedRows) -> bool:
    """Tell whether all rows are recent, in a run that is long enough to have had older ones."""
    if rows.memory_size > thresholds.SMALL_MEMORY:
        return False
    run_is_long = rows.total_steps > 3 * max(rows.memory_size, thresholds.MIN_CHOICES)
    # With many envs, even the latest steps differ from each other.
    has_few_envs = len(np.unique(facts.steps.env_indices)) < thresholds.MIN_STATES
    return run_is_long and has_few_envs


def _small_memory_fault(facts: Facts, rows: _DatedRows, loss_site: Site | None) -> Fault:
    better_size = max(10_000, 100 * rows.memory_size)
    return Fault(
        message="the network learns only from its latest steps",
        measured=f"after {rows.total_steps:,} steps, none of {len(rows.ages):,} replayed rows is "
        f"more than {counted(rows.memory_size, 'step')} old",
        evidence={"oldest": rows.memory_size, "steps": rows.total_steps},
        sites=[*_capacity_sites(facts, rows.memory_size), loss_site],
        severity="warning",
        fix=f"Sample at random from the last {better_size:,} steps or more.",
    )


def _capacity_sites(facts: Facts, memory_size: int) -> list[Site]:
    """Return the lines that define a number equal to the memory's size, or just above it."""
    if memory_size <= 2:  # A 1 or a 2 is in every script, so finding one would mean nothing.
        return []
    # The number is looked for among those that these lines depend on.
    uses = [*storing_sites(facts), facts.steps[0].site, *settings_sites(facts)]
    # The very oldest steps in the memory may never have been drawn.
    for capacity in (memory_size, memory_size + 1, memory_size + 2):
        if sites := facts.definitions.of_value(capacity, uses):
            return sites
    return []


def _new_steps_never_replayed(
    facts: Facts, rows: _DatedRows, loss_site: Site | None
) -> Fault | None:
    """Report rows that all come from the first third of the run, and from long ago."""
    steps_left_out = rows.total_steps - rows.newest_step
    if rows.newest_step >= rows.total_steps / 3 or steps_left_out <= thresholds.SMALL_MEMORY:
        return None
    return Fault(
        message="new steps are never replayed",
        measured=f"after {rows.total_steps:,} steps, all of {len(rows.ages):,} replayed rows are "
        f"from the first {rows.newest_step:,}",
        evidence={"newest": rows.newest_step, "steps": rows.total_steps},
        sites=[*storing_sites(facts)[:1], loss_site],
        severity="warning",
        fix="Keep adding steps when the memory is full, and sample from all of it.",
        around=True,  # The report also shows the lines around the sites.
    )


RULE = Rule(
    name="replay-memory",
    family="Settings",
    tier="value-based",
    needs=(needs.replay,),
    summary="Only the newest steps are replayed, or only the oldest",
    verified="both old and new steps are replayed",
    measures="The age of each replayed row, in the later half of what was seen. A memory of 500 "
    "steps or fewer counts as small, unless there are eight envs or more, or the returns rise.",
    why="Steps that follow each other are nearly alike. A network that sees only the latest ones "
    "fits them and forgets the rest. One that sees only the first never learns what its improving "
    "policy finds.",
    fix="Keep tens of thousands of steps, and sample from all of them at random.",
    bad="memory = deque(maxlen=100)",
    good="memory = deque(maxlen=50_000)",
    check=check,
)
