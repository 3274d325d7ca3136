"""The log-probability or the Q-value belongs to another action than the one that was taken.

Each step has up to three actions, which should agree: the one that torch *drew*, the one that the
loss *scores*, and the one that was *taken* in the env. The scored action must equal a draw. The
taken one may be clipped, scaled or looked up in a table, so it need only be a fixed function of
the scored one. A value-based script draws nothing, and the action whose value it trains stands
for the scored one. A *row* is one observation in one forward pass, an *op* is one recorded torch
call with its result, and a *score* is the op that gives the log-probabilities in a loss.
"""

from collections import Counter, defaultdict
from itertools import islice
from typing import NamedTuple

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis import dynamics, probabilities
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.log_probs import LogProb
from upslope.doctor.analysis.replay import Replay
from upslope.doctor.analysis.samples import Sample
from upslope.doctor.analysis.sites import action_sites
from upslope.doctor.analysis.trace import Array, Op, Site
from upslope.doctor.edits.policy import reuse_draw
from upslope.doctor.edits.shapes import set_axis
from upslope.doctor.rules import needs
from upslope.doctor.rules.rule import Fault, Pass, Result, Rule, Skip

_CAUSES = ("stale-observation", "greedy-action", "broadcast")
"""The rules whose faults would explain this one."""
_ACTION_MAKERS = ("sample", "multinomial", "argmax", "clamp", "tanh")
"""The ops that draw an action or change one."""
_MAX_BATCHES = 50
_MAX_OPS_TO_DRAW = 4
"""How many ops back from a log-probability to look for a second draw that an edit could drop."""


class _DrawnRow(NamedTuple):
    """The action that the loss scores for a row, and all that were drawn for that row."""

    scored: Array
    draws: list[Sample]


def check(facts: Facts) -> Result:
    """Compare the actions in the loss with the draws, and then with those that the env got."""
    if facts.replay:
        return _check_replay(facts.replay)
    scored_by_step = dynamics.scored_actions(facts)
    score = facts.batches[0].scores[0]
    drawn = _pair_with_draws(facts, scored_by_step)

    draws_compared = 0
    # A script may store tanh(sample), and recover the sample with `atanh` for the loss. Rounding
    # can keep the result from equalling the original sample, so the two are not compared.
    if not _undoes_a_squash(score) and len(drawn) >= thresholds.MIN_STEPS:
        draws_compared = len(drawn)
        if fault := _find_undrawn_actions(facts, score, drawn):
            return fault
    repeated_draws = _first_repeated_draws(drawn)
    if repeated_draws and not facts.steps:
        return _check_unused_draw(facts, score.op, repeated_draws)
    return _check_env_actions(facts, score, scored_by_step, drawn, draws_compared)


def _check_env_actions(
    facts: Facts,
    score: LogProb,
    scored_by_step: dict[int, Array],
    drawn: list[_DrawnRow],
    draws_compared: int,
) -> Result:
    """Check that the action which the env got is a fixed function of the action in the loss.

    `score` is the first log-probability in the loss, and `scored_by_step` holds the loss's action
    for each env step. `drawn` pairs those actions with the samples that torch drew, and
    `draws_compared` counts the pairs that the caller has already checked.
    """
    paired = _pair_with_env_actions(facts, scored_by_step)
    if paired is None:
        return _pass_on_draws_alone(draws_compared)
    scored, taken = paired
    is_continuous = score.sample is not None
    share = _unexplained_share(scored, taken, is_discrete=not is_continuous)
    is_unrelated = share > thresholds.MISMATCHED_ACTIONS
    # The env may get discrete actions that never occur in the loss, as with
    # `env.step(legal_moves[choice])`. Such a translation may rightly differ from state to state, so
    # it is reported only if the script also samples twice for one step.
    has_same_range = is_continuous or set(np.unique(taken)) <= set(np.unique(scored))
    if is_unrelated and (_first_repeated_draws(drawn) or has_same_range):
        return _report_other_action_taken(facts, score, drawn, share, steps=len(taken))
    # A script may store `action.clip(low, high)` for the loss. If no sample of torch's was seen,
    # the only sign of that is that many stored actions lie exactly on a bound.
    if is_continuous and not drawn and (fault := _find_clipped_actions(facts, scored)):
        return fault
    if is_unrelated and not draws_compared:
        return Skip("the env's actions could not be related to those in the loss")
    return Pass(
        measured=f"the action in the loss was compared with {draws_compared:,} draws and "
        f"{len(taken):,} env steps",
        evidence={"drawn": draws_compared, "taken": len(taken)},
    )


