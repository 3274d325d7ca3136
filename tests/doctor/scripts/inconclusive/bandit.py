"""A correct bandit, with no env object."""

import torch
from torch import nn
from torch.distributions import Categorical

torch.manual_seed(0)
policy = nn.Sequential(nn.Linear(3, 3), nn.Softmax(dim=-1))
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-2)
for update in range(6):
    contexts = torch.randn(24, 3)
    arms = Categorical(policy(contexts))
    pulled = arms.sample()
    loss = -(arms.log_prob(pulled) * contexts[range(24), pulled]).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
