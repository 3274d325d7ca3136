"""Starting a run from a rule."""

import shutil
from pathlib import Path

import gymnasium
import numpy as np
import pytest
from folders import outcome, until
from gymnasium.spaces import Box, Dict, Discrete, MultiBinary, MultiDiscrete
from gymnasium.vector import AutoresetMode
from tiny_envs import vectorized

import upslope
from upslope.envs.imports import import_callable
from upslope.errors import InputError, RunError
from upslope.policy.action_layout import ActionLayout
from upslope.policy.distributions import distribution_for
from upslope.policy.policy import agent_of
from upslope.report.learning import learning_of
from upslope.report.run_data import read_run_data
from upslope.run import imitation

STILL = upslope.PPO(lr=1e-12, hidden=(16,))
"""Its updates change nothing, so a run's policy is the one that imitation left."""


@pytest.fixture(autouse=True)
def short_lessons(monkeypatch):
    monkeypatch.setattr(imitation, "LESSON_STEPS", 512)
    monkeypatch.setattr(imitation, "FEWEST_LESSONS", 3)
    monkeypatch.setattr(imitation, "_GRADIENT_STEPS", 150)


class Dial(gymnasium.Env):
    """Shows a number, and closes one of three doors. Each of five steps pays 1."""

    observation_space = Box(-1, 1, (1,))
    action_space = Dict(door=Discrete(3, start=1), turn=Box(10, 20, (1,)))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.time = 0
        return self.show()

    def step(self, action):
        assert self.mask[action["door"] - 1]
        self.time += 1
        observation, info = self.show()
        return observation, 1.0, self.time == 5, False, info

    def show(self):
        self.mask = np.arange(3) != self.np_random.integers(3)
        return self.np_random.uniform(-1, 1, 1).astype(np.float32), {"action_mask": self.mask}


def last_open_door(observation, mask):
    return {"door": np.flatnonzero(mask)[-1] + 1, "turn": 15 + 4 * observation}


class Echo:
    """Turns the dial by the observation before this one."""

    def reset(self):
        self.last = None

    def act(self, observation, mask):
        shown = observation if self.last is None else self.last
        self.last = observation
        return last_open_door(shown, mask)


@pytest.mark.parametrize(
    ("space", "kind"),
    [
        (MultiDiscrete([2, 3], start=[4, -1]), "auto"),
        (MultiBinary(3), "auto"),
        (Box(np.float32([0, -np.inf]), np.float32([4, np.inf])), "gaussian"),
        (Box(2, 4, (2, 2)), "squashed"),
        (Box(0, 360, (1,)), "circular"),
        (Dict(a=Box(0, 30, (), int), b=Discrete(3, start=2), c=Box(-2, 5, (2,))), "auto"),
    ],
)
def test_an_envs_action_is_converted_to_one_that_gives_it_again(space, kind):
    space.seed(0)
    layout = ActionLayout(space)
    actions = layout.pack([space.sample() for _ in range(20)])
    distribution = distribution_for(space, kind)
    again = distribution.to_env(distribution.from_env(actions))
    for leaf, leaf_again in zip(layout.split(actions), layout.split(again), strict=True):
        np.testing.assert_allclose(leaf_again, leaf, atol=0.011)


@pytest.mark.parametrize(
    ("env", "backend"),
    [(Dial, "autograd"), (vectorized(Dial, AutoresetMode.NEXT_STEP, 4), "fused")],
)
def test_masks_and_mixed_actions_are_imitated(env, backend):
    run = upslope.train(env, STILL, steps=1, init=last_open_door, backend=backend)
    for number in -0.8, 0.1, 0.6:
        for mask in [True, True, False], [False, True, True]:
            action = run.policy.act([number], mask=mask)
            assert action["door"] == 2 + mask[2]
            assert action["turn"] == pytest.approx(15 + 4 * number, abs=0.25)


