"""Finds the threads that learn, and joins each with the threads that play for it."""

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.trace import Trace, read


def find_learners(traces: list[Trace]) -> list[Facts]:
    """The busiest first. If no thread learns, the one that computes the most."""
    peers: list[Facts] = []
    peers += (Facts(trace, peers) for trace in traces)
    learners = [facts for facts in peers if facts.trace.backwards]
    if not learners:
        return [
            max(peers, key=lambda facts: (len(facts.trace.optimizer_steps), len(facts.trace.ops)))
        ]
    learners.sort(key=lambda facts: (not facts.trace.env_steps, -len(facts.trace.backwards)))
    first = learners[0]
    actors = [trace for trace in traces if trace.env_steps and not trace.backwards]
    if actors and not (first.trace.env_steps and _matched_share(first) > 0.5):
        joined = Facts(read(*first.trace.files, *(trace.files[0] for trace in actors)), peers)
        if not first.trace.env_steps or _matched_share(joined) > _matched_share(first):
            peers[peers.index(first)] = joined
            return [joined]
    return learners


def _matched_share(facts: Facts) -> float:
    rows = sum(len(batch.rows) for batch in facts.batches)
    return sum(int((batch.steps >= 0).sum()) for batch in facts.batches) / rows if rows else 1
