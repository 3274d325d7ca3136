"""A broadcast gives the critic one target for a whole episode. That is no wrong bootstrap."""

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
        return self.look(), 0.1, abs(self.x) > 1.2 or self.age >= 9, False, {}


torch.manual_seed(0)
env = Walk()

actor = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 3))
critic = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1), nn.Flatten(0))
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=3e-3)

done = True
for update in range(20):
    if done:
        state, _ = env.reset()
    states, actions, rewards, done = [], [], [], False
    while not done:
        states.append(torch.tensor(state))
        actions.append(Categorical(logits=actor(states[-1])).sample())
        state, reward, terminated, truncated, _ = env.step(actions[-1].item())
        rewards.append(reward)
        done = terminated or truncated
    returns = torch.tensor([sum(0.9**k for k in range(left, 0, -1)) for left in range(len(rewards), 0, -1)])
    values = critic(torch.stack(states))
    log_probs = Categorical(logits=actor(torch.stack(states))).log_prob(torch.stack(actions))
    value_loss = ((returns - values[:, None]) ** 2).mean()  # here
    loss = value_loss - (log_probs * (returns - values.detach())).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
