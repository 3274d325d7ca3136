# -*- coding: utf-8 -*-
# 用 DQN 走迷宫
import collections
import random

import numpy as np
import torch
import torch.nn.functional as F


class Maze:
    """5x5 网格，终点在右下角"""
    MOVES = [(-1, 0), (1, 0), (0, -1), (0, 1)]
    WALLS = {(1, 1), (1, 3), (3, 1), (2, 3)}

    def observe(self):
        grid = np.zeros(25, dtype=np.float32)
        grid[self.row * 5 + self.col] = 1.0
        return grid

    def reset(self):
        self.row, self.col = random.choice([(0, 0), (0, 2), (2, 0), (0, 4)])
        self.t = 0
        return self.observe()

    def step(self, action):
        dr, dc = self.MOVES[action]
        r, c = self.row + dr, self.col + dc
        if 0 <= r < 5 and 0 <= c < 5 and (r, c) not in self.WALLS:
            self.row, self.col = r, c
        self.t += 1
        arrived = (self.row, self.col) == (4, 4)
        return self.observe(), 1.0 if arrived else -0.02, arrived, self.t >= 50


class Qnet(torch.nn.Module):
    def __init__(self):
        super(Qnet, self).__init__()
        self.fc1 = torch.nn.Linear(25, 64)
        self.fc2 = torch.nn.Linear(64, 4)

    def forward(self, x):
        return self.fc2(F.relu(self.fc1(x)))


class DQN:
    def __init__(self, lr=1e-3, gamma=0.95):
        self.q_net, self.target_q_net = Qnet(), Qnet()
        self.target_q_net.load_state_dict(self.q_net.state_dict())
        self.optimizer = torch.optim.Adam(self.q_net.parameters(), lr=lr)
        self.gamma = gamma
        self.count = 0  # 更新次数

    def take_action(self, state, epsilon):
        if random.random() < epsilon:
            return random.randrange(4)
        with torch.no_grad():
            return self.q_net(torch.tensor(state)).argmax().item()

    def update(self, batch):
        s, a, r, s_, d = zip(*batch)
        s, s_ = torch.tensor(np.array(s)), torch.tensor(np.array(s_))
        a = torch.tensor(a).view(-1, 1)
        r = torch.tensor(r, dtype=torch.float).view(-1, 1)
        d = torch.tensor(d, dtype=torch.float).view(-1, 1)
        max_next = self.target_q_net(s_).detach().max(1)[0].view(-1, 1)
        loss = F.mse_loss(self.q_net(s).gather(1, a), r + self.gamma * max_next * (1 - d))
        self.optimizer.zero_grad()
        loss.backward()
        self.optimizer.step()
        self.count += 1
        if self.count % 100 == 0:  # 同步目标网络
            self.target_q_net.load_state_dict(self.q_net.state_dict())


random.seed(0)
torch.manual_seed(0)
env, agent = Maze(), DQN()
buffer = collections.deque(maxlen=10000)  # 经验回放池
return_list = []

for i_episode in range(10000):
    epsilon = max(0.1, 1 - i_episode / 100)
    state = env.reset()
    episode_return = 0
    while True:
        action = agent.take_action(state, epsilon)
        next_state, reward, done, timeout = env.step(action)
        buffer.append((state, action, reward, next_state, done))
        state = next_state
        episode_return += reward
        if len(buffer) > 200:
            agent.update(random.sample(buffer, 64))
        if done or timeout:
            break
    return_list.append(episode_return)
    if (i_episode + 1) % 20 == 0:
        print('回合 %d, 平均回报 %.3f' % (i_episode + 1, np.mean(return_list[-20:])))
