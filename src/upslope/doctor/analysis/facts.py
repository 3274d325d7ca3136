"""All that the rules know about one learner. Each fact is worked out on first use."""

from bisect import bisect_right
from collections.abc import Collection, Sequence
from functools import cached_property

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.advantages import critic_errors, policy_advantages
from upslope.doctor.analysis.audit import Audit, audit
from upslope.doctor.analysis.batches import Batch, batch_of
from upslope.doctor.analysis.definitions import Definitions
from upslope.doctor.analysis.estimates import Output, find_estimates, find_outputs
from upslope.doctor.analysis.graph import SOFTMAXES, Graph, ancestors
from upslope.doctor.analysis.landmarks import Landmarks
from upslope.doctor.analysis.play import Play
from upslope.doctor.analysis.replay import Replay
from upslope.doctor.analysis.rollouts import RolloutBuilder
from upslope.doctor.analysis.samples import SAMPLERS, Sampled
from upslope.doctor.analysis.steps import Decision, Steps, read_steps
from upslope.doctor.analysis.targets import replayed_rollouts
from upslope.doctor.analysis.trace import Array, Op, Trace
from upslope.doctor.analysis.updates import Matcher, Update, updates_of

_FIRST_PASSES = 40
"""Enough backward passes to tell a policy gradient from other training."""


