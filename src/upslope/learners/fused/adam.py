"""Gradient clipping and Adam (Kingma and Ba, 2015), on flat vectors."""

import math

import numpy as np

from upslope.arrays import Array
from upslope.learners.fused.compiling import kernel

_NEGLIGIBLE = np.float32(1e-30)


@kernel
def norm_of(gradient: Array) -> float:
    total = np.float32(0)
    for index in range(len(gradient)):
        total += gradient[index] * gradient[index]
    return math.sqrt(total)


@kernel
def adam_step(
    parameters: Array,
    gradient: Array,
    first_moment: Array,
    second_moment: Array,
    step: int,
    gradient_scale: float,
    lr: float,
    betas: tuple[float, float],
    epsilon: float,
) -> None:
    """m += (1 − β₁)(g − m);  v += (1 − β₂)(g² − v);  θ −= lr m̂ / (√v̂ + ε). `step` counts from 1."""
    scale, floor = np.float32(gradient_scale), np.float32(epsilon)
    first_rate, second_rate = np.float32(1 - betas[0]), np.float32(1 - betas[1])
    step_size = np.float32(lr / (1 - betas[0] ** step))
    correction = np.float32(1 / (1 - betas[1] ** step))
    for index in range(len(parameters)):
        g = scale * gradient[index]
        m = first_moment[index] + first_rate * (g - first_moment[index])
        v = second_moment[index] + second_rate * (g * g - second_moment[index])
        parameters[index] -= step_size * m / (np.sqrt(correction * v) + floor)
        # The moments of a weight with no gradient decay into subnormals, which are slow.
        first_moment[index] = np.float32(0) if abs(m) < _NEGLIGIBLE else m
        second_moment[index] = np.float32(0) if v < _NEGLIGIBLE else v
