"""What did the policy offer in each forward pass, and what was drawn from it?

The answer is read from the softmaxes and the random draws that follow the policy's last layers. A
*row* is one input in one forward pass.
"""

from typing import NamedTuple

from upslope.doctor.analysis import probabilities
from upslope.doctor.analysis.graph import SOFTMAXES, Graph, by_row
from upslope.doctor.analysis.trace import Array, Op

SAMPLERS = ("sample", "rsample", "multinomial", "normal", "bernoulli")


class Sample(NamedTuple):
    """One row's part of a random draw."""

    op: Op
    """The call that drew it."""
    action: Array
    """`[dimension]`. A one-hot draw is given as its index."""


class Sampled:
    """The policy's distributions and draws, wherever torch computed them. Each dict is by row."""

    def __init__(self, graph: Graph, policy: set[int]) -> None:
        self._graph = graph
        self.samples: dict[int, list[Sample]] = {}
        """What was drawn, in order. An action with several parts has several draws."""
        self.tables: dict[int, Array] = {}
        """`[action]`: the probabilities of a discrete policy."""
        self.drawn_tables: dict[int, Array] = {}
        """The tables that torch itself drew from. NumPy code may change the others first."""
        self.means: dict[int, Array] = {}
        """`[dimension]`: the mean of a Gaussian that was drawn from."""
        self.deviations: dict[int, Array] = {}
        """`[dimension]`: its standard deviation."""
        for softmax in graph.ops_after(policy, *SOFTMAXES):
            table = probabilities.table(softmax)
            if table is not None and probabilities.is_probabilities(table.probabilities):
                self.tables |= self._split_by_row(softmax, table.probabilities)
        for draw in graph.ops_after(policy, *SAMPLERS):
            self._add_draw(draw)
        self.tables |= self.drawn_tables  # What was really drawn from overrules a softmax.

    def _add_draw(self, draw: Op) -> None:
        """Note the actions that a call drew, and the distribution that it drew them from.

        `draw` is an op such as `dist.sample()` or `torch.multinomial(probs, 1)`. A discrete draw
        gives a table of each action's probability, and a Gaussian one gives means and deviations.
        """
        actions = draw.value
        table = None
        if draw.distribution:
            table = probabilities.of_distribution(draw)
        weights = draw.parents[0].value  # `torch.multinomial` takes weights with any sum.
        if draw.name == "multinomial" and weights is not None:
            table = weights / weights.sum(axis=-1, keepdims=True)
        elif actions is not None and table is not None and actions.size == table.size:
            actions = actions.argmax(axis=-1)  # They are one-hot, as from `OneHotCategorical`.

        # After a transform such as tanh, `loc` and `scale` no longer describe the action.
        if draw.distribution and not draw.distribution.transforms:
            held = probabilities.parameters(draw)
            self.means |= self._split_by_row(draw, held.get("loc"))
            self.deviations |= self._split_by_row(draw, held.get("scale"))
        self.drawn_tables |= self._split_by_row(draw, table)
        for row, action in self._split_by_row(draw, actions).items():
            self.samples.setdefault(row, []).append(Sample(draw, action))

    def _split_by_row(self, op: Op, values: Array | None) -> dict[int, Array]:
        """Share values out among the rows of an op. Empty if they do not fall evenly."""
        rows = self._graph.rows(op)
        if rows is None or values is None or values.size % max(1, rows.size):
            return {}
        grouped = by_row(rows, values)
        if grouped is None:
            return {}
        distinct_rows, values_by_row = grouped
        return dict(zip(distinct_rows.tolist(), values_by_row, strict=True))
