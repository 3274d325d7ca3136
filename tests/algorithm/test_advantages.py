import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from upslope.algorithm.advantages import (
    discounted_sums,
    explained_variance,
    generalized_advantages,
    standardized,
)


def column(*numbers):
    return np.array(numbers)[:, None]


def three_steps(*, terminated=(0, 0, 0), truncated=(0, 0, 0), next_values=(20, 30, 40), gae_lambda):
    """Rewards 1, 2, 3 in states worth 10, 20, 30, with γ = 1/2."""
    return generalized_advantages(
        rewards=column(1.0, 2.0, 3.0),
        values=column(10.0, 20.0, 30.0),
        next_values=column(*next_values),
        terminated=column(*terminated).astype(bool),
        truncated=column(*truncated).astype(bool),
        gamma=0.5,
        gae_lambda=gae_lambda,
    )[:, 0]


def test_monte_carlo_returns_stop_at_the_end_of_an_episode():
    returns = discounted_sums(column(1, 2, 4, 8, 16), column(0.5, 0.5, 0, 0.5, 0))
    assert returns[:, 0].tolist() == [1 + 1 + 1, 2 + 2, 4, 8 + 8, 16]


@given(st.integers(1, 70), st.integers(0, 2**32))
def test_discounted_sums_match_their_definition(time, seed):
    rng = np.random.default_rng(seed)
    terms = rng.normal(size=(time, 3))
    discounts = rng.random((time, 3)) ** 0.1 * (rng.random((time, 3)) > 0.05)
    expected = [
        sum(terms[later] * discounts[now:later].prod(axis=0) for later in range(now, time))
        for now in range(time)
    ]
    np.testing.assert_allclose(discounted_sums(terms, discounts), expected, atol=1e-12)


def test_lambda_zero_gives_one_step_errors():
    assert three_steps(gae_lambda=0).tolist() == [1 + 10 - 10, 2 + 15 - 20, 3 + 20 - 30]


def test_lambda_weighs_later_errors():
    # The errors are 1, -3 and -7, and γλ = 1/4.
    assert three_steps(gae_lambda=0.5).tolist() == [1 - 3 / 4 - 7 / 16, -3 - 7 / 4, -7]


def test_lambda_one_gives_n_step_returns():
    returns = three_steps(gae_lambda=1) + np.array([10, 20, 30])
    assert returns.tolist() == [1 + 2 / 2 + 3 / 4 + 40 / 8, 2 + 3 / 2 + 40 / 4, 3 + 40 / 2]


@pytest.mark.parametrize("truncated", [(0, 0, 0), (0, 1, 0)])
def test_a_terminal_state_never_bootstraps(truncated):
    advantages = three_steps(terminated=(0, 1, 0), truncated=truncated, gae_lambda=0.5)
    assert advantages.tolist() == [1 - 18 / 4, 2 - 20, -7]


def test_a_time_limit_bootstraps_from_the_final_state_and_stops_the_sum():
    advantages = three_steps(truncated=(0, 1, 0), next_values=(20, 100, 40), gae_lambda=0.5)
    assert advantages.tolist() == [1 + 32 / 4, 2 + 50 - 20, -7]


def test_standardized():
    batch = np.array([1.0, 5.0])
    np.testing.assert_allclose(standardized(batch, whole_batch=batch), [-1, 1])
    np.testing.assert_allclose(standardized(np.array([[7.0]]), whole_batch=batch), [[2]])
    assert standardized(np.array([3.0]), whole_batch=np.array([3.0])).tolist() == [3]
    assert standardized(np.full(2, 3.0), whole_batch=np.full(2, 3.0)).tolist() == [0, 0]


def test_explained_variance():
    returns = np.array([0.0, 2.0, 4.0])
    assert explained_variance(returns + 7, returns) == 1
    assert explained_variance(returns / 2, returns) == pytest.approx(0.75)
    assert explained_variance(returns, np.ones(3)) is None
