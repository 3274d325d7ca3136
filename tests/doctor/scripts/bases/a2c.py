"""A2C, on rollouts of five steps."""

import torch
from torch import nn
from torch.distributions import Categorical

from walk import Walk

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
    last = 0.0 if terminated else critic(torch.tensor(state)).item()
    total = last
    returns = []
    for reward in reversed(rewards):
        total = reward + 0.9 * total
        returns.insert(0, total)
    errors = torch.tensor(returns).float() - critic(torch.stack(states))
    log_probs = Categorical(logits=actor(torch.stack(states))).log_prob(torch.stack(actions))
    loss = (errors**2).mean() - (log_probs * errors.detach()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
