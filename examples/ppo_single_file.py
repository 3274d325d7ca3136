"""PPO in plain PyTorch, to lay beside your own. It needs only torch, NumPy and Gymnasium.

    python examples/ppo_single_file.py

Its update is Upslope's, and a test holds the two together. It leaves out Upslope's normalization of
observations and rewards, and takes only discrete actions.
"""

from dataclasses import dataclass

import gymnasium as gym
import numpy as np
import torch
from torch import Tensor, nn
from torch.distributions import Categorical


@dataclass(frozen=True)
class Settings:
    env: str = "CartPole-v1"
    steps: int = 100_000
    seed: int = 0
    envs: int = 16
    horizon: int = 64  # Steps that each env takes between updates.
    epochs: int = 6
    minibatches: int = 4
    lr: float = 1e-3  # It falls to 0 by the last step.
    gamma: float = 0.99
    gae_lambda: float = 0.98
    clip: float = 0.2
    entropy: float = 0.01
    value_weight: float = 0.5
    max_grad_norm: float = 0.5
    target_kl: float = 0.05


@dataclass(frozen=True)
class Rollout:
    """Every tensor is `[time, env, ...]`."""

    observations: Tensor
    actions: Tensor
    log_probs: Tensor
    rewards: Tensor
    next_observations: Tensor  # At an episode's end, its final observation.
    terminated: Tensor
    truncated: Tensor


def mlp(inputs: int, outputs: int, last_gain: float) -> nn.Sequential:
    first, second, last = nn.Linear(inputs, 64), nn.Linear(64, 64), nn.Linear(64, outputs)
    for layer, gain in (first, 2**0.5), (second, 2**0.5), (last, last_gain):
        nn.init.orthogonal_(layer.weight, gain)
        nn.init.zeros_(layer.bias)
    return nn.Sequential(first, nn.Tanh(), second, nn.Tanh(), last)


class Agent(nn.Module):
    def __init__(self, inputs: int, actions: int) -> None:
        super().__init__()
        self.actor = mlp(inputs, actions, last_gain=0.01)  # The first policy is nearly uniform.
        self.critic = mlp(inputs, 1, last_gain=1)

    def policy(self, observations: Tensor) -> Categorical:
        return Categorical(logits=self.actor(observations))

    def value(self, observations: Tensor) -> Tensor:
        # Without the squeeze, `[batch, 1]` would broadcast against `[batch]` in the loss.
        return self.critic(observations).squeeze(-1)


@torch.no_grad()
def collect(
    agent: Agent, envs: gym.vector.VectorEnv, observations: np.ndarray, horizon: int
) -> tuple[Rollout, np.ndarray]:
    """Returns the rollout, and the observations that the next one starts from."""
    rows = []
    for _ in range(horizon):
        policy = agent.policy(torch.tensor(observations, dtype=torch.float32))
        actions = policy.sample()
        following, rewards, terminated, truncated, info = envs.step(actions.numpy())
        # An env that has ended is already reset, so its final observation is in `info`.
        reached = following.copy()
        for index in np.flatnonzero(terminated | truncated):
            reached[index] = info["final_obs"][index]
        log_probs = policy.log_prob(actions)
        rows.append((observations, actions, log_probs, rewards, reached, terminated, truncated))
        observations = following
    columns = (
        torch.tensor(np.stack(each), dtype=torch.float32) for each in zip(*rows, strict=True)
    )
    return Rollout(*columns), observations


@torch.no_grad()
def advantages_and_returns(
    agent: Agent, rollout: Rollout, settings: Settings
) -> tuple[Tensor, Tensor]:
    """GAE. A time limit bootstraps, a terminal state does not, and both stop the sum."""
    values = agent.value(rollout.observations)
    next_values = agent.value(rollout.next_observations) * (1 - rollout.terminated)
    errors = rollout.rewards + settings.gamma * next_values - values
    goes_on = (1 - rollout.terminated) * (1 - rollout.truncated)
    advantages, total = torch.zeros_like(errors), torch.zeros_like(errors[0])
    for time in reversed(range(len(errors))):
        total = errors[time] + settings.gamma * settings.gae_lambda * goes_on[time] * total
        advantages[time] = total
    return advantages, advantages + values


def update(
    agent: Agent, optimizer: torch.optim.Optimizer, rollout: Rollout, settings: Settings
) -> None:
    advantages, returns = advantages_and_returns(agent, rollout, settings)
    advantages = (advantages - advantages.mean()) / (advantages.std(correction=0) + 1e-8)
    columns = rollout.observations, rollout.actions, rollout.log_probs, advantages, returns
    batch = [column.flatten(0, 1) for column in columns]

    for _ in range(settings.epochs):
        for rows in torch.randperm(len(batch[0])).tensor_split(settings.minibatches):
            observations, actions, old_log_probs, advantages, returns = (x[rows] for x in batch)
            policy = agent.policy(observations)
            log_ratios = policy.log_prob(actions) - old_log_probs
            ratios = log_ratios.exp()  # All 1 before the first step.
            if (ratios - 1 - log_ratios).mean() > settings.target_kl:
                return
            clipped = ratios.clamp(1 - settings.clip, 1 + settings.clip)
            policy_loss = -torch.min(ratios * advantages, clipped * advantages).mean()
            value_loss = (agent.value(observations) - returns).square().mean()
            entropy = policy.entropy().mean()
            loss = policy_loss + settings.value_weight * value_loss - settings.entropy * entropy

            optimizer.zero_grad()
            loss.backward()
            nn.utils.clip_grad_norm_(agent.parameters(), settings.max_grad_norm)
            optimizer.step()


def train(settings: Settings) -> Agent:
    torch.manual_seed(settings.seed)
    same_step = {"autoreset_mode": gym.vector.AutoresetMode.SAME_STEP}
    envs = gym.make_vec(settings.env, settings.envs, "sync", same_step)
    agent = Agent(envs.single_observation_space.shape[0], int(envs.single_action_space.n))
    optimizer = torch.optim.Adam(agent.parameters(), settings.lr, eps=1e-5)

    observations, _ = envs.reset(seed=settings.seed)
    for step in range(0, settings.steps, settings.envs * settings.horizon):
        optimizer.param_groups[0]["lr"] = settings.lr * (1 - step / settings.steps)
        rollout, observations = collect(agent, envs, observations, settings.horizon)
        update(agent, optimizer, rollout, settings)
        episodes = torch.maximum(rollout.terminated, rollout.truncated).sum().clamp(min=1)
        print(f"step {step:7,}: about {rollout.rewards.sum() / episodes:.0f} for each episode")
    return agent


if __name__ == "__main__":
    train(Settings())
