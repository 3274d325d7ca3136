"""Finds dropout or batch norm that is in training mode where it does harm.

In a policy gradient, it does harm if it makes acting and learning disagree. `consistency` compares
the two for the same input and weights, and lists the calls of such layers as its `noise`. In a
value-based script, it does harm while the network chooses actions or makes targets. An *op* is one
recorded torch call.
"""

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.consistency import consistency
from upslope.doctor.analysis.facts import Facts
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.replay import Replay
from upslope.doctor.analysis.trace import Op
from upslope.doctor.edits import network
from upslope.doctor.edits.edit import Edits
from upslope.doctor.rules import needs
from upslope.doctor.rules.policy_mismatch import agreement
from upslope.doctor.rules.rule import Fault, Result, Rule, Skip


def check(facts: Facts) -> Result:
    """Check that the network gives one answer for one state."""
    if facts.replay:
        return _check_value_network(facts, facts.replay)
    comparison = consistency(facts)
    noisy_calls = comparison.noise
    if not noisy_calls:
        return Skip("the policy has no dropout or batch norm in training mode", applies=False)
    if not comparison.other_outputs:
        return agreement(comparison)

    gap = float(np.median([pair.output_gap for pair in comparison.other_outputs]))
    layer_name = noisy_calls[0].name.replace("_", " ")
    return Fault(
        message=f"{layer_name} changes the policy between acting and learning",
        measured=f"for the same state and weights, the outputs differ by {gap:.0%} of their size",
        evidence={"relative_gap": gap},
        sites=[call.origin for call in noisy_calls],
        edits=[_remove_noise(noisy_calls)],
    )


def _check_value_network(facts: Facts, replay: Replay) -> Result:
    """Check the last forward pass that chose an action, and the last that made targets.

    The pass whose values are trained is not checked, since dropout there only regularizes them.
    """
    calls_for_each_action = facts.play.calls.values()  # Calls of last layers, in order of time.
    last_acting_calls: list[Op] = next(reversed(calls_for_each_action), [])
    if fault := _noise_behind(facts, last_acting_calls, task="chooses the actions"):
        return fault
    last_targets = replay.audited_regressions[-1].target
    if fault := _noise_behind(facts, [last_targets], task="makes the targets"):
        return fault
    return Skip("nothing is in training mode while acting or in the targets", applies=False)


def _noise_behind(facts: Facts, outputs: list[Op], *, task: str) -> Fault | None:
    """Report heavy dropout behind these outputs, or else batch norm if the returns do not rise."""
    dropouts = []
    batch_norms = []
    # The search goes back through the network, and stops at data that came from no layer.
    for op in ancestors(outputs, through=lambda op: bool(op.layers)):
        if (op.arguments.dropout_share or 0) >= thresholds.HEAVY_DROPOUT:
            dropouts.append(op)
        if op.arguments.uses_batch_statistics:
            batch_norms.append(op)

    if dropouts:
        layer_name = "dropout"
        noisy_calls = dropouts
        dropped = dropouts[0].arguments.dropout_share
        measured = f"each pass drops {dropped:.0%} of a layer's units at random"
    elif batch_norms and not facts.play.improves:
        layer_name = "batch norm"
        noisy_calls = batch_norms
        dropped = 0
        measured = "each row's value depends on its batch, and the returns are not rising"
    else:
        return None
    return Fault(
        message=f"{layer_name} is in training mode while the network {task}",
        measured=measured,
        evidence={"dropped": dropped},
        sites=[call.origin for call in noisy_calls],
        severity="warning",
        fix="Remove the layer, or call `eval()` for acting and on the target network.",
        edits=[_remove_noise(noisy_calls)],
    )


def _remove_noise(noisy_calls: list[Op]) -> Edits:
    """Offer to delete the dropout layers or, if there are none, to replace the batch norms."""
    dropouts = [call for call in noisy_calls if "dropout" in call.name]
    if dropouts:
        return network.remove_layers(dropouts)
    return network.use_layer_norm(noisy_calls)


RULE = Rule(
    name="train-mode-noise",
    family="Shapes",
    tier="sampling",
    needs=(needs.objective,),
    summary="Dropout or batch norm makes acting and learning disagree",
    verified="the network gives one answer for one state",
    measures="The policy's output for the same input and the same weights, when acting and when "
    "learning. In a value-based script, whether batch norm, or a dropout of 10% or more, is on "
    "while acting, or in the targets.",
    why="The loss must use the probabilities that the actions were drawn from. Dropout draws a "
    "new mask in each pass, and batch norm mixes the rows of a batch, so learning sees another "
    "policy than the one that acted.",
    fix="Remove the layer. If you need normalization, `nn.LayerNorm` treats every state alike.",
    bad="nn.Sequential(nn.Linear(4, 64), nn.Dropout(0.5), nn.ReLU(), nn.Linear(64, 2))",
    good="nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 2))",
    check=check,
    repair_removes_subject=True,
)
