"""REINFORCE, on an env that the script defines."""

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical


class Walk(gym.Env):
    action_space = gym.spaces.Discrete(3)

    def __init__(self):
        self.rng = np.random.default_rng(0)

    def look(self):
        return np.float32([self.x, self.rng.normal()])

    def reset(self, seed=None, options=None):
        self.x, self.age = self.rng.uniform(-0.5, 0.5), 0
        return self.look(), {}

    def step(self, action):
        self.x += 0.4 * (float(np.squeeze(action)) - 1)
        self.age += 1
        return self.look(), self.x + self.rng.normal(0, 0.1), abs(self.x) > 1.2, self.age >= 9, {}


torch.manual_seed(0)
env = Walk()

actor = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 3))
optimizer = torch.optim.Adam(actor.parameters(), lr=3e-3)


def policy(x):
    return Categorical(logits=actor(x))


for update in range(7):
    states, actions, returns = [], [], []
    for episode in range(4):
        state, _ = env.reset()
        rewards, done = [], False
        while not done:
            action = policy(torch.tensor(state)).sample()
            states.append(state)
            actions.append(action)
            state, reward, terminated, truncated, _ = env.step(action.numpy())
            rewards.append(reward)
            done = terminated or truncated
        total, sums = 0, []
        for reward in reversed(rewards):
            total = reward + 0.9 * total
            sums.insert(0, total)
        returns += sums
    weights = torch.tensor(returns).float()
    log_probs = policy(torch.tensor(np.array(states))).log_prob(torch.stack(actions))
    loss = -(log_probs * weights).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
