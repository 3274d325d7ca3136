"""
Vanilla policy gradient on a combination lock.

The agent has to press the right one of five buttons at each of six dials.
A wrong press ends the attempt.
"""
import statistics

import torch
from torch import nn
from torch.distributions import Categorical


class Lock:
  code = (3, 0, 4, 1, 1, 2)
  buttons = 5

  def view(self):
    return [float(i == self.dial) for i in range(len(self.code))]

  def reset(self):
    self.dial = 0
    return self.view()

  def step(self, button):
    if button != self.code[self.dial]:
      return self.view(), 0.0, True
    self.dial += 1
    return self.view(), 1.0, self.dial == len(self.code)


def build(sizes):
  layers = []
  for a, b in zip(sizes[:-2], sizes[1:-1]):
    layers += [nn.Linear(a, b), nn.Tanh()]
  return nn.Sequential(*layers, nn.Linear(sizes[-2], sizes[-1]), nn.Softmax(dim=-1))


def reward_to_go(rews):
  return [sum(rews[i:]) for i in range(len(rews))]


def train(epochs=1500, batch_size=300, lr=1e-2):
  env = Lock()
  model = build([len(env.code), 32, env.buttons])
  optimizer = torch.optim.Adam(model.parameters(), lr=lr)

  def get_policy(obs):
    return Categorical(probs=model(torch.as_tensor(obs)))

  for epoch in range(epochs):
    batch_obs, batch_acts, batch_weights, batch_rets = [], [], [], []
    while len(batch_obs) < batch_size:
      obs, done, ep_rews = env.reset(), False, []
      while not done:
        act = get_policy(obs).sample().item()
        batch_obs.append(obs)
        batch_acts.append(act)
        obs, rew, done = env.step(act)
        ep_rews.append(rew)
      batch_weights += reward_to_go(ep_rews)
      batch_rets.append(sum(ep_rews))

    weights = torch.as_tensor(batch_weights)
    logp = get_policy(batch_obs).log_prob(torch.as_tensor(batch_acts))
    loss = -(logp * (weights - weights.mean())).mean()
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    print('epoch: %4d \t loss: %.3f \t return: %.3f' % (epoch, loss.item(), statistics.mean(batch_rets)))


if __name__ == '__main__':
  torch.manual_seed(0)
  train()
