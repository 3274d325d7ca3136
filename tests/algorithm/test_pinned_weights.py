import pytest
from pinned_runs import RUNS, projections, trained_weights
from pins import pinned


@pytest.mark.parametrize("name", RUNS)
def test_a_seeded_run_ends_with_the_pinned_weights(name):
    """The tolerance allows for another CPU's rounding. One step of Adam moves them 100 times it."""
    assert projections(trained_weights(name)) == pytest.approx(pinned("weights")[name], abs=2e-4)
