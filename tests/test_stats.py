import pytest
from scipy import stats

from upslope.stats import student_quantile


@pytest.mark.parametrize("freedom", [1, 1.3, 2, 3.7, 10, 300, 1e5])
def test_students_quantile_is_scipys(freedom):
    assert student_quantile(freedom) == pytest.approx(stats.t.ppf(0.975, freedom), rel=1e-9)
