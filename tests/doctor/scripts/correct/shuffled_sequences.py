"""A recurrent policy learns from whole sequences, in a shuffled order."""

import numpy as np
import torch
from torch import nn
from torch.distributions import Categorical


class Cue:
    """The first observation shows which way to go at the last step. States repeat."""

    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def reset(self):
        self.cue, self.age = self.rng.integers(2), 0
        return np.float32([2 * self.cue - 1, 0])

    def step(self, action):
        self.age += 1
        done = self.age == 4
        return np.float32([0, self.age / 4]), float(done and action == self.cue), done, {}


torch.manual_seed(0)
envs = [Cue(seed) for seed in range(16)]
cell, head = nn.GRUCell(2, 8), nn.Linear(8, 2)
optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()], lr=3e-3)

for update in range(5):
    states, hidden, rows = [env.reset() for env in envs], torch.zeros(16, 8), []
    for step in range(4):
        inputs = torch.tensor(np.array(states))
        with torch.no_grad():
            hidden = cell(inputs, hidden)
            actions = Categorical(logits=head(hidden)).sample()
        states, rewards, _, _ = zip(*map(Cue.step, envs, actions.tolist()))
        rows.append((inputs, actions, torch.tensor(rewards)))
    inputs, actions, returns = map(torch.stack, zip(*rows))
    for t in (2, 1, 0):
        returns[t] += 0.9 * returns[t + 1]
    i = torch.randperm(16)
    inputs, actions, returns = (each[:, i] for each in (inputs, actions, returns))
    hidden, outputs = torch.zeros(16, 8), []
    for x in inputs:
        hidden = cell(x, hidden)
        outputs.append(hidden)
    log_probs = Categorical(logits=head(torch.stack(outputs))).log_prob(actions)
    optimizer.zero_grad()
    (-(log_probs * returns).mean()).backward()
    optimizer.step()
