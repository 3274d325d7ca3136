"""Every interval, against SciPy's."""

import json
import math

import numpy as np
import pytest
from scipy import stats

from upslope.report.learning import summarized
from upslope.stats import (
    Difference,
    Interval,
    interquartile_mean,
    interquartile_mean_interval,
    paired_difference,
    standard_errors_apart,
    student_quantile,
    welch_interval,
)


@pytest.mark.parametrize("freedom", [1, 1.3, 2, 3.7, 10, 300, 1e5])
def test_students_quantile_is_scipys(freedom):
    assert student_quantile(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-9)


@pytest.mark.parametrize(
    ("low", "high", "above", "below"),
    [(1, 2, True, False), (-2, -1, False, True), (-1, 1, False, False), (0, 0, False, False)],
)
def test_an_interval_is_on_one_side_of_zero_only_as_a_whole(low, high, above, below):
    interval = Interval(low, high)
    assert (interval.is_above_zero, interval.is_below_zero) == (above, below)


@pytest.mark.parametrize("shift", [-2, 0, 2])
def test_a_paired_difference_agrees_with_the_paired_t_test(shift):
    rng = np.random.default_rng(0)
    baseline = rng.normal(0, 10, 12)
    policy = baseline + rng.normal(shift, 1, 12)
    difference = paired_difference(policy, baseline)
    expected = stats.ttest_rel(policy, baseline)
    assert difference.interval == pytest.approx(expected.confidence_interval())
    assert (expected.pvalue < 0.05) == (shift != 0)
    assert (difference.is_above_zero, difference.is_below_zero) == (shift > 0, shift < 0)


def test_a_difference_is_stored_with_its_interval_as_a_list_of_finite_numbers():
    difference = paired_difference([3, 5, 9], [1, 2, 3])
    stored = json.loads(json.dumps(difference.model_dump()))
    assert stored["interval"] == [difference.interval.low, difference.interval.high]
    assert Difference.model_validate(stored).is_above_zero == difference.is_above_zero
    with pytest.raises(ValueError, match="finite"):
        Difference.model_validate(stored | {"interval": [0, math.inf]})


@pytest.mark.parametrize("sizes", [(6, 32), (32, 6), (100, 100), (3, 3)])
def test_the_interval_is_welchs(sizes):
    rng = np.random.default_rng(0)
    policy, baseline = rng.normal(5, 1, sizes[0]), rng.normal(0, 4, sizes[1])
    gain = welch_interval(summarized(policy), summarized(baseline))
    low, high = stats.ttest_ind(policy, baseline, equal_var=False).confidence_interval()
    assert (gain.low, gain.high) == pytest.approx((low, high), rel=1e-9)


def test_rounding_is_no_gain():
    gain = welch_interval(summarized([0.1 + 0.2] * 32), summarized([0.3] * 7))
    assert (gain.low, gain.high, gain.is_above_zero, gain.is_below_zero) == (0, 0, False, False)


@pytest.mark.parametrize("sizes", [(2, 2), (6, 32)])
def test_standard_errors_apart_is_welchs_statistic(sizes):
    rng = np.random.default_rng(0)
    scores, baseline = rng.normal(5, 1, sizes[0]), rng.normal(0, 4, sizes[1])
    expected = stats.ttest_ind(scores, baseline, equal_var=False).statistic
    assert standard_errors_apart(scores, baseline) == pytest.approx(expected)


@pytest.mark.parametrize(("score", "expected"), [(0, -math.inf), (1, 0), (2, math.inf)])
def test_samples_that_never_vary_are_equal_or_infinitely_far_apart(score, expected):
    assert standard_errors_apart([score] * 3, [1] * 3) == expected


@pytest.mark.parametrize("seeds", [4, 7, 9])
def test_the_interval_of_few_seeds_is_the_trimmed_t_tests(seeds):
    values = np.random.default_rng(seeds).normal(size=seeds)
    # Against a constant, Yuen's test is the one-sample test of a trimmed mean.
    expected = stats.ttest_ind(values, np.zeros(seeds), equal_var=False, trim=0.25)
    assert interquartile_mean_interval(values) == pytest.approx(expected.confidence_interval())


@pytest.mark.parametrize("seeds", range(1, 14))
def test_the_interquartile_mean_is_scipys(seeds):
    values = np.random.default_rng(seeds).standard_cauchy((seeds, 5))
    np.testing.assert_allclose(interquartile_mean(values), stats.trim_mean(values, 0.25))


@pytest.mark.parametrize("seeds", [10, 25])
def test_the_interval_is_scipys_percentile_bootstrap(seeds):
    values = np.random.default_rng(seeds).normal(size=(seeds, 3))
    theirs = stats.bootstrap(
        [values],
        lambda sample, axis: stats.trim_mean(sample, 0.25, axis),
        n_resamples=40_000,
        method="percentile",
        rng=1,
    ).confidence_interval
    # Sampling error. A 90% interval would be off by 8% of the width at each end.
    assert (
        abs(interquartile_mean_interval(values) - theirs) < 0.04 * (theirs.high - theirs.low)
    ).all()


def test_the_interval_of_three_seeds_is_students():
    values = np.array([1.0, 2, 8])
    np.testing.assert_allclose(
        interquartile_mean_interval(values), stats.ttest_1samp(values, 0).confidence_interval()
    )


@pytest.mark.parametrize("seeds", range(3, 10))
def test_the_interval_of_few_seeds_holds_the_truth_19_times_in_20(seeds):
    low, high = interquartile_mean_interval(np.random.default_rng(seeds).normal(size=(seeds, 4000)))
    assert 0.92 < np.mean((low < 0) & (high > 0)) < 0.97
