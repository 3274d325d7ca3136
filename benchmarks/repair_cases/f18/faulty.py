# PPO, непрерывные действия: шайбу нужно привести в центр
from types import SimpleNamespace

import numpy as np
import torch
import torch.nn as nn
from torch.distributions import Independent, Normal

hp = SimpleNamespace(iters=500, episodes=16, length=40, epochs=6, minibatch=160, gamma=0.9, lam=0.9, eps=0.2, lr=1e-3)


class Puck:
    def __init__(self, seed):
        self.rng = np.random.default_rng(seed)

    def reset(self):
        self.xy = self.rng.uniform(-1, 1, 2)
        self.clock = 0
        return self.xy.astype(np.float32), {}

    def step(self, push):
        self.xy = np.clip(self.xy + 0.1 * np.clip(push, -1, 1), -1.5, 1.5)
        self.clock += 1
        return self.xy.astype(np.float32), -float(np.hypot(*self.xy)), False, self.clock >= hp.length, {}


class Gaussian(nn.Module):
    def __init__(self):
        super().__init__()
        self.mean = nn.Sequential(nn.Linear(2, 32), nn.Tanh(), nn.Linear(32, 2))
        self.log_sigma = nn.Parameter(torch.full((2,), -0.5))
        self.value = nn.Sequential(nn.Linear(2, 64), nn.Tanh(), nn.Linear(64, 1), nn.Flatten(-2))

    def forward(self, s, a=None):
        pi = Independent(Normal(self.mean(s), self.log_sigma.exp()), 1)
        if a is None:
            a = pi.sample()
        return a, pi.log_prob(a)


@torch.no_grad()
def run_episode(env, model):
    S, A, LP, R = [torch.from_numpy(env.reset()[0])], [], [], []
    truncated = False
    while not truncated:
        a, lp = model(S[-1])
        s, r, _, truncated, _ = env.step(a.numpy())
        S.append(torch.from_numpy(s))
        A.append(a)
        LP.append(lp)
        R.append(r)
    S = torch.stack(S)
    V = model.value(S)
    # обобщённая оценка преимущества
    adv = torch.tensor(R) + hp.gamma * V[1:] - V[:-1]
    for t in range(len(R) - 2, -1, -1):
        adv[t] += hp.gamma * hp.lam * adv[t + 1]
    return S[:-1], torch.stack(A), torch.stack(LP), adv, adv + V[:-1], torch.tensor([sum(R)])


torch.manual_seed(6)
env, model = Puck(6), Gaussian()
opt = torch.optim.Adam(model.parameters(), lr=hp.lr)

for it in range(hp.iters):
    data = [run_episode(env, model) for _ in range(hp.episodes)]
    states, acts, old_lp, adv, ret, score = map(torch.cat, zip(*data))
    adv = (adv - adv.mean()) / (adv.std() + 1e-8)

    for _ in range(hp.epochs):
        for ix in torch.randperm(len(states)).split(hp.minibatch):
            _, lp = model(states[ix])
            ratio = torch.exp(lp - old_lp[ix])
            gain = torch.min(ratio * adv[ix], torch.clamp(ratio, 1 - hp.eps, 1 + hp.eps) * adv[ix])
            loss = 0.5 * (model.value(states[ix]) - ret[ix]).pow(2).mean() - gain.mean()
            opt.zero_grad()
            loss.backward()
            opt.step()

    print(f"итерация {it}: средняя награда {score.mean():.2f}")
