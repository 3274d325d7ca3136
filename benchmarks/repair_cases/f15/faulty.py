# Actor-Critic für CartPole, Update nach kurzen Abschnitten
import gymnasium as gym
import numpy as np
import torch as pt
import torch.nn.functional as fn


class Einstellungen:
	umgebung = "CartPole-v1"
	episoden = 10000
	abschnitt = 20
	gamma = 0.98
	lernrate = 0.3
	breite = 128


class Modell(pt.nn.Module):
	def __init__(self, cfg):
		super().__init__()
		self.pi1 = pt.nn.Linear(4, cfg.breite)
		self.pi2 = pt.nn.Linear(cfg.breite, 2)
		self.v1 = pt.nn.Linear(4, cfg.breite)
		self.v2 = pt.nn.Linear(cfg.breite, 1)
		self.optimierer = pt.optim.Adam(self.parameters(), lr=cfg.lernrate)
		self.gamma = cfg.gamma

	def log_pi(self, x):
		return fn.log_softmax(self.pi2(fn.relu(self.pi1(x))), dim=-1)

	def v(self, x):
		return self.v2(fn.relu(self.v1(x))).squeeze(-1)

	def lernen(self, daten, letzter, beendet):
		s, a, r = zip(*daten)
		s, a = pt.from_numpy(np.array(s)), pt.tensor(a)
		# Rückwärts diskontieren
		g = 0.0 if beendet else self.v(pt.from_numpy(letzter)).item()
		ziel = pt.zeros(len(r))
		for i in reversed(range(len(r))):
			g = r[i] / 10 + self.gamma * g
			ziel[i] = g
		wert = self.v(s)
		vorteil = (ziel - wert).detach()
		logp = self.log_pi(s).gather(1, a.unsqueeze(1)).squeeze(1)
		verlust = -(logp * vorteil).mean() + fn.mse_loss(wert, ziel)
		self.optimierer.zero_grad()
		verlust.backward()
		self.optimierer.step()


def main():
	cfg = Einstellungen()
	env = gym.make(cfg.umgebung)
	modell = Modell(cfg)
	punkte = 0.0
	for episode in range(1, cfg.episoden + 1):
		s, _ = env.reset()
		daten, fertig = [], False
		while not fertig:
			with pt.no_grad():
				a = pt.multinomial(modell.log_pi(pt.from_numpy(s)).exp(), 1).item()
			s_neu, r, beendet, abgebrochen, _ = env.step(a)
			daten.append((s, a, r))
			s, fertig = s_neu, beendet or abgebrochen
			punkte += r
			if fertig or len(daten) == cfg.abschnitt:
				modell.lernen(daten, s, beendet)
				daten = []
		if episode % 50 == 0:
			print(f"Episode {episode}: Ø {punkte / 50:.1f} Punkte")
			punkte = 0.0
	env.close()


main()
