"""What ranks share besides gradients, so that each counts and normalizes as one process would."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import reduce

from upslope.policy.normalization import Moments
from upslope.ranks import Ranks
from upslope.storage.logs import RECENT
from upslope.training.state import State


@contextmanager
def pooling(state: State, ranks: Ranks) -> Iterator[None]:
    """Afterwards, each rank has the steps, episodes and statistics that any added within it."""
    if ranks.count == 1:
        yield
        return
    episodes, tallies = state.episodes, state.tallies
    step, count, recent = state.step, episodes.count, list(episodes.recent)
    totals = [tally.read() for tally in tallies]
    episodes.recent.clear()
    for tally, total in zip(tallies, totals, strict=True):
        tally.write(Moments.empty(*total.mean.shape))

    yield

    added = [tally.read() for tally in tallies]
    own = state.step - step, episodes.count - count, list(episodes.recent), added
    steps, counts, ended, moments = zip(*ranks.gather(own), strict=True)
    state.step, episodes.count = step + sum(steps), count + sum(counts)
    # Each rank's last episodes take turns, so that the recent ones are not all from one rank.
    turns = [some[-back] for back in range(RECENT, 0, -1) for some in ended if len(some) >= back]
    episodes.recent.clear()
    episodes.recent.extend(recent + turns)
    for tally, total, parts in zip(tallies, totals, zip(*moments, strict=True), strict=True):
        tally.write(reduce(Moments.merged, parts, total))
