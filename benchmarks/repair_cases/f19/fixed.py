#!/usr/bin/env python3
import argparse
import copy
import sys

import gymnasium as gym
import numpy as np
import torch
from torch import nn


class RingBuffer:
    def __init__(self, size, dim, rng):
        self.obs = np.empty((size, dim), np.float32)
        self.nxt = np.empty((size, dim), np.float32)
        self.act = np.empty(size, np.int64)
        self.rew = np.empty(size, np.float32)
        self.cont = np.empty(size, np.float32)
        self.size, self.n, self.rng = size, 0, rng

    def add(self, obs, act, rew, nxt, terminated):
        i = self.n % self.size
        self.obs[i], self.act[i], self.rew[i], self.nxt[i] = obs, act, rew, nxt
        self.cont[i] = not terminated
        self.n += 1

    def draw(self, k):
        i = self.rng.integers(min(self.n, self.size), size=k)
        return tuple(torch.from_numpy(x[i]) for x in (self.obs, self.act, self.rew, self.nxt, self.cont))


def pick(qnet, obs, eps, n_actions, rng):
    if rng.random() < eps:
        return int(rng.integers(n_actions))
    with torch.inference_mode():
        return int(qnet(torch.from_numpy(obs)).argmax())


def td_step(qnet, frozen, opt, batch, gamma, tau):
    obs, act, rew, nxt, cont = batch
    with torch.no_grad():
        target = rew + gamma * cont * frozen(nxt).amax(dim=-1)
    chosen = torch.take_along_dim(qnet(obs), act[:, None], dim=1).squeeze(1)
    loss = nn.functional.smooth_l1_loss(chosen, target)
    opt.zero_grad(set_to_none=True)
    loss.backward()
    opt.step()
    with torch.no_grad():
        for src, dst in zip(qnet.parameters(), frozen.parameters()):
            dst.mul_(1 - tau).add_(src, alpha=tau)


def main(argv):
    ap = argparse.ArgumentParser()
    ap.add_argument("-e", "--env", default="Acrobot-v1")
    ap.add_argument("-n", "--episodes", type=int, default=500)
    ap.add_argument("--gamma", type=float, default=0.99)
    ap.add_argument("--tau", type=float, default=0.01)
    ap.add_argument("--lr", type=float, default=1e-3)
    ap.add_argument("--seed", type=int, default=42)
    opts = ap.parse_args(argv)

    rng = np.random.default_rng(opts.seed)
    torch.manual_seed(opts.seed)
    env = gym.make(opts.env)
    dim, n_actions = env.observation_space.shape[0], int(env.action_space.n)
    qnet = nn.Sequential(nn.Linear(dim, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, n_actions))
    frozen = copy.deepcopy(qnet)
    opt = torch.optim.Adam(qnet.parameters(), lr=opts.lr)
    buf = RingBuffer(50000, dim, rng)

    eps = 1.0
    for ep in range(opts.episodes):
        obs, _ = env.reset(seed=opts.seed + ep)
        ret, stop = 0.0, False
        while not stop:
            act = pick(qnet, obs, eps, n_actions, rng)
            nxt, rew, terminated, truncated, _ = env.step(act)
            buf.add(obs, act, rew, nxt, terminated)
            obs, ret, stop = nxt, ret + rew, terminated or truncated
            eps = max(0.05, eps * 0.9993)
            if buf.n >= 500:
                td_step(qnet, frozen, opt, buf.draw(64), opts.gamma, opts.tau)
        print(f"ep={ep} ret={ret:.0f} eps={eps:.2f}", flush=True)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
