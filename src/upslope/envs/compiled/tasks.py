"""Compiled forms of Gymnasium's CartPole and Pendulum, and of Upslope's two tasks.

From the same seed and actions, each plays the same episodes as its Python form. Each is a `reset`
that fills a vector `state` and returns an observation, and a `step` that changes `state` in place.
"""

import math
from typing import Any

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Discrete
from numpy.random import Generator

from upslope.arrays import Array
from upslope.envs.compiled.env import compiled
from upslope.tasks.rotation import BEST_REWARD, EPISODE_STEPS, Rotation
from upslope.tasks.routing import ARRIVAL_REWARD, HOP_REWARD, NO_LINK_REWARD, Routing

StepResult = tuple[Array | tuple[float, ...], float, bool]
"""The observation, the reward, and whether the episode terminated."""

# CartPole. The state is the cart's position and velocity, and the pole's angle and its velocity.

_GRAVITY = 9.8
_TOTAL_MASS = 1.1
_POLE_MASS = 0.1
_POLE_HALF_LENGTH = 0.5
_PUSH_FORCE = 10.0
_CART_STEP_SECONDS = 0.02
_MAX_POSITION = 2.4
_MAX_TILT = math.radians(12)
_CART_LIMITS = np.array([2 * _MAX_POSITION, np.inf, 2 * _MAX_TILT, np.inf], np.float32)


def _reset_cartpole(state: Array, rng: Generator) -> Array:
    for index in range(4):
        state[index] = rng.uniform(-0.05, 0.05)
    return state


def _step_cartpole(state: Array, action: int, rng: Generator) -> StepResult:
    """Push the cart left (0) or right (1), by one Euler step of Barto, Sutton and Anderson (1983).

    With the force F, the total mass M, and the pole's mass m, half length l and angle θ,

        push = (F + m l θ'² sin θ) / M
        θ'' = (g sin θ − push cos θ) / (l (4/3 − m cos² θ / M))
        x'' = push − m l θ'' cos θ / M
    """
    velocity = state[1]
    sine = math.sin(state[2])
    cosine = math.cos(state[2])
    angular_velocity = state[3]

    force = _PUSH_FORCE if action == 1 else -_PUSH_FORCE
    pole_moment = _POLE_MASS * _POLE_HALF_LENGTH
    push = (force + pole_moment * angular_velocity**2 * sine) / _TOTAL_MASS
    inertia = _POLE_HALF_LENGTH * (4 / 3 - _POLE_MASS * cosine**2 / _TOTAL_MASS)
    angular_acceleration = (_GRAVITY * sine - cosine * push) / inertia
    acceleration = push - pole_moment * angular_acceleration * cosine / _TOTAL_MASS

    state[0] += _CART_STEP_SECONDS * velocity
    state[1] += _CART_STEP_SECONDS * acceleration
    state[2] += _CART_STEP_SECONDS * angular_velocity
    state[3] += _CART_STEP_SECONDS * angular_acceleration
    terminated = abs(state[0]) > _MAX_POSITION or abs(state[2]) > _MAX_TILT
    return state, 1.0, terminated


cartpole = compiled(
    _reset_cartpole,
    _step_cartpole,
    state_size=4,
    observation_space=Box(-_CART_LIMITS, _CART_LIMITS),
    action_space=Discrete(2),
)

# Pendulum. The state is the angle from upright, and its velocity.

_MAX_TORQUE = 2.0
_MAX_ANGULAR_VELOCITY = 8.0
_PENDULUM_STEP_SECONDS = 0.05
_PENDULUM_LIMITS = np.array([1, 1, _MAX_ANGULAR_VELOCITY], np.float32)


def _reset_pendulum(state: Array, rng: Generator) -> tuple[float, ...]:
    state[0] = rng.uniform(-math.pi, math.pi)
    state[1] = rng.uniform(-1, 1)
    return math.cos(state[0]), math.sin(state[0]), state[1]


