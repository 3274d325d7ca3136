"""Workers play identical episodes."""

from itertools import combinations

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis import dynamics
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.sites import seeding_sites
from upslope.doctor.analysis.steps import Step
from upslope.doctor.edits import env_loop
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip

_ENVS = 8


def check(facts: Facts) -> Result:
    envs = [
        (peer, [step for step in peer.steps if step.env_index == env_index])
        for peer in facts.peers or [facts]
        if peer.batches
        for env_index in np.unique(peer.steps.env_indices[peer.trained_steps])[:_ENVS]
    ]
    if len(envs) < 2:
        return Skip("only one env is trained on", applies=False)
    undecided = False
    for (peer, first), (other, second) in combinations(envs, 2):
        offered = dynamics.acting_tables(peer) if _alike(first[0], second[0]) else {}
        same = next(
            (n for n, pair in enumerate(zip(first, second, strict=False)) if not _alike(*pair)),
            min(len(first), len(second)),
        )
        chances = [
            float((table**2).sum())
            for step in first[:same]
            if (table := offered.get(peer.steps.index(step))) is not None
        ]
        undecided |= same == min(len(first), len(second))
        continuous = peer.batches[0].scores[0].sample is not None
        entry = seeding_sites(peer)
        if (continuous and same >= 3) or np.prod(chances) < thresholds.SAME_BY_CHANCE:
            return Fault(
                "two workers play the same episode"
                if peer is not other
                else "two envs play the same episode",
                f"their first {same} observations and actions are identical",
                {"identical_steps": same},
                entry,
                severity="warning",
                around=True,
                caused_by=("greedy-action",),
                edits=[env_loop.seed_each_worker(site) for site in entry if peer is not other],
            )
        starts = [
            [step.before.state for step in env_index if step.age == 0 and step.before][:4]
            for env_index in (first, second)
        ]
        if starts[0] == starts[1] and len(set(starts[0])) == 4:
            return Fault(
                "two envs start from the same random states",
                "their first 4 episodes start identically, though each start differs from the last",
                {"identical_starts": 4},
                entry,
                severity="warning",
                around=True,
            )
    if undecided or any(steps[0].after is None or steps[0].action is None for _, steps in envs):
        return Skip("too few steps of each env could be compared")
    return Pass(f"the first episodes of {len(envs)} envs differ", {"envs": len(envs)})


def _alike(first: Step, second: Step) -> bool:
    if first.after is None or second.after is None or first.action is None or second.action is None:
        return False
    return first.after.state == second.after.state and np.array_equal(first.action, second.action)


RULE = Rule(
    name="worker-seeds",
    family="Data",
    tier="env",
    needs=(needs.matched_steps,),
    summary="Workers play identical episodes",
    verified="parallel envs play different episodes",
    measures="The first observations and actions of each worker and of each env, against those of "
    "the others.",
    why="Parallel workers help because their experience differs. A forked worker inherits the "
    "random state of its parent, and a shared seed does the same, so they all collect one episode "
    "several times over.",
    fix="In each worker, seed `torch`, `numpy`, `random` and the env with the worker's own number.",
    bad="torch.manual_seed(seed)",
    good="torch.manual_seed(seed + rank)",
    check=check,
)
