import gymnasium as gym
import numpy as np
import torch
import torch.nn as tnn


class Reinforce(tnn.Module):
    """Monte-Carlo policy gradient agent.

    Call ``act`` and ``observe`` at every step, then ``finish`` when the
    episode is over.
    """

    def __init__(self, space_in, space_out, gamma=.99, step_size=4e-3):
        super().__init__()
        self.scores = tnn.Sequential(
            tnn.Linear(space_in.shape[0], 48), tnn.ELU(),
            tnn.Linear(48, space_out.n))
        self.gamma = gamma
        self.solver = torch.optim.Adam(self.parameters(), step_size)
        self.logps, self.rews = [], []

    def act(self, x):
        """Sample an action and remember its log-probability."""
        pd = torch.distributions.Categorical(logits=self.scores(torch.as_tensor(x)))
        u = pd.sample()
        self.logps.append(pd.log_prob(u))
        return int(u)

    def observe(self, r):
        self.rews.append(r)

    def _weights(self):
        acc, out = 0., []
        for r in self.rews[::-1]:
            acc = r + self.gamma * acc
            out.append(acc)
        out = np.array(out[::-1], np.float32)
        return torch.from_numpy((out - out.mean()) / (out.std() + 1e-7))

    def finish(self):
        """Take one gradient step and return the episode's total reward."""
        objective = torch.dot(torch.stack(self.logps), self._weights())
        self.solver.zero_grad()
        (-objective).backward()
        self.solver.step()
        total = sum(self.rews)
        self.logps, self.rews = [], []
        return total


def episodes(world, agent, n):
    for _ in range(n):
        x, _ = world.reset()
        while True:
            x, r, *flags, _ = world.step(agent.act(x))
            agent.observe(r)
            if any(flags):
                break
        yield agent.finish()


if __name__ == "__main__":
    torch.manual_seed(8)
    with gym.make("CartPole-v1", max_episode_steps=200) as world:
        world.reset(seed=8)
        agent = Reinforce(world.observation_space, world.action_space)
        recent = []
        for k, total in enumerate(episodes(world, agent, 15000), 1):
            recent.append(total)
            if k % 50 == 0:
                print(k, "episodes ->", np.round(np.mean(recent), 1))
                recent.clear()
