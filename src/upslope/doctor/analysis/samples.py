"""What the policy offered in each forward pass, and what was drawn from it."""

from collections import defaultdict
from typing import NamedTuple

from upslope.doctor.analysis import probabilities
from upslope.doctor.analysis.graph import SOFTMAXES, Graph, by_row
from upslope.doctor.analysis.trace import Array, Op

SAMPLERS = ("sample", "rsample", "multinomial", "normal", "bernoulli")


class Sample(NamedTuple):
    op: Op
    action: Array


class Sampled:
    """Each mapping is by row. The tables are known wherever torch computed them."""

    def __init__(self, graph: Graph, policy: set[int]) -> None:
        self._graph = graph
        self.samples: dict[int, list[Sample]] = defaultdict(list)
        self.tables: dict[int, Array] = {}
        self.drawn_tables: dict[int, Array] = {}
        """Those that torch itself drew from. NumPy code may change the others first."""
        self.means: dict[int, Array] = {}
        self.deviations: dict[int, Array] = {}
        for op in graph.on(policy, *SOFTMAXES):
            found = probabilities.table(op)
            if found is not None and probabilities.is_probabilities(found[0]):
                self.tables |= self._split(op, found[0])
        for op in graph.on(policy, *SAMPLERS):
            action, source = op.value, op.parents[0].value
            table = probabilities.of_distribution(op) if op.distribution else None
            if op.name == "multinomial" and source is not None:
                table = source / source.sum(axis=-1, keepdims=True)
            elif action is not None and table is not None and action.size == table.size:
                action = action.argmax(axis=-1)
            is_untransformed = op.distribution and not op.distribution.transforms
            held = probabilities.parameters(op) if is_untransformed else {}
            self.means |= self._split(op, held.get("loc"))
            self.deviations |= self._split(op, held.get("scale"))
            self.drawn_tables |= self._split(op, table)
            for row, value in self._split(op, action).items():
                self.samples[row].append(Sample(op, value))
        self.tables |= self.drawn_tables
        self.samples = dict(self.samples)

    def _split(self, op: Op, values: Array | None) -> dict[int, Array]:
        rows = self._graph.rows(op)
        if rows is None or values is None or values.size % max(1, rows.size):
            return {}
        grouped = by_row(rows, values)
        return {} if grouped is None else dict(zip(grouped[0].tolist(), grouped[1], strict=True))
