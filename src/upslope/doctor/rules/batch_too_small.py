"""An update's gradient is nearly all noise, and the step is too large for that."""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis import dynamics
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.movement import movements
from upslope.doctor.analysis.replay import Replay
from upslope.doctor.analysis.trace import Array
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip
from upslope.text import counted


def check(facts: Facts) -> Result:
    if facts.replay:
        return _in_replay(facts, facts.replay)
    updates = [each for each in facts.updates if each.batches and each.complete]
    if len(updates) < 2:
        return Skip("too few updates were seen")
    size = float(np.median([each.end - each.start for each in updates]))
    moves = [np.mean(each.log_prob_changes**2) / 2 for each in dynamics.revisits(facts)]
    if not moves:
        return Skip(
            "each rollout is used once, so the policy could not be compared across an update",
            applies=False,
        )
    distance = float(np.nanmean(moves))
    evidence = {"steps": size, "kl": distance}
    measured = (
        f"an update on {size:,.0f} steps moves the policy by a KL divergence of {distance:.2g}"
    )
    if size > thresholds.SMALL_UPDATE or distance < thresholds.KL_PER_STEP * size:
        return Pass(measured, evidence)
    signal = _signal(_policy_gradients(facts), size)
    if signal is None or signal > thresholds.MOSTLY_NOISE:
        return Skip("the updates are small and long, but their gradients agree")
    envs = len(np.unique(facts.steps.env_indices[facts.trained_steps]))
    playing = facts.steps[int(facts.trained_steps[0])].site
    made = [step.built_at for step in facts.trace.optimizer_steps[:1]]
    sites = facts.definitions.of_value(size / envs, [playing, *made], loops=True)
    episodes = len(np.unique(facts.steps.episodes[updates[0].start : updates[0].end]))
    sites = sites or facts.definitions.of_value(episodes, [playing], loops=True)
    factor = float(f"{distance / thresholds.USUAL_KL_PER_STEP / size:.1g}")
    return Fault(
        "each update follows the noise of a few steps",
        f"{measured}, and about {1 - signal:.0%} of its gradient is noise",
        evidence | {"signal": signal, "factor": factor},
        [*sites, playing],
        severity="warning",
        fix=f"Collect about {factor:,g} times as many steps for each update, or take fewer and "
        "shorter gradient steps on them.",
        caused_by=("step-too-large",),
    )


def _in_replay(facts: Facts, replay: Replay) -> Result:
    size = float(np.median([each.picked for each in replay.ours]))
    moved = movements(facts)
    if size > thresholds.TINY_REPLAY:
        return Pass(f"a gradient step has {size:,.0f} rows", {"rows": size})
    if len(facts.steps) < thresholds.LONG_PLAY:
        return Skip("too few steps were seen to tell whether such small batches work")
    gradients = [
        (error * np.eye(replay.actions)[action], read.ravel())
        for each in replay.ours
        for row, action, error in zip(each.rows, each.actions, each.errors, strict=True)
        if (read := facts.graph.input(row)) is not None
    ]
    signal = _signal(gradients, size)
    is_short = not moved or moved[-1].step < thresholds.SHORT_WEIGHT_STEP * size
    is_table = len(facts.graph.body(replay.network)) == 1
    if (
        signal is None
        or signal > thresholds.MOSTLY_NOISE
        or is_short
        or is_table
        or facts.play.improves
    ):
        return Skip("the batches are tiny, but their steps are short, or they work")
    first = replay.ours[0]
    uses = [
        *(op.site for op in ancestors([first.estimate])),
        *(each.built_at for each in facts.trace.optimizer_steps[:1]),
    ]
    return Fault(
        "each gradient step follows the noise of a few rows",
        f"a step on {counted(round(size), 'row')} moves the weights by {moved[-1].step:.2g} of "
        f"their size, and about {1 - signal:.0%} of its gradient is noise",
        {"rows": size, "signal": signal, "factor": 64 / size},
        [
            *(facts.definitions.of_name("batch_size") or facts.definitions.of_value(size, uses)),
            first.error.site,
        ],
        severity="warning",
        fix=f"Replay about {64 / size:.0f} times as many rows in each step.",
        caused_by=("replay-memory", "step-too-large"),
        only_if_unexplained=True,
    )


def _policy_gradients(facts: Facts) -> list[tuple[Array, Array]]:
    gradients, seen = [], set[int]()
    for batch in facts.batches:
        if batch.table is not None:
            scores = np.eye(batch.table.shape[1])[batch.actions[:, 0].astype(int)] - batch.table
        elif batch.means is not None:
            scores = batch.actions - batch.means
        else:
            continue
        for index, (row, step) in enumerate(
            zip(batch.rows.tolist(), batch.steps.tolist(), strict=True)
        ):
            if step not in seen and (read := facts.graph.input(row)) is not None:
                seen.add(step)
                gradients.append((batch.advantages[index] * scores[index], read.ravel()))
    return gradients


def _signal(gradients: list[tuple[Array, Array]], size: float) -> float | None:
    """The share of a batch's squared gradient that all batches have in common, for a network that
    is linear in its input. Each row has the gradient at its output, and its input."""
    if len(gradients) < max(2 * size, thresholds.MIN_STEPS):
        return None
    pulls, inputs = (np.array(each, float) for each in zip(*gradients, strict=True))
    inputs = (inputs - inputs.mean(axis=0)) / (inputs.std(axis=0) + 1e-8)
    inputs = np.hstack([inputs, np.ones((len(inputs), 1))])
    total = float(((pulls**2).sum(axis=1) * (inputs**2).sum(axis=1)).mean())
    common = max(0.0, float(((pulls.T @ inputs / len(inputs)) ** 2).sum()) - total / len(inputs))
    return common / (common + total / size)


RULE = Rule(
    name="batch-too-small",
    family="Settings",
    tier="progress",
    needs=(needs.returns,),
    summary="An update's gradient is nearly all noise, and the step is too large for that",
    verified="an update moves the policy no further than its data warrants",
    measures="How far the policy moves within an update, against the number of steps that it "
    "learns from, and how much of the gradient those steps share with all the others. Small "
    "batches with small steps are no fault.",
    why="A few steps say little about which action is better. Several epochs on them fit their "
    "noise, so the policy wanders, and forgets as fast as it learns.",
    fix="Collect more steps for each update. PPO usually takes 500 to 4,000.",
    bad='PPO("MlpPolicy", env, n_steps=8, batch_size=8)',
    good='PPO("MlpPolicy", env, n_steps=2048, batch_size=64)',
    check=check,
)
