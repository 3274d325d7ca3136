"""Which of a script's threads learn, and which only play for a learner?

Each thread or process has a trace of its own. A *learner* makes backward passes, and an *actor*
steps an env and makes none. If a learner's losses hold the actors' steps, their traces are read as
one, so that the learner's facts have the env in them.
"""

from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.trace import Trace, read


def find_learners(traces: list[Trace]) -> list[Facts]:
    """Return the facts of each thread or process that trains a network, the main one first.

    `traces` has one recording for each thread or process. Some scripts step their envs in worker
    threads, and train in another. If the main learner trains on such workers' steps, their
    recordings are merged with its own, and only that merged learner is returned. If no thread
    trains at all, this returns the facts of the one that computes the most.
    """
    peers: list[Facts] = []
    learners = []
    actor_files = []
    for trace in traces:
        facts = Facts(trace, peers)
        peers.append(facts)
        if facts.trace.backwards:
            learners.append(facts)
        if trace.env_steps and not trace.backwards:
            actor_files.append(trace.files[0])
    if not learners:
        return [max(peers, key=_work_done)]
    learners.sort(key=_precedence, reverse=True)
    if not actor_files:
        return learners

    leader = learners[0]
    leader_plays = bool(leader.trace.env_steps)
    if leader_plays and _matched_share(leader) > 0.5:
        return learners  # It learns mostly from its own steps.
    joined = Facts(read(*leader.trace.files, *actor_files), peers)
    if leader_plays and _matched_share(joined) <= _matched_share(leader):
        return learners  # The actors' steps explain no more of its losses, so they only evaluate.
    peers[peers.index(leader)] = joined
    return [joined]


def _work_done(facts: Facts) -> tuple[int, int]:
    """Rank a thread by its optimizer steps, and then by its torch calls."""
    return len(facts.trace.optimizer_steps), len(facts.trace.ops)


def _precedence(facts: Facts) -> tuple[bool, int]:
    """Rank a learner by whether it plays too, and then by its backward passes."""
    return bool(facts.trace.env_steps), len(facts.trace.backwards)


def _matched_share(facts: Facts) -> float:
    """Return the share of the inputs in the policy's losses whose env step is known."""
    total = 0
    matched = 0
    for batch in facts.batches:
        total += len(batch.rows)
        matched += int((batch.steps >= 0).sum())
    if total == 0:
        return 1
    return matched / total
