"""`upslope.check` and its command, with their process and their training."""

import json
import math
import threading
import time
from pathlib import Path
from types import SimpleNamespace

import envs_to_check
import gymnasium
import pytest
from envs_to_check import FallingIsFree, GoalLeftOut, OutOfReach, Walk

import upslope
from upslope.algorithm import loop
from upslope.cli.main import main
from upslope.config.algorithms import Auto
from upslope.env_check import training
from upslope.env_experiments.rules import ENV_RULES

FILE = envs_to_check.__file__
ROOT = Path(__file__).parents[2]


@pytest.fixture(scope="module", autouse=True)
def compiled():
    """So that a first compilation does not take the training's time."""
    upslope.train(Walk, steps=1)
    upslope.train(FallingIsFree, steps=1)


def rules(results):
    return [each.rule for each in results]


def test_a_sound_env_is_learned_and_nothing_is_written(capsys):
    Path("mine.py").write_text("from helper import Walk\n")
    Path("helper.py").write_text(Path(FILE).read_text())

    assert main(["check", "mine.py:Walk", "--json", "--seconds", "60"]) == 0

    report = json.loads(capsys.readouterr().out)
    assert (report["verdict"], report["findings"]) == ("healthy", [])
    assert report["scores"]["trained"] > 0.9 > 0.6 > report["scores"]["random"]
    assert report["notes"][0].startswith("A correct GePPO learns this env")
    assert report["next_step"].endswith("upslope train mine.py:Walk --steps 500000")
    assert {each["rule"] for each in report["verified"] + report["not_checked"]} == set(ENV_RULES)
    assert sorted(each.name for each in Path().iterdir()) == ["helper.py", "mine.py"]


def test_a_fault_is_shown_at_its_line_with_status_1(capsys):
    assert main(["check", f"{FILE}:ClockKept", "--no-train"]) == 1
    text = capsys.readouterr().out
    assert "error[incomplete-reset]: `self.time` survives `reset`" in text
    assert "> def reset(self, *, seed=None, options=None):  # here" in text
    assert "No agent was trained" in text


@pytest.mark.long
def test_a_reward_that_never_varies_needs_the_training():
    untrained = upslope.check(OutOfReach, train=False)
    assert (untrained.findings, untrained.scores) == ([], {"random": 0, "trained": None})
    assert "reward-never-seen" in rules(untrained.not_checked)

    report = upslope.check(OutOfReach, seconds=12)
    assert rules(report.findings) == ["reward-never-seen"]
    assert "did not learn this env" in report.notes[0]


@pytest.mark.long
def test_not_learning_is_only_a_note():
    class Parity(gymnasium.Env):
        observation_space = gymnasium.spaces.MultiBinary(40)
        action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            super().reset(seed=seed)
            self.bits = self.np_random.integers(2, size=40)
            return self.bits, {}

        def step(self, action):
            return self.bits, float(action == self.bits.sum() % 2), True, False, {}

    report = upslope.check(Parity, seconds=12)
    assert report.verdict == "healthy"
    assert "did not learn this env in the time given" in report.notes[0]


@pytest.mark.long
def test_training_confirms_that_failing_pays():
    class Balance(gymnasium.Env):
        observation_space = gymnasium.spaces.Box(-2, 2, (1,), float)
        action_space = gymnasium.spaces.Discrete(2)

        def reset(self, *, seed=None, options=None):
            self.angle = 0.0
            return [self.angle], {}

        def step(self, action):
            self.angle += 0.4 * action - 0.2
            fell = abs(self.angle) > 0.9
            return [self.angle], -1 - abs(self.angle), fell, False, {"is_success": False}

    [finding] = upslope.check(Balance, seconds=60).findings
    assert (finding.rule, finding.severity) == ("reward-favours-ending", "error")
    assert "An agent learned to fail in 5" in finding.measured


def test_a_lock_that_random_play_never_opens_gets_no_error():
    class Lock(gymnasium.Env):
        observation_space, action_space = gymnasium.spaces.Discrete(31), Walk.action_space

        def reset(self, *, seed=None, options=None):
            self.pressed = []
            return 0, {}

        def step(self, action):
            self.pressed.append(action)
            count = len(self.pressed)
            return count, float(self.pressed == [1, 0, 0] * 10), count == 30, False, {}

    assert {each.severity for each in upslope.check(Lock, train=False).findings} == {"warning"}


def test_a_class_in_the_calling_file_is_shown_at_its_line():
    class Local(Walk):
        def move(self, action):
            self.x += 1

    [finding] = upslope.check(Local, train=False).findings
    assert Path(finding.file) == Path(__file__)
    assert "self.x += 1" in str(finding)


def test_wrappers_apply_in_order_and_options_reach_the_env():
    class ShowGoal(gymnasium.ObservationWrapper):
        observation_space = Walk.observation_space

        def observation(self, observation):
            return [observation[0], self.unwrapped.goal]

    def make(hidden):
        return GoalLeftOut() if hidden else Walk()

    options = {"env_options": {"hidden": True}, "train": False}
    assert rules(upslope.check(make, **options).findings) == ["hidden-state"]
    wrappers = [ShowGoal, "gymnasium.wrappers:FlattenObservation"]
    assert upslope.check(make, wrappers=wrappers, **options).verdict == "healthy"


