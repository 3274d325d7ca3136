import random
from collections import deque, namedtuple

import gymnasium as gym
import torch as T
import torch.nn as nn
import torch.nn.functional as F

Step = namedtuple('Step', 'state action reward new_state terminal')

CONFIG = {
    'gamma': 0.9,
    'lr': 0.002,
    'batch_size': 64,
    'memory': 20000,
    'sync_every': 100,
    'games': 12000,
    'eps_min': 0.05,
    'eps_dec': 1e-4,
}


def encode(cells):
    return F.one_hot(T.tensor(cells), 16).float()


class Agent():
    def __init__(self, cfg):
        self.cfg = cfg
        self.epsilon = 1.0
        self.learn_steps = 0
        self.memory = deque(maxlen=cfg['memory'])
        self.q_eval = nn.Sequential(nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 4))
        self.q_next = nn.Sequential(nn.Linear(16, 48), nn.ReLU(), nn.Linear(48, 4))
        self.optimizer = T.optim.Adam(self.q_eval.parameters(), lr=cfg['lr'])

    def choose_action(self, cell):
        if random.random() > self.epsilon:
            with T.no_grad():
                return T.argmax(self.q_eval(encode(cell))).item()
        return random.randint(0, 3)

    def learn(self):
        n = self.cfg['batch_size']
        if len(self.memory) < n:
            return
        if self.learn_steps % self.cfg['sync_every'] == 0:
            self.q_next.load_state_dict(self.q_eval.state_dict())

        batch = Step(*zip(*random.sample(self.memory, n)))
        rewards = T.tensor(batch.reward, dtype=T.float32)
        terminal = T.tensor(batch.terminal)

        q_pred = self.q_eval(encode(batch.state))[T.arange(n), T.tensor(batch.action)]
        with T.no_grad():
            future = self.q_next(encode(batch.new_state)).max(dim=1).values
            future[~terminal] = 0.0
        q_target = rewards + self.cfg['gamma'] * future

        self.optimizer.zero_grad()
        F.mse_loss(q_pred, q_target).backward()
        self.optimizer.step()
        self.learn_steps += 1
        self.epsilon = max(self.cfg['eps_min'], self.epsilon - self.cfg['eps_dec'])


if __name__ == '__main__':
    env = gym.make('FrozenLake-v1', is_slippery=False)
    agent = Agent(CONFIG)
    wins = deque(maxlen=100)
    for game in range(CONFIG['games']):
        cell, info = env.reset()
        over = False
        while not over:
            action = agent.choose_action(cell)
            new_cell, reward, terminated, truncated, info = env.step(action)
            agent.memory.append(Step(cell, action, reward, new_cell, bool(terminated)))
            agent.learn()
            cell = new_cell
            over = terminated or truncated
        wins.append(reward)
        if game % 100 == 0:
            print('game', game, 'win rate %.2f' % (sum(wins) / len(wins)), 'epsilon %.2f' % agent.epsilon)
