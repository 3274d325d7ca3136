"""The state is not advanced, or stored states alias one array."""

from collections import Counter

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.replay import Replay
from upslope.doctor.analysis.sites import storing_sites
from upslope.doctor.analysis.steps import Step
from upslope.doctor.edits import env_loop
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.text import counted


def check(facts: Facts) -> Result:
    replay = facts.replay
    if replay and (fault := _written_over(facts, replay) or _stored_late(facts, replay)):
        return fault
    steps, states = facts.steps, facts.graph.states
    pairs = [
        (step, steps[step.following]) for step in steps if step.following >= 0 and step.row >= 0
    ]
    pairs = [(a, b) for a, b in pairs if b.row >= 0 and a.before and b.before]
    changed = [
        (a, b)
        for a, b in pairs
        if a.episode == b.episode and a.before and b.before and a.before.state != b.before.state
    ]
    stuck = [a for a, b in changed if states[a.row] == states[b.row]]
    if len(changed) < thresholds.MIN_STEPS:
        return Skip("too few observations could be compared")
    if len(stuck) > thresholds.NEARLY_ALL * len(changed):
        return Fault(
            "the policy keeps reading the same observation",
            f"its input stayed the same in {len(stuck):,} of {len(changed):,} steps in which the "
            "env's changed",
            {"unchanged": len(stuck), "steps": len(changed)},
            [stuck[0].site],
            edits=[env_loop.advance_state(stuck[0].site)],
            around=True,
        )
    restarts = [
        (a, b)
        for a, b in pairs
        if a.reset and a.after and b.before and a.after.state != b.before.state
    ]
    missed = [a for a, b in restarts if _reads_previous(facts, a, b)]
    if len(missed) >= max(thresholds.MIN_REPEATS, thresholds.NEARLY_ALL * len(restarts)):
        return Fault(
            "each episode starts from the previous one's last observation",
            f"the observation from `reset` was not the policy's input after {len(missed)} of "
            f"{counted(len(restarts), 'reset')}",
            {"missed": len(missed), "resets": len(restarts)},
            [missed[0].reset],
            edits=[env_loop.keep_first_observation(missed[0].reset, missed[0].site)],
            around=True,
        )
    doubled = [step for step in steps if step.discarded and step.row >= 0 and step.before]
    early = [step for step in doubled if _reads_discarded(states[step.row], step)]
    if len(early) >= max(thresholds.MIN_REPEATS, thresholds.NEARLY_ALL * len(doubled)):
        return Fault(
            "the env is reset again after the policy has taken its first observation",
            f"in {len(early):,} episodes, the first action was chosen for the observation of an "
            "earlier reset",
            {"episodes": len(early)},
            [early[0].start],
            severity="warning",
            fix="Reset once for each episode, or act on what the last `reset` returned.",
            around=True,
        )
    return _in_the_loss(facts) or Pass(
        f"it changed in {len(changed) - len(stuck):,} of {len(changed):,} such steps",
        {"changed": len(changed) - len(stuck), "steps": len(changed)},
    )


def _reads_discarded(state: int, step: Step) -> bool:
    current = step.before is not None and step.before.state == state
    return not current and any(each and each.state == state for each in step.discarded)


def _reads_previous(facts: Facts, last: Step, first: Step) -> bool:
    """Whether an episode starts from the previous one's final observation, or its last input."""
    states = facts.graph.states
    if last.after and states[first.row] == last.after.state:
        return True
    differs = last.before and first.before and last.before.state != first.before.state
    return bool(differs and states[first.row] == states[last.row])


def _written_over(facts: Facts, replay: Replay) -> Fault | None:
    """Each stored state has become the latest one, or the last of its episode."""
    batch = replay.batches[-1]
    output, steps = batch.estimates.outputs[0], facts.steps[: batch.end]
    seen = Counter(step.before.state for step in steps if step.before)
    total, size = seen.total(), len(output.rows)
    # How many distinct states a random batch of them would hold.
    expected = sum(1 - (1 - count / total) ** size for count in seen.values())
    if size < thresholds.MIN_ROWS or expected < thresholds.MIN_STATES / 2:
        return None
    states = set(replay.read(output).states.tolist())
    ending = [step for step in steps if step.done or step.reset or step is steps[-1]]
    finals = {step.after.state for step in ending if step.after}
    only_finals = states <= finals and any(seen[state] < 2 for state in states)
    inputs = set(facts.graph.states[output.rows].tolist())
    if not (only_finals or len(inputs) == 1 or (len(states) == 1 and states <= seen.keys())):
        return None
    return Fault(
        "the stored states have been written over",
        f"a batch of {size} rows holds {counted(len(states), 'distinct state')}, each the latest "
        f"or the last of an episode, where the env has shown {len(seen):,}",
        {"distinct_in_loss": len(states), "distinct_acted": len(seen)},
        [facts.steps[0].site, *storing_sites(facts)[:1]],
        fix="The env changes one array in place. Store `state.copy()`.",
        edits=[env_loop.copy_observations([], facts.steps[0].site)],
        around=True,
    )


