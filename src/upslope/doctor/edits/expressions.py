"""Gathers the edits to the one expression that made a recorded tensor, for the rules to import."""

from upslope.doctor.edits.gradients import detach, draw_without_graph, keep_the_graph
from upslope.doctor.edits.numerics import avoid_singularity, divide_inputs
from upslope.doctor.edits.policy import (
    apply,
    normalize_once,
    reuse_draw,
    sample_instead,
    take_logarithm,
)
from upslope.doctor.edits.shapes import align_shapes, keep_rows_apart, set_axis
from upslope.doctor.edits.signs import (
    drop_minus,
    flip_term,
    negate,
    swap_operands,
    take_the_highest,
)
from upslope.doctor.edits.surrogate import (
    choose_the_worse,
    clip_around_one,
    clip_before_weighting,
    ratio_from_logs,
    swap_min_and_max,
    weight_before_choosing,
)

__all__ = [
    "align_shapes",
    "apply",
    "avoid_singularity",
    "choose_the_worse",
    "clip_around_one",
    "clip_before_weighting",
    "detach",
    "divide_inputs",
    "draw_without_graph",
    "drop_minus",
    "flip_term",
    "keep_rows_apart",
    "keep_the_graph",
    "negate",
    "normalize_once",
    "ratio_from_logs",
    "reuse_draw",
    "sample_instead",
    "set_axis",
    "swap_min_and_max",
    "swap_operands",
    "take_logarithm",
    "take_the_highest",
    "weight_before_choosing",
]
