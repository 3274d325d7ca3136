import logging
from itertools import count

import gymnasium as gym
import torch
import torch.distributions as D
import torch.nn as nn
import torch.nn.functional as F

logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
log = logging.getLogger("a2c")


class Net(nn.Module):
    def __init__(self, obs_size, n_actions, width=128):
        super().__init__()
        self.trunk = nn.Linear(obs_size, width)
        self.action_head = nn.Linear(width, n_actions)
        self.value_head = nn.Linear(width, 1)

    def forward(self, x):
        x = torch.relu(self.trunk(x))
        return D.Categorical(logits=self.action_head(x)), self.value_head(x)[..., 0]


class Trainer:
    gamma = 0.99
    value_coef = 0.5

    def __init__(self, env_name, seed):
        torch.manual_seed(seed)
        self.env = gym.make(env_name)
        self.env.reset(seed=seed)
        self.net = Net(self.env.observation_space.shape[0], self.env.action_space.n)
        self.opt = torch.optim.Adam(self.net.parameters(), lr=5e-3)

    def rollout(self):
        obs, _ = self.env.reset()
        log_probs, values, rewards = [], [], []
        for _ in count():
            dist, value = self.net(torch.tensor(obs))
            action = dist.sample()
            obs, reward, terminated, truncated, _ = self.env.step(action.item())
            log_probs.append(dist.log_prob(action))
            values.append(value)
            rewards.append(reward)
            if terminated or truncated:
                break
        tail = 0.0 if terminated else self.net(torch.tensor(obs))[1].item()
        return torch.stack(log_probs), torch.stack(values), rewards, tail

    def improve(self, log_probs, values, rewards, tail):
        returns = torch.empty(len(rewards))
        for t in range(len(rewards) - 1, -1, -1):
            tail = rewards[t] + self.gamma * tail
            returns[t] = tail
        advantages = returns - values.detach()
        policy_loss = -(log_probs * advantages).mean()
        value_loss = F.smooth_l1_loss(values, returns)
        self.opt.zero_grad()
        (policy_loss + self.value_coef * value_loss).backward()
        self.opt.step()

    def run(self, episodes):
        running = 20.0
        for i in range(episodes):
            log_probs, values, rewards, tail = self.rollout()
            self.improve(log_probs, values, rewards, tail)
            running = 0.95 * running + 0.05 * sum(rewards)
            if i % 20 == 0:
                log.info("episode %d running reward %.1f", i, running)


if __name__ == "__main__":
    Trainer("CartPole-v1", seed=21).run(5000)
