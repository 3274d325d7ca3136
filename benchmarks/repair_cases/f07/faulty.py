import numpy
import torch

N_CONTEXTS = 6
N_OFFERS = 8


class Shop:
	# customers arrive one by one, each type has a favourite offer
	def __init__(self, seed):
		self.rng = numpy.random.RandomState(seed)
		self.margin = self.rng.uniform(0.5, 0.7, (N_CONTEXTS, N_OFFERS))
		self.margin[numpy.arange(N_CONTEXTS), self.rng.permutation(N_OFFERS)[:N_CONTEXTS]] = 1.0

	def arrive(self):
		self.customer = self.rng.randint(N_CONTEXTS)
		return numpy.eye(N_CONTEXTS, dtype="float32")[self.customer]

	def reset(self):
		self.served = 0
		return self.arrive()

	def step(self, offer):
		profit = self.margin[self.customer, offer] + 0.05 * self.rng.randn()
		self.served += 1
		return self.arrive(), float(profit), self.served == 100, {}


def playDay(shop, net):
	seen, chosen, profits = [], [], []
	x = shop.reset()
	closed = False
	while not closed:
		with torch.no_grad():
			offer = torch.multinomial(net(torch.tensor(x)), 1).item()
		seen.append(x)
		chosen.append(offer)
		x, profit, closed, _ = shop.step(offer)
		profits.append(profit)
	return torch.tensor(numpy.stack(seen)), torch.tensor(chosen), torch.tensor(profits)


def reinforce(net, opt, seen, chosen, profits):
	# offers do not affect later customers, so the return is the immediate profit
	picked = net(seen).gather(1, chosen[:, None])[:, 0]
	loss = -torch.mean(picked * profits)
	opt.zero_grad()
	loss.backward()
	opt.step()


torch.manual_seed(5)
shop = Shop(5)
net = torch.nn.Sequential(
	torch.nn.Linear(N_CONTEXTS, 32),
	torch.nn.Tanh(),
	torch.nn.Linear(32, N_OFFERS),
	torch.nn.Softmax(dim=-1),
)
opt = torch.optim.Adam(net.parameters(), lr=0.005)

for day in range(12000):
	seen, chosen, profits = playDay(shop, net)
	reinforce(net, opt, seen, chosen, profits)
	if day % 50 == 0:
		print("day", day, "profit", round(profits.sum().item(), 2))
