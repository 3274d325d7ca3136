"""A compiled env that differs from plain Python is refused, unless only rounding explains it."""

import math
import re
from contextlib import suppress
from pathlib import Path

import gymnasium
import numba
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete

import upslope
from upslope.envs.compiled import trial
from upslope.errors import InputError, RunError

SPACES = {"observation_space": Box(-np.inf, np.inf, (2,)), "action_space": Discrete(2)}
SMALL = upslope.PPO(envs=2, horizon=50, epochs=1, hidden=(4,))


def reset(state, rng):
    state[0] = rng.uniform(-1, 1)
    return state


def stay(state, action, rng):
    return state, 0.0, True


def env_of(step, **functions):
    return upslope.compiled(reset, step, state_size=2, **SPACES, **functions)


def at_line(text):
    """A pattern for this file's line that starts with the text."""
    lines = [line.strip() for line in Path(__file__).read_text().splitlines()]
    [number] = [number for number, line in enumerate(lines, 1) if line.startswith(text)]
    return rf"test_compiled_trial\.py, line {number}\)"


def halving(state, action, rng):
    share = 2 ** -(action + 1)
    state[1] = 1e6 + share
    return state, 0.0, True


@numba.njit
def scrambled(seed):
    product = seed * 6364136223846793005
    return product % 7


def scrambling(state, action, rng):
    return state, float(scrambled(action + 5) > 2), True


def counting(state, action, rng):
    hits = (state[0] > -2) + (state[0] < 2)
    return state, hits, True


@pytest.mark.parametrize(
    ("step", "line"), [(halving, "share = 2"), (scrambling, "product ="), (counting, "hits =")]
)
@pytest.mark.filterwarnings("ignore")
def test_a_number_that_differs_is_refused_at_the_line_that_computes_it(step, line):
    with pytest.raises(InputError, match=f"differs from plain Python .*{at_line(line)}"):
        upslope.train(env_of(step), SMALL, steps=1, out="run")
    assert not Path("run").exists()


def test_a_refusal_that_was_suppressed_is_raised_again(monkeypatch):
    with suppress(InputError):
        env_of(halving)()
    monkeypatch.setattr(trial, "STEPS", 0)
    with pytest.raises(InputError, match=at_line("share = 2")):
        env_of(halving)()


def forgetful_mask(state):
    if state[0] > 0:
        room = 1.0
    return True, room > 0


def test_the_mask_is_compared():
    words = f"mask fails with UnboundLocalError.*{at_line('return True, room')}"
    with pytest.raises(InputError, match=words):
        env_of(stay, mask=forgetful_mask)()


def test_an_env_with_no_source_is_refused_too():
    names = {"__name__": "__main__"}
    exec("def step(state, action, rng): return state, 2 ** -(action + 1), True", names)
    with pytest.raises(InputError, match=re.escape("gives the reward [0.], but in plain Python")):
        env_of(names["step"])()


TENTHS = np.full(10, 0.1)
PRICES = np.array([0.1, 0.7], np.float32)


def chaotic(state, action, rng):
    """A sum's order, a power and a float32 each change a last bit, and each is amplified."""
    whole = int(np.sum(TENTHS))
    for _, price in enumerate(PRICES):
        state[1] += price
    state[1] = 0.2 + state[1] / 9
    for _ in range(100):
        state[1] -= state[1] ** 3
        state[1] *= 2.5
    return state, whole + float(PRICES[action] > 0.1), True


def test_rounding_is_not_refused_however_much_it_is_amplified():
    env = env_of(chaotic)()
    env.reset(seed=0)
    state = env.state.copy()
    reward = env.step(0)[1]
    assert chaotic(state, 0, None)[1] == int(np.sum(TENTHS)) == 1
    assert reward == sum(TENTHS.tolist()) // 1 + (float(PRICES[0]) > 0.1)
    assert not math.isclose(state[1], env.state[1], rel_tol=1e-3)


@numba.njit
def zeros():
    return np.zeros(2, numba.float64)


def test_a_helper_that_only_numba_can_run_is_accepted():
    env = env_of(lambda state, action, rng: (zeros(), 1.0, True))()
    env.reset()
    assert env.step(0)[1] == 1


def late(state, action, rng):
    state[1] += 1
    bonus = 2 ** -(action + 1) if state[1] > 260 else 0
    return state, bonus, False


def late_and_wrapped(state, action, rng):
    return late(state, action, rng)


@pytest.mark.parametrize(
    ("step", "wrappers"), [(late, []), (late_and_wrapped, [gymnasium.Wrapper])]
)
def test_a_line_that_only_training_reaches_stops_the_run(step, wrappers, monkeypatch):
    monkeypatch.setattr(trial, "LATER_SHARE", math.inf)
    monkeypatch.setattr(trial, "LATER_STEPS", 1)
    env = env_of(step)
    env()
    with pytest.raises(RunError, match=f"differs from plain Python .*{at_line('bonus =')}"):
        upslope.train(env, SMALL, steps=1000, wrappers=wrappers, out="run")
    assert Path("run/policy.safetensors").exists()
