"""Envs that are not quite Gymnasium's: plain classes, and the old Gym style."""

import subprocess
import sys
from functools import partial
from pathlib import Path
from types import SimpleNamespace

import gymnasium
import numpy as np
import pytest
from gymnasium.spaces import Box, Discrete
from gymnasium.utils.env_checker import check_env
from gymnasium.wrappers import TimeLimit

import upslope
from upslope.cli.main import main
from upslope.config.run import RunConfig
from upslope.envs.recipe import Recipe
from upslope.run.setup import set_up
from upslope.run.trainer import learner_for, run_training

ENDINGS = {
    3: lambda done: (done,),
    4: lambda done: (done, {}),
    5: lambda done: (done, False, {}),
}
QUICK = upslope.PPO(envs=4, horizon=32, lr=0.01)


class Corridor:
    """Action 1 walks towards the door at 3, and action 0 stays. Each step costs 1."""

    def __init__(self, values=3, door=3):
        self.ending, self.door = ENDINGS[values], door

    def reset(self):
        self.place = 0
        return self.place

    def step(self, action):
        self.place += action
        return self.place, -1, *self.ending(self.place == self.door)


class Stateless(Corridor):
    def step(self, state, action):
        return state + action, -1, *self.ending(state + action == self.door)


class WithDefault(Stateless):
    def step(self, state, action=None):
        return super().step(state, action)


class WithOption(Corridor):
    def step(self, action, verbose=False):
        return super().step(action)


@pytest.mark.parametrize("values", ENDINGS)
@pytest.mark.parametrize("plain", [Corridor, Stateless, WithDefault, WithOption])
def test_every_form_of_step_gives_the_same_episode(plain, values):
    env = upslope.adapt(plain, actions=2, encode=lambda place: np.eye(4)[place])(values=values)
    assert env.reset(seed=0)[0].tolist() == [1, 0, 0, 0]
    steps = [env.step(action) for action in (1, 0, 1, 1)]
    assert [step[0].argmax() for step in steps] == [1, 1, 2, 3]
    assert [step[1:4] for step in steps] == [(-1, False, False)] * 3 + [(-1, True, False)]


@pytest.mark.filterwarnings("ignore:.*(infinity|not having a spec)")
def test_an_adapted_class_passes_gymnasiums_checks_and_is_learned():
    make = upslope.adapt(Stateless, actions=2, max_steps=20)
    check_env(make().unwrapped)
    run = upslope.train(make, QUICK, steps=3000, env_options={"door": 5})
    assert upslope.evaluate(run.policy, make, episodes=2, env_options={"door": 5}).mean == -5


def test_max_steps_truncates_and_does_not_terminate():
    env = upslope.adapt(Corridor, actions=2, max_steps=2e0)()
    env.reset()
    assert [env.step(0)[2:4] for _ in range(2)] == [(False, False), (False, True)]


@pytest.mark.parametrize(
    "masks",
    [lambda self: [0, 1], lambda self, s: [s < 0, True], lambda self, state=-1: [state < 0, True]],
)
def test_masks_are_passed_on(masks):
    make = upslope.adapt(type("OneWay", (Stateless,), {"action_masks": masks}), actions=2)
    assert upslope.train(make, steps=1).metrics[0]["return"] == -3


@pytest.mark.parametrize(
    ("returned", "state"), [((3, None), (3, None)), ((3, {}), 3), ([3, {}], [3, {}])]
)
def test_only_a_dict_beside_the_state_is_an_info(returned, state):
    plain = SimpleNamespace(reset=lambda: returned, step=lambda action: None)
    env = upslope.adapt(lambda: plain, actions=2, encode=lambda _: 0)()
    env.reset(seed=0)
    assert env.state == state


def test_states_may_be_anything_that_encode_understands():
    class Words:
        def reset(self):
            return "left", "right"

        def step(self, state, action):
            return state, -(float(action[0]) ** 2), True

    def encode(state):
        return {"first": len(state[0]), "both": [len(word) for word in state]}

    make = upslope.adapt(Words, actions=Box(-1, 1, (1,)), encode=encode)
    policy = upslope.train(make, steps=1).policy
    assert policy.act({"first": [4], "both": [4, 5]}).shape == (1,)
    with pytest.raises(upslope.Error, match="Give adapt an encode function"):
        upslope.train(upslope.adapt(Words, actions=2))


@pytest.mark.parametrize(
    ("make", "arguments", "message"),
    [
        (Corridor(), {"actions": 2}, "a class or a function"),
        (Corridor, {"actions": 0}, "actions"),
        (Corridor, {"actions": [0, 1]}, "their number, 2"),
        (Corridor, {"actions": 2, "max_steps": -1}, "max_steps"),
        (Corridor, {"actions": 2, "encode": "one-hot"}, "encode should be a function"),
    ],
)
def test_adapt_refuses_at_once(make, arguments, message):
    with pytest.raises(upslope.Error, match=message):
        upslope.adapt(make, **arguments)


