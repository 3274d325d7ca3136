"""Proximal policy optimisation, clipped version."""
import gymnasium
import numpy as np
import torch as th
from torch import nn


def mlp(i, o):
    return nn.Sequential(nn.Linear(i, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, o))


class PPO:
    def __init__(self, env, horizon=512, epochs=10, batch=64, clip=0.2, gamma=0.99, lam=0.95):
        self.env = env
        self.horizon, self.epochs, self.batch = horizon, epochs, batch
        self.clip, self.gamma, self.lam = clip, gamma, lam
        n = env.observation_space.shape[0]
        self.pi = mlp(n, env.action_space.n)
        self.vf = mlp(n, 1)
        self.pi_opt = th.optim.Adam(self.pi.parameters(), lr=1e-3)
        self.vf_opt = th.optim.Adam(self.vf.parameters(), lr=2e-3)
        self.obs, _ = env.reset(seed=0)
        self.ep_return = 0.0
        self.history = []

    def dist(self, obs):
        return th.distributions.Categorical(logits=self.pi(obs))

    @th.no_grad()
    def collect(self):
        rows = []
        for _ in range(self.horizon):
            d = self.dist(th.as_tensor(self.obs))
            a = d.sample()
            nxt, r, term, trunc, _ = self.env.step(a.item())
            rows.append((self.obs, a.item(), d.log_prob(a).item(), r, nxt, term, term or trunc))
            self.ep_return += r
            self.obs = nxt
            if term or trunc:
                self.history.append(self.ep_return)
                self.ep_return = 0.0
                self.obs, _ = self.env.reset()
        obs, act, logp, rew, nxt, term, end = (th.tensor(np.array(c), dtype=th.float32) for c in zip(*rows))
        val = self.vf(obs).squeeze(-1)
        delta = rew + self.gamma * (1 - term) * self.vf(nxt).squeeze(-1) - val
        adv = th.zeros_like(delta)
        running = 0.0
        for t in reversed(range(self.horizon)):
            running = delta[t] + self.gamma * self.lam * (1 - end[t]) * running
            adv[t] = running
        return obs, act.long(), logp, adv, adv + val

    def update(self, obs, act, old_logp, adv, ret):
        adv = (adv - adv.mean()) / (adv.std() + 1e-8)
        for _ in range(self.epochs):
            for idx in th.randperm(self.horizon).split(self.batch):
                ratio = th.exp(self.dist(obs[idx]).log_prob(act[idx]) - old_logp[idx])
                loss_a = -adv[idx] * ratio
                loss_b = -adv[idx] * ratio.clamp(1 - self.clip, 1 + self.clip)
                pi_loss = th.min(loss_a, loss_b).mean()
                self.pi_opt.zero_grad()
                pi_loss.backward()
                nn.utils.clip_grad_norm_(self.pi.parameters(), 0.5)
                self.pi_opt.step()

                vf_loss = (self.vf(obs[idx]).squeeze(-1) - ret[idx]).pow(2).mean()
                self.vf_opt.zero_grad()
                vf_loss.backward()
                self.vf_opt.step()

    def learn(self, iterations):
        for it in range(iterations):
            self.update(*self.collect())
            if self.history:
                print(f"iter {it:4d} | return {np.mean(self.history[-10:]):8.1f}")


if __name__ == "__main__":
    th.manual_seed(0)
    PPO(gymnasium.make("Acrobot-v1")).learn(300)
