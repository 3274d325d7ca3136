import numpy as np
import pytest
from scipy.optimize import least_squares

from upslope.doctor.analysis.least_squares import gauss_newton


@pytest.mark.parametrize("true_scale", [0.6, 1.2], ids=["inside", "beyond a bound"])
def test_gauss_newton_finds_scipys_minimum(true_scale):
    times = np.arange(20)
    noise = np.random.default_rng(0).normal(0, 0.01, len(times))
    measured = true_scale * 0.8**times + noise

    def residuals_at(point):
        scale, discount = point
        return scale * discount**times - measured

    start = np.array([0.5, 0.5])
    expected = least_squares(residuals_at, start, bounds=(0, 1)).x
    assert gauss_newton(residuals_at, start[None]) == pytest.approx(expected, abs=1e-3)
