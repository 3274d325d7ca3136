import gymnasium as gym
import numpy as np
import torch
import torch.nn as nn

# ---------------- hyper-parameters ----------------
NUM_WORKERS = 8
UNROLL = 8
UPDATES = 12000
GAMMA = 0.98
LR = 2e-3


# ---------------- model ----------------
class A2CModel(nn.Module):
    def __init__(self, obsDim, actDim):
        nn.Module.__init__(self)
        self.policyNet = nn.Sequential(nn.Linear(obsDim, 64), nn.Tanh(), nn.Linear(64, actDim))
        self.valueNet = nn.Sequential(nn.Linear(obsDim, 64), nn.ReLU(), nn.Linear(64, 1))

    def forward(self, obs):
        return torch.distributions.Categorical(logits=self.policyNet(obs)), self.valueNet(obs).view(-1)


# ---------------- workers ----------------
class Worker:
    def __init__(self, seed):
        self.env = gym.make("CartPole-v1")
        self.obs, _ = self.env.reset(seed=seed)
        self.score = 0

    def unroll(self, model, scoreLog):
        logProbs, values, rewards = [], [], []
        for _ in range(UNROLL):
            dist, value = model(torch.from_numpy(self.obs))
            action = dist.sample()
            self.obs, reward, terminated, truncated, _ = self.env.step(action.item())
            logProbs.append(dist.log_prob(action))
            values.append(value)
            rewards.append(reward)
            self.score += reward
            if terminated or truncated:
                break

        R = 0.0 if terminated else model(torch.from_numpy(self.obs))[1].item()
        targets = []
        for reward in reversed(rewards):
            R = reward + GAMMA * R
            targets = [R] + targets

        if terminated or truncated:
            scoreLog.append(self.score)
            self.score = 0
            self.obs, _ = self.env.reset()
        return logProbs, values, targets


# ---------------- training ----------------
torch.manual_seed(13)
model = A2CModel(4, 2)
optimizer = torch.optim.Adam(model.parameters(), lr=LR)
workers = [Worker(seed) for seed in range(NUM_WORKERS)]
scoreLog = []

for updateIdx in range(1, UPDATES + 1):
    allLogProbs, allValues, allTargets = [], [], []
    for worker in workers:
        logProbs, values, targets = worker.unroll(model, scoreLog)
        allLogProbs += logProbs
        allValues += values
        allTargets += targets

    logProbBatch = torch.stack(allLogProbs)
    valueBatch = torch.cat(allValues)
    targetBatch = torch.tensor(allTargets)
    advantage = targetBatch - valueBatch

    actorLoss = -(logProbBatch * advantage.detach()).mean()
    criticLoss = advantage.pow(2).mean()

    optimizer.zero_grad()
    (actorLoss + 0.5 * criticLoss).backward()
    optimizer.step()

    if updateIdx % 50 == 0 and scoreLog:
        print("Update: {0}, Avg score: {1:.2f}".format(updateIdx, np.mean(scoreLog[-30:])))
