import math
import random
from collections import deque

import gymnasium as gym
import numpy as np
import torch
import torch.nn as nn

device = torch.device("cpu")

BATCH_SIZE = 64
GAMMA = 0.99
EPS_START = 0.9
EPS_END = 0.05
EPS_DECAY = 2000
TARGET_UPDATE = 150
NUM_FRAMES = 80000


class DuelingNet(nn.Module):
    def __init__(self, n_observations, n_actions):
        super().__init__()
        self.feature = nn.Sequential(nn.Linear(n_observations, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU())
        self.value = nn.Linear(64, 1)
        self.advantage = nn.Linear(64, n_actions)

    def forward(self, x):
        x = self.feature(x)
        adv = self.advantage(x)
        return self.value(x) + adv - adv.mean(dim=1, keepdim=True)


class ReplayMemory(object):
    def __init__(self, capacity):
        self.items = deque([], maxlen=capacity)

    def push(self, *transition):
        self.items.append(transition)

    def sample(self, k):
        columns = zip(*random.sample(self.items, k))
        return [torch.tensor(np.array(c), dtype=torch.float32, device=device) for c in columns]

    def __len__(self):
        return len(self.items)


env = gym.make("CartPole-v1")
policy_net = DuelingNet(4, env.action_space.n).to(device)
target_net = DuelingNet(4, env.action_space.n).to(device)
target_net.load_state_dict(policy_net.state_dict())
target_net.eval()
optimizer = torch.optim.AdamW(policy_net.parameters(), lr=7e-4)
memory = ReplayMemory(30000)


def select_action(state, frame):
    threshold = EPS_END + (EPS_START - EPS_END) * math.exp(-frame / EPS_DECAY)
    if random.random() < threshold:
        return int(env.action_space.sample())
    with torch.no_grad():
        return policy_net(torch.tensor(state, device=device)[None]).argmax(1).item()


def optimize_model():
    states, actions, rewards, next_states, dones = memory.sample(BATCH_SIZE)
    q = policy_net(states).gather(1, actions.long().unsqueeze(1)).squeeze(1)
    with torch.no_grad():
        # Double DQN
        best = policy_net(next_states).argmax(1, keepdim=True)
        expected = rewards + GAMMA * (1 - dones) * target_net(next_states).gather(1, best).squeeze(1)
    loss = nn.functional.huber_loss(q, expected)
    optimizer.zero_grad()
    loss.backward()
    nn.utils.clip_grad_norm_(policy_net.parameters(), 10)
    optimizer.step()


durations = [0]
state, info = env.reset()
for frame in range(1, NUM_FRAMES + 1):
    action = select_action(state, frame)
    observation, reward, terminated, truncated, info = env.step(action)
    memory.push(state, action, reward, observation, terminated)
    state = observation
    durations[-1] += 1

    if len(memory) >= 4 * BATCH_SIZE:
        optimize_model()
    if frame % TARGET_UPDATE == 0:
        policy_net.load_state_dict(target_net.state_dict())

    if terminated or truncated:
        if len(durations) % 20 == 0:
            print(f"[{frame}] mean duration {np.mean(durations[-20:]):.1f}")
        durations.append(0)
        state, info = env.reset()

print("Complete")