def _step_pendulum(state: Array, action: Array, rng: Generator, g: float = 10.0) -> StepResult:
    """Apply a torque u to a rod of unit mass and length, under the gravity g.

    With θ from −π to π, the rod moves by θ'' = 1.5 g sin θ + 3 u, and the step costs
    θ² + 0.1 θ'² + 0.001 u².
    """
    angle = state[0]
    velocity = state[1]
    torque = min(max(action[0], -_MAX_TORQUE), _MAX_TORQUE)
    from_upright = (angle + math.pi) % math.tau - math.pi
    cost = from_upright**2 + 0.1 * velocity**2 + 0.001 * torque**2

    push = float(np.float32(3 * torque))  # Gymnasium computes this term in the action's float32.
    velocity += (1.5 * g * math.sin(angle) + push) * _PENDULUM_STEP_SECONDS
    velocity = min(max(velocity, -_MAX_ANGULAR_VELOCITY), _MAX_ANGULAR_VELOCITY)
    angle += velocity * _PENDULUM_STEP_SECONDS
    state[0] = angle
    state[1] = velocity
    return (math.cos(angle), math.sin(angle), velocity), -cost, False


pendulum = compiled(
    _reset_pendulum,
    _step_pendulum,
    state_size=2,
    observation_space=Box(-_PENDULUM_LIMITS, _PENDULUM_LIMITS),
    action_space=Box(-_MAX_TORQUE, _MAX_TORQUE, (1,), np.float32),
)

# Rotation. The state is the target's angle, and the number of steps taken.


def _show_new_target(state: Array, rng: Generator) -> tuple[float, ...]:
    """Pick the next target at random, and return the observation that shows it."""
    state[0] = rng.uniform(-math.pi, math.pi)
    return math.cos(state[0]), math.sin(state[0]), state[1] / EPISODE_STEPS


def _step_rotation(state: Array, action: Array, rng: Generator) -> StepResult:
    """Pay for how near the action's angle is to the target, the short way round."""
    miss = abs((action[0] - state[0] + math.pi) % math.tau - math.pi)
    reward = BEST_REWARD * (1 - miss / math.pi)
    state[1] += 1
    terminated = state[1] == EPISODE_STEPS
    return _show_new_target(state, rng), reward, terminated


rotation = compiled(
    _show_new_target,
    _step_rotation,
    state_size=2,
    observation_space=Rotation().observation_space,
    action_space=Rotation().action_space,
)

# Routing. The state is the packet's node, and its goal. `links` is `[node, node]`.


def _reset_routing(state: Array, rng: Generator, links: Array) -> Array:
    """Pick a start and a different goal, with one draw among all such pairs."""
    nodes = len(links)
    pair = rng.integers(0, nodes * (nodes - 1))
    start, goal_offset = divmod(pair, nodes - 1)
    state[0] = start
    state[1] = (start + 1 + goal_offset) % nodes
    return state


def _step_routing(state: Array, action: int, rng: Generator, links: Array) -> StepResult:
    """Move the packet to the node that the action names, if a link leads there."""
    if action < 0:
        raise IndexError("the nodes are counted from 0")
    node = state[0]
    goal = state[1]
    if not links[int(node), action]:
        return state, NO_LINK_REWARD, node == goal
    state[0] = action
    if action == goal:
        return state, ARRIVAL_REWARD, True
    return state, HOP_REWARD, False


def _mask_routing(state: Array, links: Array) -> Array:
    """Return true for each node that is linked to the packet's."""
    is_neighbour: Array = links[int(state[0])]
    return is_neighbour


def routing(
    nodes: int = 22, extra_links: int | None = None, graph_seed: int = 0, masked: bool = True
) -> gymnasium.Env[Any, Any]:
    """Make the compiled `Routing`. Its spaces follow from its options, so it is defined here."""
    python_env = Routing(nodes, extra_links, graph_seed, masked)
    make_env = compiled(
        _reset_routing,
        _step_routing,
        state_size=2,
        observation_space=python_env.observation_space,
        action_space=python_env.action_space,
        mask=_mask_routing if python_env.masked else None,
    )
    return make_env(links=python_env.links)
