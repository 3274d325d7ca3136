"""Dict and Tuple actions, and Boxes of integers."""

import math
from functools import partial

import numpy as np
import pytest
import torch
from agents import LEARNERS, make_agent, make_batch, make_learner
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Text, Tuple
from hypothesis import given
from hypothesis import strategies as st
from mixed_envs import EVERYTHING, Shop
from tiny_envs import MODES, Spaces, vectorized
from torch.distributions import Categorical, Normal

import upslope
from upslope.evaluation.players import RandomBatches
from upslope.policy.action_layout import ActionLayout
from upslope.policy.distributions import distribution_for
from upslope.policy.masks import Choices, mask_leaves
from upslope.policy.observation_layout import Layout, leaves_of, value_at

SMALL = upslope.PPO(envs=3, horizon=8, epochs=1, hidden=(8,))

sizes = st.integers(1, 4)
leaves = st.one_of(
    st.builds(Discrete, sizes, start=st.integers(-2, 2)),
    st.builds(MultiDiscrete, st.lists(sizes, min_size=1, max_size=3)),
    st.builds(MultiBinary, sizes),
    st.builds(Box, st.just(0), sizes, st.lists(sizes, max_size=2), st.sampled_from(["f4", "i8"])),
)


def nested(children):
    lists = st.lists(children, min_size=1, max_size=3)
    return lists.map(Tuple) | lists.map(lambda each: Dict(list(zip("zam", each, strict=False))))


spaces = nested(st.recursive(leaves, nested, max_leaves=4))


def torchs_own(space, outputs, raw_log_std, batch):
    """The joint log-probability and entropy, from one torch distribution for each number."""
    counts = []
    for _, leaf in leaves_of(space, "action"):
        if not isinstance(leaf, Box):
            binary = np.full(leaf.shape, 2)
            counts += np.ravel(
                leaf.n if type(leaf) is Discrete else getattr(leaf, "nvec", binary)
            ).tolist()
    *logits, means = outputs.split([*counts, len(raw_log_std)], dim=1)
    masks = torch.tensor(batch.masks).split(counts, dim=1) if counts else ()
    parts = [
        Categorical(logits=each.masked_fill(~mask, -math.inf))
        for each, mask in zip(logits, masks, strict=True)
    ]
    parts += map(Normal, means.T, (5 * (raw_log_std / 5).tanh()).exp())
    pairs = zip(parts, torch.tensor(batch.actions).T, strict=True)
    return sum(part.log_prob(x) for part, x in pairs), sum(part.entropy() for part in parts)


@pytest.mark.parametrize("backend", LEARNERS)
@given(space=spaces, seed=st.integers(0, 99))
def test_the_joint_distribution_and_its_gradient_are_torchs(backend, space, seed):
    agent = make_agent((space, "auto"), hidden=(), critic=False, seed=seed)
    batch = make_batch(agent, 20, seed)
    learner = make_learner(backend, agent, upslope.PPO(clip=math.inf, entropy=0.3))
    vector = torch.tensor(agent.network.parameters, dtype=torch.float64, requires_grad=True)
    [layer], _, raw_log_std, *_ = agent.network.architecture.split(vector)
    outputs = torch.tensor(batch.features).double() @ layer[:-1] + layer[-1]
    log_probs, entropy = torchs_own(space, outputs, raw_log_std, batch)
    ratios = (log_probs - torch.tensor(batch.old_log_probs)).exp()
    (-ratios * torch.tensor(batch.advantages) - 0.3 * entropy).mean().backward()

    np.testing.assert_allclose(learner.log_probs(batch), log_probs.detach(), 1e-5, 1e-5)
    assert learner.compute_gradients(batch).entropy == pytest.approx(
        entropy.mean().item(), abs=1e-4
    )
    np.testing.assert_allclose(learner.gradient, vector.grad, 1e-4, 1e-4)


