"""A target network is never refreshed."""

from upslope.doctor import thresholds
from upslope.doctor.analysis.copies import building_sites
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.text import counted


def check(facts: Facts) -> Result:
    replay, graph = facts.replay, facts.graph
    assert replay is not None
    shapes = {graph.ops[head].shape for head in replay.network & graph.ops.keys()}
    heads = {head for batch in replay.batches for output in batch.others for head in output.network}
    copies = {head for head in heads & graph.ops.keys() if graph.ops[head].shape in shapes}
    copies -= set().union(*replay.trained)
    if not copies:
        return Skip("there is no target network", applies=False)
    marks = [each for each in facts.trace.milestones if each.gradient_steps]
    steps = marks[-1].gradient_steps if marks else 0
    used = {call.checksum for head in copies for call in graph.calls[head]}
    # One that was never seen to be idle changed before the next milestone.
    idle = set(marks[-1].idle_copies) & (copies | graph.actors) if marks else set()
    if not idle and (
        len(used) > len(copies) or any(copies & set(each.idle_copies) for each in marks)
    ):
        return _too_rare(facts, copies) or Pass(
            f"it changed within {counted(steps, 'gradient step')}", {"gradient_steps": steps}
        )
    trained = {call.checksum for head in replay.network for call in graph.calls[head]}
    is_over = facts.play.ended and steps >= thresholds.SHORTEST_TARGET_LAG
    if (
        not idle
        or len(trained) <= len(replay.network)
        or not (is_over or steps > thresholds.LONGEST_TARGET_LAG)
    ):
        return Skip(
            f"the target network was not refreshed in the {counted(steps, 'gradient step')} seen, "
            "and may be later"
        )
    twin = next(
        head
        for head in replay.network | facts.learning
        if graph.ops[head].shape == graph.ops[min(idle)].shape
    )
    return Fault(
        "the target network is never refreshed",
        "it kept its weights through "
        f"{'all ' * is_over}{counted(steps, 'gradient step')}{' of the run' * is_over}",
        {"gradient_steps": steps},
        [*facts.landmarks.copying(), *building_sites(graph, min(idle), twin)],
        severity="error" if is_over else "warning",
        around=True,
    )


def _too_rare(facts: Facts, copies: set[int]) -> Fault | None:
    marks, planned = facts.trace.milestones, facts.play.planned_gradient_steps
    lag = max((each.gradient_steps for each in marks if copies & set(each.idle_copies)), default=0)
    if (
        not planned
        or lag < thresholds.SHORTEST_TARGET_LAG
        or planned > thresholds.FEW_REFRESHES * lag
    ):
        return None
    made = [step.built_at for step in facts.trace.optimizer_steps[:1]]
    copying = facts.landmarks.copying()
    return Fault(
        "the target network is refreshed only a few times in the whole run",
        f"it first changed after {lag:,} gradient steps or more, and the run has about "
        f"{planned:,.0f}",
        {"gradient_steps": lag, "planned": planned},
        [*facts.definitions.of_at_least(lag, [*copying, *made], loops=True), *copying, *made],
        severity="warning",
        fix=f"Refresh it about {float(f'{100 * lag / planned:.1g}'):,g} times as often.",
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