class Facts:
    def __init__(self, trace: Trace, peers: Sequence["Facts"] = ()) -> None:
        self.run = trace
        """All that was recorded."""
        rests = [
            each.time for each in trace.rests if trace.moves and each.time > trace.moves[0].time
        ]
        self.trace = trace
        """What the rules read. A policy gradient's rollouts must be whole, so for one this ends
        where the tape first rests."""
        if (
            rests
            and Facts(
                trace.before(min(rests[0], trace.backwards[:_FIRST_PASSES][-1].time + 1))
            ).policy
        ):
            self.trace = trace.before(rests[0])
        self.peers = peers
        """Every thread and process of the script."""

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
        return {op.layer for op in reached if op.layer_call} & self.graph.heads

    @cached_property
    def policy(self) -> set[int]:
        """The policy's heads, and those of any copy that acts for it. Empty unless the script is
        a policy gradient."""
        graph, found = self.graph, self._choosing_heads()
        draws = graph.on(found, *SAMPLERS)
        criticized = any(op.live_layers - graph.heads for op in graph.named.get("rsample", []))
        criticized |= self._only_entropy()
        chooses = draws or graph.on(found, "softmax", "log_softmax", "log_prob")
        wide = {head for head in self.trained if head in found or graph.width(head) > 1}
        # Q-learning may draw its actions from a softmax, but its loss never goes through one.
        values_actions = not self._unmatched and wide and (not chooses or self._picks_from(wide))
        return (
            set() if criticized or values_actions or not (draws or self.trace.env_steps) else found
        )

    def _only_entropy(self) -> bool:
        """Whether, as in SAC, all log-probabilities weigh the same and a critic reads the draw."""
        batches = [batch for batch in self._unmatched[:5] if len(batch.rows) > 1]
        if not batches or any(np.ptp(batch.advantages) for batch in batches):
            return False
        calls = (op for op in batches[0].backward.reached if op in self.graph.entries)
        entries = [entry for call in calls for entry in self.graph.entries[call]]
        return batches[0].scores[0].sample in set(
            ancestors(entries, lambda op: op.name != "sample")
        )

    def _picks_from(self, heads: set[int]) -> bool:
        """Whether a loss regresses single outputs of these heads on a target."""
        passes = self.trace.backwards[:_FIRST_PASSES]
        found = (each for b in passes for each in find_estimates(self.graph, self.outputs, b))
        return any(each.network & heads and each.columns == 1 for each in found)

    @cached_property
    def acting(self) -> set[int]:
        """The heads that choose the actions, or all heads where that is not known."""
        return self.policy or self.graph.heads

    def _choosing_heads(self) -> set[int]:
        graph = self.graph
        found = self._heads_behind(*SOFTMAXES, *SAMPLERS)
        found.update(*(score.op.live_layers for batch in self._unmatched for score in batch.scores))
        idle = graph.heads - self.trained
        found |= {head for head in idle if graph.width(head) > 1}
        acting = {head for head in graph.heads if self._acts(head)}
        if not found & acting and (found or any(map(graph.named.get, ("log_prob", *SAMPLERS)))):
            found |= idle & acting  # Its output leaves torch on the way to the sampler.
        return {head for head in found & graph.heads if not graph.reads_an_actor(head)}

    def _acts(self, head: int) -> bool:
        """Whether it runs about once for each step."""
        steps = self.trace.env_steps
        return 2 * len(self.graph.calls[head]) * len({step.env for step in steps}) >= len(steps)

    @cached_property
    def critic(self) -> set[int]:
        others = self.graph.heads - self.policy if self.policy else set()
        return {head for head in others if self.graph.width(head) == 1}

    @cached_property
    def learning(self) -> set[int]:
        """The last layers that are trained to choose the actions."""
        if self.replay is None:
            return self.policy & self.trained or self.policy
        moved = {node for move in self.trace.moves for node in move.along_gradient}
        return self.graph.actors & moved or set(self.replay.network)

    @cached_property
    def policy_calls(self) -> list[Op]:
        calls = (call for head in self.policy for call in self.graph.calls[head])
        return sorted(calls, key=lambda call: call.time)

    @cached_property
    def sampled(self) -> Sampled:
        return Sampled(self.graph, self.policy)

    @cached_property
    def play(self) -> Play:
        return Play(self.run, self.graph if self.trace is self.run else Graph(self.run))

    @cached_property
    def definitions(self) -> Definitions:
        return Definitions(self.landmarks)

    @cached_property
    def landmarks(self) -> Landmarks:
        ops = self.run.ops.values()
        sites = {op.site for op in ops} | {s for op in ops for s in op.parameter.stack}
        sites |= {step.site for step in self.run.env_steps[:1]}
        env = self.run.asides.env
        files = {site[0] for site in sites if site} | {env.file if env else None}
        return Landmarks(sorted(filter(None, files)))

    @cached_property
    def outputs(self) -> dict[Op, Output]:
        return find_outputs(self.graph)

    @cached_property
    def replay(self) -> Replay | None:
        """None unless the script is value-based."""
        found = None if self.policy or not self.steps else Replay(self.play, self.outputs)
        return found if found and found.regressions else None

    @cached_property
    def steps(self) -> Steps:
        if not self.policy:
            return self.play.steps
        decisions = {}
        for call in self.policy_calls:
            rows = self.graph.rows(call)
            if rows is not None:
                first, last = int(rows.flat[0]), int(rows.flat[-1])
                sampled = first in self.sampled.samples
                decisions[first] = Decision(
                    call.time, np.arange(first, last + 1), sampled, call.thread
                )
        in_order = sorted(decisions.values(), key=lambda each: each.time)
        return read_steps(self.trace, in_order, self.graph.states)

    @cached_property
    def updates(self) -> list[Update]:
        updates = updates_of(
            self.trace, self.graph, self.steps, self._unmatched if self.policy else []
        )
        matcher = Matcher(self.trace, self.graph, self.steps)
        acting_rows = np.append(self.steps.rows, -1)
        acted = np.append(self.graph.row_times, -1)[acting_rows]
        for update in updates:
            matcher.match(update)
            for batch in update.batches:
                since = np.searchsorted(self.policy_moves, acted[batch.steps])
                unmoved = (since == self.version(batch.backward.time)) | self.trace.has_actors
                rows = acting_rows[batch.steps]
                same = (self.checksums[rows] == self.checksums[batch.rows]) | (rows < 0)
                batch.fresh = (batch.steps >= 0) & unmoved & same
        return updates

    @cached_property
    def checksums(self) -> Array:
        """For each row of the policy, a number for the weights that it went through."""
        found = np.zeros(len(self.graph.states) + 1, np.int64)
        for call, checksum in reversed(self.graph.checksums(self.policy).items()):
            if (rows := self.graph.rows(call)) is not None:
                found[rows.flat[0] : rows.flat[-1] + 1] = checksum
        return found

    @cached_property
    def update_count(self) -> int:
        if self.replay:  # It learns from its memory, so each gradient step is an update.
            return self.play.gradient_steps if self.trace.moves else 0
        versions = {self.version(update.time) for update in self.updates}
        return len(versions) if self.trace.moves else 0

    @cached_property
    def _trained_tensors(self) -> dict[int, bool]:
        """By its address, whether each is in shared memory."""
        ops = (
            self.trace.ops[node]
            for each in self.trace.backwards[:4]
            for node in each.gradient_sizes
        )
        return {op.parameter.address: op.parameter.is_shared for op in ops}

    @cached_property
    def co_learners(self) -> list["Facts"]:
        """The other threads and processes that train these very tensors."""
        ours, found = self._trained_tensors, []
        for peer in self.peers:
            trace, theirs = peer.trace, peer._trained_tensors
            if trace.process == self.trace.process:
                shares = trace.files[0] not in self.trace.files and bool(theirs.keys() & ours)
            else:
                shares = bool(theirs) and any(ours.values())
            found += [peer] if shares else []
        return found

    @property
    def weights_race(self) -> bool:
        return bool(self.co_learners)

    @cached_property
    def batches(self) -> list[Batch]:
        return [batch for update in self.updates for batch in update.batches]

    def parameters(self, heads: Collection[int]) -> set[int]:
        """Those of the heads and of the layers behind them."""
        calls = (self.graph.calls[layer][0] for layer in self.graph.body(heads))
        found = {each.time for call in calls for each in call.parents if each.name == "parameter"}
        return found | (self.graph.body(heads) & self.graph.ops.keys())

    @cached_property
    def policy_moves(self) -> list[int]:
        """When the trained policy's weights were found to have changed."""
        ours = self.parameters(self.acting & self.trained)
        return [move.time for move in self.trace.moves if not ours.isdisjoint(move.along_gradient)]

    def version(self, time: int) -> int:
        return bisect_right(self.policy_moves, time)

    @cached_property
    def direction(self) -> int:
        """1 if the policy's weights move down the gradient of the loss, and -1 if up it."""
        ours = self.parameters(self.policy & self.trained)
        moves = [
            sum(move.along_gradient.get(node, 0) for node in ours) for move in self.trace.moves
        ]
        moves = [move for move in moves if move]
        # A worker's weights also move with the gradients of the others.
        alone = sum(bool(peer.trace.backwards) for peer in self.peers) < 2
        enough = len(moves) >= (1 if alone else thresholds.MIN_REPEATS)
        return -1 if enough and np.mean(np.array(moves) > 0) > thresholds.ONE_SIGN else 1

    @cached_property
    def trained_steps(self) -> Array:
        if self.replay:
            return self.replay.matched_steps
        steps = np.concatenate([[-1], *(batch.steps for batch in self.batches)])
        return np.unique(steps)[1:]

    @cached_property
    def inputs(self) -> list[Array | None]:
        """What the policy read at each step."""
        return [self.graph.input(row) if row >= 0 else None for row in self.steps.rows.tolist()]

    @cached_property
    def _rollout_builder(self) -> RolloutBuilder:
        trained = self.critic & self.trained
        return RolloutBuilder(
            self.trace, self.graph, self.steps, trained, self.critic - trained, self.weights_race
        )

    @cached_property
    def audit(self) -> Audit | None:
        """Of the policy's advantages, or of a value-based script's targets."""
        if self.replay:
            return audit(replayed_rollouts(self.replay))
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
        hint = self.audit.fit.model if self.audit else None
        return audit(self._rollout_builder.build(measured), hint)
