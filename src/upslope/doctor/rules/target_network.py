"""Finds a target network that is never refreshed, or hardly ever.

A network is known by its *heads*, which are its last layers. A target network has heads of the same
shape as the trained one's, runs before each loss, and is not trained itself. Two records show
whether it changes. Each recorded forward pass has a checksum of its weights. And now and then the
recorder writes a *milestone*, which lists the *idle* copies: those that have never changed so far.
"""

from upslope.doctor import thresholds
from upslope.doctor.analysis.copies import building_sites
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import Graph
from upslope.doctor.analysis.replay import Replay
from upslope.doctor.analysis.sites import settings_sites
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.doctor.rules.wording import round_to_one_digit
from upslope.portable.wording import counted


def check(facts: Facts) -> Result:
    """Check that the target network changes, and does so often enough for the run's length."""
    replay = facts.replay
    assert replay is not None
    graph = facts.graph
    targets = _find_target_heads(graph, replay)
    if not targets:
        return Skip("there is no target network", applies=False)

    gradient_steps = 0
    still_idle: set[int] = set()  # The target heads that the latest milestone lists as idle.
    was_ever_idle = False
    for milestone in facts.trace.milestones:
        if milestone.gradient_steps:
            gradient_steps = milestone.gradient_steps
            # In DDPG the actor has a target network too, and `graph.actors` includes that one.
            still_idle = (targets | graph.actors).intersection(milestone.idle_copies)
            was_ever_idle = was_ever_idle or not targets.isdisjoint(milestone.idle_copies)
    steps_seen = counted(gradient_steps, "gradient step")

    # A target has been refreshed if it was listed as idle and no longer is. One that was refreshed
    # before the first milestone was never listed, so only its checksums show the change.
    was_refreshed = not still_idle and (was_ever_idle or _weights_change(graph, targets))
    if was_refreshed:
        return _refreshed_too_rarely(facts, targets) or Pass(
            measured=f"it changed within {steps_seen}",
            evidence={"gradient_steps": gradient_steps},
        )

    run_is_over = facts.play.ended and gradient_steps >= thresholds.SHORTEST_TARGET_LAG
    is_overdue = run_is_over or gradient_steps > thresholds.LONGEST_TARGET_LAG
    # If the trained weights stand still too, a refresh would change nothing, and could not be seen.
    if still_idle and is_overdue and _weights_change(graph, set(replay.network)):
        return _never_refreshed_fault(
            facts, replay, min(still_idle), gradient_steps, run_is_over=run_is_over
        )
    return Skip(f"the target network was not refreshed in the {steps_seen} seen, and may be later")


def _find_target_heads(graph: Graph, replay: Replay) -> set[int]:
    """Return the untrained heads that run before a loss, and have the shape of a trained one."""
    heads: set[int] = set()
    for batch in replay.batches:
        for output in batch.other_passes:  # These ran before the loss, beside the trained pass.
            heads |= output.network
    for trained_network in replay.trained:
        heads -= trained_network
    trained_shapes = {graph.ops[head].shape for head in replay.network & graph.ops.keys()}
    targets = set()
    for head in heads & graph.ops.keys():
        if graph.ops[head].shape in trained_shapes:
            targets.add(head)
    return targets


def _weights_change(graph: Graph, heads: set[int]) -> bool:
    """Tell whether some head's weights changed: then there are more checksums than heads."""
    checksums = set()
    for head in heads:
        for call in graph.calls[head]:
            checksums.add(call.checksum)
    return len(checksums) > len(heads)


def _never_refreshed_fault(
    facts: Facts, replay: Replay, target: int, gradient_steps: int, *, run_is_over: bool
) -> Fault:
    """Describe a target head that never changed. It is an error only if the run has ended."""
    graph = facts.graph
    trained_heads = replay.network | facts.learning
    shape = graph.ops[target].shape
    original = next(head for head in trained_heads if graph.ops[head].shape == shape)
    duration = counted(gradient_steps, "gradient step")
    if run_is_over:
        duration = f"all {duration} of the run"
    refresh_sites = facts.landmarks.copying()  # The line that seems meant to copy the weights.
    return Fault(
        message="the target network is never refreshed",
        measured=f"it kept its weights through {duration}",
        evidence={"gradient_steps": gradient_steps},
        sites=[*refresh_sites, *building_sites(graph, target, original)],
        severity="error" if run_is_over else "warning",
        around=True,  # The report also shows the lines around the sites.
    )


def _refreshed_too_rarely(facts: Facts, targets: set[int]) -> Fault | None:
    """Report a target network that is refreshed only a few times in the whole run.

    `targets` identifies the target network's last layers. The time until its first refresh is taken
    for the interval between refreshes, and is compared with the planned length of the run.
    """
    lag = 0  # The gradient steps for which a target is known to have been idle.
    for milestone in facts.trace.milestones:
        if not targets.isdisjoint(milestone.idle_copies):
            lag = max(lag, milestone.gradient_steps)
    planned = facts.play.planned_gradient_steps  # Those of the whole run, if that can be told.
    if not planned or lag < thresholds.SHORTEST_TARGET_LAG:
        return None
    if planned > thresholds.FEW_REFRESHES * lag:
        return None

    refresh_sites = facts.landmarks.copying()
    uses = [*refresh_sites, *settings_sites(facts)]
    # The interval is taken to be the smallest number above the lag that these lines depend on.
    interval_sites = facts.definitions.of_at_least(lag, uses, loops=True)
    speed_up = round_to_one_digit(100 * lag / planned)  # That makes about 100 refreshes in the run.
    return Fault(
        message="the target network is refreshed only a few times in the whole run",
        measured=f"it first changed after {lag:,} gradient steps or more, and the run has about "
        f"{planned:,.0f}",
        evidence={"gradient_steps": lag, "planned": planned},
        sites=[*interval_sites, *uses],
        severity="warning",
        fix=f"Refresh it about {speed_up:,g} times as often.",
    )


RULE = Rule(
    name="target-network",
    family="Returns",
    tier="value-based",
    needs=(needs.replay,),
    summary="A target network is never refreshed, or hardly ever",
    verified="the target network follows the trained one",
    measures="The target network's own weights, until they change, the script ends, or 10,000 "
    "gradient steps have passed. Slow averaging is no fault, and nor is having no target network.",
    why="Each refresh carries the rewards one step further back. With a target that keeps its "
    "random start, the values hold the next reward and noise, and nothing beyond.",
    fix="Copy the trained weights into the target every few hundred gradient steps, or move it "
    "0.5% of the way after each. Write to its tensors in place: a new `state_dict` or a rebound "
    "name changes nothing.",
    bad="for ours, theirs in zip(target.parameters(), net.parameters()):\n    ours = 0.995 * ours "
    "+ 0.005 * theirs",
    good="for ours, theirs in zip(target.parameters(), net.parameters()):\n    "
    "ours.data.lerp_(theirs.data, 0.005)",
    check=check,
)