def _pair_with_draws(facts: Facts, scored_by_step: dict[int, Array]) -> list[_DrawnRow]:
    """Pair each scored action with the draws of its row, where there are any of its size."""
    scored_rows: list[tuple[int, Array]] = []
    if facts.steps:
        for index, action in scored_by_step.items():
            scored_rows.append((facts.steps[index].row, action))
    else:  # With no env steps to link them, only draws from the loss's own rows can be found.
        for batch in facts.batches[:_MAX_BATCHES]:
            scored_rows += zip(batch.rows.tolist(), batch.actions, strict=True)

    drawn = []
    for row, action in scored_rows:
        draws = facts.sampled.samples.get(row)
        if draws and draws[0].action.size == action.size:
            drawn.append(_DrawnRow(scored=action, draws=draws))
    return drawn


def _pair_with_env_actions(
    facts: Facts, scored_by_step: dict[int, Array]
) -> tuple[Array, Array] | None:
    """Return the scored and the taken actions, `[step, dimension]`, or None if too few pair up."""
    scored = []
    taken = []
    for index, action in scored_by_step.items():
        env_action = facts.steps[index].action
        if env_action is not None and env_action.size == action.size:
            scored.append(action)
            taken.append(env_action)
    if len(taken) < thresholds.MIN_STEPS:
        return None
    return np.array(scored, float), np.array(taken)


def _undoes_a_squash(score: LogProb) -> bool:
    """Tell whether the scored action was worked back from a squashed one, as by `atanh`."""
    if score.sample is None:
        return False
    return bool(probabilities.made_from(score.sample, "atanh", "arctanh", "log", "log1p"))


def _first_repeated_draws(drawn: list[_DrawnRow]) -> list[Op]:
    """Return the draws of the first row that has several, or none if no row has."""
    for row in drawn:
        if len(row.draws) > 1:
            return [draw.op for draw in row.draws]
    return []


def _find_undrawn_actions(facts: Facts, score: LogProb, drawn: list[_DrawnRow]) -> Fault | None:
    """Return a fault if more than a few scored actions equal none of their row's draws.

    Each entry of `drawn` holds the action that the loss uses for one step, and the samples that
    torch drew for that step. They differ in `dist.log_prob(action.clamp(-1, 1))`, for example.
    """
    mismatched = [row for row in drawn if not _scores_a_draw(row)]
    # A few rows may differ only because they were matched to the wrong step.
    tolerated_count = max(2, thresholds.MISMATCHED_ACTIONS / 2 * len(drawn))
    if len(mismatched) <= tolerated_count:
        return None
    draw = mismatched[0].draws[0].op
    edits = []
    action_inputs = score.op.parents[-1:]  # The action is the last input, as in `log_prob(action)`.
    for op in islice(ancestors(action_inputs), _MAX_OPS_TO_DRAW):
        if op.name == "sample":
            edits.append(reuse_draw(draw, op))
    share = len(mismatched) / len(drawn)
    return Fault(
        message="the loss scores another action than the one that was drawn",
        measured=f"they differ in {share:.0%} of {len(drawn):,} steps",
        evidence={"share": share, "steps": len(drawn)},
        sites=_locate_changed_action(facts, score.op, draw),
        edits=edits,
        caused_by=(*_CAUSES, "squash"),
    )


def _scores_a_draw(row: _DrawnRow) -> bool:
    """Tell whether a row's scored action equals one of its draws, up to rounding."""
    for draw in row.draws:
        tolerance = thresholds.RECOMPUTED * (1 + np.abs(draw.action).max())
        if np.abs(row.scored - draw.action).max() <= tolerance:
            return True
    return False


def _locate_changed_action(facts: Facts, score: Op, draw: Op) -> list[Site | None]:
    """List the lines to blame, first where torch drew the scored action again or changed it.

    `score` is the call that gives the log-probability, and `draw` is the call that sampled the
    action while acting. The search goes back from the action that `score` was given, to the nearest
    call such as `sample` or `clamp`.
    """
    constant_inputs = [parent for parent in score.parents if not parent.requires_grad]
    action_inputs = constant_inputs[-1:]  # The action is the last input that has no gradient.
    for op in ancestors(action_inputs, through=lambda op: op.name != "sample"):
        if op.name not in _ACTION_MAKERS:
            continue
        if op.name == draw.name and op.time < draw.time:
            return [draw.site, op.site, score.site]  # The later of two draws is the extra one.
        return [op.site, score.site, draw.site]
    return [*action_sites(facts), score.site, draw.site]


