"""Wherever an env keeps its state, a resume restores it or names it."""

import csv
import itertools
import os
import queue
import socket
import sys
import threading
from collections import defaultdict, deque
from dataclasses import dataclass
from datetime import date, datetime, timedelta
from pathlib import Path

import gymnasium
import numpy as np
import pytest
import torch
from folders import outcome, until
from homemade import Walk

import upslope
from upslope.checkpoint import action_log

SMALL = upslope.PPO(envs=2, horizon=8, epochs=1, hidden=(4,), env_workers=0)
STOP, STEPS = 320, 800

pytestmark = pytest.mark.usefixtures("saving_envs")


class Curriculum(Walk):
    """Episodes of five steps, which pay more from the 40th on. That is well after `STOP`, so the
    replay of a last rollout cannot tell that the count was lost."""

    def __init__(self):
        self.episodes = 0

    def count(self):
        self.episodes += 1
        return self.episodes

    def reset(self, *, seed=None, options=None):
        self.late = self.count() > 40
        return super().reset(seed=seed)

    def step(self, action):
        observation, reward, *_ = super().step(action)
        return observation, reward + self.late, False, self.time == 5, {}


class WithLog(Curriculum):
    def __init__(self):
        self.log = Path(os.devnull).open("a")  # noqa: SIM115
        self.kit = {"table": csv.writer(self.log), "lock": threading.Lock(), "episodes": 0}

    def count(self):
        self.kit["episodes"] += 1
        return self.kit["episodes"]

    def close(self):
        self.log.close()


class WithSimulator(Curriculum):
    """Each episode's simulator is made from the count, from an object's draws and from a history
    that is too long to store at every reset."""

    def __init__(self):
        super().__init__()
        self.tutor, self.history = Tutor(np.random.default_rng(1)), [0.0] * 999

    def reset(self, *, seed=None, options=None):
        result = super().reset(seed=seed)
        strength = self.episodes + self.tutor.rng.random()
        self.wind = (strength * time / 99 for time in itertools.count())
        return result

    def step(self, action):
        self.x += next(self.wind) + len(self.history) / 1e5
        return super().step(action)

    def count(self):
        self.history.append(1.0)
        return super().count()


@dataclass
class Tutor:
    rng: np.random.Generator


class WithLateConnection(WithSimulator):
    connected = False

    def step(self, action):
        if not self.connected:
            self.connected, self.connection = True, threading.Lock()
        with self.connection:
            return Curriculum.step(self, action)


class WithOrders(Curriculum):
    """A fresh env holds no `Order`, and `self.visits` is of a kind that is not stored."""

    def __init__(self):
        self.orders, self.visits = deque(), defaultdict(int)

    def count(self):
        self.visits["start"] += 1
        return len(self.orders) // 5 + self.visits["start"] % 2

    def step(self, action):
        self.orders.append(Order(action))
        return super().step(action)


@dataclass
class Order:
    size: int


@dataclass(slots=True)
class WithSlots(Curriculum):
    episodes: int = 0


class Engine(bytearray):
    """Like MuJoCo's data: compiled, with arrays as properties, and a timer among its raw bytes."""

    @property
    def position(self):
        return np.frombuffer(self, count=1)


class WithEngine(Curriculum):
    def __init__(self):
        super().__init__()
        self.engine = Engine(16)

    def reset(self, *, seed=None, options=None):
        self.view = self.engine.position
        self.view[0] = 0
        return super().reset(seed=seed)

    def step(self, action):
        self.engine.position[0] += action / 9
        self.engine[8:] = os.urandom(8)
        self.x += self.view[0]
        return super().step(action)


class WithViews(Curriculum):
    """Each episode's `speed` and `backward` are parts of its `body`, made before and after it."""

    def reset(self, *, seed=None, options=None):
        body = np.zeros((2, 3))
        self.speed, self.body, self.backward = body[1], body, body[:, ::-1]
        return super().reset(seed=seed)

    def step(self, action):
        self.speed[2] += action / 9
        self.x += self.body[1, 2] + self.backward[1, 0]
        return super().step(action)


class InClass(Curriculum):
    total = 0

    def count(self):
        InClass.total += 1
        return InClass.total / 2


class InSubclass(InClass):
    """Its attribute comes to exist in the first step, and hides that of its base."""

    def count(self):
        return self.total / 10

    def step(self, action):
        type(self).total += 1
        return super().step(action)


EPISODES = 0
HISTORY = []


def count_globally():
    global EPISODES
    EPISODES += 1
    HISTORY.append(EPISODES)
    return (EPISODES + len(HISTORY)) / 4


class InModule(Curriculum):
    def count(self):
        return count_globally()


def in_closure():
    episodes = 0

    class InClosure(Curriculum):
        def count(self):
            nonlocal episodes
            episodes += 1
            return episodes

    return InClosure()


def count_in_function(seen={}):  # noqa: B006
    count_in_function.calls = getattr(count_in_function, "calls", 0) + 1
    seen["calls"] = seen.get("calls", 0) + 1
    return (count_in_function.calls + seen["calls"]) / 4


class InFunction(Curriculum):
    def count(self):
        return count_in_function()


class InLateImport(Curriculum):
    calls = 0

    def count(self):
        return self.calls / 10

    def step(self, action):
        import late_counter

        late_counter.CALLS += 1
        self.calls = late_counter.CALLS
        return super().step(action)


