"""The fused learner against autograd, and both against torch's own optimizer."""

import math
from itertools import pairwise
from unittest import mock

import numpy as np
import pytest
import torch
from agents import LEARNERS, act, make_agent, make_batch, make_learner, sample
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from hypothesis import example, given, settings
from hypothesis import strategies as st

from upslope import PPO
from upslope.backends.numba.program import CHUNK
from upslope.backends.torch.learner import mlp


def heads(size):
    discrete = [Discrete(size), MultiDiscrete([2, size, 3]), MultiBinary(size)]
    mixed = Dict(a=Box(0, 5, (size,)), b=Tuple(discrete), c=Box(-3, 3, (), int))
    return [
        *((space, "categorical") for space in discrete),
        *((Box(-1, 1, (size,)), name) for name in ("gaussian", "squashed", "circular")),
        (Tuple(discrete), "categorical"),
        (Box(0, 9, (size,), int), "gaussian"),
        *((mixed, name) for name in ("gaussian", "squashed", "circular")),
    ]


shapes = st.fixed_dictionaries(
    {
        "features": st.integers(1, 9),
        "hidden": st.lists(st.integers(1, 70) | st.just(150), max_size=3).map(tuple),
        "head": st.integers(1, 6).flatmap(lambda size: st.sampled_from(heads(size))),
        "critic": st.booleans(),
        "seed": st.integers(0, 2**32),
    }
)
objectives = st.builds(
    PPO,
    clip=st.sampled_from([0.05, 0.2, 1.5, math.inf]),
    std_floor=st.sampled_from([0.0, 0.2, 1.0]),
    value_weight=st.sampled_from([0.0, 0.5, 2.0]),
    entropy=st.sampled_from([0.0, 0.01, 1.0]),
    max_grad_norm=st.sampled_from([0.01, 0.5, math.inf]),
)
sizes = st.integers(1, 70) | st.sampled_from([CHUNK, CHUNK + 1, 3 * CHUNK - 7])


@settings(max_examples=150)
@given(shapes, objectives, sizes)
def test_fused_gradients_match_autograd(shape, objective, size):
    agent = make_agent(**shape)
    batch = make_batch(agent, size, shape["seed"])
    fused, reference = (make_learner(name, agent, objective) for name in LEARNERS)
    for learner in fused, reference:
        learner.compute_gradients(make_batch(agent, 5))  # An earlier gradient must leave no trace.
    assert fused.compute_gradients(batch) == pytest.approx(
        reference.compute_gradients(batch), 1e-4, 1e-5
    )
    tolerance = 1e-5 * max(1, reference.gradient.abs().max())
    np.testing.assert_allclose(fused.gradient, reference.gradient, rtol=0, atol=tolerance)


def images(side):
    layouts = (side, 9), (side, 11, 3), (2, 21, side), (2, side, 8, 3)
    spaces = [Box(0, 255, shape, np.uint8) for shape in layouts] + [Box(0, 1, (3, side, side))]
    return [*spaces, Dict(a=spaces[1], b=Discrete(3), c=spaces[-1], d=Box(-1, 1, (2,)))]


pictures = st.sampled_from([8, 13, 42, 45, 84]).flatmap(lambda side: st.sampled_from(images(side)))


@given(shapes, pictures, st.sampled_from([1, 7, 20]), st.integers(1, 2))
def test_fused_convolutions_match_autograd(shape, space, size, threads):
    agent = make_agent(**shape, space=space)
    batch = make_batch(agent, size, shape["seed"])
    fused, reference = (make_learner(name, agent, threads=threads) for name in LEARNERS)
    np.testing.assert_allclose(
        fused.values(batch.features), reference.values(batch.features), atol=1e-5
    )
    fused.compute_gradients(make_batch(agent, 17))
    assert fused.compute_gradients(batch) == pytest.approx(
        reference.compute_gradients(batch), 1e-4, 1e-5
    )
    tolerance = 1e-5 * max(1, reference.gradient.abs().max())
    np.testing.assert_allclose(fused.gradient, reference.gradient, rtol=0, atol=tolerance)


@given(shapes, sizes, st.integers(1, 3))
def test_a_rows_action_depends_on_neither_the_other_rows_nor_the_threads(shape, size, threads):
    agent = make_agent(**shape)
    features, masks, *_ = make_batch(agent, size, shape["seed"])
    rows = features, masks, agent.distribution.noise(np.random.default_rng(0), size)
    learner = make_learner("fused", agent, threads=threads)
    learner.start_rollout()
    singly = [learner.act(*(array[row : row + 1] for array in rows))[:2] for row in range(size)]
    for whole, parts in zip(learner.act(*rows), zip(*singly, strict=True), strict=False):
        np.testing.assert_array_equal(whole, np.concatenate(parts))