def _check_unused_draw(facts: Facts, score: Op, draws: list[Op]) -> Fault | Skip:
    """Check that the loss uses the right one of several samples, in a script that has no env.

    A bandit script may compute its reward from one `dist.sample()`, and pass a second one to
    `log_prob`. `score` is that `log_prob` call, and `draws` are the samples. No env shows which
    action was taken, so it is assumed to be a sample that some other torch call reads.
    """
    used_elsewhere: set[Op] = set()
    for op in facts.graph.ops.values():
        if op is not score:
            used_elsewhere.update(op.parents)
    used_draws = used_elsewhere.intersection(draws)
    scored = score.parents[-1]  # The action is the last input, as in `log_prob(action)`.
    if not used_draws or scored in used_draws or scored not in draws:
        return Skip("several actions are drawn, and no env shows which one was taken")
    return Fault(
        message="the loss scores a draw that nothing else uses",
        measured=f"of {len(draws)} draws from one distribution, only another one is computed with",
        evidence={"draws": len(draws)},
        sites=[scored.site, score.site],
        severity="warning",
    )


def _pass_on_draws_alone(draws_compared: int) -> Pass | Skip:
    """Return the result for a script in which too few of the env's actions could be compared."""
    if draws_compared < thresholds.MIN_STEPS:
        return Skip("too few actions in the loss could be matched to their draws")
    return Pass(
        measured=f"the loss scores the drawn action in {draws_compared:,} rows",
        evidence={"drawn": draws_compared},
    )


def _report_other_action_taken(
    facts: Facts, score: LogProb, drawn: list[_DrawnRow], share: float, steps: int
) -> Fault:
    """Describe env actions that do not follow from the scored ones in `share` of the steps.

    That is surely an error if the script draws twice for one step, and otherwise a warning.
    """
    repeated_draws = _first_repeated_draws(drawn)
    is_scored_while_acting = score.rows[0] in facts.steps.rows
    sites: list[Site | None]
    if repeated_draws:
        sites = [repeated_draws[-1].site, *action_sites(facts)]
    elif drawn or is_scored_while_acting:
        sites = list(action_sites(facts))
    else:
        sites = [score.op.site]

    edits = []
    if drawn and len(drawn[0].draws) > 1:
        edits.append(reuse_draw(repeated_draws[0], repeated_draws[-1]))
    return Fault(
        message="the env gets another action than the one that the loss scores",
        measured=f"in {share:.0%} of {steps:,} steps, the one does not follow from the other",
        evidence={"share": share, "steps": steps},
        sites=sites,
        severity="error" if repeated_draws else "warning",
        caused_by=_CAUSES,
        around=not repeated_draws,  # The report also shows the neighbouring lines.
        edits=edits,
    )


def _find_clipped_actions(facts: Facts, scored: Array) -> Fault | None:
    """Return a fault if the scored actions, `[step, dimension]`, pile up on their extremes."""
    steps, dimensions = scored.shape
    is_extreme = (scored == scored.max(axis=0)) | (scored == scored.min(axis=0))
    share = float(is_extreme.any(axis=1).mean())
    # Even with no clipping, each dimension has two extremes. This allows twice as many.
    if share <= thresholds.MISMATCHED_ACTIONS + 4 * dimensions / steps:
        return None
    return Fault(
        message="the loss scores the clipped action, and not the sample",
        measured=f"{share:.0%} of the scored actions lie exactly on a bound",
        evidence={"share": share, "steps": steps},
        sites=action_sites(facts),
        caused_by=(*_CAUSES, "squash"),
        around=True,
    )


def _check_replay(replay: Replay) -> Result:
    """Check that a value-based script trains the value of the action taken, and no other."""
    if fault := _find_all_actions_trained(replay) or _find_rows_picked(replay):
        return fault
    trained, taken = replay.trained_and_taken()
    if len(trained) < thresholds.MIN_STEPS:
        return Skip("too few rows of the loss could be told to be one env step")
    share = _unexplained_share(trained, taken, is_discrete=replay.num_actions > 1)
    # If the env takes the index of a Q-value as its action, no translation is expected. The trained
    # action must then equal the taken one.
    if share and replay.takes_indices:
        share = float((trained != taken).mean())
    if share <= thresholds.DISAGREEING:
        return Pass(
            measured=f"the trained action was compared with {len(trained):,} env steps",
            evidence={"taken": len(trained)},
        )

    sites = _locate_picking(replay)
    is_continuous = replay.num_actions == 1  # Such a critic reads an action, and gives one value.
    if is_continuous:  # Nothing is picked, so blame the env's step, near which actions are stored.
        sites.insert(0, replay.play.training[-1].site)
    return Fault(
        message="the value of another action is trained than the one that the env got",
        measured=f"in {share:.0%} of {len(trained):,} replayed rows, the one does not follow from "
        "the other",
        evidence={"share": share, "steps": len(trained)},
        sites=sites,
        severity="error" if replay.takes_indices else "warning",
        fix="Store the action that was taken, with its noise, and train that action's value.",
        caused_by=("stale-observation",),
        only_if_unexplained=True,  # It is not reported if one of those rules finds a fault.
        around=True,
    )


