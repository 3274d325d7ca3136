"""The hidden state is never cleared."""

import torch
from torch import nn
from torch.distributions import Categorical

from walk import Walk

torch.manual_seed(0)
env = Walk()

cell, head = nn.GRUCell(2, 8), nn.Linear(8, 3)
optimizer = torch.optim.Adam([*cell.parameters(), *head.parameters()], lr=3e-3)

hidden = torch.zeros(1, 8)
for update in range(12):
    state, _ = env.reset()  # here
    first_hidden = hidden
    states, actions, rewards, done = [], [], [], False
    while not done:
        states.append(torch.tensor(state)[None])
        with torch.no_grad():
            hidden = cell(states[-1], hidden)
            actions.append(Categorical(logits=head(hidden)).sample())
        state, reward, terminated, truncated, _ = env.step(actions[-1].item())
        rewards.append(reward)
        done = terminated or truncated
    total, returns = 0, []
    for reward in reversed(rewards):
        total = reward + 0.9 * total
        returns.insert(0, total)
    replayed, outputs = first_hidden, []
    for x in states:
        replayed = cell(x, replayed)
        outputs.append(replayed)
    log_probs = Categorical(logits=head(torch.cat(outputs))).log_prob(torch.cat(actions))
    loss = -(log_probs * torch.tensor(returns).float()).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
