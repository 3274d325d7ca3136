"""A3C on a plain class: carry a packet across 22 nodes, and check every route.

python examples/routing.py

The same envs train from the command line:

upslope train a3c examples/routing.py:masked --steps 5e5
upslope train --config examples/routing-a3c.toml
"""

import random
from collections import deque
from itertools import permutations

import numpy as np

import upslope

NODES, MAX_HOPS = 22, 50


class Network:
    """Knows nothing of Gymnasium. The state is one integer: `NODES * node + goal`."""

    def __init__(self, graph_seed: int = 0) -> None:
        rng = random.Random(graph_seed)
        tree = [(node, rng.randrange(node)) for node in range(1, NODES)]
        shortcuts = [rng.sample(range(NODES), 2) for _ in range(NODES // 2)]
        self.links = np.zeros((NODES, NODES), bool)
        for one, other in tree + shortcuts:
            self.links[one, other] = self.links[other, one] = True

    def reset(self) -> int:
        node, goal = random.sample(range(NODES), 2)
        return NODES * node + goal

    def step(self, state: int, action: int) -> tuple[int, float, bool]:
        node, goal = divmod(state, NODES)
        if not self.links[node, action]:
            return state, -1000, False
        return NODES * action + goal, 100 if action == goal else -1, action == goal


class MaskedNetwork(Network):
    """Also says which links exist, so that the agent never tries the others."""

    def action_masks(self, state: int) -> np.ndarray:
        return self.links[state // NODES]


def one_hot(state: int) -> np.ndarray:
    """Node 7 is no nearer to node 8 than to node 20, so each gets an input of its own."""
    node, goal = divmod(state, NODES)
    observation = np.zeros(2 * NODES, np.float32)
    observation[[node, NODES + goal]] = 1
    return observation


masked = upslope.adapt(MaskedNetwork, actions=NODES, encode=one_hot, max_steps=MAX_HOPS)
penalized = upslope.adapt(Network, actions=NODES, encode=one_hot, max_steps=MAX_HOPS)


def check(policy: "upslope.Policy", links: np.ndarray, use_masks: bool) -> tuple[float, float]:
    """The share of all pairs that is delivered, and their hops over breadth-first search's."""
    delivered = hops = fewest = 0
    for start, goal in permutations(range(NODES), 2):
        route = [start]
        while route[-1] != goal and len(route) <= MAX_HOPS:
            legal = links[route[-1]]
            action = policy.act(one_hot(NODES * route[-1] + goal), legal if use_masks else None)
            if not legal[action]:
                break
            route.append(action)
        if route[-1] == goal:
            delivered += 1
            hops += len(route) - 1
            fewest += distances(links, start)[goal]
    return delivered / (NODES * (NODES - 1)), hops / max(fewest, 1)


def distances(links: np.ndarray, start: int) -> dict[int, int]:
    found, queue = {start: 0}, deque([start])
    while queue:
        node = queue.popleft()
        for neighbour in set(np.flatnonzero(links[node]).tolist()) - found.keys():
            found[neighbour] = found[node] + 1
            queue.append(neighbour)
    return found


if __name__ == "__main__":
    run = upslope.train(masked, upslope.A3C(), steps=500_000)
    share, stretch = check(run.policy, Network().links, use_masks=True)
    print(f"{share:.1%} of all pairs are delivered, on routes {stretch:.3f} times the shortest.")
