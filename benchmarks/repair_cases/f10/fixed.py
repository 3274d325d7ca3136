# DDPG : régulation de la température d'un four
from copy import deepcopy

import numpy as np
import torch
from torch.nn import Linear, MSELoss, ReLU, Sequential, Tanh
from torch.optim import Adam

GAMMA, TAU, LOT, BRUIT = 0.95, 0.01, 64, 0.2
alea = np.random.default_rng(4)
torch.manual_seed(4)


class Four:
    """Température réduite ; il faut suivre une consigne tirée au hasard."""

    def _obs(self):
        return np.array([self.temp, self.consigne], dtype=np.float32)

    def reset(self):
        self.temp, self.consigne = alea.uniform(-1, 1, 2)
        self.pas = 0
        return self._obs(), {}

    def step(self, action):
        self.temp += 0.2 * float(action[0]) - 0.05 * self.temp + alea.normal(0, 0.01)
        self.pas += 1
        return self._obs(), -abs(self.temp - self.consigne), False, self.pas >= 50, {}


acteur = Sequential(Linear(2, 48), ReLU(), Linear(48, 48), ReLU(), Linear(48, 1), Tanh())
critique = Sequential(Linear(3, 48), ReLU(), Linear(48, 48), ReLU(), Linear(48, 1))
acteur_cible, critique_cible = deepcopy(acteur), deepcopy(critique)
opt_acteur = Adam(acteur.parameters(), lr=3e-4)
opt_critique = Adam(critique.parameters(), lr=2e-3)
memoire = []


def lisser(reseau, cible):
    for p, pc in zip(reseau.parameters(), cible.parameters()):
        pc.data.copy_(TAU * p.data + (1 - TAU) * pc.data)


def apprendre():
    lot = [memoire[i] for i in alea.integers(len(memoire), size=LOT)]
    s, a, r, s2, fin = [torch.tensor(np.array(col), dtype=torch.float32) for col in zip(*lot)]

    # mise à jour du critique
    with torch.no_grad():
        y = r + GAMMA * (1 - fin) * critique_cible(torch.cat((s2, acteur_cible(s2)), 1))
    perte_critique = MSELoss()(critique(torch.cat((s, a), 1)), y)
    opt_critique.zero_grad()
    perte_critique.backward()
    opt_critique.step()

    # mise à jour de l'acteur
    perte_acteur = -critique(torch.cat((s, acteur(s)), 1)).mean()
    opt_acteur.zero_grad()
    perte_acteur.backward()
    opt_acteur.step()

    lisser(acteur, acteur_cible)
    lisser(critique, critique_cible)


four = Four()
for episode in range(1000):
    etat, _ = four.reset()
    cumul, termine, tronque = 0.0, False, False
    while not (termine or tronque):
        action = acteur(torch.from_numpy(etat)).detach().numpy()
        action = np.clip(action + alea.normal(0, BRUIT, 1), -1, 1)
        suivant, gain, termine, tronque, _ = four.step(action)
        memoire.append((etat, action, [gain], suivant, [termine]))
        etat = suivant
        cumul += gain
        if len(memoire) >= 300:
            apprendre()
    if episode % 5 == 0:
        print(f"épisode {episode} : récompense {cumul:.2f}")
