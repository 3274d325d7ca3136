"""Correct REINFORCE, which uses much of the interface of `gym` 0.21."""

import gym
import torch
from gym.envs.registration import register
from gym.spaces import Box, Discrete
from torch import nn


class Still(gym.Env):
    observation_space, action_space = Box(0, 1, (1,)), Discrete(2)

    def reset(self):
        return [gym.utils.seeding.np_random(0)[0].randint(1)]

    def step(self, action):
        return [0.0], 0.0, False, {}


class Halved(gym.RewardWrapper):
    def reward(self, reward):
        return reward / 2


register("Still-v0", entry_point=Still, max_episode_steps=1)
still = gym.make("Still-v0")
assert still.reset() == [0.0]
assert still.step(0)[2:] == (True, {"TimeLimit.truncated": True})

gym.logger.set_level(gym.logger.ERROR)
env = gym.wrappers.Monitor(gym.wrappers.TimeLimit(Halved(gym.make("CartPole-v0")), 50), "videos")
env.seed(0)
assert env.reward_range[1] > 0
assert isinstance(env.action_space, Discrete)

torch.manual_seed(0)
actor = nn.Sequential(nn.Linear(4, 16), nn.Tanh(), nn.Linear(16, 2))
optimizer = torch.optim.Adam(actor.parameters(), lr=3e-3)
for episode in range(8):
    state, done, log_probs, rewards = env.reset(), False, [], []
    while not done:
        policy = torch.distributions.Categorical(logits=actor(torch.tensor(state)))
        action = policy.sample()
        state, reward, done, _ = env.step(action.item())
        env.render()
        log_probs.append(policy.log_prob(action))
        rewards.append(reward)
    loss = total = 0
    for log_prob, reward in zip(log_probs[::-1], rewards[::-1]):
        total = reward + 0.9 * total
        loss = loss - log_prob * total
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
