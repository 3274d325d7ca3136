"""Mixed actions: each day, a shop picks a supplier and how many units to order.

    upslope train ppo examples/inventory.py:Shop --steps 3e5

The cheap supplier takes three days and the quick one takes one. The quick one is closed on some
days, which a mask says. docs/usage.md tunes a policy for it, and compares that with the rule
at the end of this file.
"""

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

NOBODY, CHEAP, QUICK = range(3)
DAYS_TO_ARRIVE, UNIT_COST = {CHEAP: 3, QUICK: 1}, {CHEAP: 1.0, QUICK: 1.6}
PRICE, ORDER_COST, STORAGE_COST = 2.5, 6.0, 0.05


class Shop(gymnasium.Env):
    observation_space = Dict(stock=Box(0, np.inf), due=Box(0, np.inf, (3,)), demand=Box(0, np.inf))
    action_space = Dict(supplier=Discrete(3), units=Box(0, 30, (), int))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.day, self.stock, self.due = 0, 20, [0, 0, 0]
        self.sold = self.asked = 0
        self.demand = self.np_random.uniform(5, 15)
        return self.observe()

    def step(self, action):
        supplier, units, cost = action["supplier"], int(action["units"]), 0.0
        if supplier != NOBODY:
            self.due[DAYS_TO_ARRIVE[supplier] - 1] += units
            cost = ORDER_COST + UNIT_COST[supplier] * units
        asked = self.np_random.poisson(self.demand)
        sold = min(self.stock, asked)
        self.sold, self.asked = self.sold + sold, self.asked + asked
        self.stock += self.due.pop(0) - sold
        self.due.append(0)
        self.day += 1
        observation, info = self.observe()
        info |= {"fill_rate": self.sold / max(self.asked, 1), "stockout": asked > sold}
        reward = PRICE * sold - cost - STORAGE_COST * self.stock
        return observation, reward, False, self.day == 90, info

    def observe(self):
        numbers = {"stock": [self.stock], "due": self.due, "demand": [self.demand]}
        mask = {"supplier": [True, True, self.np_random.random() < 0.7]}
        return {key: np.float32(value) for key, value in numbers.items()}, {"action_mask": mask}


def reorder(observation, low=4.0, high=7.0):
    """Once the stock and the orders cover fewer than `low` days of demand, it orders from the cheap
    supplier, up to `high` days."""
    position, demand = observation["stock"][0] + observation["due"].sum(), observation["demand"][0]
    units = min(max(round(high * demand - position), 0), 30)
    return {"supplier": CHEAP if position < low * demand else NOBODY, "units": units}
