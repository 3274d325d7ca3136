"""`upslope/Routing-v0`: carry a packet across a network, in few hops."""

from typing import Annotated, Any

import gymnasium
import numpy as np
from gymnasium.spaces import Discrete, MultiDiscrete
from pydantic import Field

from upslope.arrays import Array
from upslope.config.validation import Validated, Whole
from upslope.errors import InputError

HOP_REWARD = -1.0
ARRIVAL_REWARD = 100.0
NO_LINK_REWARD = -1000.0


class _Options(Validated):
    nodes: Annotated[Whole, Field(ge=2, le=4096)]
    extra_links: Annotated[Whole, Field(ge=0)] | None
    graph_seed: Annotated[Whole, Field(ge=0)]
    masked: bool


class Routing(gymnasium.Env[Array, Any]):
    """Moves a packet from a random node of a fixed network to a random goal.

    The observation is `[node, goal]`, and the action is the node to move to. A hop pays −1, and the
    one that arrives +100. A move along a link that does not exist pays −1000, and goes nowhere.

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
        valid = _Options(nodes=nodes, extra_links=extra_links, graph_seed=graph_seed, masked=masked)
        extra_links = valid.extra_links
        if extra_links is None:
            extra_links = valid.nodes // 2
        self.links = connected_graph(valid.nodes, extra_links, valid.graph_seed)
        self.masked = valid.masked
        self.render_mode = render_mode
        self.observation_space = MultiDiscrete([valid.nodes, valid.nodes])
        self.action_space = Discrete(valid.nodes)

    def reset(
        self, *, seed: int | None = None, options: Any = None
    ) -> tuple[Array, dict[str, Any]]:
        """Pick a start and a different goal, with one draw among all such pairs."""
        super().reset(seed=seed)
        nodes = len(self.links)
        pair = int(self.np_random.integers(nodes * (nodes - 1)))
        self.node, goal_offset = divmod(pair, nodes - 1)
        self.goal = (self.node + 1 + goal_offset) % nodes
        self.route = [self.node]
        return self._observation(), self._info()

    def step(self, action: Any) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        """Move the packet to the node that the action names, if a link leads there."""
        nodes = len(self.links)
        if not 0 <= action < nodes:
            raise InputError(f"There is no node {action}: they run from 0 to {nodes - 1}.")
        if self.links[self.node, action]:
            self.node = int(action)
            self.route.append(self.node)
            reward = ARRIVAL_REWARD if self.node == self.goal else HOP_REWARD
        else:
            reward = NO_LINK_REWARD
        terminated = self.node == self.goal
        return self._observation(), reward, terminated, False, self._info()

    def render(self) -> Any:
        """Draw the network, the route so far and the goal."""
        from upslope.tasks.rendering import draw_network

        if not self.render_mode:
            return None
        return draw_network(self.links, self.route, self.goal)

    def _observation(self) -> Array:
        return np.array([self.node, self.goal])

    def _info(self) -> dict[str, Any]:
        if not self.masked:
            return {}
        return {"action_mask": self.links[self.node].astype(np.int8)}


def connected_graph(nodes: int, extra_links: int, seed: int) -> Array:
    """Make a random connected network, as a symmetric `[node, node]` that is true for each link."""
    rng = np.random.default_rng(seed)
    links = np.zeros((nodes, nodes), bool)

    # A spanning tree: in a random order, each node is linked to one that came before it.
    order = rng.permutation(nodes)
    parents = order[rng.integers(np.arange(1, nodes))]
    links[order[1:], parents] = True

    is_unlinked = ~(links | links.T)
    unlinked_pairs = np.flatnonzero(np.triu(is_unlinked, 1))
    new_links = rng.choice(unlinked_pairs, min(extra_links, len(unlinked_pairs)), replace=False)
    links.flat[new_links] = True
    return links | links.T
