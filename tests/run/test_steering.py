"""`on_update(row, training)`: reading the policy, calling the envs and changing settings."""

from types import SimpleNamespace

import gymnasium
import pytest
from folders import outcome, rows_in, timeless, until, weights
from gymnasium.vector import AutoresetMode
from steered_envs import Levels, steering
from tiny_envs import vectorized
from torch import nn

import upslope
from upslope.errors import InputError, RunError

SMALL = upslope.PPO(envs=3, horizon=8, epochs=2, hidden=(8,))


def own_network(space):
    return nn.Linear(2, 4)


@pytest.mark.parametrize(
    ("env", "algorithm", "copies"),
    [
        (Levels, SMALL.replace(frames=2), 3),
        (lambda: gymnasium.wrappers.TimeLimit(Levels(), 3), SMALL.replace(recurrent=True), 3),
        (vectorized(Levels, AutoresetMode.NEXT_STEP, 2), SMALL, 2),
        (Levels, upslope.A3C(envs=3, horizon=8), 6),
    ],
)
def test_a_call_reaches_every_env_once(env, algorithm, copies):
    results = []

    def on_update(row, training):
        results.append(training.call("raise_level", by=2))

    run = upslope.train(env, algorithm, steps=400, on_update=on_update)
    assert results == [[3 + 2 * update] * copies for update in range(len(run.metrics))]
    assert run.metrics[-1]["info/level"] > 10


def test_workers_do_not_change_a_steered_run():
    runs = []
    for workers in 0, 2:
        algorithm = SMALL.replace(env_workers=workers)
        runs.append(upslope.train(Levels, algorithm, steps=300, on_update=steering()))
    assert timeless(runs[0].metrics) == timeless(runs[1].metrics)


@pytest.mark.parametrize("network", [None, own_network])
def test_the_policy_is_a_copy_of_the_current_one(network):
    copies = []
    run = upslope.train(
        Levels,
        SMALL,
        steps=72,
        network=network,
        on_update=lambda row, training: copies.append(training.policy),
    )
    shorter = upslope.train(Levels, SMALL, steps=72, network=network, on_update=until(24))
    assert weights(copies[0]) == weights(shorter.policy)
    assert weights(copies[-1]) == weights(run.policy) != weights(copies[0])


@pytest.mark.parametrize("algorithm", [SMALL, upslope.A3C(envs=3, horizon=8)])
def test_a_setting_holds_from_the_next_update(algorithm):
    def on_update(row, training):
        training.set(lr="1e-5", lr_final=1e-5, minibatches=2)

    rows = upslope.train(Levels, algorithm, steps=200, on_update=on_update).metrics
    assert rows[0]["lr"] > 5e-4
    assert rows[-1]["lr"] == 1e-5
    assert rows[-1]["gradient_steps"] == 2 * getattr(algorithm, "epochs", 1)


def test_setting_what_is_set_already_changes_nothing(backend):
    def on_update(row, training):
        training.set(entropy=SMALL.entropy)

    plain = upslope.train(Levels, SMALL, steps=100, backend=backend)
    steered = upslope.train(Levels, SMALL, steps=100, backend=backend, on_update=on_update)
    assert weights(plain.policy) == weights(steered.policy)


def test_the_learner_takes_a_new_weight_of_the_loss(backend):
    def on_update(row, training):
        training.set(value_weight=1000)

    rows = upslope.train(Levels, SMALL, steps=48, backend=backend, on_update=on_update).metrics
    assert rows[1]["grad_norm"] > 100 * rows[0]["grad_norm"]


def assert_resumes_exactly(algorithm, network=None):
    upslope.train(Levels, algorithm, steps=500, out="whole", network=network, on_update=steering())
    upslope.train(Levels, algorithm, steps=500, out="run", network=network, on_update=steering(192))
    upslope.resume("run", env=Levels, network=network, on_update=steering(300))
    upslope.resume("run", env=Levels, network=network, on_update=steering())
    assert outcome("run") == outcome("whole")


@pytest.mark.parametrize("network", [None, own_network])
def test_a_resume_restores_what_was_set_and_called(network, saving_envs):
    assert_resumes_exactly(SMALL, network)


@pytest.mark.parametrize("saving_envs", ["often"], indirect=True)
@pytest.mark.long
def test_a_resume_gives_workers_their_opponents_again(saving_envs):
    assert_resumes_exactly(SMALL.replace(env_workers=1))


def test_an_update_whose_steering_fails_is_made_again():
    def failing(row, training):
        steering()(row, training)
        assert row["step"] < 200

    upslope.train(Levels, SMALL, steps=400, out="whole", on_update=steering())
    with pytest.raises(AssertionError):
        upslope.train(Levels, SMALL, steps=400, out="run", on_update=failing)
    upslope.resume("run", env=Levels, on_update=steering())
    assert outcome("run") == outcome("whole")


def test_a_call_that_cannot_be_stored_gives_the_usual_warning():
    class Planned(Levels):
        def follow(self, plan):
            self.level = plan.level

    def on_update(row, training):
        training.call("follow", SimpleNamespace(level=row["step"]))
        return row["step"] < 96

    upslope.train(Planned, SMALL, steps=400, out="run", on_update=on_update)
    with pytest.warns(UserWarning, match="not exact"):
        upslope.resume("run", env=Planned)
    assert rows_in("run")[-1]["info/level"] == 96


def test_a3cs_new_envs_get_the_last_call_again():
    def on_update(row, training):
        training.call("raise_level", 50)
        return False

    upslope.train(Levels, upslope.A3C(envs=2, workers=1), steps=400, out="run", on_update=on_update)
    with pytest.warns(UserWarning, match="only the last of each method"):
        assert upslope.resume("run", env=Levels).metrics[-1]["info/level"] == 51


@pytest.mark.parametrize(
    ("use", "error", "message"),
    [
        (lambda training: training.call("raise_levle"), RunError, "Did you mean 'raise_level'"),
        (lambda training: training.call("fail"), RunError, "no such level"),
        (lambda training: training.call("reset"), InputError, "at its next reset"),
        (lambda training: training.set(hidden=(4,)), InputError, "can be set, not hidden"),
        (lambda training: training.set(gamma=2), InputError, "gamma cannot be 2"),
        (lambda training: training.set(gae_lambda="auto"), InputError, "to a number"),
    ],
)
def test_a_mistake_is_named(use, error, message):
    with pytest.raises(error, match=message):
        upslope.train(Levels, SMALL, steps=24, on_update=lambda row, training: use(training))


def test_training_cannot_be_kept_for_later():
    kept = []
    upslope.train(Levels, SMALL, steps=24, on_update=lambda row, training: kept.append(training))
    with pytest.raises(InputError, match="only while on_update runs"):
        kept[0].call("raise_level")
