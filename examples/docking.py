"""A compiled env: bring a drifting craft to rest at the origin.

upslope train ppo examples/docking.py:docking --steps 3e5 --env-option wind=0.01
"""

from gymnasium.spaces import Box, Discrete

import upslope


def reset(state, rng):
    state[0] = rng.uniform(-1, 1)  # The position. The speed, state[1], starts at 0.
    return state


def step(state, action, rng, wind=0.002):
    state[1] = 0.9 * state[1] + 0.02 * (action - 1) + rng.normal(0, wind)
    state[0] += state[1]
    docked = abs(state[0]) < 0.05 and abs(state[1]) < 0.02
    return state, 10.0 if docked else -abs(state[0]), docked


spaces = {"observation_space": Box(-99, 99, (2,)), "action_space": Discrete(3)}
docking = upslope.compiled(reset, step, state_size=2, max_steps=200, **spaces)
