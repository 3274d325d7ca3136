"""Only the newest steps are replayed, or only the oldest."""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.sites import storing_sites
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.text import counted


def check(facts: Facts) -> Result:
    replay = facts.replay
    assert replay is not None
    taken = np.cumsum(facts.play.is_training)
    late = [each for each in replay.batches if each.end >= replay.batches[-1].end / 2]
    ages = np.concatenate(
        [taken[each.end - 1] - taken[each.steps[each.is_unique]] for each in late]
    )
    known = np.concatenate([each.is_unique for each in late])
    if len(ages) < thresholds.MIN_STEPS or known.mean() < thresholds.MOST_ROWS:
        return Skip("too few rows of the loss could be told to be one env step")
    held, total = int(ages.max()) + 1, int(taken[late[-1].end - 1])
    newest = max(int(taken[each.steps[each.is_unique]].max(initial=0)) for each in late)
    stores = storing_sites(facts)
    envs = len(np.unique(facts.steps.env_indices))
    if (
        held <= thresholds.SMALL_MEMORY
        and total > 3 * max(held, thresholds.MIN_CHOICES)
        and envs < thresholds.MIN_STATES
    ):
        if facts.play.improves:
            return Skip("the memory is very small, but the returns rise")
        uses = [
            *stores,
            facts.steps[0].site,
            *(step.built_at for step in facts.trace.optimizer_steps[:1]),
        ]
        sizes = (
            facts.definitions.of_value(size, uses)
            for size in (held, held + 1, held + 2)
            if held > 2
        )
        return Fault(
            "the network learns only from its latest steps",
            f"after {total:,} steps, none of {len(ages):,} replayed rows is more than "
            f"{counted(held, 'step')} old",
            {"oldest": held, "steps": total},
            [*next(filter(None, sizes), []), replay.ours[0].error.site],
            severity="warning",
            fix=f"Sample at random from the last {max(10_000, 100 * held):,} steps or more.",
        )
    if newest < total / 3 and total - newest > thresholds.SMALL_MEMORY:
        return Fault(
            "new steps are never replayed",
            f"after {total:,} steps, all of {len(ages):,} replayed rows are from the first "
            f"{newest:,}",
            {"newest": newest, "steps": total},
            [*stores[:1], replay.ours[0].error.site],
            severity="warning",
            fix="Keep adding steps when the memory is full, and sample from all of it.",
            around=True,
        )
    return Pass(
        f"after {total:,} steps, replayed rows are from {ages.min():,} to {held - 1:,} steps old",
        {"oldest": held, "steps": total},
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