@given(spaces, st.sampled_from([0.1, 100]))
def test_every_action_is_in_its_space_and_survives_packing(space, reach):
    distribution, layout = distribution_for(space, "auto"), ActionLayout(space)
    rng, all_legal = np.random.default_rng(0), np.ones((5, Choices(space).size), bool)
    outputs = reach * rng.standard_normal((5, distribution.size), np.float32)
    sampled = distribution.sample(
        outputs, np.zeros(distribution.log_stds, np.float32), distribution.noise(rng, len(outputs))
    )
    for actions in distribution.to_env(sampled), RandomBatches(space).draw(all_legal, rng):
        assert all(map(space.contains, layout.per_env(actions)))
        assert (layout.pack(layout.per_env(actions)) == actions).all()


def test_each_leaf_gets_its_own_numbers():
    distribution = distribution_for(EVERYTHING, "auto")
    choices, numbers = [2, 1, 0, 0, 1], [-1, 0.5, -0.8, 0.1, 0.2]
    [action] = distribution.layout.per_env(distribution.to_env(np.float32([choices + numbers])))
    np.testing.assert_equal(action["where"], ([[-2], [4]], 1))
    np.testing.assert_equal(action["more"], {"count": [1, 4], "switches": [0, 1]})
    assert (action["dials"].tolist(), action["level"]) == ([5, 0], pytest.approx(0.6))
    assert type(action["where"][1]) is int


def test_every_integer_has_an_equal_share_and_an_open_range_is_not_scaled():
    units = np.linspace(-1, 1, 4000, dtype=np.float32)[:, None]
    actions = distribution_for(Box(3, 6, (1,), int), "auto").to_env(units)
    assert np.bincount(actions[:, 0]).tolist() == [0, 0, 0, 1000, 1000, 1000, 1000]
    endless = distribution_for(Box(0, np.inf, (3,), int), "auto")
    assert endless.to_env(np.float32([[-4, 2.6, 1e30]])).tolist() == [[0, 3, 2**53]]
    switch = distribution_for(Box(0, 1, (2,), bool), "auto")
    assert switch.to_env(np.float32([[-0.1, 0.1]])).tolist() == [[False, True]]


def test_a_policy_learns_every_part(backend):
    algorithm = upslope.PPO(envs=8, horizon=32, gamma=0.0, lr=3e-3)
    policy = upslope.train(Shop, algorithm, steps=8000, backend=backend, out="run").policy
    assert upslope.evaluate(upslope.load("run"), Shop, episodes=20).mean > 2.9
    batch = policy.act({"wish": np.float32([[0], [1], [2]])}, [1, 1, 1, 1, 0])
    assert (batch["item"].tolist(), batch["order"][1].tolist()) == ([1, 2, 3], [1, 2, 3])
    np.testing.assert_allclose(batch["order"][0], [[0], [10], [20]], atol=2)
    probabilities = policy.probabilities({"wish": [1]}, {"wrap": [0, 1]})
    np.testing.assert_allclose(probabilities, [0, 1, 0, 0, 1], atol=0.1)


@pytest.mark.parametrize("masks", ["method", "info", "observation"])
@pytest.mark.parametrize("mode", MODES)
def test_masks_hold_from_every_source_in_every_kind_of_env(masks, mode):
    env = vectorized(partial(Shop, masks), mode, 3)
    policy = upslope.train(env, SMALL, steps=200).policy  # The env refuses an illegal action.
    assert upslope.evaluate(policy, env, episodes=5, deterministic=False).mean > 0


def test_workers_change_nothing_and_a3c_trains(no_worker_is_left):
    here, there = (upslope.train(Shop, SMALL.replace(env_workers=n), steps=99) for n in (0, 2))
    assert [row["return"] for row in here.metrics] == [row["return"] for row in there.metrics]
    assert upslope.train(Shop, upslope.A3C(envs=2, recurrent=True), steps=300).metrics[-1]["return"]


PAIR = Tuple([Discrete(2), Box(0, 1), Dict(b=Discrete(3), a=MultiBinary(1))])


@pytest.mark.parametrize(
    "mask",
    [
        [0, 1, 1, 0, 1, 1, 1],
        ([0, 1], None, {"a": [1, 1], "b": [1, 0, 1]}),
        ([0, 1], None, {"b": np.int8([1, 0, 1])}),
    ],
)
def test_a_mask_may_be_flat_or_shaped_like_the_action(mask):
    assert Choices(PAIR).read(mask).tolist() == [0, 1, 1, 0, 1, 1, 1]


