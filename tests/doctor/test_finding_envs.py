"""Envs that keep to no convention: which function is taken for one, and how it is read."""

import ast
from pathlib import Path

import numpy as np
import pytest
from doctor_cases import edited, examined, marked, script

from upslope.doctor.recorder.settings import SETTINGS
from upslope.doctor.recorder.step_arguments import StepArguments
from upslope.doctor.recorder.step_forms import form_of_reward, form_of_step
from upslope.doctor.recorder.transitions import (
    first_observation,
    plain_step,
    positions_in_step,
    transition,
)
from upslope.doctor.supervisor import env_search
from upslope.doctor.supervisor.acting_loops import find_acting_loops
from upslope.doctor.supervisor.source_files import parse_sources
from upslope.errors import InputError

GAME = """\
import random
import numpy as np

def clamp(x):
    return max(-3.0, min(3.0, x)), abs(x) > 3

class Game:
    def __init__(self):
        self.x, self.time = random.uniform(-1, 1), 0

    def look(self):
        return np.float32([self.x, self.time / 8])

    def play(self, move):
        self.x, _ = clamp(self.x + 0.4 * (move - 1))
        self.time += 1
        return self.x, self.time >= 8
"""
TRAINING = """\
import torch
from game import Game

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3))
optimizer = torch.optim.Adam(net.parameters(), 3e-3)
for update in range(6):
    log_probs, returns = [], []
    for episode in range(4):
        game, over, rewards = Game(), False, []
        while not over:
            policy = torch.distributions.Categorical(logits=net(torch.tensor(game.look())))
            action = policy.sample()
            reward, over = game.play(action.item())
            log_probs.append(policy.log_prob(action))
            rewards.append(reward)
        returns += [sum(r * 0.9**k for k, r in enumerate(rewards[t:])) for t in range(len(rewards))]
    loss = -(torch.stack(log_probs) * torch.tensor(returns)).mean()  # here
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
OWN_LOOP = """\
import torch

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.Tanh(), torch.nn.Linear(16, 3))
optimizer = torch.optim.Adam(net.parameters(), 3e-3)
for update in range(6):
    log_probs, returns = [], []
    for episode in range(4):
        x, rewards = torch.rand(()).item(), []
        for time in range(8):
            probabilities = torch.FloatTensor(net(torch.tensor([[x, time / 8]])).softmax(-1)[0])
            action = torch.multinomial(probabilities, 1).item()
            x += 0.4 * (action - 1)
            reward = x
            done = time == 7
            log_probs.append(probabilities[action].log())
            rewards.append(reward)
            if done:
                break
        returns += [sum(r * 0.9**k for k, r in enumerate(rewards[t:])) for t in range(len(rewards))]
    loss = -(torch.stack(log_probs) * torch.tensor(returns)).mean()  # here
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""
NO_ENV = """\
import torch

def walk_length(depots, picked):
    return depots[torch.arange(32), picked].norm(dim=-1)

torch.manual_seed(0)
net = torch.nn.Sequential(torch.nn.Linear(2, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
optimizer = torch.optim.Adam(net.parameters(), 3e-3)
for update in range(8):
    depots = torch.rand(32, 5, 2)
    policy = torch.distributions.Categorical(logits=net(depots).squeeze(-1))
    picked = policy.sample()
    length = walk_length(depots, picked)
    loss = -((length - length.mean()) * policy.log_prob(picked)).mean()  # here
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


FLEET = """\
import numpy as np
import torch
from walk import Walk

class Fleet:
    def __init__(self):
        self.envs = [Walk() for _ in range(4)]
        for seed, env in enumerate(self.envs):
            env.rng = np.random.default_rng(seed)

    def reset(self, ids=None):
        return np.array([self.envs[i].reset()[0] for i in (range(4) if ids is None else ids)])

    def step(self, actions):
        results = [env.step(action) for env, action in zip(self.envs, actions)]
        states, rewards, terminated, truncated, _ = map(np.array, zip(*results))
        return states, rewards, terminated | truncated, {}

torch.manual_seed(0)
fleet, net = Fleet(), torch.nn.Linear(2, 3)
optimizer = torch.optim.Adam(net.parameters(), 0.01)
states = fleet.reset()
for update in range(4):
    log_probs, steps = [], []
    for _ in range(30):
        policy = torch.distributions.Categorical(logits=net(torch.tensor(states)))
        actions = policy.sample()
        states, rewards, done, _ = fleet.step(actions.numpy())
        if done.any():
            states[done] = fleet.reset(np.flatnonzero(done))
        log_probs.append(policy.log_prob(actions))
        steps.append((rewards, done))
    total, returns = 0, []
    for rewards, done in reversed(steps):
        total = rewards + 0.9 * total * ~done
        returns.insert(0, total)
    loss = -(torch.stack(log_probs) * torch.tensor(np.array(returns))).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