def test_a_plain_class_or_one_shared_object_is_explained():
    with pytest.raises(upslope.Error, match=r"upslope\.adapt\(TheClass"):
        upslope.train(Corridor)
    shared = Corridor()
    with pytest.raises(upslope.Error, match="the same env each time"):
        upslope.train(upslope.adapt(lambda: shared, actions=2))


def old_style(base, old_reset, old_step):
    class Old(base):
        observation_space, action_space = Discrete(4), Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.place = 0
            return 0, {}

        def step(self, action):
            self.place += int(action)
            return self.place, -1.0, *ENDINGS[4 if old_step else 5](self.place == 3)

    class Older(Old):
        def reset(self):
            return super().reset()[0]

    return Older if old_reset else Old


class OldWrapper:
    """Like those of the gym package, which pass on whatever they get."""

    def __init__(self, env):
        self.env = env

    def __getattr__(self, name):
        return getattr(self.env, name)

    def reset(self, **arguments):
        return self.env.reset(**arguments)


WRAPPERS = {"old wrapper": OldWrapper, "new wrapper": lambda env: TimeLimit(env, 1000)}


@pytest.mark.parametrize("base", [object, gymnasium.Env, "registered", *WRAPPERS])
@pytest.mark.parametrize(("old_reset", "old_step"), [(True, False), (False, True), (True, True)])
def test_the_old_gym_style_trains_to_the_same_policy(base, old_reset, old_step, monkeypatch):
    env = old_style(gymnasium.Env if isinstance(base, str) else base, old_reset, old_step)
    if base in WRAPPERS:
        env = partial(lambda make: WRAPPERS[base](make()), env)
    if base == "registered":
        spec = gymnasium.envs.registration.EnvSpec("Old-v0", env, max_episode_steps=1000)
        monkeypatch.setitem(gymnasium.registry, env := "Old-v0", spec)
    old, new = (
        upslope.train(each, QUICK, steps=1000).policy
        for each in (env, old_style(gymnasium.Env, False, False))
    )
    assert old.probabilities([0, 1, 2]).tolist() == new.probabilities([0, 1, 2]).tolist()
    assert upslope.evaluate(old, env, episodes=2).mean == -3


@pytest.mark.parametrize(("info", "worth"), [({}, 1), ({"TimeLimit.truncated": True}, 2)])
def test_an_old_time_limit_bootstraps(info, worth):
    def make():
        return SimpleNamespace(
            observation_space=Discrete(1),
            action_space=Discrete(2),
            reset=lambda: 0,
            step=lambda action: (0, 1.0, True, info),
        )

    algorithm = upslope.A2C(
        envs=1, horizon=4, gamma=0.5, lr=0.1, normalize_rewards=False, hidden=()
    )
    with set_up(RunConfig(algorithm=algorithm, steps=1000), Recipe(make)) as setup:
        run_training(setup)
        assert learner_for(setup).values(np.ones((1, 1), np.float32)) == pytest.approx(
            worth, abs=0.02
        )


@pytest.mark.parametrize("old_reset", [lambda self: 0, lambda self, **ignored: 0])
def test_an_old_seed_method_makes_runs_repeatable(old_reset):
    class Seeded(old_style(object, True, True)):
        reset = old_reset

        def seed(self, seed):
            self.rng = np.random.default_rng(seed)

        def step(self, action):
            return 0, self.rng.random(), True, {}

    first, again, other = (upslope.train(Seeded, steps=1, seed=s).metrics[0] for s in (0, 0, 1))
    assert first["return"] == again["return"] != other["return"]


def test_spaces_from_the_gym_package_are_read_by_their_attributes():
    box = {"low": 0, "high": 3, "shape": (), "dtype": np.float64}

    class Foreign(Corridor):
        observation_space = type("Box", (), box)()
        action_space = type("Discrete", (), {"n": 2})()

    assert "Box(0.0, 3.0, (), float64) -> Discrete(2)" in repr(
        upslope.train(Foreign, steps=1).policy
    )


def test_an_adapted_class_in_a_file_trains_from_the_command_line(capsys):
    Path("mine.py").write_text(
        "import upslope\nfrom test_adapt import Stateless\n"
        "env = upslope.adapt(Stateless, actions=2, max_steps=9)"
    )
    train = ["train", "ppo", "mine.py:env", "--steps=5000", "--env-option=door=4", "--out=run"]
    assert main(train) == main(["eval", "run"]) == 0
    assert "-4.00 ± 0.00" in capsys.readouterr().out


def test_adapt_loads_no_torch():
    code = "import sys, upslope; upslope.adapt; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0


def test_a_reset_without_defaults_works_under_a_wrapper():
    class Exacting(old_style(gymnasium.Env, False, False)):
        def reset(self, seed, options):
            return super().reset()

    assert upslope.train(lambda: TimeLimit(Exacting(), 2), steps=1).metrics[0]["return"] == -2
