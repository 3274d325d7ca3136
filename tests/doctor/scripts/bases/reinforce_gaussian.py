"""REINFORCE, with continuous actions."""

import numpy as np
import torch
from torch import nn
from torch.distributions import Normal

from walk import ContinuousWalk

torch.manual_seed(0)
env = ContinuousWalk()

actor = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1))
optimizer = torch.optim.Adam(actor.parameters(), lr=3e-3)


def policy(x):
    return Normal(actor(x).squeeze(-1) + 1, 0.7)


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