"""


def trees(**sources):
    return {Path(f"{name}.py"): ast.parse(text) for name, text in sources.items()}


def test_a_game_with_no_reset_is_read_as_an_env():
    Path("game.py").write_text(GAME)
    report = examined(TRAINING)
    assert (report.verdict, report.observed["env_steps"]) == ("healthy", 6 * 4 * 8), report
    assert report.recovered["gamma"] == 0.9
    assert "`Game.play` was taken for the env" in report.notes[0]


def test_a_game_may_keep_its_ending_in_an_attribute():
    ending = "self.game_over = self.time >= 8\n        return self.x"
    Path("game.py").write_text(edited(GAME, "return self.x, self.time >= 8", ending))
    training = edited(
        TRAINING,
        *("reward, over = game.play(action.item())", "reward = game.play(action.item())"),
        *("rewards.append(reward)", "rewards.append(reward)\n            over = game.game_over"),
    )
    report = examined(training)
    assert (report.verdict, report.recovered["gamma"]) == ("healthy", 0.9), report


def test_a_function_in_the_script_itself_is_read_as_an_env():
    step = "def advance(game, move):\n    r, done = game.play(move)\n    return r, done\n"
    game = edited(GAME, "return self.x, self.time >= 8", "return tuple([self.x, self.time >= 8])")
    training = edited(
        TRAINING,
        *("from game import Game\n", game + step),
        *("game.play(action.item())", "advance(game, action.item())"),
        *("loss = -", "loss = "),
    )
    first = examined(training).findings[0]
    assert (first.rule, first.focus) == ("wrong-sign", marked(training))


def test_a_loop_that_works_out_its_own_reward_is_read_as_an_env():
    report = examined(OWN_LOOP)
    assert (report.verdict, report.observed["env_steps"]) == ("healthy", 6 * 4 * 8), report
    assert report.recovered["gamma"] == 0.9
    assert "The loop at train.py:10 was taken for the env" in report.notes[0]

    reversed_sign = edited(OWN_LOOP, "loss = -", "loss = ")
    first = examined(reversed_sign).findings[0]
    assert (first.rule, first.focus) == ("wrong-sign", marked(reversed_sign))


@pytest.mark.parametrize(
    ("storing", "expected"),
    [
        (
            "log.append(r)\n    memory.add(s, a, r, s2, game.is_over())",
            [(5, "s2", "game.is_over()")],
        ),
        ("train(s, a, r, done)\n    remember(s, a, r, done)", [(4, None, "done")]),
        (
            "if won:\n        keep((s, a, r, None, True))\n    else:\n        keep((a, r, False))",
            [(5, None, "True"), (7, None, "False")],
        ),
        ("over = x > 3\n    rewards[t] = r", [(5, None, "over")]),
        ("rewards.append(r)\n    over = x > 3", [(4, None, None)]),
        ("print(a, r)\n    total += r", []),
        ("for s, a, r in played:\n        memory.add(s, a, r)", []),
    ],
)
def test_each_step_of_a_loop_is_stored_once(storing, expected):
    source = f"for t in range(9):\n    a = act(s)\n    r = game.score\n    {storing}"
    found = []
    for loop in find_acting_loops(trees(train=source)):
        found += [(store.position[0], store.observation, store.ending) for store in loop.stores]
    assert found == expected


def test_a_loops_checksum_follows_its_reward_and_not_its_agent():
    def checksum(*change):
        return find_acting_loops(trees(train=edited(OWN_LOOP, *change)))[0].env_checksum

    assert checksum("3e-3", "1e-2") == checksum() != checksum("reward = x", "reward = 2 * x")


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ("state, reward, has_eaten, done, info", (5, 3)),
        ("state, reward, self.score, self.game_over", (4, 3)),
        ("state, reward, truncated, terminated, info", None),
        ("state, reward, False, done, info", None),
        ("state, reward, done, False, info", None),
    ],
)
def test_the_source_tells_an_extra_value_from_the_ending(values, expected):
    source = f"class Snake:\n    def step(self, move):\n        return {values}"
    assert env_search.find_late_ending(trees(snake=source)) == expected


def test_an_extra_value_before_the_ending_ends_no_episode(monkeypatch):
    monkeypatch.setattr(SETTINGS, "late_ending", (5, 3))
    result = (np.zeros(2), 1.0, True, False, {})
    assert not transition(result).ends.any()
    assert not plain_step(result).terminated


def test_a_script_with_no_env_is_asked_for_its_reward_and_then_read():
    unnamed = examined(NO_ENV)
    assert unnamed.verdict == "inconclusive"
    assert unnamed.next_step.endswith("upslope doctor train.py --reward walk_length")

    named = examined(NO_ENV, reward="walk_length")
    assert (named.findings[0].rule, named.findings[0].focus) == ("wrong-sign", marked(NO_ENV))
    assert "taken to return a cost" in named.notes[0]


def test_a_long_pass_before_the_training_does_not_fill_the_record(monkeypatch):
    monkeypatch.setattr("upslope.doctor.supervisor.environment.MAX_EVENTS", 4000)
    first_pass = "for _ in range(2000):\n    net(torch.rand(2))\nfor update in"
    report = examined(edited(NO_ENV, "for update in", first_pass), reward="walk_length")
    assert report.findings[0].rule == "wrong-sign", report


@pytest.mark.long
def test_a_reset_of_some_copies_leaves_the_others_episodes_whole():
    Path("walk.py").write_text(script("walk"))
    named = examined(FLEET)
    assert named.recovered["gamma"] == 0.9
    assert "error" not in [finding.severity for finding in named.findings], named

    unnamed = examined(FLEET.replace("ids", "chosen"))
    assert (unnamed.verdict, unnamed.returns) == ("inconclusive", {}), unnamed


@pytest.mark.parametrize("name", ["Game.play", "game.py:Game.play", "game.play()", " play"])
def test_the_reward_may_be_named_as_it_is_defined_or_called(name):
    found = env_search.named_candidates(trees(train=TRAINING, game=GAME), name)
    assert [(each.file, each.name) for each in found] == [("game.py", "Game.play")]


def test_an_unknown_name_is_refused_with_a_likely_one():
    with pytest.raises(InputError, match=r"defines 'pay'.* such as `Game\.play`"):
        env_search.named_candidates(trees(train=TRAINING, game=GAME), "pay")


def test_a_class_with_reset_and_step_is_a_usual_env():
    assert not env_search.has_usual_env(trees(train=TRAINING, game=GAME))
    usual = edited(GAME, "__init__", "reset", "def play", "def step")
    assert env_search.has_usual_env(trees(train=TRAINING, game=usual))


@pytest.mark.parametrize(
    ("result", "hints", "expected"),
    [
        ((1.5, True), (None, None), (None, 1.5, True, False)),
        ((-10, False, 7), (0, 1), (None, -10, False, False)),
        ((np.array([2.0]), np.array([True])), (0, 1), (None, 2.0, True, False)),
        ((True, 7, 2.0), (2, 0), (None, 2.0, True, False)),
        (([3, 4], 2.0, 1), (1, 2), ([3, 4], 2.0, True, False)),
        ((12, 2.0, np.False_, True, {}), (None, None), (12, 2.0, False, True)),
    ],
)
def test_a_result_is_put_in_gymnasiums_order(result, hints, expected):
    form = form_of_step(result, *hints)
    assert form.five_values(result)[:4] == expected
    assert form.five_values(form.with_values(result, expected[0], 99))[1] == 99


@pytest.mark.parametrize("result", [2.0, (1.0, 2.0), ([1], True), (True, False)])
def test_a_result_without_a_reward_and_an_ending_is_no_step(result):
    assert form_of_step(result, None, None) is None


@pytest.mark.parametrize(
    ("result", "rewards", "terminated"),
    [
        ((np.zeros(3), True, 4), [4], [True]),
        (([1.0, -1.0], [False, True]), [1, -1], [False, True]),
        ((np.zeros((2, 3)), np.array([1.0, 0.0]), np.array([0, 1])), [1, 0], [False, True]),
    ],
)
def test_a_step_of_an_env_class_may_have_an_unusual_order(result, rewards, terminated):
    outcome = transition(result)
    assert (outcome.reward.tolist(), outcome.ends[0].tolist()) == (rewards, terminated)
    assert np.ravel(result[positions_in_step(result)[1]]).tolist() == rewards


def test_a_reset_may_return_what_a_step_does():
    assert first_observation(([1, 2], 0, False, {}))[0] == [1, 2]
    assert first_observation((12, 5, False))[0] == (12, 5, False)


def test_a_batch_of_costs_is_negated_and_given_back_as_it_came():
    form = form_of_reward([1.0, 2.0], None, is_cost=True)
    assert form.five_values([1.0, 2.0])[1].tolist() == [-1, -2]
    assert form.with_values([1.0, 2.0], None, np.array([5.0, 6.0])) == [-5, -6]


@pytest.mark.parametrize(
    ("step", "args", "kwargs"),
    [
        (lambda self, actions, ids=None: 0, ("left", [0]), {}),
        (lambda self, state, choice: 0, (0, "left"), {}),
        (lambda self, choice, render=False: 0, ("left", True), {}),
        (lambda self, player, action: 0, (), {"action": "left", "player": 0}),
    ],
)
def test_the_action_is_told_from_the_other_arguments(step, args, kwargs):
    arguments = StepArguments(step, args, kwargs)
    assert arguments.action == "left"
    swapped = arguments.with_action("right")
    assert (swapped.action, len(swapped.args)) == ("right", len(args))


def test_only_the_files_that_the_script_leads_to_are_read(tmp_path):
    files = {
        "agents/train.py": "import sys\nfrom games import snake\nregister('envs.maze:Maze')",
        "games/snake.py": "from .board import Board",
        "games/board.py": "",
        "envs/maze.py": "",
        "other_agent.py": "import gym",
    }
    for name, text in files.items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(text)
    read = parse_sources(tmp_path, tmp_path / "agents/train.py")
    assert {file.as_posix() for file in read} == set(files) - {"other_agent.py"}
