"""ONNX Runtime against `Policy.act`."""

import json
from copy import deepcopy
from pathlib import Path

import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from mixed_envs import EVERYTHING
from tiny_envs import Spaces

import upslope
from upslope.policy.observation_layout import Layout, leaves_of, value_at
from upslope.policy.policy import agent_of

BOUNDED = Box(np.float32([[-1, 10]]), np.float32([[3, 11]]))
FAR = Box(1e9, 1e9 + 1, (2, 2), np.float64)
NESTED = Dict(
    picture=Box(0, 1, (3, 12, 12)),
    pair=Tuple([Discrete(3, start=4), MultiBinary(2)]),
    dials=MultiDiscrete([2, 3], start=[-1, 1]),
    speed=Box(-5, 5, ()),
)

OWN = """
from torch import nn

def own(space):
    return nn.Sequential(nn.Linear(2, 8), nn.BatchNorm1d(8), nn.Dropout(), nn.GELU())

class Branching(nn.Identity):
    def forward(self, x):
        return x if x.sum() > 0 else -x
"""


class Masking(Spaces):
    """Its mask leaves a legal action, in every frame."""

    def reset(self, *, seed=None, options=None):
        return super().reset(seed=seed)[0] | {"action_mask": np.int8([1, 1, 0, 1])}, {}

    def step(self, action):
        return self.reset()[0], 1.0, True, False, {}


def spread_out(agent):
    """Standardize the actor's outputs, so that the action depends on the observation."""
    space, last = deepcopy(agent.encoder.space), agent.network.actor[-1]
    space.seed(0)
    packed = [agent.encoder.layout.pack(space.sample()) for _ in range(50)]
    features = agent.encoder.encode(np.array(packed))
    outputs, _ = agent.network.actor_outputs(features, agent.initial_memory(50))
    last[-1] -= outputs.mean(0)
    last /= outputs.std(0, ddof=1)


@pytest.fixture
def exported(command):
    """A policy whose actions vary, and its session."""

    def exported(observations=None, actions=None, *flags, env=Spaces, network=None, **settings):
        make = lambda: env(deepcopy(observations), actions)  # noqa: E731
        kind = upslope.GePPO if "reuse" in settings else upslope.PPO
        algorithm = kind(envs=2, horizon=16, hidden=(16,), **settings)
        policy = upslope.train(make, algorithm, steps=1, network=network).policy
        spread_out(agent_of(policy))
        policy.save("policy")
        status, out, err = command("export", "policy", "--onnx=p.onnx", "--json", *flags)
        assert (status, err, list(Path().glob("p.onnx*"))) == (0, "", [Path("p.onnx")])
        onnx.checker.check_model("p.onnx", full_check=True)
        session = onnxruntime.InferenceSession("p.onnx")
        assert list(json.loads(out)["inputs"]) == [each.name for each in session.get_inputs()]
        assert session.get_outputs()[0].shape[0] == session.get_inputs()[0].shape[0] == "batch"
        return policy, session

    return exported


def agree(policy, session, mask=None, edit=lambda observation: observation):
    space = deepcopy(agent_of(policy).encoder.space)
    space.seed(1)
    for count in 1, 40:
        batch, leaves = [edit(space.sample()) for _ in range(count)], Layout(space).leaves
        feed = {
            given.name: np.array([value_at(each, path) for each in batch], leaf.dtype)
            for given, (path, leaf) in zip(session.get_inputs(), leaves.items(), strict=False)
        }
        masks = {} if mask is None else {"mask": mask[:count]}
        ours = policy.act(batch, None if mask is None else mask[:count].squeeze())
        theirs = session.run(None, feed | masks)[0]
        np.testing.assert_allclose(theirs, ours, atol=1e-5 * max(1, abs(ours).max()), strict=True)
    assert len(np.unique(ours, axis=0)) > 1
    return ours


def test_a_policy_of_geppos_is_exported_too(exported):
    agree(*exported(Box(-5, 5, (3,)), BOUNDED, reuse=2))


@pytest.mark.parametrize(
    ("distribution", "observations", "actions"),
    [
        ("gaussian", FAR, Box(np.float32([0, -np.inf, 2]), np.float32([1, np.inf, np.inf]))),
        ("squashed", Discrete(5, start=-2), BOUNDED),
        ("circular", Box(-9, 9, (3,), np.int64), Box(0, 360, (2,), np.float64)),
        ("categorical", Box(0, 255, (16, 16, 3), np.uint8), MultiBinary(6)),
    ],
)
def test_each_distribution(exported, distribution, observations, actions):
    agree(*exported(observations, actions, distribution=distribution))


