"""Every row bootstraps from the last state. With a constant reward, that is easily misread."""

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
        return self.look(), 0.1, abs(self.x) > 1.2, self.age >= 9, {}


torch.manual_seed(0)
env = Walk()

actor = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 3))
critic = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1), nn.Flatten(0))
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=3e-3)

done = True
for update in range(50):
    if done:
        state, _ = env.reset()
    states, actions, rewards, done = [], [], [], False
    while not done and len(states) < 5:
        states.append(torch.tensor(state))
        actions.append(Categorical(logits=actor(states[-1])).sample())
        state, reward, terminated, truncated, _ = env.step(actions[-1].item())
        rewards.append(reward)
        done = terminated or truncated
    last = 0.0 if terminated else critic(torch.tensor(state)).item()  # here
    errors = torch.tensor(rewards) + 0.9 * last - critic(torch.stack(states))
    log_probs = Categorical(logits=actor(torch.stack(states))).log_prob(torch.stack(actions))
    loss = (errors**2).mean() - (log_probs * errors.detach()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
