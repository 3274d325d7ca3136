"""Reading `--search`."""

import pytest

import upslope
from upslope.config.algorithms import ALGORITHMS
from upslope.tuning.search import Choice, Range, default_search, read_search


def read(*words):
    return read_search(words, upslope.PPO())


@pytest.mark.parametrize(
    "words",
    [
        ["lr=1e-4:1e-2", "epochs=4,8", "max_grad_norm=1,inf"],
        ["epochs=4,8 lr=0.0001:0.01 max_grad_norm=1,inf"],
        ["LR", "=", "1E-4", ":", ".01", "epochs=4,", "8e0,8,", "Max-Grad-Norm=1,\tINF\r\n"],
    ],
)
def test_it_is_read_however_it_is_typed(words):
    expected = [
        Choice("epochs", [4, 8]),
        Range("lr", 1e-4, 1e-2),
        Choice("max_grad_norm", [1, "inf"]),
    ]
    assert read(*words) == expected


def test_choices_may_be_widths_words_and_truth_values():
    found = read("hidden=32,64x64,[8, 8]", "gae_lambda=Auto,0.9", "recurrent=TRUE,false")
    assert [each.values for each in found] == [
        ["auto", 0.9],
        [[32], [64, 64], [8, 8]],
        [True, False],
    ]
    assert read(*map(str, found)) == found


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("lr", "Write a range"),
        ("lr= epochs=4,8", "Write a range"),
        ("lr=0,001:0,01", "A dot marks decimals"),
        ("entropy=0,01", "a dot marks decimals"),
        ("horizon=512,1,024", "a dot marks decimals"),
        ("lr=1e-2:1e-4", "from a lower number"),
        ("lr=1e-4-1e-2", "Write a range"),
        ("epochs=2..8", "Write a range"),
        ("lr=0:1", "lr cannot be '0'"),
        ("epochs=1.5:3", "epochs cannot be 1.5"),
        ("clip=0.1:inf", "finite number"),
        ("hidden=32:64", "List choices"),
        ("learning_rate=1e-4:1e-2", "use 'lr'"),
        ("epocs=4,8", "Did you mean 'epochs'"),
        ("workers=1,2", "belongs to A3C"),
        ("seed=1,2", "same for every trial"),
        ("lr=1,2 LR=3,4", "twice"),
    ],
)
def test_a_mistake_is_explained(words, message):
    with pytest.raises(upslope.Error, match=message):
        read(words)


def test_scales_and_rounding():
    clip, entropy, gamma, lr = read("clip=.2001:.2009 entropy=0:1 gamma=.9:.999 lr=1e-4:1e-2")
    assert [each.is_log for each in (clip, entropy, gamma, lr)] == [False, False, True, True]
    assert gamma.parameter_bounds == pytest.approx([0.001, 0.1])
    assert [gamma.value_of(0.0012345), lr.value_of(0.00123456)] == [0.99877, 0.00123]
    assert clip.value_of(0.200456789) == 0.20046


@pytest.mark.parametrize("kind", ALGORITHMS.values())
def test_every_corner_of_a_default_search_is_a_valid_setting(kind):
    search = default_search(kind())
    lowest = {each.name: each.low for each in search}
    for each in search:
        kind(**lowest | {each.name: each.high})
    assert {each.name for each in default_search(kind(), fixed=["lr"])} == {*lowest} - {"lr"}
