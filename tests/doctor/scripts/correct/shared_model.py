"""Three workers train one model in shared memory, with no lock."""

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.distributions import Categorical

from walk import Walk

torch.manual_seed(0)

actor = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 3))
critic = nn.Sequential(nn.Linear(2, 16), nn.Tanh(), nn.Linear(16, 1), nn.Flatten(0))


def work(rank):
    torch.manual_seed(rank)
    env = Walk()
    env.rng = np.random.default_rng(rank)
    optimizer = torch.optim.Adam([*actor.parameters(), *critic.parameters()], lr=1e-3)
    done = True
    for update in range(50):
        if done:
            state, _ = env.reset()
        states, actions, rewards, done = [], [], [], False
        while not done and len(states) < 5:
            states.append(torch.tensor(state))
            actions.append(Categorical(logits=actor(states[-1])).sample())
            state, reward, terminated, truncated, _ = env.step(actions[-1].item())
            rewards.append(reward)
            done = terminated or truncated
        last = 0.0 if terminated else critic(torch.tensor(state)).item()
        total = last
        returns = []
        for reward in reversed(rewards):
            total = reward + 0.9 * total
            returns.insert(0, total)
        errors = torch.tensor(returns).float() - critic(torch.stack(states))
        log_probs = Categorical(logits=actor(torch.stack(states))).log_prob(torch.stack(actions))
        value_loss = F.mse_loss(critic(torch.stack(states)), torch.tensor(returns).float())
        loss = value_loss - (log_probs * errors.detach()).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


actor.share_memory()
critic.share_memory()
workers = [torch.multiprocessing.Process(target=work, args=(rank,)) for rank in range(3)]
for worker in workers:
    worker.start()
for worker in workers:
    worker.join()
