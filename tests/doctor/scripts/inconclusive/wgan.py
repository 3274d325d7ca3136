"""The critic's last bias cancels in its own loss, and so rightly never moves."""

import torch
from torch import nn

torch.manual_seed(0)
generator, critic = nn.Linear(2, 2), nn.Sequential(nn.Linear(2, 8), nn.Tanh(), nn.Linear(8, 1))
generator_optimizer, critic_optimizer = (torch.optim.Adam(each.parameters()) for each in (generator, critic))
for step in range(8):
    critic_optimizer.zero_grad()
    (critic(generator(torch.randn(16, 2))).mean() - critic(torch.randn(16, 2)).mean()).backward()
    critic_optimizer.step()
    generator_optimizer.zero_grad()
    (-critic(generator(torch.randn(16, 2))).mean()).backward()
    generator_optimizer.step()