@given(shapes, sizes)
@example(  # One angle's two outputs are under 0.006.
    {"features": 8, "hidden": (), "head": (Box(-1, 1, (3,)), "circular"), "seed": 2_240_281_833}, 17
)
def test_fused_acting_and_values_match_autograd(shape, size):
    """The outputs are compared first, and then both sample from the same ones. Near the origin, an
    angle would magnify their rounding without limit."""
    agent = make_agent(**shape)
    features, masks, *_ = make_batch(agent, size, shape["seed"])
    fused, reference = learners = [make_learner(name, agent) for name in LEARNERS]
    outputs = np.empty((size, agent.distribution.size), np.float32)
    for row, own in enumerate(outputs):
        sample(fused, agent, features[[row]], masks[[row]], np.random.default_rng(1))
        own[:] = fused.workspaces[0].head.outputs[0, : len(own)]

    def compared_and_replaced(layers, inputs):
        np.testing.assert_allclose(outputs, mlp(layers, inputs), atol=1e-5)
        return torch.tensor(outputs)

    with mock.patch("upslope.backends.torch.learner.mlp", compared_and_replaced):
        acted = [
            sample(each, agent, features, masks, np.random.default_rng(1)) for each in learners
        ]
    values = fused.values(features), reference.values(features)
    for ours, theirs in [*zip(*acted, strict=True), values]:
        assert ours.dtype == theirs.dtype
        np.testing.assert_allclose(ours, theirs, atol=1e-5)


@given(shapes, sizes)
def test_numpy_and_both_learners_agree_with_torchs_own_layers(shape, size):
    agent = make_agent(**shape)
    batch, layers = make_batch(agent, size, shape["seed"]), []
    for inputs, outputs in pairwise(agent.network.architecture.actor_widths):
        layers += [torch.nn.Linear(inputs, outputs), torch.nn.Tanh()]
    model = torch.nn.ModuleDict({"actor": torch.nn.Sequential(*layers[:-1])})
    arrays = agent.network.arrays()
    model.load_state_dict({name: torch.tensor(arrays[name]) for name in model.state_dict()})
    expected = model.actor(torch.tensor(batch.features)).detach()
    outputs, _ = agent.network.actor_outputs(batch.features, agent.initial_memory(size))
    np.testing.assert_allclose(outputs, expected, atol=1e-5)
    fused, reference = (make_learner(name, agent).log_probs(batch) for name in LEARNERS)
    np.testing.assert_allclose(fused, reference, atol=1e-4)


@pytest.mark.parametrize("backend", LEARNERS)
@given(shape=shapes, objective=objectives, lr=st.sampled_from([1e-4, 1e-2]))
def test_steps_match_torchs_adam_and_clipping(backend, shape, objective, lr):
    agent = make_agent(**shape)
    learner = make_learner(backend, agent, objective)
    expected = torch.nn.Parameter(torch.tensor(agent.network.parameters).double())
    optimizer = torch.optim.Adam([expected], lr=lr, eps=1e-5)
    for step in range(5):
        learner.compute_gradients(make_batch(agent, 20, step))
        expected.grad = torch.as_tensor(learner.gradient).double()
        norm = torch.nn.utils.clip_grad_norm_([expected], objective.max_grad_norm)
        optimizer.step()
        assert learner.apply_gradients(lr) == pytest.approx(norm.item(), rel=1e-5)
        np.testing.assert_allclose(agent.network.parameters, expected.detach(), rtol=0, atol=1e-6)


@pytest.mark.parametrize("field", ["features", "old_log_probs", "advantages", "returns"])
@pytest.mark.parametrize("head", heads(2), ids=str)
def test_a_nan_reaches_the_norm_and_never_the_weights(backend, head, field):
    agent = make_agent(head)
    learner, batch, before = make_learner(backend, agent), make_batch(agent, 9), make_agent(head)
    getattr(batch, field)[4] = np.nan
    learner.compute_gradients(batch)
    assert math.isnan(learner.apply_gradients(0.1))
    assert np.array_equal(agent.network.parameters, before.network.parameters)


def test_huge_logits_stay_finite(backend):
    agent = make_agent((Discrete(3), "auto"))
    agent.network.actor[-1][-1] = [-1e4, 1e4, 0]
    learner = make_learner(backend, agent)
    assert set(act(learner, agent, 50).actions.flat) == {1}
    assert learner.compute_gradients(act(learner, agent, 50)).entropy == 0
    assert math.isfinite(learner.apply_gradients(0.1))


def test_the_fused_tanh_is_accurate_everywhere():
    inputs = np.concatenate([np.linspace(-12, 12, 1_000_001), [1e30, -np.inf, np.nan, 1e-20]])
    numbers = inputs.astype(np.float32)
    agent = make_agent((Discrete(2), "auto"), features=1, hidden=(16,))
    first, last = agent.network.critic
    first[:], last[:] = [[1], [0]], np.eye(17, 1)
    values = make_learner("fused", agent).values(numbers[:, None])
    np.testing.assert_allclose(values, np.tanh(numbers.astype(np.float64)), rtol=4e-7, atol=0)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("head", heads(2), ids=str)
def test_cuda_gradients_match_the_cpus(head):
    on_cpu = make_agent(head)
    cpu, gpu = (make_learner("autograd", on_cpu, device=device) for device in ("cpu", "cuda"))
    for learner in cpu, gpu:
        learner.compute_gradients(make_batch(on_cpu, 50))
    np.testing.assert_allclose(gpu.gradient.cpu(), cpu.gradient, atol=1e-4)
