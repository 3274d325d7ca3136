"""DQN, with a target network."""

import copy
import random
from collections import deque

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

from walk import Walk

STEPS = 160
RATE = 1e-3

random.seed(0)
torch.manual_seed(0)
env = Walk()
q = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 3))
target = copy.deepcopy(q)
optimizer = torch.optim.Adam(q.parameters(), lr=RATE)
memory = deque(maxlen=5000)


def learn():
    rows = zip(*random.choices(memory, k=24))
    states, actions, rewards, reached, ends = (torch.tensor(np.array(each)) for each in rows)
    with torch.no_grad():
        future = target(reached).max(dim=1).values
    goals = rewards.float() + 0.9 * future * ~ends
    values = q(states).gather(1, actions[:, None]).squeeze(1)
    loss = F.smooth_l1_loss(values, goals)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


state, _ = env.reset()
for step in range(STEPS):
    if random.random() < 0.3:
        action = random.randrange(3)
    else:
        action = q(torch.tensor(state)).argmax().item()
    following, reward, terminated, truncated, _ = env.step(action)
    memory.append((state, action, reward, following, terminated))
    state = env.reset()[0] if terminated or truncated else following
    if step > 40 and step % 4 == 0:
        learn()
    if step % 40 == 0:
        target.load_state_dict(q.state_dict())