def test_the_critic_is_fitted_and_the_lessons_are_no_steps_of_the_run():
    class Timed(Dial):
        def show(self):
            return np.float32([self.time / 5]), super().show()[1]

    first_row = upslope.train(Timed, STILL, steps=1, init=last_open_door).metrics[0]
    assert first_row["step"] == STILL.envs * STILL.horizon
    assert first_row["explained_variance"] > 0.99
    assert first_row["value_loss"] < 0.01


@pytest.mark.parametrize("memory", [{"frames": 2}, {"recurrent": True}])
def test_a_rule_with_a_state_gets_single_observations_of_one_env(memory):
    policy = upslope.train(Dial, STILL.replace(**memory), steps=1, init=Echo).policy
    _, state = policy.step([0.5], policy.initial_state())
    action, _ = policy.step([-0.5], state)
    assert action["turn"] == pytest.approx(17, abs=0.6)


def test_the_observations_are_measured_over_whole_episodes():
    class Slow(gymnasium.Env):
        observation_space = Box(0, np.inf, (1,))
        action_space = Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return np.float32([0]), {}

        def step(self, action):
            self.time += 1
            return np.float32([self.time]), 0.0, self.time == 128, False, {}

    policy = upslope.train(Slow, STILL, steps=1, init=lambda seen: 0).policy
    assert agent_of(policy).encoder.parts[0].moments.mean == pytest.approx(127 / 2)


def test_the_rule_is_asked_where_the_policy_has_led():
    class Trail(gymnasium.Env):
        observation_space = Box(0, 1, (1,))
        action_space = Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.time = 0
            return np.float32([0]), {}

        def step(self, action):
            self.time += 1
            return np.float32([action]), 0.0, self.time == 10, False, {}

    # The rule's own episodes never show a 1, so only the policy's slips can teach what to do there.
    policy = upslope.train(Trail, STILL, steps=1, init=lambda seen: int(seen[0])).policy
    assert (policy.act([0]), policy.act([1])) == (0, 1)


def test_a_named_rule_is_recorded_resumed_without_and_not_imported_for_a_stranger(
    command, monkeypatch, tmp_path
):
    Path("rules.py").write_text("def lean(seen):\n    return int(seen[2] + seen[3] > 0)")
    arguments = {"steps": 3000, "init": "rules.py:lean"}
    lean = import_callable("rules.py:lean")
    rule_score = upslope.evaluate(lean, "CartPole-v1", episodes=10, seed=2**30).mean
    whole = upslope.train("CartPole-v1", out="whole", **arguments)
    assert upslope.evaluate(whole.policy, "CartPole-v1", episodes=5).mean > 300
    assert whole.metrics[0]["lr"] == 3e-4
    upslope.train("CartPole-v1", out="run", on_update=until(1000), **arguments)
    Path("rules.py").unlink()
    assert agent_of(upslope.resume("run").policy).encoder.running == []
    assert outcome("run") == outcome("whole")
    learning = learning_of(read_run_data(Path("run")))
    assert learning.headline == "No better than the rule that it started from"
    assert (learning.baseline, learning.needs_check) == (rule_score, False)

    shutil.copytree("run", "copy")
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "other"))
    assert "name it yourself: --init" in command("train", "--config=copy/settings.toml")[2]


@pytest.mark.parametrize(
    ("rule", "error", "message"),
    [
        (lambda seen: {"door": 1, "turn": [15]}, RunError, "^<lambda> returned .* mask forbids"),
        (lambda seen: 1 / 0, RunError, "^<lambda> raised ZeroDivisionError"),
        ("random", InputError, "at random already"),
        (lambda env, seen: 0, InputError, "has to be in the observation"),
        (3, InputError, "is not a policy"),
    ],
)
def test_a_bad_rule_is_named_and_leaves_no_folder(rule, error, message):
    with pytest.raises(error, match=message):
        upslope.train(Dial, init=rule, out="run")
    assert not Path("run").exists()
