from __future__ import annotations

import gymnasium as gym
import numpy as np
import torch
from gymnasium import spaces
from torch import Tensor, nn


class RoverEnv(gym.Env):
    """Drive to the beacon at the origin before the battery is empty."""

    HEADINGS = np.array([[1, 0], [-1, 0], [0, 1], [0, -1]], dtype=np.float32)

    def __init__(self, capacity: int = 40) -> None:
        self.observation_space = spaces.Box(-1.0, 1.0, (2,), np.float32)
        self.action_space = spaces.Discrete(4)
        self.capacity = capacity
        self.battery = capacity
        self.position = np.zeros(2, dtype=np.float32)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        angle = self.np_random.uniform(0, 2 * np.pi)
        self.position = (0.8 * np.array([np.cos(angle), np.sin(angle)])).astype(np.float32)
        self.battery = self.capacity
        return self.position.copy(), {}

    def step(self, action: int):
        self.position = np.clip(self.position + 0.1 * self.HEADINGS[action], -1, 1)
        self.battery -= 1
        arrived = bool(np.linalg.norm(self.position) < 0.25)
        reward = 1.0 if arrived else -0.01
        return self.position.copy(), reward, arrived or self.battery <= 0, False, {}


class ActorCritic(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.actor = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 4))
        self.critic = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1))

    def forward(self, obs: Tensor) -> tuple[torch.distributions.Categorical, Tensor]:
        return torch.distributions.Categorical(logits=self.actor(obs)), self.critic(obs).squeeze(-1)


def discounted(rewards: list[float], gamma: float = 0.97) -> list[float]:
    out = list(rewards)
    for i in range(len(out) - 2, -1, -1):
        out[i] += gamma * out[i + 1]
    return out


def train(iterations: int = 500, min_steps: int = 600) -> None:
    torch.manual_seed(2)
    env = RoverEnv()
    env.reset(seed=2)
    model = ActorCritic()
    optimiser = torch.optim.Adam(model.parameters(), lr=3e-3)

    for iteration in range(iterations):
        observations, actions, returns, totals = [], [], [], []
        while len(actions) < min_steps:
            obs, _ = env.reset()
            rewards, done = [], False
            while not done:
                with torch.no_grad():
                    action = int(model(torch.from_numpy(obs))[0].sample())
                observations.append(obs)
                actions.append(action)
                obs, reward, terminated, truncated, _ = env.step(action)
                rewards.append(reward)
                done = terminated or truncated
            returns += discounted(rewards)
            totals.append(sum(rewards))

        x, a, g = torch.from_numpy(np.stack(observations)), torch.tensor(actions), torch.tensor(returns)
        with torch.no_grad():
            dist, baseline = model(x)
            old_log_prob = dist.log_prob(a)
            adv = g - baseline
            adv = (adv - adv.mean()) / (adv.std() + 1e-8)

        for _ in range(8):
            dist, value = model(x)
            ratio = (dist.log_prob(a) - old_log_prob).exp()
            surrogate = torch.minimum(ratio * adv, ratio.clamp(0.8, 1.2) * adv).mean()
            loss = -surrogate + 0.5 * (value - g).square().mean() - 0.01 * dist.entropy().mean()
            optimiser.zero_grad()
            loss.backward()
            optimiser.step()

        print(f"{iteration=} episodes={len(totals)} mean_return={np.mean(totals):.3f}")


if __name__ == "__main__":
    train()
