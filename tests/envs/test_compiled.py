"""Compiled envs: the kernel against the Python loop, and the shipped ones against Python's."""

import math
import pickle
import re
import sys
import tomllib
from copy import deepcopy
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from folders import outcome, rows_in, stopped, timeless, weights
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete, Tuple
from gymnasium.utils.env_checker import check_env

import upslope
from upslope.algorithm.local_runner import LocalRunner
from upslope.backends.numba.turns import TurnRunner
from upslope.errors import InputError, RunError

SMALL = upslope.PPO(envs=5, horizon=23, epochs=2, hidden=(16,))


@pytest.mark.parametrize(
    ("name", "original", "options"),
    [
        ("CartPole", "CartPole-v1", {}),
        ("Pendulum", "Pendulum-v1", {}),
        ("Rotation", "upslope/Rotation-v0", {}),
        ("Routing", "upslope/Routing-v0", {}),
        ("Routing", "upslope/Routing-v0", {"nodes": 5, "graph_seed": 3, "masked": False}),
    ],
)
def test_a_shipped_env_plays_as_its_python_form_does(name, original, options):
    ours, theirs = (
        gymnasium.make(id_, **options) for id_ in (f"upslope/Compiled{name}-v0", original)
    )
    assert (ours.observation_space, ours.action_space) == (
        theirs.observation_space,
        theirs.action_space,
    )
    assert ours.spec.max_episode_steps == theirs.spec.max_episode_steps
    theirs.action_space.seed(0)
    for episode in range(20):
        (seen, _), (expected, info) = (
            env.reset(seed=None if episode else 7) for env in (ours, theirs)
        )
        ends = [False]
        while not any(ends):
            masks = getattr(ours.unwrapped, "action_masks", lambda: None)()
            np.testing.assert_array_equal(masks, info.get("action_mask"))
            np.testing.assert_allclose(seen, expected, atol=1e-6)
            action = theirs.action_space.sample()
            seen, reward, *ends, _ = ours.step(action)
            expected, true_reward, *true_ends, info = theirs.step(action)
            assert (reward, ends) == (pytest.approx(true_reward, abs=1e-6), true_ends)
        np.testing.assert_allclose(seen, expected, atol=1e-6)


def observe(state, rng):
    return {"place": state[:2] * 1e3, "parts": (int(state[2]) % 3 - 1, [state[0] > 0, True])}


def start(state, rng, spread=1.0):
    state[0], state[1] = rng.normal(0, spread), rng.normal(0, spread)
    return observe(state, rng)


def move(state, action, rng, drift=0.0):
    turn, (picks, flags) = action["turn"], action["choices"]
    state[0] += action["push"][0, 1] - action["push"][1, 0] + drift + action["count"][0] / 9
    state[1] += turn * rng.random() + picks[0] - flags[1]
    state[2] += 1
    return observe(state, rng), -abs(state[0]), rng.random() < 0.1


def legal(state):
    mask = np.ones(12, np.bool_)
    mask[int(state[2]) % 12] = False
    return mask


mixed = upslope.compiled(
    start,
    move,
    state_size=3,
    observation_space=Dict(
        place=Box(-np.inf, np.inf, (2,)), parts=Tuple([Discrete(3, start=-1), MultiBinary(2)])
    ),
    action_space=Dict(
        push=Box(-0.3, 0.7, (2, 2)),
        turn=Discrete(3, start=-1),
        count=Box(-2, 7, (1,), int),
        choices=Tuple([MultiDiscrete([2, 3], start=[4, 0]), MultiBinary(2)]),
    ),
    max_steps=7,
    mask=legal,
)


def in_both_ways(monkeypatch, env, settings, **arguments):
    """In the kernel, and in the Python loop, which any wrapper brings about."""
    monkeypatch.setattr(TurnRunner, "suits", lambda *_: False)
    stepwise = upslope.train(env, settings, steps=500, wrappers=[gymnasium.Wrapper], **arguments)
    monkeypatch.delattr(LocalRunner, "run")
    return upslope.train(env, settings, steps=500, **arguments), stepwise


@pytest.mark.parametrize(
    ("env", "settings"),
    [
        ("upslope/CompiledCartPole-v0", SMALL.replace(normalize_observations=False)),
        ("upslope/CompiledRouting-v0", upslope.REINFORCE(envs=3, horizon=20)),
        ("upslope/CompiledPendulum-v0", upslope.A2C(envs=1, horizon=250)),
        (
            "upslope/CompiledRotation-v0",
            SMALL.replace(distribution="circular", envs=100, horizon=2),
        ),
        *(
            (mixed, SMALL.replace(distribution=name))
            for name in ("gaussian", "squashed", "circular")
        ),
    ],
)
def test_the_kernel_gives_the_python_loops_run(env, settings, monkeypatch):
    kernel, stepwise = in_both_ways(monkeypatch, env, settings)
    assert weights(kernel.policy) == weights(stepwise.policy)
    assert timeless(kernel.metrics) == timeless(stepwise.metrics)


