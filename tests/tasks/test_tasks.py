"""Upslope's own envs."""

import math
import subprocess
import sys

import gymnasium
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from hypothesis import given
from hypothesis import strategies as st
from scipy.sparse.csgraph import connected_components

import upslope
from upslope.tasks.routing import connected_graph


@pytest.mark.parametrize("imports", ["upslope, gymnasium", "gymnasium, upslope"])
def test_importing_upslope_registers_them_in_either_order(imports):
    code = (
        f"import {imports}; [gymnasium.make(f'upslope/{{n}}-v0') for n in ('Routing', 'Rotation')]"
    )
    assert subprocess.run([sys.executable, "-Werror", "-c", code], check=False).returncode == 0


@pytest.mark.filterwarnings("ignore:.*symmetric and normalized")
@pytest.mark.parametrize("name", ["upslope/Routing-v0", "upslope/Rotation-v0"])
def test_they_pass_gymnasiums_checks(name):
    check_env(gymnasium.make(name, render_mode=None).unwrapped)


@given(st.integers(2, 30), st.integers(0, 50), st.integers(0, 1000))
def test_every_graph_is_connected_with_the_links_asked_for(nodes, extra, seed):
    links = connected_graph(nodes, extra, seed)
    assert connected_components(links)[0] == 1
    assert (links == links.T).all()
    assert not links.diagonal().any()
    assert links.sum() // 2 == min(nodes - 1 + extra, math.comb(nodes, 2))


def test_only_the_graph_seed_picks_the_graph():
    first, again, other = (
        gymnasium.make("upslope/Routing-v0", graph_seed=seed).unwrapped.links for seed in (1, 1, 2)
    )
    assert first.tolist() == again.tolist() != other.tolist()


@pytest.mark.parametrize("masked", [True, False])
def test_routing_pays_for_hops_arrivals_and_missing_links(masked):
    env, rng = (
        gymnasium.make("upslope/Routing-v0", nodes=6, masked=masked),
        np.random.default_rng(0),
    )
    links, paid = env.unwrapped.links, set()
    (node, goal), info = env.reset(seed=0)
    for action in rng.integers(6, size=200):
        assert node != goal
        assert list(info.get("action_mask", [])) == (list(links[node]) if masked else [])
        (reached, _), reward, terminated, truncated, info = env.step(action)
        expected = (action, 100 if action == goal else -1) if links[node, action] else (node, -1000)
        assert (reached, reward, terminated) == (*expected, reached == goal)
        node = reached
        paid.add(reward)
        if terminated or truncated:
            (node, goal), info = env.reset()
    assert paid == {100, -1, -1000}


def test_a_bad_option_or_action_is_named():
    with pytest.raises(upslope.Error, match="nodes"):
        upslope.train("upslope/Routing-v0", env_options={"nodes": 1})
    with pytest.raises(upslope.Error, match="no node -1"):
        gymnasium.make("upslope/Routing-v0").unwrapped.step(-1)


@pytest.mark.parametrize(
    ("miss", "reward"), [(0, 40), (math.pi / 2, 20), (math.pi, 0), (-1.5 * math.pi, 20)]
)
def test_rotation_pays_by_the_short_way_round_for_five_steps(miss, reward):
    env = gymnasium.make("upslope/Rotation-v0")
    observation, _ = env.reset(seed=0)
    for step in range(5):
        angle = math.remainder(math.atan2(observation[1], observation[0]) + miss, math.tau)
        observation, paid, terminated, truncated, _ = env.step(np.float32([angle]))
        assert (paid, terminated, truncated) == (pytest.approx(reward, abs=1e-4), step == 4, False)
