"""All that the rules know about one thread of the script. Each fact is worked out on first use."""

from bisect import bisect_right
from collections.abc import Iterable, Sequence
from functools import cached_property

import numpy as np

from upslope.doctor.analysis.advantages import critic_errors, policy_advantages
from upslope.doctor.analysis.audit import Audit, audit
from upslope.doctor.analysis.batches import Batch, batch_of
from upslope.doctor.analysis.graph import SOFTMAXES, Graph
from upslope.doctor.analysis.rollouts import RolloutBuilder
from upslope.doctor.analysis.samples import SAMPLERS, Sampled
from upslope.doctor.analysis.steps import Decision, Steps, read_steps
from upslope.doctor.analysis.trace import Array, Op, Trace
from upslope.doctor.analysis.updates import Matcher, Update, updates_of


class Facts:
    def __init__(self, trace: Trace, peers: Sequence["Facts"] = ()) -> None:
        self.trace = trace
        self.peers = peers
        """Every thread and process of the script, this one among them."""

    @cached_property
    def graph(self) -> Graph:
        return Graph(self.trace)

    def _heads_behind(self, *names: str) -> set[int]:
        ops = self.graph.on(self.graph.heads, *names)
        return {
            head for op in ops for parent in op.parents for head in parent.layers
        } & self.graph.heads

    @cached_property
    def _unmatched(self) -> list[Batch]:
        choosing = self._heads_behind(*SOFTMAXES, "Categorical.probs", "multinomial")
        found = (batch_of(self.graph, each, choosing) for each in self.trace.backwards)
        return list(filter(None, found))

    @cached_property
    def trained(self) -> set[int]:
        """The heads that some gradient reached."""
        reached = (op for backward in self.trace.backwards for op in backward.reached)
        return {op.details["layer"] for op in reached if "layer" in op.details} & self.graph.heads

    @cached_property
    def policy(self) -> set[int]:
        """The policy's heads, and those of any copy that acts for it."""
        graph = self.graph
        found = self._heads_behind(*SOFTMAXES, *SAMPLERS)
        found.update(*(score.op.live_layers for batch in self._unmatched for score in batch.scores))
        idle = graph.heads - self.trained
        found |= {head for head in idle if graph.width(head) > 1}
        acting = {head for head in graph.heads if self._acts(head)}
        if not found & acting and (found or any(map(graph.named.get, ("log_prob", *SAMPLERS)))):
            found |= idle & acting  # Its output leaves torch on the way to the sampler.
        return found & graph.heads

    def _acts(self, head: int) -> bool:
        """Whether it runs about once for each step."""
        steps = self.trace.env_steps
        return 2 * len(self.graph.calls[head]) * len({step.env for step in steps}) >= len(steps)

    @cached_property
    def critic(self) -> set[int]:
        return {head for head in self.graph.heads - self.policy if self.graph.width(head) == 1}

    @cached_property
    def policy_calls(self) -> list[Op]:
        calls = (call for head in self.policy for call in self.graph.calls[head])
        return sorted(calls, key=lambda call: call.time)

    @cached_property
    def sampled(self) -> Sampled:
        return Sampled(self.graph, self.policy)

    @cached_property
    def steps(self) -> Steps:
        decisions = {}
        for call in self.policy_calls:
            rows = self.graph.rows(call)
            if rows is not None:
                first, last = int(rows.flat[0]), int(rows.flat[-1])
                sampled = first in self.sampled.samples
                decisions[first] = Decision(call.time, np.arange(first, last + 1), sampled)
        return read_steps(self.trace, sorted(decisions.values(), key=lambda each: each.time))

    @cached_property
    def updates(self) -> list[Update]:
        updates = updates_of(self.trace, self.steps, self._unmatched)
        matcher = Matcher(self.trace, self.graph, self.steps)
        acted = np.append(np.append(self.graph.row_times, -1)[self.steps.rows], -1)
        for update in updates:
            matcher.match(update)
            for batch in update.batches:
                since = np.searchsorted(self.policy_moves, acted[batch.steps])
                batch.fresh = (batch.steps >= 0) & (since == self.version(batch.backward.time))
        return updates

    @cached_property
    def batches(self) -> list[Batch]:
        return [batch for update in self.updates for batch in update.batches]

    def parameters(self, heads: Iterable[int]) -> set[int]:
        """Those of the heads and of the layers behind them."""
        calls = (self.graph.calls[layer][0] for layer in self.graph.body(heads))
        return {each.time for call in calls for each in call.parents if each.name == "parameter"}

    @cached_property
    def policy_moves(self) -> list[int]:
        """When the trained policy's weights were found to have changed."""
        ours = self.parameters(self.policy & self.trained)
        return [move.time for move in self.trace.moves if not ours.isdisjoint(move.along)]

    def version(self, time: int) -> int:
        return bisect_right(self.policy_moves, time)

    @cached_property
    def direction(self) -> int:
        """1 if the policy's weights move down the gradient of the loss, and -1 if up it."""
        ours = self.parameters(self.policy & self.trained)
        moves = [sum(move.along.get(node, 0) for node in ours) for move in self.trace.moves]
        moves = [move for move in moves if move]
        return -1 if len(moves) > 2 and np.mean(np.array(moves) > 0) > 0.8 else 1

    @cached_property
    def trained_steps(self) -> Array:
        steps = np.concatenate([[-1], *(batch.steps for batch in self.batches)])
        return np.unique(steps)[1:]

    @cached_property
    def inputs(self) -> list[Array | None]:
        """What the policy read at each step."""
        return [self.graph.input(row) if row >= 0 else None for row in self.steps.rows.tolist()]

    @cached_property
    def _rollout_builder(self) -> RolloutBuilder:
        trained = self.critic & self.trained
        return RolloutBuilder(self.trace, self.graph, self.steps, trained, self.critic - trained)

    @cached_property
    def policy_audit(self) -> Audit | None:
        measured = {
            update: policy_advantages(update, self.steps, self.direction) for update in self.updates
        }
        return audit(self._rollout_builder.build(measured))

    @cached_property
    def critic_audit(self) -> Audit | None:
        critic = self.critic & self.trained
        if not critic:
            return None
        measured = {r: critic_errors(r, self.graph, self.steps, critic) for r in self.updates}
        hint = self.policy_audit.fit.model if self.policy_audit else None
        return audit(self._rollout_builder.build(measured), hint)