@pytest.mark.usefixtures("no_worker_is_left")
def test_workers_change_nothing_and_auto_starts_none():
    env = "upslope/CompiledPendulum-v0"
    apart = upslope.train(env, SMALL.replace(env_workers=2), steps=1100)
    together = upslope.train(env, SMALL, steps=1100)
    assert weights(apart.policy) == weights(together.policy)
    upslope.train(mixed, steps=1e10, out="run", on_update=lambda _: False)
    assert tomllib.loads(Path("run/settings.toml").read_text())["env_workers"] == 0


@pytest.mark.usefixtures("saving_envs")
@pytest.mark.parametrize("env", [mixed, "upslope/CompiledRouting-v0"])
def test_a_resume_is_exact(env):
    stopped(env, SMALL, 400, steps=900)
    upslope.resume("run", env=env)
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize("settings", [{"frames": 2}, {"recurrent": True}])
def test_what_the_kernel_lacks_still_trains(settings):
    run = upslope.train(mixed, SMALL.replace(**settings), steps=200)
    assert math.isfinite(upslope.evaluate(run.policy, mixed, episodes=2).mean)


@pytest.mark.filterwarnings("ignore:.*infinity")
def test_it_is_an_ordinary_gymnasium_env():
    env = gymnasium.make("upslope/CompiledCartPole-v0").unwrapped
    check_env(env, skip_render_check=True)
    copies = deepcopy(env), pickle.loads(pickle.dumps(env))
    expected = env.step(1)[0]
    for copy in copies:
        np.testing.assert_array_equal(copy.step(1)[0], expected)
    with pytest.raises(InputError, match=r"0\.5 does not fit Discrete"):
        env.step(0.5)
    wrapped = mixed()
    assert wrapped.reset(seed=0)[0] in wrapped.observation_space


def test_options_reach_the_function_that_names_them():
    env = mixed(spread=0.0, drift=5)
    assert not env.reset(seed=0)[0]["place"].any()
    still = {"push": np.zeros((2, 2)), "turn": 0, "count": [0], "choices": ([4, 0], [0, 0])}
    assert env.step(still)[1] == -5
    with pytest.raises(InputError, match=r"no option 'drif'\. Did you mean 'drift'"):
        upslope.train(mixed, env_options={"drif": 1})


SCRIPT = """
import random
import numpy as np
import upslope
from gymnasium.spaces import Box, Discrete
import rules

TABLE, PAYS, CALLS = np.arange(3.0), [1, 2.5], {}

def look_up(index):
    return TABLE[index]

def reset(state, rng):
    return state

def step(state, action, rng):
    state[0] += 1
    LINE
    return state, rules.pay() * PAYS[action] * look_up(1), False

env = upslope.compiled(
    reset, step, state_size=2, observation_space=Box(0, 99, (2,)), action_space=Discrete(2),
    max_steps=50, render=lambda state: np.zeros((8, 8, 3), np.uint8),
)
"""
LINE = SCRIPT.splitlines().index("    LINE") + 1


@pytest.fixture
def script():
    """Writes the script with one line of the test's own, and runs it."""

    def load(line="pass"):
        Path("rules.py").write_text("BONUS = 2\n\ndef pay():\n    return BONUS\n")
        (path := Path("mine.py").absolute()).write_text(SCRIPT.replace("LINE", line))
        sys.path.insert(0, str(path.parent))
        exec(compile(path.read_text(), path, "exec"), namespace := {"__name__": "__main__"})
        return namespace

    yield load
    sys.modules.pop("rules", None)


def test_no_cache_hides_an_edit(script):
    def reward():
        (env := names["env"]()).reset()
        return env.step(1)[1]

    names = script()
    assert reward() == 5
    names["rules"].BONUS = 4
    assert reward() == 10
    names["TABLE"][1] = 3
    assert reward() == 30
    names["look_up"] = lambda index: -1.0
    assert reward() == -10


