import math

import numpy as np
import pytest
import scipy.stats
import torch

from upslope.backends.torch import learner as losses

RATIOS = [1.5, 1.5, 0.5, 0.5, 1.1]
ADVANTAGES = [2.0, -2.0, 3.0, -3.0, 1.0]


def leaf(numbers):
    return torch.tensor(np.asarray(numbers), dtype=torch.float64, requires_grad=True)


def test_the_surrogate_takes_the_pessimistic_side_of_each_clip():
    log_probs = leaf(np.log(RATIOS) - 1)
    loss = losses.clipped_surrogate(log_probs, leaf([-1] * 5), leaf(ADVANTAGES), clip=0.2)
    loss.backward()
    assert loss.item() == pytest.approx(-(1.2 * 2 - 1.5 * 2 + 0.5 * 3 - 0.8 * 3 + 1.1) / 5)
    assert log_probs.grad.tolist() == pytest.approx([0, 3 / 5, -1.5 / 5, 0, -1.1 / 5])


@pytest.mark.parametrize("clip", [0.2, math.inf])
def test_on_fresh_data_the_surrogate_has_the_plain_policy_gradient(clip):
    log_probs = leaf([-0.1, -2.0, -0.7, -1.0, -3.0])
    losses.clipped_surrogate(log_probs, log_probs, leaf(ADVANTAGES), clip).backward()
    assert log_probs.grad.tolist() == pytest.approx([-a / 5 for a in ADVANTAGES])


def test_targets_get_no_gradient():
    old_log_probs, advantages, returns = leaf([0] * 5), leaf(ADVANTAGES), leaf([1] * 5)
    losses.clipped_surrogate(leaf(np.log(RATIOS)), old_log_probs, advantages, 0.2).backward()
    losses.value_loss(leaf([0] * 5), returns).backward()
    assert (old_log_probs.grad, advantages.grad, returns.grad) == (None, None, None)


def test_value_loss():
    assert losses.value_loss(leaf([1, 2]), leaf([0, 5])).item() == (1 + 9) / 2


def test_a_column_is_refused_and_not_broadcast():
    with pytest.raises(AssertionError):
        losses.clipped_surrogate(leaf([0, 0]), leaf([[0], [0]]), leaf([1, 1]), 0.2)
    with pytest.raises(AssertionError):
        losses.value_loss(leaf([[0], [0]]), leaf([1, 1]))


def test_approximate_kl_is_exact_on_a_perfect_sample():
    old, new = np.array([0.25, 0.75]), np.array([0.6, 0.4])
    actions = [0, 1, 1, 1]
    estimate = losses.approximate_kl(leaf(np.log(new[actions])), leaf(np.log(old[actions])))
    assert estimate.item() == pytest.approx(scipy.stats.entropy(old, new))


def test_clip_fraction():
    assert losses.clip_fraction(leaf(np.log(RATIOS)), leaf([0] * 5), 0.2) == pytest.approx(4 / 5)