def _stored_late(facts: Facts, replay: Replay) -> Fault | None:
    (ours, taken), (_, earlier) = replay.trained_and_taken(), replay.trained_and_taken(lag=1)
    if len(ours) >= thresholds.MIN_STEPS and ours.shape == taken.shape == earlier.shape:
        now, before = (
            np.isclose(ours, each, atol=1e-5).all(axis=1).mean() for each in (taken, earlier)
        )
        if before > thresholds.NEARLY_ALL > now:
            return Fault(
                "each action is stored with the state that it led to",
                f"in {before:.0%} of {len(ours):,} replayed rows, the action is the one before "
                "that state",
                {"rows": len(ours), "share": float(before)},
                [facts.steps[0].site, *storing_sites(facts)[:1]],
                fix="Store the state before you replace it with the next one. If the env changes "
                "one array in place, copy it before the step.",
                edits=[
                    env_loop.store_before_advancing(facts.steps[0].site),
                    env_loop.copy_observations([], facts.steps[0].site),
                ],
                around=True,
            )
    return None


def _in_the_loss(facts: Facts) -> Fault | None:
    states = facts.graph.states
    for update in facts.updates[:10]:
        for batch in update.batches[:1]:
            read, acted = states[batch.rows], states[facts.steps.rows[update.start : update.end]]
            entry = facts.graph.passes[facts.graph.pass_of[batch.rows[0]]]
            sources = [op.site for op in ancestors(entry.parents[:1]) if not op.parents]
            sites = [*storing_sites(facts), *sources[:1], entry.site]
            distinct, expected = len(np.unique(read)), min(len(np.unique(acted)), len(read) // 4)
            episodes = len(np.unique(facts.steps.episodes[update.start : update.end]))
            if (
                len(read) >= thresholds.MIN_STEPS
                and distinct <= episodes
                and distinct < expected / 2
            ):
                return Fault(
                    "the stored states have been written over",
                    f"the loss reads {counted(distinct, 'distinct state')} in {len(read):,} rows, "
                    f"where the policy acted on {len(np.unique(acted)):,}",
                    {"distinct_in_loss": distinct, "distinct_acted": len(np.unique(acted))},
                    sites,
                    fix="The env changes one array in place. Store `state.copy()`.",
                    edits=[env_loop.copy_observations(storing_sites(facts), facts.steps[0].site)],
                    around=True,
                )
            steps = [facts.steps[index] for index in range(update.start, update.end)]
            reached = [step.after.state for step in steps if step.after]
            starts = [states[step.row] for step in steps if step.age == 0]
            later = (
                np.isin(read, reached).all()
                and not np.isin(read, [s for s in starts if s not in reached]).any()
            )
            only_finals = ~np.isin(read, states[facts.steps.rows])
            if (
                len(read) >= thresholds.MIN_STEPS // 2
                and later
                and only_finals.any()
                and np.isin(read, acted).mean() > 0.5
            ):
                return Fault(
                    "each action is stored with the state that it led to",
                    f"all {len(read):,} rows of the loss are observations from after a step, and "
                    f"{only_finals.sum()} were never acted on",
                    {"rows": len(read), "never_acted_on": int(only_finals.sum())},
                    sites,
                    fix="Store the state before you replace it with the next one.",
                    edits=[env_loop.store_before_advancing(facts.steps[0].site)],
                    around=True,
                )
    return None


RULE = Rule(
    name="stale-observation",
    family="Data",
    tier="env",
    needs=(needs.env,),
    summary="The state is not advanced, stored states alias one array, or the env's observation "
    "does not follow its state",
    verified="the observation follows the state",
    measures="The network's input at each step against the env's observations, and its inputs in "
    "the loss against those at acting. In the env, as `upslope check` also does: whether `reset` "
    "would have shown an attribute's new value where `step` did not.",
    why="A policy can only learn what to do in a state if it sees that state. An observation that "
    "is never replaced, or a stored one that the env later writes over, pairs each action with "
    "the wrong situation.",
    fix="Assign the new observation after every `step` and `reset`, and store a copy of the one "
    "that you acted on.",
    bad="next_state, reward, *_ = env.step(action)",
    good="next_state, reward, *_ = env.step(action)\nstate = next_state",
    check=check,
)
