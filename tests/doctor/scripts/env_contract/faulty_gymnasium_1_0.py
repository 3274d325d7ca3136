"""Reset steps are trained on. As in Gymnasium 1.0, the vector env does not name its autoreset."""

import gymnasium as gym
import torch
from torch import nn
from torch.distributions import Categorical


class Unnamed(gym.vector.VectorWrapper):
    metadata = autoreset_mode = None


torch.manual_seed(0)
envs = Unnamed(gym.make_vec("CartPole-v1", 2, "sync", max_episode_steps=5))
actor = nn.Linear(4, 2)
optimizer = torch.optim.Adam(actor.parameters(), lr=3e-3)

states, _ = envs.reset(seed=0)
for update in range(4):
    log_probs = []
    for step in range(12):
        policy = Categorical(logits=actor(torch.tensor(states)))
        actions = policy.sample()
        states, *_ = envs.step(actions.numpy())  # here
        log_probs.append(policy.log_prob(actions))
    optimizer.zero_grad()
    (-torch.stack(log_probs).mean()).backward()
    optimizer.step()
