"""`upslope/Routing-v0`: carry a packet across a network, in few hops."""

from typing import Annotated, Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete
from pydantic import Field

from upslope.arrays import Array
from upslope.config.validation import Validated, Whole
from upslope.errors import InputError

HOP, ARRIVAL, NO_LINK = -1.0, 100.0, -1000.0


class _Options(Validated):
    nodes: Annotated[Whole, Field(ge=2, le=4096)]
    extra_links: Annotated[Whole, Field(ge=0)] | None
    graph_seed: Annotated[Whole, Field(ge=0)]
    masked: bool


class Routing(gymnasium.Env[Array, Any]):
    """The observation is `[node, goal]`, and the action is the node to move to. A hop pays −1, the
    one that arrives +100, and a move along a link that does not exist −1000, and goes nowhere.

    Args:
        nodes: The size of the network.
        extra_links: Links besides those of a random spanning tree. By default, half of `nodes`.
        graph_seed: Picks the network. `reset(seed=...)` picks only the start and the goal.
        masked: Whether `info["action_mask"]` says which links exist.
    """

    metadata = {"render_modes": ["rgb_array"], "render_fps": 2}  # noqa: RUF012

    def __init__(
        self,
        nodes: int = 22,
        extra_links: int | None = None,
        graph_seed: int = 0,
        masked: bool = True,
        render_mode: str | None = None,
    ) -> None:
        given = _Options(nodes=nodes, extra_links=extra_links, graph_seed=graph_seed, masked=masked)
        extra = given.nodes // 2 if given.extra_links is None else given.extra_links
        self.links = connected_graph(given.nodes, extra, given.graph_seed)
        self.masked, self.render_mode = given.masked, render_mode
        self.observation_space = MultiDiscrete([given.nodes, given.nodes])
        self.action_space = Discrete(given.nodes)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        nodes = len(self.links)
        self.node, offset = divmod(int(self.np_random.integers(nodes * (nodes - 1))), nodes - 1)
        self.goal = (self.node + 1 + offset) % nodes
        self.route = [self.node]
        return np.array([self.node, self.goal]), self._info()

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        if not 0 <= action < len(self.links):
            raise InputError(
                f"There is no node {action}: they run from 0 to {len(self.links) - 1}."
            )
        reward = NO_LINK
        if self.links[self.node, action]:
            self.node = int(action)
            self.route.append(self.node)
            reward = ARRIVAL if self.node == self.goal else HOP
        return np.array([self.node, self.goal]), reward, self.node == self.goal, False, self._info()

    def render(self) -> Any:
        from upslope.tasks.rendering import network

        return network(self.links, self.route, self.goal) if self.render_mode else None

    def _info(self) -> dict[str, Any]:
        return {"action_mask": self.links[self.node].astype(np.int8)} if self.masked else {}


def connected_graph(nodes: int, extra_links: int, seed: int) -> Array:
    """A symmetric `[node, node]` of truth values: a random tree, and then random further links."""
    rng, links = np.random.default_rng(seed), np.zeros((nodes, nodes), bool)
    order = rng.permutation(nodes)
    links[order[1:], order[rng.integers(np.arange(1, nodes))]] = True
    absent = np.flatnonzero(np.triu(~(links | links.T), 1))
    links.flat[rng.choice(absent, min(extra_links, len(absent)), replace=False)] = True
    return links | links.T
