"""Two processes only step an env each, and the learner chooses their actions."""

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


def serve(rank, pipe):
    env = Walk()
    env.rng = np.random.default_rng(rank)
    pipe.send(env.reset()[0])
    while (action := pipe.recv()) is not None:
        reached, reward, terminated, truncated, _ = env.step(action)
        state = env.reset()[0] if terminated or truncated else reached
        pipe.send((state, reward, reached, terminated))


pipes = [multiprocessing.Pipe() for _ in range(2)]
for rank, (_, theirs) in enumerate(pipes):
    multiprocessing.Process(target=serve, args=(rank, theirs)).start()
states = torch.tensor(np.array([ours.recv() for ours, _ in pipes]))
for update in range(5):
    terms = []
    for step in range(16):
        policy = Categorical(logits=actor(states))
        actions, values = policy.sample(), critic(states)
        for (ours, _), action in zip(pipes, actions.tolist()):
            ours.send(action)
        results = zip(*(ours.recv() for ours, _ in pipes))
        states, rewards, reached, dead = (torch.tensor(np.array(x)).float() for x in results)
        errors = rewards + 0.9 * critic(reached).detach() * (1 - dead) - values
        terms.append(errors**2 - policy.log_prob(actions) * errors.detach())
    optimizer.zero_grad()
    torch.stack(terms).mean().backward()
    optimizer.step()
for ours, _ in pipes:
    ours.send(None)
for worker in multiprocessing.active_children():
    worker.join()
