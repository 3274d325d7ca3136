"""Two processes play, and a third learns."""

import multiprocessing

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical

from walk import Walk

torch.manual_seed(0)

actor = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 3))
critic = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1), nn.Flatten(0))
optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=3e-3)


def play(rank, pipe):
    torch.manual_seed(rank)
    env, done = Walk(), True
    env.rng = np.random.default_rng(rank)
    while weights := pipe.recv():
        actor.load_state_dict({name: torch.tensor(each) for name, each in weights.items()})
        rows = []
        for step in range(16):
            if done:
                state, _ = env.reset()
            with torch.no_grad():
                action = Categorical(logits=actor(torch.tensor(state))).sample().item()
            reached, reward, terminated, truncated, _ = env.step(action)
            done = terminated or truncated
            rows.append((state, action, reward, reached, terminated, done or step == 15))
            state = reached
        pipe.send(rows)


pipes = [multiprocessing.Pipe() for _ in range(2)]
for rank, (_, theirs) in enumerate(pipes):
    multiprocessing.Process(target=play, args=(rank, theirs)).start()
for update in range(5):
    for ours, _ in pipes:
        ours.send({name: each.numpy() for name, each in actor.state_dict().items()})
    rows = [row for ours, _ in pipes for row in ours.recv()]
    s, a, r, s2, dead, last = (torch.tensor(np.array(each)).float() for each in zip(*rows))
    returns, total, following = [], 0, critic(s2).detach() * (1 - dead)
    for t in reversed(range(len(r))):
        total = r[t] + 0.9 * (following[t] if last[t] else total)
        returns.insert(0, total)
    errors = torch.stack(returns) - critic(s)
    loss = (errors**2).mean() - (Categorical(logits=actor(s)).log_prob(a) * errors.detach()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
for ours, _ in pipes:
    ours.send(None)
for worker in multiprocessing.active_children():
    worker.join()
