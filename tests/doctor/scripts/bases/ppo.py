"""PPO, with GAE."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

from walk import Walk

torch.manual_seed(0)
env = Walk()

actor = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 3))
critic = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1), nn.Flatten(0))
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-2)

state, _ = env.reset()
for update in range(4):
    rows = []
    for step in range(40):
        with torch.no_grad():
            dist = Categorical(logits=actor(torch.tensor(state)))
            action = dist.sample()
            log_prob = dist.log_prob(action)
        reached, reward, terminated, truncated, _ = env.step(action.item())
        done = terminated or truncated
        rows.append((state, action, log_prob, reward, reached, terminated, done))
        state = env.reset()[0] if done else reached
    s, a, old, r, s2, dead, over = (torch.tensor(np.array(each)).float() for each in zip(*rows))
    with torch.no_grad():
        values = critic(s)
        errors = r + 0.95 * critic(s2) * (1 - dead) - values
        advantages, carry = torch.zeros(len(r)), 0
        for t in reversed(range(len(r))):
            advantages[t] = carry = errors[t] + 0.95 * 0.8 * (1 - over[t]) * carry
    targets = advantages + values
    for epoch in range(4):
        for i in torch.randperm(len(r)).chunk(2):
            dist = Categorical(logits=actor(s[i]))
            ratio = (dist.log_prob(a[i]) - old[i]).exp()
            gain = torch.min(ratio * advantages[i], ratio.clamp(0.9, 1.1) * advantages[i]).mean()
            loss = F.mse_loss(critic(s[i]), targets[i]) - gain - 0.02 * dist.entropy().mean()
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
