"""Compiled forms of Gymnasium's CartPole and Pendulum, and of Upslope's two tasks. From the same
seed and actions, each plays the same episodes as its Python form."""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.random import Generator

from upslope.arrays import Array
from upslope.envs.compiled.env import compiled
from upslope.tasks.rotation import BEST_REWARD, STEPS, Rotation
from upslope.tasks.routing import ARRIVAL, HOP, NO_LINK, Routing

Outcome = tuple[Any, float, bool]

_TRACK, _TILT = 2.4, math.radians(12)
_CART_LIMITS = np.array([2 * _TRACK, np.inf, 2 * _TILT, np.inf], np.float32)


def _reset_cart(state: Array, rng: Generator) -> Array:
    for index in range(4):
        state[index] = rng.uniform(-0.05, 0.05)
    return state


def _push_cart(state: Array, action: int, rng: Generator) -> Outcome:
    """The equations of Barto, Sutton and Anderson (1983), in Euler steps."""
    gravity, mass, pole_mass, half_length, force, seconds = 9.8, 1.1, 0.1, 0.5, 10.0, 0.02
    speed, spin, sine, cosine = state[1], state[3], math.sin(state[2]), math.cos(state[2])
    push = ((force if action == 1 else -force) + pole_mass * half_length * spin**2 * sine) / mass
    inertia = half_length * (4 / 3 - pole_mass * cosine**2 / mass)
    turn = (gravity * sine - cosine * push) / inertia
    state[0] += seconds * speed
    state[1] += seconds * (push - pole_mass * half_length * turn * cosine / mass)
    state[2] += seconds * spin
    state[3] += seconds * turn
    return state, 1.0, abs(state[0]) > _TRACK or abs(state[2]) > _TILT


cartpole = compiled(
    _reset_cart,
    _push_cart,
    state_size=4,
    observation_space=Box(-_CART_LIMITS, _CART_LIMITS),
    action_space=Discrete(2),
)

_PENDULUM_LIMITS = np.array([1, 1, 8], np.float32)


def _reset_pendulum(state: Array, rng: Generator) -> tuple[float, ...]:
    state[0], state[1] = rng.uniform(-math.pi, math.pi), rng.uniform(-1, 1)
    return math.cos(state[0]), math.sin(state[0]), state[1]


def _swing(state: Array, action: Array, rng: Generator, g: float = 10.0) -> Outcome:
    seconds, torque = 0.05, min(max(action[0], -2.0), 2.0)
    from_top = (state[0] + math.pi) % math.tau - math.pi
    cost = from_top**2 + 0.1 * state[1] ** 2 + 0.001 * torque**2
    push = float(np.float32(3 * torque))
    spin = state[1] + (1.5 * g * math.sin(state[0]) + push) * seconds
    state[1] = min(max(spin, -8.0), 8.0)
    state[0] += state[1] * seconds
    return (math.cos(state[0]), math.sin(state[0]), state[1]), -cost, False


pendulum = compiled(
    _reset_pendulum,
    _swing,
    state_size=2,
    observation_space=Box(-_PENDULUM_LIMITS, _PENDULUM_LIMITS),
    action_space=Box(-2, 2, (1,), np.float32),
)


def _next_target(state: Array, rng: Generator) -> tuple[float, ...]:
    """The state is the target and the time."""
    state[0] = rng.uniform(-math.pi, math.pi)
    return math.cos(state[0]), math.sin(state[0]), state[1] / STEPS


def _aim(state: Array, action: Array, rng: Generator) -> Outcome:
    miss = abs((action[0] - state[0] + math.pi) % math.tau - math.pi)
    state[1] += 1
    return _next_target(state, rng), BEST_REWARD * (1 - miss / math.pi), state[1] == STEPS


rotation = compiled(
    _next_target,
    _aim,
    state_size=2,
    observation_space=Rotation().observation_space,
    action_space=Rotation().action_space,
)


def _pick_route(state: Array, rng: Generator, links: Array) -> Array:
    """The state is the node and the goal."""
    nodes = len(links)
    node, offset = divmod(rng.integers(0, nodes * (nodes - 1)), nodes - 1)
    state[0], state[1] = node, (node + 1 + offset) % nodes
    return state


def _hop(state: Array, action: int, rng: Generator, links: Array) -> Outcome:
    if action < 0:
        raise IndexError("the nodes are counted from 0")
    if not links[int(state[0]), action]:
        return state, NO_LINK, state[0] == state[1]
    state[0] = action
    return state, ARRIVAL if action == state[1] else HOP, action == state[1]


def _neighbours(state: Array, links: Array) -> Any:
    return links[int(state[0])]


def routing(
    nodes: int = 22, extra_links: int | None = None, graph_seed: int = 0, masked: bool = True
) -> gymnasium.Env[Any, Any]:
    """Its spaces follow from its options, so it is a function around `compiled`."""
    plain = Routing(nodes, extra_links, graph_seed, masked)
    make = compiled(
        _pick_route,
        _hop,
        state_size=2,
        observation_space=plain.observation_space,
        action_space=plain.action_space,
        mask=_neighbours if plain.masked else None,
    )
    return make(links=plain.links)
