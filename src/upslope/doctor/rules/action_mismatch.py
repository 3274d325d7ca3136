"""The log-probability belongs to another action than the one sampled and taken."""

from collections import Counter, defaultdict
from itertools import islice

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis import dynamics, probabilities
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.replay import Replay
from upslope.doctor.analysis.sites import action_sites
from upslope.doctor.analysis.trace import Array, Op, Site
from upslope.doctor.edits import expressions
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip

_CAUSES = ("stale-observation", "greedy-action", "broadcast")


def check(facts: Facts) -> Result:
    if facts.replay:
        return _in_replay(facts.replay)
    scored, samples = dynamics.scored_actions(facts), facts.sampled.samples
    steps = [(facts.steps[index], action) for index, action in scored.items()]
    by_row = [(step.row, action) for step, action in steps]
    if not facts.steps:  # Only the pass that drew an action can be compared with its draw.
        by_row = [
            (row, action)
            for batch in facts.batches[:50]
            for row, action in zip(batch.rows.tolist(), batch.actions, strict=True)
        ]
    score = facts.batches[0].scores[0]
    drawn = [(row, action, samples[row]) for row, action in by_row if row in samples]
    drawn = [each for each in drawn if each[2][0].action.size == each[1].size]
    strangers = [each for each in drawn if not any(_same(each[1], s.action) for s in each[2])]
    inverted = score.sample is not None and probabilities.made_from(
        score.sample, "atanh", "arctanh", "log", "log1p"
    )
    if len(strangers) > max(2, thresholds.MISMATCHED_ACTIONS / 2 * len(drawn)) and not inverted:
        share = len(strangers) / len(drawn)
        return Fault(
            "the loss scores another action than the one that was drawn",
            f"they differ in {share:.0%} of {len(drawn):,} steps",
            {"share": share, "steps": len(drawn)},
            _sites(facts, score.op, strangers[0][2][0].op),
            edits=[
                expressions.reuse_draw(strangers[0][2][0].op, op)
                for op in islice(ancestors(score.op.parents[-1:]), 4)
                if op.name == "sample"
            ],
            caused_by=(*_CAUSES, "squash"),
        )
    several = [draws for _, _, draws in drawn if len(draws) > 1]
    if several and not facts.steps:
        return _several_draws(facts, score.op, [draw.op for draw in several[0]])
    taken = [
        (step, action)
        for step, action in steps
        if step.action is not None and step.action.size == action.size
    ]
    compared = len(drawn) * (not inverted)
    if len(taken) < thresholds.MIN_STEPS:
        if compared < thresholds.MIN_STEPS:
            return Skip("too few actions in the loss could be matched to their draws")
        return Pass(f"the loss scores the drawn action in {compared:,} rows", {"drawn": compared})
    ours, theirs = np.array([a for _, a in taken], float), np.array([s.action for s, _ in taken])
    share = _unexplained(ours, theirs, discrete=score.sample is None)
    twice = [draws[-1].op for _, _, draws in drawn if len(draws) > 1]
    # The script may map its choice to an action in a way that depends on the state.
    same_range = score.sample is not None or set(np.unique(theirs)) <= set(np.unique(ours))
    if share > thresholds.MISMATCHED_ACTIONS and (twice or same_range):
        return Fault(
            "the env gets another action than the one that the loss scores",
            f"in {share:.0%} of {len(taken):,} steps, the one does not follow from the other",
            {"share": share, "steps": len(taken)},
            [*(op.site for op in twice[:1]), *action_sites(facts)]
            if twice or drawn or score.rows[0] in facts.steps.rows
            else [score.op.site],
            severity="error" if twice else "warning",
            caused_by=_CAUSES,
            around=not twice,
            edits=[
                expressions.reuse_draw(draws[0].op, draws[-1].op)
                for _, _, draws in drawn[:1]
                if len(draws) > 1
            ],
        )
    if score.sample is not None and not drawn:
        piled = float(((ours == ours.max(axis=0)) | (ours == ours.min(axis=0))).any(axis=1).mean())
        if piled > thresholds.MISMATCHED_ACTIONS + 4 * ours.shape[1] / len(ours):
            return Fault(
                "the loss scores the clipped action, and not the sample",
                f"{piled:.0%} of the scored actions lie exactly on a bound",
                {"share": piled, "steps": len(ours)},
                action_sites(facts),
                caused_by=(*_CAUSES, "squash"),
                around=True,
            )
    if share > thresholds.MISMATCHED_ACTIONS and not compared:
        return Skip("the env's actions could not be related to those in the loss")
    return Pass(
        f"the action in the loss was compared with {compared:,} draws and {len(taken):,} env steps",
        {"drawn": compared, "taken": len(taken)},
    )


