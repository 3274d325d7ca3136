import argparse
import copy

import gymnasium as gym
import numpy as np
import torch
from torch import nn
from torch.distributions import Normal
from torch.nn import functional as F

parser = argparse.ArgumentParser(description="Soft Actor-Critic")
parser.add_argument("--env", default="Pendulum-v1")
parser.add_argument("--steps", type=int, default=30000)
parser.add_argument("--warmup", type=int, default=400)
parser.add_argument("--batch", type=int, default=128)
parser.add_argument("--lr", type=float, default=1e-3)
parser.add_argument("--gamma", type=float, default=0.98)
parser.add_argument("--tau", type=float, default=0.01)
parser.add_argument("--alpha", type=float, default=0.2)
parser.add_argument("--seed", type=int, default=7)


class Actor(nn.Module):
    def __init__(self, s_dim, a_dim):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(s_dim, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        self.mu = nn.Linear(64, a_dim)
        self.log_std = nn.Linear(64, a_dim)

    def forward(self, s):
        h = self.body(s)
        normal = Normal(self.mu(h), self.log_std(h).clamp(-5, 2).exp())
        u = normal.rsample()
        a = torch.tanh(u)
        logp = normal.log_prob(u) - torch.log(1 - a.pow(2) + 1e-6)
        return a, logp.sum(-1, keepdim=True)


class TwinQ(nn.Module):
    def __init__(self, s_dim, a_dim):
        super().__init__()
        self.q1, self.q2 = (
            nn.Sequential(nn.Linear(s_dim + a_dim, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 1))
            for _ in range(2)
        )

    def forward(self, s, a):
        x = torch.cat([s, a], dim=-1)
        return self.q1(x), self.q2(x)


def main(args):
    torch.manual_seed(args.seed)
    rng = np.random.default_rng(args.seed)
    env = gym.make(args.env)
    s_dim, a_dim = env.observation_space.shape[0], env.action_space.shape[0]
    actor, critic = Actor(s_dim, a_dim), TwinQ(s_dim, a_dim)
    critic_targ = copy.deepcopy(critic).requires_grad_(False)
    actor_opt = torch.optim.Adam(actor.parameters(), lr=args.lr)
    critic_opt = torch.optim.Adam(critic.parameters(), lr=args.lr)
    memory = np.zeros((args.steps, 2 * s_dim + a_dim + 2), dtype=np.float32)

    state, _ = env.reset(seed=args.seed)
    total = 0.0
    for t in range(args.steps):
        if t < args.warmup:
            action = rng.uniform(-1, 1, a_dim).astype(np.float32)
        else:
            with torch.no_grad():
                action = actor(torch.from_numpy(state))[0].numpy()
        next_state, reward, terminated, truncated, _ = env.step(action * env.action_space.high)
        memory[t] = np.concatenate([state, action, [reward], next_state, [terminated]])
        state = next_state
        total += reward
        if terminated or truncated:
            print("step %d  return %.1f" % (t + 1, total))
            state, _ = env.reset()
            total = 0.0
        if t < args.warmup:
            continue

        batch = torch.from_numpy(memory[rng.integers(0, t + 1, args.batch)])
        s, a, r, s2, d = batch.split([s_dim, a_dim, 1, s_dim, 1], dim=1)
        with torch.no_grad():
            a2, logp2 = actor(s2)
            y = r + args.gamma * (1 - d) * (torch.min(*critic_targ(s2, a2)) - args.alpha * logp2)
        q1, q2 = critic(s, a)
        critic_loss = F.mse_loss(q1, y) + F.mse_loss(q2, y)
        critic_opt.zero_grad()
        critic_loss.backward()
        critic_opt.step()

        pi, logp = actor(s)
        actor_loss = (args.alpha * logp - torch.min(*critic(s, pi))).mean()
        actor_opt.zero_grad()
        actor_loss.backward()
        actor_opt.step()

        with torch.no_grad():
            for p, p_targ in zip(critic.parameters(), critic_targ.parameters()):
                p_targ.lerp_(p, args.tau)


if __name__ == "__main__":
    main(parser.parse_args())
