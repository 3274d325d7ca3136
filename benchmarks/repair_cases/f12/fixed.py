import random

import numpy as np
import torch
from torch import nn, optim

W, H = 7, 8


# fruit falls from the top, move the basket under it
class Catch:
    def reset(self):
        # fruit x, fruit y, basket x
        self.state = np.array([random.randrange(W), 0, W // 2], dtype=np.float32)
        return self.state.copy()

    def step(self, move):
        self.state[2] = min(W - 1, max(0, self.state[2] + move - 1))
        self.state[1] += 1
        landed = bool(self.state[1] == H - 1)
        points = 0.0
        if landed:
            points = 1.0 if self.state[0] == self.state[2] else -1.0
        return self.state.copy(), points, landed


def features(x):
    return (torch.tensor(np.array(x)) - 3.0) / 3.0


def make_brain():
    return nn.Sequential(nn.Linear(3, 64), nn.ReLU(), nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 3))


game = Catch()
brain = make_brain()
old_brain = make_brain()
old_brain.load_state_dict(brain.state_dict())
trainer = optim.Adam(brain.parameters(), lr=0.001)
criterion = nn.SmoothL1Loss()
replay = []
explore = 1.0
caught = 0

for n in range(1, 10001):
    s = game.reset()
    finished = False
    while not finished:
        if random.random() < explore:
            a = random.choice([0, 1, 2])
        else:
            a = int(brain(features(s)).argmax())
        s2, r, finished = game.step(a)
        replay.append((s, a, r, s2, finished))
        if len(replay) > 5000:
            replay.pop(0)
        s = s2

        if len(replay) >= 128:
            mb = random.sample(replay, 48)
            S = features([m[0] for m in mb])
            A = torch.LongTensor([m[1] for m in mb])
            R = torch.FloatTensor([m[2] for m in mb])
            S2 = features([m[3] for m in mb])
            alive = torch.FloatTensor([0 if m[4] else 1 for m in mb])
            Y = R + 0.95 * alive * old_brain(S2).max(1)[0].detach()
            Q = brain(S).gather(1, A.unsqueeze(1)).squeeze(1)
            trainer.zero_grad()
            criterion(Q, Y).backward()
            trainer.step()

    caught += r > 0
    explore = max(0.03, explore * 0.995)
    if n % 15 == 0:
        old_brain.load_state_dict(brain.state_dict())
    if n % 100 == 0:
        print("games: " + str(n) + "  caught: " + str(caught) + "/100")
        caught = 0