def test_the_command_trains_and_films(script, command):
    script()
    assert (
        "compiled rollouts" in command("train", "ppo", "mine.py:env", "--steps=3e4", "--out=run")[2]
    )
    assert upslope.evaluate(upslope.load("run"), "mine.py:env", episodes=2).mean == 250
    assert command("eval", "run", "--episodes=1", "--gif=play.gif")[0] == 0


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("state[1] = np.random.rand()", "Draw from rng"),
        ("state[1] = random.random()", "Draw from rng"),
        ("state[1] = rng.vonmises(0, 1)", "no rng.vonmises"),
        ("state[1] = rng.choice(3, size=2)[0]", "one item"),
        ("state[1] = rng.integers(state[0])", "takes integers"),
        ("state[1] = sum(x for x in state)", r"Put \[\.\.\.\] around it"),
        ("state[1] = np.concatenate([state, state])[0]", "takes a tuple"),
        ("state[1] = state.astype(int)[0]", r"astype\(np\.int64\)"),
        ("state[1] = acton", "acton is not defined. Did you mean 'action'"),
        ("PAYS[action] += 1", "are constants"),
        ("return state, 1.0, False, False, {}", "with no info"),
        ("CALLS['step'] = 1", "cannot use CALLS"),
        ("TABLE[0] = 1", "are constants"),
        ("state[1] = TABLE[state[0]]", r"Write int\(\.\.\.\)"),
        ("state[1] = TABLE.flat[9]", "Use ravel"),
        ("import os", ""),
    ],
)
def test_what_cannot_be_compiled_gets_a_short_error_at_its_line(script, line, words):
    with pytest.raises(InputError, match=rf"mine\.py, line {LINE}\): .*{words}") as caught:
        upslope.train(script(line)["env"], out="run")
    assert str(caught.value).splitlines()[1:] == [f"    {line}"]
    assert not Path("run").exists()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("return state, 1.0, False, False, 0", "but returns 5 values"),
        ("return state, False, 1.0", "the reward second"),
        ("return (1.0, 2.0, 3.0), 1.0, False", r"shape \(2,\)"),
        ("return state, state, False", "as reward"),
    ],
)
def test_a_wrong_result_is_refused(script, line, words):
    with pytest.raises(InputError, match=words):
        script(line)["env"]()


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("look_up(10**9 * (state[0] > 30))", r"IndexError.*mine\.py, line 11"),
        ("state[np.array([1 - 4 * (state[0] > 30)])] = 1", rf"IndexError.*line {LINE}"),
        ("state[1] = 1 / (31 - state[0])", rf"divide by zero.*line {LINE}"),
        ("state[1] = rng.integers(0, int(state[0] < 31))", rf"ValueError.*line {LINE}"),
        ("state[1] = np.nan if state[0] > 30 else 0", "an observation is not a finite"),
        ("if state[0] > 30: return np.zeros(3), 0.0, False", r"shape \(3,\)"),
    ],
)
def test_a_failure_in_the_kernel_is_explained_and_the_run_is_saved(script, line, words):
    with pytest.raises(RunError, match=f"failed after 150 steps: .*{words}"):
        upslope.train(script(line)["env"], SMALL, out="run")
    assert rows_in("run")[-1]["step"] == 115


@pytest.mark.parametrize(
    ("changes", "words"),
    [
        ({"step": lambda state, rng, action: 0}, r"should be step\(state, action, rng\)"),
        ({"reset": None}, "reset should be a plain function"),
        ({"state_size": -1}, "state_size"),
        ({"action_space": 2}, "action_space should be a Gymnasium space"),
    ],
)
def test_wrong_arguments_are_refused(changes, words):
    given = {"reset": start, "step": move, "state_size": 1}
    given |= {"observation_space": Discrete(2), "action_space": Discrete(2)}
    with pytest.raises(InputError, match=words):
        upslope.compiled(**given | changes)


def test_the_manuals_env_is_the_example_and_is_learned():
    root = Path(__file__).parents[2]
    page = (root / "docs/scaling.md").read_text("utf-8")
    [shown] = re.findall(r"```python\n([^`]*upslope.compiled[^`]*)```", page)
    example = (root / "examples/docking.py").read_text("utf-8").splitlines()
    assert set(shown.splitlines()[:-1]) <= set(example)
    exec(shown, names := {"__name__": "__main__"})
    assert upslope.evaluate(names["run"].policy, names["docking"], episodes=50).mean > 5


@pytest.mark.parametrize(
    ("line", "words"),
    [
        ("if action: later = 1\n    state[1] = later", "UnboundLocalError"),
        ("state[1] = rng.normal(0, -1.0)", "scale < 0"),
    ],
)
def test_a_mistake_that_only_python_raises_is_refused(script, line, words):
    env = script(line)["env"]
    for _ in range(2):
        with pytest.raises(InputError, match=rf"In plain Python.*{words}.*mine\.py, line"):
            env()


def idioms(state, rng):
    shares, flags = np.array([0.2, 0.0, 0.5, 0.3]), [x > 0.5 for x in rng.random(2)]
    draws = rng.integers(4), rng.integers(2, 5, endpoint=True), rng.integers(9, size=2)[1]
    picks = (
        rng.choice(7),
        rng.choice((5, 6, 8)),
        rng.choice(4, p=shares),
        rng.choice(shares, p=shares),
    )
    return (*draws, *picks, np.clip(rng.normal(), -1, 0.5), float(any(flags)), float(all(flags)))


def test_what_numba_lacks_gives_numpys_own_numbers():
    spaces = {"observation_space": Box(-9, 9, (10,), float), "action_space": Discrete(2)}
    env = upslope.compiled(
        idioms, lambda s, a, rng: (np.zeros(10), 0, True), state_size=0, **spaces
    )()
    for seed in range(200):
        assert env.reset(seed=seed)[0].tolist() == list(idioms(None, np.random.default_rng(seed)))