class WithCalendar(Curriculum):
    """Each episode also makes a tensor, which its replay makes again."""

    day = date(2020, 1, 1)

    def count(self):
        self.day, self.lasted = self.day + timedelta(1), self.day - WithCalendar.day
        self.began, self.file = datetime.now(), Path(f"{self.day}.log")
        self.weights = torch.tensor([self.lasted.days / 2])
        return self.lasted.days


def new_process():
    """As far as these envs can tell."""
    InClass.total, sys.modules[__name__].EPISODES = 0, 0
    HISTORY.clear()
    vars(count_in_function).clear()
    count_in_function.__defaults__[0].clear()
    Path("late_counter.py").write_text("CALLS = 0")
    sys.path.insert(0, str(Path.cwd()))
    sys.modules.pop("late_counter", None)
    if "total" in vars(InSubclass):
        del InSubclass.total


def stop(env, algorithm=SMALL):
    for out, listener in ("whole", None), ("run", until(STOP)):
        new_process()
        upslope.train(env, algorithm, steps=STEPS, out=out, on_update=listener)


@pytest.mark.parametrize(
    "env",
    [
        WithLog,
        WithSimulator,
        WithEngine,
        WithViews,
        WithSlots,
        WithCalendar,
        InFunction,
        InLateImport,
        WithOrders,
        InClass,
        InSubclass,
        InModule,
        in_closure,
    ],
)
def test_state_is_restored_wherever_it_is_kept(env):
    stop(env)
    for listener in until(STOP + 32), None:
        new_process()
        upslope.resume("run", env=env, on_update=listener)
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize("env", [InSubclass, InModule])
def test_shared_state_is_put_back_in_a_process_that_has_moved_on(env):
    stop(env)
    upslope.resume("run", env=env)
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize("saving_envs", ["often"], indirect=True)
class TestWithEnvsSaved:
    @pytest.mark.parametrize(
        "env", [in_closure, pytest.param(WithSimulator, marks=pytest.mark.long)]
    )
    @pytest.mark.long
    def test_in_workers_and_stacks_too(self, env):
        stop(env, SMALL.replace(env_workers=2, frames=2))
        upslope.resume("run", env=env)
        assert outcome("run") == outcome("whole")

    def test_a_flag_does_not_keep_a_connection_from_being_made_again(self):
        stop(WithLateConnection)
        upslope.resume("run", env=WithLateConnection)
        assert outcome("run") == outcome("whole")

    @pytest.mark.parametrize(
        ("make", "use"),
        [
            (lambda: (number for number in itertools.count()), next),
            (lambda: iter(range(10**6)), next),
            (lambda: torch.zeros(1), lambda total: total.add_(1)),
            (lambda: {"in": Path(__file__).open("rb")}, lambda files: files["in"].read(1)),  # noqa: SIM115
            (queue.Queue, lambda waiting: waiting.put(1)),
            (socket.socket, id),
        ],
    )
    @pytest.mark.filterwarnings("ignore::ResourceWarning")
    def test_what_is_left_out_is_named_and_the_rest_is_restored(self, make, use):
        class Holder(Curriculum):
            def __init__(self):
                super().__init__()
                self.thing = make()

            def count(self):
                use(self.thing)
                return super().count()

            def close(self):
                getattr(self.thing, "close", list)()
                if isinstance(self.thing, dict):
                    self.thing["in"].close()

        stop(Holder)
        with pytest.warns(
            UserWarning, match=r"not exact: Holder\.thing could not be restored, and"
        ):
            upslope.resume("run", env=Holder)
        assert outcome("run") == outcome("whole")

    @pytest.mark.parametrize("vector", [False, True])
    def test_attributes_outlast_episodes_that_cannot_be_played_again(self, vector, monkeypatch):
        def make():
            pair = [WithSimulator] * 2
            return gymnasium.vector.SyncVectorEnv(pair) if vector else WithSimulator()

        monkeypatch.setattr("upslope.envs.state.replay.MAX_STEPS", 0)
        monkeypatch.setattr(action_log, "REPLAY_SECONDS", 0)
        upslope.train(make, SMALL, steps=STEPS, out="run", on_update=until(STOP))
        counts, count = [], WithSimulator.count
        monkeypatch.setattr(WithSimulator, "count", lambda env: counts.append(count(env)) or 0)
        noted = []

        def note_and_stop(row):
            noted.append(counts[-1])
            return False

        with pytest.warns(UserWarning, match=r"starts new episodes; WithSimulator\.wind could not"):
            upslope.resume("run", env=make, on_update=note_and_stop)
        assert noted[0] >= STOP // 2 // 5

    def test_a_repair_to_a_class_attribute_holds(self, monkeypatch):
        class Priced(InClass):
            price = 0

            def step(self, action):
                observation, reward, *rest = super().step(action)
                return observation, reward + self.price * (self.total > 99), *rest

        stop(Priced)
        Priced.price = 1000
        with pytest.warns(UserWarning, match=r"not exact: Priced\.price"):
            assert upslope.resume("run", env=Priced).metrics[-1]["return"] > 4000

    def test_a_value_that_raises_when_it_is_looked_at_costs_no_run(self):
        class Touchy:
            __slots__ = ()

            def __getattribute__(self, name):
                raise ReferenceError

        class Holder(Curriculum):
            def __init__(self):
                super().__init__()
                self.thing = Touchy()

        stop(Holder)
        with pytest.warns(UserWarning, match=r"Holder\.thing could not be restored"):
            upslope.resume("run", env=Holder)
        assert outcome("run") == outcome("whole")
