"""A job shop, and a network that scores each job after attending to all the others.

    upslope train ppo examples/job_shop.py:JobShop --network examples/job_shop.py:JobScorer \\
        --init examples/job_shop.py:most_work_remaining --steps 1e5 --eval-every 1e4

Each job visits every machine once, in an order of its own. An action puts one job's next operation
on the schedule, and the return is minus the time at which the last one ends.
"""

import gymnasium
import numpy as np
import torch
from gymnasium.spaces import Box, Discrete
from torch import nn

MAX_JOBS = 8
MACHINES = 4
IS_OPEN, WORK_LEFT, DURATION, WAIT, MACHINE_LOAD = range(5)


class JobShop(gymnasium.Env):
    """Has a table with a row for each job. Rows of missing and finished jobs are zeros."""

    observation_space = Box(0, 1, (MAX_JOBS, 5))  # Within ±1, so the network gets it unchanged.
    action_space = Discrete(MAX_JOBS)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        jobs = self.np_random.integers(5, MAX_JOBS + 1)
        self.routes = np.array([self.np_random.permutation(MACHINES) for _ in range(jobs)])
        self.durations = self.np_random.uniform(0.1, 1, (jobs, MACHINES))
        self.progress = np.zeros(jobs, int)
        self.job_free_at = np.zeros(jobs)
        self.machine_free_at = np.zeros(MACHINES)
        self.machine_work = np.bincount(self.routes.ravel(), self.durations.ravel())
        return self.observe(), {}

    def step(self, job):
        makespan = self.machine_free_at.max()
        machine = self.routes[job, self.progress[job]]
        duration = self.durations[job, self.progress[job]]
        end = max(self.job_free_at[job], self.machine_free_at[machine]) + duration
        self.job_free_at[job] = end
        self.machine_free_at[machine] = end
        self.machine_work[machine] -= duration
        self.progress[job] += 1
        is_over = bool((self.progress == MACHINES).all())
        return self.observe(), makespan - self.machine_free_at.max(), is_over, False, {}

    def action_masks(self):
        return self.table[:, IS_OPEN] > 0

    def observe(self):
        self.table = np.zeros(self.observation_space.shape, np.float32)
        jobs = np.flatnonzero(self.progress < MACHINES)
        if len(jobs) == 0:
            return self.table
        machines = self.routes[jobs, self.progress[jobs]]
        starts = np.maximum(self.job_free_at[jobs], self.machine_free_at[machines])
        is_ahead = np.arange(MACHINES) >= self.progress[jobs, None]
        self.table[jobs, IS_OPEN] = 1
        self.table[jobs, WORK_LEFT] = (self.durations[jobs] * is_ahead).sum(axis=1) / MACHINES
        self.table[jobs, DURATION] = self.durations[jobs, self.progress[jobs]]
        self.table[jobs, WAIT] = np.minimum(starts - starts.min(), 1)
        self.table[jobs, MACHINE_LOAD] = self.machine_work[machines].clip(0) / MAX_JOBS
        return self.table


def most_work_remaining(table):
    """Of the jobs that can start soonest, take the one with the most work left."""
    can_start = (table[:, IS_OPEN] > 0) & (table[:, WAIT] < 0.1)
    return int(np.argmax(table[:, WORK_LEFT] * can_start))


class JobScorer(nn.Module):
    """Scores each row with the same weights, so the order of the jobs does not matter."""

    def __init__(self, space, width=32):
        super().__init__()
        self.embed = nn.Sequential(nn.Linear(space.shape[1], width), nn.ReLU())
        self.queries_keys_values = nn.Linear(width, 3 * width)
        self.score = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, 1))
        self.value = nn.Sequential(nn.Linear(2 * width, width), nn.ReLU(), nn.Linear(width, 1))

    def forward(self, table):
        is_open = table[..., IS_OPEN, None]  # [batch, job, 1]
        jobs = self.embed(table)
        queries, keys, values = self.queries_keys_values(jobs).chunk(3, dim=-1)
        padding = (is_open.transpose(1, 2) - 1) * 1e4
        attended = nn.functional.scaled_dot_product_attention(queries, keys, values, padding)
        jobs = torch.cat([jobs, attended], dim=-1)
        whole_shop = (jobs * is_open).sum(dim=1) / MAX_JOBS
        return self.score(jobs)[..., 0], self.value(whole_shop)
