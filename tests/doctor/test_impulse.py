"""The impulse test: its reading of worked responses, and its verdict on real scripts."""

import numpy as np
import pytest
from doctor_cases import edited, examined, marked

from upslope.doctor.analysis.steps import ObservedStep, Steps
from upslope.doctor.experiments import credit
from upslope.doctor.experiments.credit import Advantages

EPISODES = 6
LENGTH = 14
BUMPED = 2 * LENGTH + 4


def lay_out_steps():
    steps = Steps()
    for time in range(EPISODES * LENGTH):
        episode, age = divmod(time, LENGTH)
        is_last = age == LENGTH - 1
        steps.append(ObservedStep(time, None, 0, None, 0, is_last, False, None, None, episode, age))
    return steps


STEPS = lay_out_steps()


def gae(rewards, values, gamma=0.95, lam=0.9, ends=True, baseline_shift=0):
    advantages = np.zeros(len(rewards) + 1)
    for t in reversed(range(len(rewards))):
        goes_on = not (ends and STEPS[t].terminated)
        error = rewards[t] + gamma * goes_on * values[t + 1] - values[t + baseline_shift]
        advantages[t] = error + gamma * lam * goes_on * advantages[t + 1]
    return advantages[:-1]


def standardized(advantages):
    return (advantages - advantages.mean()) / advantages.std()


def by_episode(transform, advantages):
    return np.concatenate([transform(part) for part in advantages.reshape(EPISODES, LENGTH)])


def judged(estimate, seed, rollout=EPISODES * LENGTH, minibatches=1):
    """Return the rules that the responses of an estimator of the advantages break."""
    rng = np.random.default_rng(seed)
    rewards = rng.normal(size=len(STEPS))
    values = rng.normal(size=len(STEPS) + 1)

    def advantages(rewards, values):
        steps = np.arange(len(STEPS))
        updates = steps // rollout
        batches = updates * minibatches + steps % minibatches
        return Advantages(steps, estimate(rewards, values), batches, updates)

    bump = np.eye(len(values))[BUMPED]
    unbumped = advantages(rewards, values)
    by_reward, by_value = [
        credit.measure_response(unbumped, bumped, STEPS, BUMPED, 1)
        for bumped in (advantages(rewards + bump[:-1], values), advantages(rewards, values + bump))
    ]
    mistakes = credit.judge(by_reward, by_value, STEPS)
    return None if mistakes is None else [mistake.rule for mistake in mistakes]


def whole_returns(rewards, _):
    return by_episode(lambda part: np.full(LENGTH, part.sum()), rewards)


SHUFFLE = np.random.default_rng(0).permutation(len(STEPS))


@pytest.mark.parametrize("rescale", [np.array, standardized])
@pytest.mark.parametrize(
    ("estimate", "rules"),
    [
        (gae, []),
        (lambda r, v: gae(r, v, lam=0), []),
        (lambda r, v: gae(r, v, lam=1), []),
        (lambda r, v: gae(r, 0 * v), []),
        (lambda r, v: gae(r, v) + v[:-1], []),
        (lambda r, v: by_episode(standardized, gae(r, v)), []),
        (whole_returns, []),
        (lambda r, v: -gae(r, v), ["wrong-sign"]),
        (lambda r, v: -whole_returns(r, v), ["wrong-sign"]),
        (lambda r, v: gae(r, v, ends=False), ["episode-boundary"]),
        (lambda r, v: np.roll(gae(r, v), 1), ["returns-misaligned"]),
        (lambda r, v: np.roll(gae(r, v), -1), ["returns-misaligned"]),
        (lambda r, v: by_episode(np.flip, gae(r, v)), ["returns-misaligned"]),
        (lambda r, v: gae(r, v)[SHUFFLE], ["returns-misaligned"]),
        (lambda r, v: gae(r, v, gamma=0), ["returns-misaligned"]),
        (lambda r, v: gae(r, v, lam=0, baseline_shift=1), ["bootstrap-state"]),
        (lambda r, v: -gae(r, v, lam=0, baseline_shift=1), ["wrong-sign", "bootstrap-state"]),
        (lambda r, v: -gae(r, v, ends=False), ["wrong-sign", "episode-boundary"]),
    ],
)
def test_a_response_shows_the_mistakes_of_its_estimator(estimate, rules, rescale):
    for seed in range(5):
        assert judged(lambda r, v: rescale(estimate(r, v)), seed) == rules