class OldStyle:
    observation_space, action_space = Walk.observation_space, Walk.action_space

    def reset(self):
        self.time = 0
        return [0, 0]

    def step(self, action):
        self.time += 1
        return [self.time, 0], 1.0, self.time == 5, {}


@pytest.mark.parametrize(
    ("env", "found"),
    [
        (OldStyle, ["action-ignored"]),
        (f"{ROOT}/examples/routing.py:masked", []),
        (lambda: gymnasium.vector.SyncVectorEnv([GoalLeftOut] * 2), ["hidden-state"]),
        (lambda: gymnasium.make_vec("CartPole-v1", 4), []),
        pytest.param(
            lambda: gymnasium.vector.AsyncVectorEnv([Walk] * 2), [], marks=pytest.mark.long
        ),
        pytest.param("ALE/Breakout-v5", [], marks=pytest.mark.long),
    ],
    ids=["old gym", "adapted", "sync", "native", "async", "atari"],
)
@pytest.mark.sampled
def test_every_kind_of_env_is_taken(env, found):
    report = upslope.check(env, train=False, seconds=90)
    assert (rules(report.findings), report.reason) == (found, None), report
    assert "action-ignored" in rules([*report.findings, *report.verified])


def test_an_env_that_raises_gets_its_traceback(capsys):
    Path("env.py").write_text(
        "from envs_to_check import Walk\n"
        "class Broken(Walk):\n"
        "    def pay(self):\n"
        "        return 1 / (self.x - 1)\n"
    )
    assert main(["check", "env.py:Broken"]) == 3
    text = capsys.readouterr().out
    assert "inconclusive. The env raised an error." in text
    assert 'File "env.py", line 4, in pay' in text
    assert "ZeroDivisionError" in text


class Hangs(Walk):
    def move(self, action):
        while True:
            try:  # noqa: SIM105
                time.sleep(1)
            except Exception:
                pass


class HangsWhenMade(Walk):
    def __init__(self):
        time.sleep(1000)


class Crashes(Walk):
    def move(self, action):
        import os

        os._exit(7)


@pytest.mark.parametrize(
    ("env", "reason"),
    [(Hangs, "The env hangs"), (HangsWhenMade, "The env hangs"), (Crashes, "exited with status 7")],
)
@pytest.mark.sampled
def test_an_env_that_hangs_or_dies_is_reported_with_what_was_skipped(env, reason):
    report = upslope.check(env, seconds=3)
    assert (report.verdict, report.scores["trained"]) == ("inconclusive", None)
    assert reason in report.reason
    assert set(rules(report.not_checked)) == set(ENV_RULES)
    assert "Not checked" in str(report)
    assert env is not Hangs or "time.sleep(1)" in report.crash


def test_an_env_that_cannot_be_pickled_is_still_examined():
    lock = threading.Lock()

    class Locked(GoalLeftOut):
        def __init__(self):
            self.lock = lock

    assert rules(upslope.check(Locked, train=False).findings) == ["hidden-state"]


def test_an_env_that_holds_a_file_is_not_copied():
    class Reads(Walk):
        def __init__(self):
            self.file = Path(FILE).open()  # noqa: SIM115

    report = upslope.check(Reads, train=False)
    assert "holds an open file" in report.notes[0]
    assert "action-ignored" in rules(report.verified)
    assert "hidden-state" in rules(report.not_checked)


@pytest.mark.long
def test_an_env_for_which_ppo_is_chosen_trains_at_ppos_own_constant_rate(monkeypatch):
    rates = []
    optimize = loop._optimize

    def record_rate(batches, learner, lr, target_kl):
        rates.append(lr)
        return optimize(batches, learner, lr, target_kl)

    monkeypatch.setattr(loop, "_optimize", record_rate)
    monkeypatch.setattr(training, "_MAX_STEPS", 3000)
    request = SimpleNamespace(env="upslope/CompiledCartPole-v0", options={}, wrappers=[])

    trained = training.train_briefly(request, Auto(), None, deadline=math.inf)

    assert trained.algorithm == "PPO"
    assert rates == [upslope.PPO().lr] * 3


def test_an_env_that_allows_one_instance_is_trained_alone():
    class Single(Walk):
        made = False

        def __init__(self):
            if Single.made:
                raise RuntimeError("the simulator is in use")
            Single.made = True

    report = upslope.check(Single, seconds=60)
    assert report.verdict == "healthy"
    assert "one copy" in report.notes[0]
    assert "the simulator is in use" in report.notes[0]
    assert "upslope.train(Single, upslope.GePPO(**{'envs': 1," in report.next_step
    assert report.scores["trained"] > report.scores["random"]


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPol-v1", {}, "Did you mean 'CartPole-v1'"),
        (Walk(), {}, "has to make its own copies"),
        (Walk, {"env_options": {"size": 3}}, "could not be made"),
        (Walk, {"wrappers": {"a:b"}}, "should be a list"),
        (Walk, {"wrappers": ["Flatten"]}, "with its module or file"),
        (Walk, {"wrappers": ["gymnasium.wrappers:TimeLimi"]}, "Did you mean 'TimeLimit'"),
        (Walk, {"seconds": 0}, "above 0"),
        (Walk, {"train": "no"}, "True or False"),
    ],
)
def test_bad_input_is_refused(env, options, message):
    with pytest.raises(upslope.Error, match=message):
        upslope.check(env, **options)