def test_masks_and_observations_far_from_those_of_training(exported):
    policy, session = exported(None, Discrete(4, start=-1))
    free = agree(policy, session)
    agree(policy, session, edit=lambda observation: observation * [1000, 1])
    forbidding = np.arange(-1, 3) != free[:, None]
    assert (agree(policy, session, forbidding) != free).all()
    assert 2 not in agree(policy, session, np.array([[True, True, True, False]]))
    assert b"upslope/" not in Path("p.onnx").read_bytes()


def test_nested_observations_and_groups_of_choices(exported):
    policy, session = exported(NESTED, MultiDiscrete([2, 4], np.int32, start=[5, -3]))
    assert "observation.pair.1" in [each.name for each in session.get_inputs()]
    agree(policy, session)
    agree(policy, session, np.array([[0, 1, 1, 0, 1, 1]], bool))


def test_a_mask_in_stacked_observations(exported):
    space = Dict(action_mask=MultiBinary(4), x=Box(-1, 1, (3,)))
    policy, session = exported(space, Discrete(4), "--no-mask", env=Masking, frames=2)
    assert len(session.get_inputs()) == 2
    mask = np.int8([[1, 0, 0, 0], [0, 1, 1, 1]])
    assert 0 not in agree(policy, session, edit=lambda seen: seen | {"action_mask": mask})


def by_name(role, space, values):
    """Batches of a space's values, under the names that the graph gives their leaves."""
    return {
        ".".join(map(str, (role, *path))): np.array(
            [value_at(each, path) for each in values], leaf.dtype
        )
        for path, leaf in leaves_of(space, role)
    }


def run(session, feed):
    names = [each.name for each in session.get_outputs()]
    return dict(zip(names, session.run(None, feed), strict=True))


def assert_same(theirs, ours):
    assert list(theirs) == list(ours)
    for name in ours:
        np.testing.assert_allclose(theirs[name], ours[name], 1e-4, 1e-4, strict=True)


@pytest.mark.parametrize(
    ("actions", "distribution"),
    [(EVERYTHING, "squashed"), (Box(-3, 40, (2,), np.int16), "gaussian")],
)
def test_mixed_actions_have_an_output_for_each_leaf(exported, actions, distribution):
    policy, session = exported(None, actions, distribution=distribution)
    batch = np.random.default_rng(0).uniform(-1, 1, (40, 2)).astype(np.float32)
    ours = by_name("action", actions, [policy.act(each) for each in batch])
    assert_same(run(session, {"observation": batch}), ours)
    assert all(len(np.unique(leaf)) > 1 for leaf in ours.values())


@pytest.mark.parametrize(
    ("observations", "frames"), [(Box(-1, 1, (3,)), 1), (NESTED, 1), (NESTED, 3)]
)
@pytest.mark.sampled
def test_a_recurrent_graph_takes_and_returns_the_state(exported, observations, frames):
    policy, session = exported(observations, EVERYTHING, recurrent=True, frames=frames)
    space, mask = deepcopy(observations), np.array([[1, 0, 1, 1, 1, 0, 1, 1, 1, 1, 0, 1]], bool)
    space.seed(0)
    states = [policy.initial_state()] * 3
    theirs = {"next_state": np.stack(states)}
    for _ in range(5):
        batch = [space.sample() for _ in states]
        steps = (policy.step(*pair, mask[0]) for pair in zip(batch, states, strict=True))
        actions, states = zip(*steps, strict=True)
        feed = by_name("observation", space, batch) | {"state": theirs["next_state"], "mask": mask}
        theirs = run(session, feed)
        assert_same(
            theirs, by_name("action", EVERYTHING, actions) | {"next_state": np.stack(states)}
        )


def test_a_network_of_your_own(exported, command):
    Path("nets.py").write_text(OWN)
    own = "nets.py:own"
    agree(*exported(None, BOUNDED, "--network", own, network=own, normalize_observations=False))

    upslope.train(Spaces, steps=1, network="nets.py:Branching", out="run")
    status, _, err = command("export", "run", "--network=nets.py:Branching", "--onnx=b.onnx")
    assert (status, "The network cannot be exported" in err) == (2, True)
    assert not Path("b.onnx").exists()


def test_a_missing_package_is_named_and_a_policy_is_never_replaced(command, monkeypatch):
    upslope.train(Spaces, steps=1, out="run")
    assert "is no .onnx file" in command("export", "run", "--onnx=run/policy.safetensors")[2]
    monkeypatch.setattr("upslope.extras.find_spec", lambda _: None)
    status, _, err = command("export", "run", "--onnx=p.onnx")
    assert (status, "pip install 'upslope[onnx]'" in err) == (2, True)