def _in_replay(replay: Replay) -> Result:
    first = replay.ours[0]
    sites = [
        op.site
        for op in ancestors(
            [first.estimate], lambda op: op not in replay.outputs and op.requires_grad
        )
        if op.requires_grad and op not in replay.outputs
    ]
    sites = [*sites[::-1], first.error.site]
    columns = float(np.median([each.columns for each in replay.ours]))
    if columns > 1 and columns == replay.actions and not replay.has_noisy_layers:
        return Fault(
            "every action's value is trained, and not only that of the action taken",
            f"all {replay.actions} values of each row get a gradient",
            {"columns": columns},
            [first.error.site, first.target.site],
            severity="error" if first.target.size < first.estimate.size else "warning",
            fix="Train `values.gather(1, actions)` alone.",
            around=True,
        )
    rows = float(np.median([each.picked for each in replay.ours]))
    if (
        first.estimate.size >= thresholds.MIN_ROWS > rows
        and rows <= replay.actions < first.estimate.size / 2
    ):
        return Fault(
            "the action picks a row of the batch, and not a column",
            f"the {first.estimate.size} values in the loss come from {rows:g} of the batch's "
            "states",
            {"rows": rows, "values": first.estimate.size},
            sites,
            fix="Gather along the actions' axis: `values.gather(1, actions)`.",
            edits=[
                expressions.set_axis(op, 1)
                for op in ancestors([first.estimate], lambda op: op not in replay.outputs)
                if op.name == "gather"
            ],
        )
    ours, theirs = replay.trained_and_taken()
    if len(ours) < thresholds.MIN_STEPS:
        return Skip("too few rows of the loss could be told to be one env step")
    share = _unexplained(ours, theirs, discrete=replay.actions > 1)
    if replay.takes_indices:
        share = float((ours != theirs).mean()) if share else 0.0
    if share > thresholds.DISAGREEING:
        return Fault(
            "the value of another action is trained than the one that the env got",
            f"in {share:.0%} of {len(ours):,} replayed rows, the one does not follow from the "
            "other",
            {"share": share, "steps": len(ours)},
            sites if replay.actions > 1 else [replay.play.training[-1].site, *sites],
            severity="error" if replay.takes_indices else "warning",
            fix="Store the action that was taken, with its noise, and train that action's value.",
            caused_by=_CAUSES[:1],
            only_if_unexplained=True,
            around=True,
        )
    return Pass(
        f"the trained action was compared with {len(ours):,} env steps", {"taken": len(ours)}
    )


def _several_draws(facts: Facts, score: Op, draws: list[Op]) -> Fault | Skip:
    """With no env, only its other uses show which of the draws was paid for."""
    ops = (op for op in facts.graph.ops.values() if op is not score)
    used = {parent for op in ops for parent in op.parents if parent in draws}
    if not used or score.parents[-1] in used or score.parents[-1] not in draws:
        return Skip("several actions are drawn, and no env shows which one was taken")
    return Fault(
        "the loss scores a draw that nothing else uses",
        f"of {len(draws)} draws from one distribution, only another one is computed with",
        {"draws": len(draws)},
        [score.parents[-1].site, score.site],
        severity="warning",
    )


def _sites(facts: Facts, score: Op, draw: Op) -> list[Site | None]:
    """Where the scored action was redrawn or changed, if torch did that."""
    actions = [parent for parent in score.parents if not parent.requires_grad]
    changed = [
        op
        for op in ancestors(actions[-1:], lambda op: op.name != "sample")
        if op.name in ("sample", "multinomial", "argmax", "clamp", "tanh")
    ]
    if changed and changed[0].name == draw.name and changed[0].time < draw.time:
        return [draw.site, changed[0].site, score.site]  # The later of two draws is the extra one.
    return [
        *(op.site for op in changed[:1]),
        *([] if changed else action_sites(facts)),
        score.site,
        draw.site,
    ]


def _same(first: Array, second: Array) -> bool:
    return bool(np.abs(first - second).max() <= thresholds.RECOMPUTED * (1 + np.abs(second).max()))


def _unexplained(ours: Array, theirs: Array, discrete: bool) -> float:
    """The share of steps in which the env's action is no fixed function of the scored one."""
    if discrete:
        pairs = Counter(zip(map(bytes, ours), map(bytes, theirs), strict=True))
        usual: dict[bytes, int] = defaultdict(int)
        for (choice, _), count in pairs.items():
            usual[choice] = max(usual[choice], count)
        return 1 - sum(usual.values()) / len(ours)
    # Clipping, squashing and scaling keep the order. Wrapping an angle breaks it in a few places.
    changes = np.diff(np.take_along_axis(theirs, ours.argsort(axis=0), axis=0), axis=0)
    falls, rises = (
        (changes < -thresholds.SAME_ACTION).mean(axis=0),
        (changes > thresholds.SAME_ACTION).mean(axis=0),
    )
    disorder = float(np.minimum(falls, rises).min())
    return 2 * disorder if disorder > thresholds.ACTION_DISORDER else 0.0


RULE = Rule(
    name="action-mismatch",
    family="Objective",
    tier="sampling",
    needs=(needs.objective,),
    summary="The log-probability or the Q-value belongs to another action than the one taken",
    verified="the loss is about the action that was chosen",
    measures="For each step, the action that the loss scores, those that were drawn, and the one "
    "that the env got.",
    why="A return says how good the action taken was. Credited to another action, it is noise; "
    "credited to a clipped or squashed version of the sample, it pushes the policy in a biased "
    "direction.",
    fix="Draw once and store that sample. Score the stored sample, and clip or rescale only the "
    "copy that goes to the env.",
    bad="log_prob = dist.log_prob(dist.sample())\nenv.step(dist.sample().item())",
    good="action = dist.sample()\nlog_prob = dist.log_prob(action)\nenv.step(action.item())",
    check=check,
)
