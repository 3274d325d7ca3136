"""TD3, with two critics."""

import copy
import random

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from walk import UnitWalk

NOISE = 0.2

random.seed(0)
torch.manual_seed(0)
env = UnitWalk()
actor = nn.Sequential(nn.Linear(2, 16), nn.ReLU(), nn.Linear(16, 1), nn.Tanh())
critics = nn.ModuleList(nn.Sequential(nn.Linear(3, 16), nn.ReLU(), nn.Linear(16, 1)) for _ in range(2))
slow_actor, slow_critics = copy.deepcopy((actor, critics))
actor_optimizer = torch.optim.Adam(actor.parameters(), lr=1e-3)
critic_optimizer = torch.optim.Adam(critics.parameters(), lr=1e-3)
memory = []


def learn():
    rows = torch.tensor(random.choices(memory, k=24))
    states, actions, rewards, reached, ends = rows.split([2, 1, 1, 2, 1], dim=1)
    with torch.no_grad():
        pairs = torch.cat([reached, slow_actor(reached) + 0.1 * torch.randn(24, 1)], 1)
        future = torch.min(slow_critics[0](pairs), slow_critics[1](pairs))
    goals = rewards + 0.9 * (1 - ends) * future
    loss = sum(F.mse_loss(critic(torch.cat([states, actions], 1)), goals) for critic in critics)
    critic_optimizer.zero_grad()
    loss.backward()
    critic_optimizer.step()
    actor_loss = -critics[0](torch.cat([states, actor(states)], 1)).mean()
    actor_optimizer.zero_grad()
    actor_loss.backward()
    actor_optimizer.step()
    for net, slow in (actor, slow_actor), (critics, slow_critics):
        for ours, theirs in zip(slow.parameters(), net.parameters()):
            ours.data.lerp_(theirs.data, 0.01)


state, _ = env.reset()
for step in range(160):
    action = (actor(torch.tensor(state)).detach() + NOISE * torch.randn(1)).clamp(-1, 1).numpy()
    following, reward, terminated, truncated, _ = env.step(action)
    memory.append(np.hstack([state, action, reward, following, terminated]).tolist())
    state = env.reset()[0] if terminated or truncated else following
    if step > 40 and step % 8 == 0:
        learn()
