import gymnasium as gym
import numpy as np
import torch
import torch.nn as nn
import torch.nn.functional as F
from torch.distributions import Categorical

GAMMA = 0.99
EPISODES = 10000

torch.manual_seed(3)
env = gym.make("CartPole-v1")
env.reset(seed=3)


class Policy(nn.Module):
    def __init__(self, n_in, n_out):
        super().__init__()
        self.l1 = nn.Linear(n_in, 64)
        self.l2 = nn.Linear(64, n_out)

    def forward(self, x):
        x = F.relu(self.l1(x))
        return F.softmax(self.l2(x), dim=1)


policy = Policy(env.observation_space.shape[0], env.action_space.n)
optimizer = torch.optim.Adam(policy.parameters(), lr=3e-3)
scores = []

for episode in range(1, EPISODES + 1):
    state, _ = env.reset()
    log_probs, rewards = [], []
    done = False
    while not done:
        m = Categorical(policy(torch.from_numpy(state).unsqueeze(0)))
        action = m.sample()
        state, reward, terminated, truncated, _ = env.step(action.item())
        done = terminated or truncated
        log_probs.append(m.log_prob(action))
        rewards.append(reward)

    G = 0.0
    returns = []
    for r in reversed(rewards):
        G = r + GAMMA * G
        returns.insert(0, G)
    returns = torch.tensor(returns)
    returns = (returns - returns.mean()) / (returns.std() + 1e-8)

    loss = -(torch.cat(log_probs) * returns).sum()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()

    scores.append(sum(rewards))
    if episode % 20 == 0:
        print("Episode {}\tAverage score: {:.1f}".format(episode, np.mean(scores[-20:])))

env.close()
