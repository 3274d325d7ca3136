"""REINFORCE, with its settings in constants."""

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

from walk import Walk

GAMMA = 0.9
RATE = 3e-3


def network():
    return nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 3))


torch.manual_seed(0)
env = Walk()
actor = network()
optimizer = torch.optim.Adam(actor.parameters(), lr=RATE)

for update in range(7):
    states, actions, returns = [], [], []
    for episode in range(4):
        state, _ = env.reset()
        rewards, done = [], False
        while not done:
            states.append(state)
            actions.append(Categorical(logits=actor(torch.tensor(states[-1]))).sample())
            state, reward, terminated, truncated, _ = env.step(actions[-1].item())
            rewards.append(reward)
            done = terminated or truncated
        for t in reversed(range(len(rewards) - 1)):
            rewards[t] += GAMMA * rewards[t + 1]
        returns += rewards
    policy = Categorical(logits=actor(torch.tensor(np.array(states))))
    loss = -(policy.log_prob(torch.stack(actions)) * torch.tensor(returns).float()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
