"""No reinforcement learning."""

import torch

net = torch.nn.Linear(2, 1)
net(torch.ones(2)).sum().backward()
