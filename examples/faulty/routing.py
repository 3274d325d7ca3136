"""A3C that never learns to carry a packet around a ring of eight nodes. To see why:

upslope doctor examples/faulty/routing.py
"""

import random
from itertools import pairwise

import torch
from torch import multiprocessing, nn

NODES = 8


class Ring:
    def reset(self):
        return tuple(random.sample(range(NODES), 2))

    def step(self, state, action):
        node, goal = state
        if (action - node) % NODES not in (1, NODES - 1):
            return state, -1000, False
        return (action, goal), 100 if action == goal else -1, action == goal


def funnel(outputs):
    widths = pairwise([2 * NODES, 64, 32, 16, 8, 4, 2])
    layers = [part for pair in widths for part in (nn.Linear(*pair), nn.ReLU())]
    return nn.Sequential(*layers, nn.Linear(2, outputs))


def build():
    return nn.ModuleDict({"actor": funnel(NODES), "critic": funnel(1)})


def work(rank, shared):
    random.seed(rank)
    torch.manual_seed(rank)
    env, own, optimizer = Ring(), build(), torch.optim.Adam(shared.parameters(), lr=1e-3)
    state = env.reset()
    for _ in range(10_000):
        own.load_state_dict(shared.state_dict())
        steps, done = [], False
        while len(steps) < 10 and not done:
            features = torch.eye(NODES)[list(state)].flatten()
            choice = torch.distributions.Categorical(logits=own.actor(features))
            action = choice.sample()
            state, reward, done = env.step(state, action.item())
            steps.append((choice.log_prob(action), own.critic(features), reward))
        target, loss = 0 if done else own.critic(torch.eye(NODES)[list(state)].flatten()).item(), 0
        for log_prob, value, reward in reversed(steps):
            target = reward + 0.9 * target
            loss += (target - value) ** 2 - log_prob * (target - value).detach()
        optimizer.zero_grad()
        loss.backward()
        for theirs, ours in zip(shared.parameters(), own.parameters(), strict=True):
            theirs.grad = ours.grad
        optimizer.step()
        state = env.reset() if done else state


if __name__ == "__main__":
    torch.manual_seed(3)  # Both of the last two units start dead, however the workers race.
    multiprocessing.spawn(work, (build().share_memory(),), nprocs=2)