@pytest.mark.parametrize("rollout", [3, 4, 6, 7, 12, 21, 42])
@pytest.mark.parametrize("minibatches", [1, 2, 4])
@pytest.mark.parametrize("by_minibatch", [False, True])
def test_standardizing_few_steps_is_no_mistake(rollout, minibatches, by_minibatch):
    def estimate(rewards, values):
        advantages = gae(rewards, values)
        steps = np.arange(len(STEPS))
        groups = steps // rollout * minibatches + by_minibatch * (steps % minibatches)
        for group in np.unique(groups):
            part = advantages[groups == group]
            advantages[groups == group] = (part - part.mean()) / (part.std() + 1e-8)
        return advantages

    for seed in range(10):
        assert judged(estimate, seed, rollout, minibatches) in ([], None)


START = """\
import gymnasium as gym
import torch
from torch import nn

torch.manual_seed(0)
env = gym.make("CartPole-v1")
env.reset(seed=0)
actor = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
critic = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], 0.02)

def play():
    states, actions, rewards, done = [torch.tensor(env.reset()[0])], [], [], False
    while not done:
        actions.append(torch.multinomial(actor(states[-1]).softmax(-1), 1)[0])
        state, reward, terminated, truncated, _ = env.step(actions[-1].item())
        states.append(torch.tensor(state))
        rewards.append(reward)
        done = terminated or truncated
    return torch.stack(states), torch.stack(actions), torch.tensor(rewards)

def descend(loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

"""
TWO_FAULTS = """\
for episode in range(20):
    states, actions, rewards = play()
    values = critic(states[1:])[:, 0]
    errors = rewards + 0.9 * values.detach() - values  # here
    errors = errors * (1 + torch.rand(len(errors)))
    log_probs = actor(states[:-1]).log_softmax(-1)[range(len(actions)), actions]
    descend((log_probs * errors.detach()).mean() + errors.pow(2).mean())
"""
NO_ACTION = """\
for episode in range(20):
    states, actions, rewards = play()
    returns = rewards.flip(0).cumsum(0).flip(0)
    returns = (returns - returns.mean()) / returns.std()
    loss = -(returns[:, None] * actor(states[:-1]).log_softmax(-1)).mean()  # here
    descend(loss)
"""
SELECTION = """\
for generation in range(10):
    elite = sorted((play() for _ in range(10)), key=lambda episode: len(episode[1]))[-3:]
    states = torch.cat([episode[0][:-1] for episode in elite])
    descend(nn.functional.cross_entropy(actor(states), torch.cat([each[1] for each in elite])))
"""
NO_REFERENCE = {"ignore": ["does-not-learn"]}


@pytest.mark.long
def test_two_faults_are_named_where_no_model_fits(experiments):
    report = examined(START + TWO_FAULTS, **NO_REFERENCE)
    sign, baseline = report.findings[:2]
    assert (sign.rule, sign.focus) == ("wrong-sign", marked(START + TWO_FAULTS) + 3)
    assert (baseline.rule, baseline.focus) == ("bootstrap-state", marked(START + TWO_FAULTS))
    assert "weights frozen" in baseline.measured
    assert (report.answer.area, "longer" in str(report)) == ("code", False)


@pytest.mark.long
def test_a_loss_that_ignores_the_action_is_named(experiments):
    first = examined(START + NO_ACTION, **NO_REFERENCE).findings[0]
    assert (first.rule, first.focus) == ("no-log-prob", marked(START + NO_ACTION))


@pytest.mark.long
def test_a_loss_that_is_deaf_to_the_rewards_keeps_a_mistake_that_explains_it(experiments):
    counting = """\
for episode in range(20):
    states, actions, _ = play()
    returns = torch.arange(1.0, len(actions) + 1).flip(0).cumsum(0).flip(0)
    descend(-(actor(states[:-1]).log_softmax(-1)[range(len(actions)), actions] * returns).mean())
"""
    assert examined(START + counting, **NO_REFERENCE).findings[0].rule == "returns-misaligned"


@pytest.mark.long
def test_learning_by_selection_draws_no_finding(experiments):
    report = examined(edited(START, "env.reset(seed=0)", "env.reset(seed=1)") + SELECTION)
    assert (report.findings, report.answer.learns in ("yes", "slowly")) == ([], True)
    assert "does not respond to the env's rewards" in str(report).replace("\n ", "")
