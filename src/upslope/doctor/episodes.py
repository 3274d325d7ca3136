"""The episodes that one run of a script played, as `--compare` records them."""

import math
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from upslope.doctor.recorder.episodes import SUFFIX

_SCORED_SHARE = 0.25
"""A run's score is the mean return of the episodes that ended in this last share of its steps."""

_Play = list[tuple[int, float]]
"""The length and the return of each episode that one process played, in order."""


@dataclass(frozen=True)
class Episodes:
    """One run's episodes, in the order in which they ended."""

    lengths: list[int]
    returns: list[float]
    crashed: bool = False
    processes: list[str] = field(default_factory=list)
    """The process that played each episode. It may be empty if there was only one."""

    @property
    def end_steps(self) -> NDArray[np.int64]:
        """Return how many env steps the run had taken by the end of each episode."""
        return np.cumsum(self.lengths)

    @property
    def score(self) -> float:
        """Return the mean return of the last episodes, or NaN if no episode ended."""
        if not self.returns:
            return math.nan
        end_steps = self.end_steps
        is_scored = end_steps >= (1 - _SCORED_SHARE) * end_steps[-1]
        return float(np.mean(np.array(self.returns)[is_scored]))

    @property
    def varies(self) -> bool:
        """Tell whether the returns differ from one episode to another."""
        return len(set(self.returns)) > 1

    def repeats(self, earlier: "Episodes") -> bool:
        """Tell whether each process played the same episodes as some process of an earlier run.

        One of the two may have got further than the other.

        Which of two processes ends an episode first is a matter of timing, and does not count.
        """
        plays = self._split_by_process()
        earlier_plays = earlier._split_by_process()
        if not plays:
            return not earlier_plays
        for play in plays:
            if not any(_begin_alike(play, earlier_play) for earlier_play in earlier_plays):
                return False
        return True

    def _split_by_process(self) -> list[_Play]:
        plays: dict[str, _Play] = {}
        processes = self.processes or [""] * len(self.returns)
        for process, length, total in zip(processes, self.lengths, self.returns, strict=True):
            plays.setdefault(process, []).append((length, total))
        return list(plays.values())


def _begin_alike(first: _Play, second: _Play) -> bool:
    """Tell whether the shorter of two lists of episodes is the start of the longer."""
    length = min(len(first), len(second))
    return first[:length] == second[:length]


class _LoggedEpisode(NamedTuple):
    end_time: float
    length: int
    total_reward: float
    process: str


def read_episodes(traces: Path, crashed: bool) -> Episodes:
    """Merge the episodes that each process logged, less any with no steps or no finite return."""
    logged = []
    for file in traces.glob(f"*{SUFFIX}"):
        for line in file.read_text().split("\n")[:-1]:  # The very last may be half written.
            end_time, length, total_reward = line.split()
            episode = _LoggedEpisode(float(end_time), int(length), float(total_reward), file.stem)
            if episode.length and math.isfinite(episode.total_reward):
                logged.append(episode)
    logged.sort(key=lambda episode: episode.end_time)

    lengths = []
    returns = []
    processes = []
    for episode in logged:
        lengths.append(episode.length)
        returns.append(episode.total_reward)
        processes.append(episode.process)
    return Episodes(lengths, returns, crashed, processes)