def _find_all_actions_trained(replay: Replay) -> Fault | None:
    """Return a fault if the loss typically sends a gradient to every action's value in a row."""
    trained_per_row = float(
        np.median([regression.trained_per_row for regression in replay.audited_regressions])
    )
    trains_all = trained_per_row > 1 and trained_per_row == replay.num_actions
    # A sound script may copy the other actions' values into its target, so that their errors are
    # zero. With noisy layers the copies differ a little, and so every value gets a gradient.
    if not trains_all or replay.has_noisy_layers:
        return None
    first = replay.audited_regressions[0]
    is_target_broadcast = first.target.size < first.estimate.size
    return Fault(
        message="every action's value is trained, and not only that of the action taken",
        measured=f"all {replay.num_actions} values of each row get a gradient",
        evidence={"columns": trained_per_row},
        sites=[first.error.site, first.target.site],
        severity="error" if is_target_broadcast else "warning",
        fix="Train `values.gather(1, actions)` alone.",
        around=True,
    )


def _find_rows_picked(replay: Replay) -> Fault | None:
    """Return a fault if many values in the loss come from no more rows than there are actions.

    That is what `values.gather(0, actions)` does, as it takes each action for a row's number.
    """
    estimate = replay.audited_regressions[0].estimate
    rows = float(np.median([regression.row_count for regression in replay.audited_regressions]))
    has_few_rows = rows < thresholds.MIN_ROWS and rows <= replay.num_actions
    has_many_values = (
        estimate.size >= thresholds.MIN_ROWS and estimate.size > 2 * replay.num_actions
    )
    if not (has_few_rows and has_many_values):
        return None
    edits = []
    for op in ancestors([estimate], through=lambda op: op not in replay.outputs):
        if op.name == "gather":
            edits.append(set_axis(op, 1))
    return Fault(
        message="the action picks a row of the batch, and not a column",
        measured=f"the {estimate.size} values in the loss come from {rows:g} of the batch's states",
        evidence={"rows": rows, "values": estimate.size},
        sites=_locate_picking(replay),
        fix="Gather along the actions' axis: `values.gather(1, actions)`.",
        edits=edits,
    )


def _locate_picking(replay: Replay) -> list[Site | None]:
    """List the lines that lead from the network's output to the loss's error, in that order."""

    def is_after_output(op: Op) -> bool:
        return op.requires_grad and op not in replay.outputs

    first = replay.audited_regressions[0]
    sites = [first.error.site]
    for op in ancestors([first.estimate], through=is_after_output):
        if is_after_output(op):
            sites.insert(0, op.site)
    return sites


def _unexplained_share(scored: Array, taken: Array, is_discrete: bool) -> float:
    """Estimate the share of steps in which the taken action is no function of the scored one.

    Both arrays are `[step, dimension]`.
    """
    if is_discrete:
        return _share_off_usual_mapping(scored, taken)
    return _share_out_of_order(scored, taken)


def _share_off_usual_mapping(scored: Array, taken: Array) -> float:
    """Return the share of steps that did not take the commonest action for their scored one."""
    taken_by_scored: dict[bytes, Counter[bytes]] = defaultdict(Counter)
    for scored_action, taken_action in zip(scored, taken, strict=True):
        taken_by_scored[bytes(scored_action)][bytes(taken_action)] += 1
    usual_steps = 0
    for counts in taken_by_scored.values():
        usual_steps += max(counts.values())
    return 1 - usual_steps / len(scored)


def _share_out_of_order(scored: Array, taken: Array) -> float:
    """Estimate the share of steps whose taken action breaks the order of the scored ones.

    Clipping, squashing and scaling keep the order. So once the steps are sorted by the scored
    action, the taken one should only rise or only fall. An unrelated one does each half of the
    time, and so the share is twice that of the rarer direction, in the most orderly dimension.
    """
    in_scored_order = np.take_along_axis(taken, scored.argsort(axis=0), axis=0)
    changes = np.diff(in_scored_order, axis=0)
    falls = (changes < -thresholds.SAME_ACTION).mean(axis=0)
    rises = (changes > thresholds.SAME_ACTION).mean(axis=0)
    disorder = float(np.minimum(falls, rises).min())
    if disorder <= thresholds.ACTION_DISORDER:  # Wrapping an angle breaks it in a few places.
        return 0.0
    return 2 * disorder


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