@pytest.mark.parametrize(
    ("mask", "words"),
    [
        (([0, 1], None, {"c": [1]}), r"has the key 'c' at \[2\], but the action has 'b', 'a'"),
        (([0, 1], None, {"b": [1, 0]}), r"3 actions at \[2\]\['b'\], and this one has 2"),
        (([0, 1], [1], {}), r"entries at \[1\], where the action is a Box"),
        ([1, 1, 1], "each of the 7 actions, and this one has 3"),
    ],
)
def test_a_mask_that_does_not_fit_is_explained(mask, words):
    with pytest.raises(ValueError, match=words):
        Choices(PAIR).read(mask)


@pytest.mark.parametrize(
    "space", [Dict({"b": Discrete(2), "a": Discrete(3)}), MultiDiscrete([3, 2])]
)
def test_a_list_of_masks_in_another_order_is_refused(space):
    assert Choices(space).read([[1, 1, 0], [1, 0]]).tolist() == [1, 1, 0, 1, 0]
    with pytest.raises(ValueError, match=r"have \[2, 3\] entries, but .* have \[3, 2\] choices"):
        Choices(space).read([[1, 0], [1, 1, 0]])


@pytest.mark.parametrize("around", [lambda space: space, lambda space: Dict(crew=space)])
def test_an_observation_may_hold_a_tuple_with_a_mask_for_each_group(around):
    layout = Layout(Dict(a=Box(0, 1), action_mask=around(Tuple([MultiBinary(2), MultiBinary(3)]))))
    assert mask_leaves(layout, Choices(around(MultiDiscrete([2, 3])))) == [1, 2]


def test_a_batch_takes_one_mask_or_one_for_each():
    space = Tuple([Discrete(2), Box(0, 1)])
    policy, two = upslope.train(partial(Spaces, None, space), SMALL, steps=1).policy, np.eye(2)
    assert policy.act(two, ([0, 1], None))[0].tolist() == [1, 1]
    assert policy.act(two, [([0, 1], None), ([1, 0], None)])[0].tolist() == [1, 0]
    pair = upslope.train(partial(Spaces, None, Tuple([Discrete(3)] * 2)), SMALL, steps=1).policy
    firsts, seconds = pair.act(two, (np.eye(3)[[0, 1]], np.eye(3)[[2, 0]]))
    assert (firsts.tolist(), seconds.tolist()) == ([0, 1], [2, 0])
    shop = upslope.train(Shop, SMALL, steps=1).policy
    chosen = shop.act({"wish": [[0], [0]]}, {"item": np.eye(3)[[2, 0]], "order": None})
    assert value_at(chosen, ("item",)).tolist() == [3, 1]


@pytest.mark.parametrize(
    ("observations", "actions", "settings", "words"),
    [
        (None, Dict(a=Discrete(2), say=Text(5)), {}, r"at \['say'\] is not supported"),
        (None, Tuple([Discrete(2), Dict()]), {}, r"at \[1\] is not supported"),
        (None, {"a": Discrete(2)}, {}, r"a plain dict. Put it in gymnasium.spaces.Dict"),
        (None, PAIR, {"distribution": "categorical"}, "does not fit"),
        (None, Dict(a=Box(0, np.inf)), {"distribution": "squashed"}, "needs finite bounds"),
        (
            Dict(action_mask=Dict(a=MultiBinary(2))),
            Dict(a=Discrete(2), b=Discrete(3)),
            {},
            r"a mask of 3 entries at \['action_mask'\]\['b'\]",
        ),
    ],
)
def test_what_cannot_work_is_refused_before_anything_is_written(
    observations, actions, settings, words, tmp_path
):
    with pytest.raises(upslope.Error, match=words):
        upslope.train(partial(Spaces, observations, actions), upslope.PPO(**settings), out="run")
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize("mode", MODES[:2])
@pytest.mark.sampled
def test_check_plays_legal_mixed_actions(mode):
    report = upslope.check(vectorized(partial(Shop, "info"), mode, 2), seconds=6)
    assert (report.crash, [each for each in report.findings if each.severity == "error"]) == (
        None,
        [],
    )
    assert 1 < report.scores["random"] < 2
