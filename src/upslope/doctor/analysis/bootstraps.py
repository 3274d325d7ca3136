"""The ways, right and wrong, in which a Q target makes one number of the next state's values."""

from collections import defaultdict
from typing import Any

import numpy as np

from upslope.doctor import thresholds
from upslope.doctor.analysis.estimates import Output
from upslope.doctor.analysis.graph import ancestors
from upslope.doctor.analysis.observations import UNKNOWN, UNSCALED
from upslope.doctor.analysis.replay import Replay, Replayed
from upslope.doctor.analysis.trace import Array, Op

_SUMS = ("add", "sub", "rsub")

SOFT = ", with an entropy term"
MISTAKEN_VALUES = (
    *("the action taken", "the batch's best value", "the best action's index", "the worst action"),
    *("the mean over the actions", "the larger of two critics", "the action for the state left"),
    *("another row's state", "an unscaled state"),
)


class Bootstraps:
    """Each choice is `[2, row]`: its value for the state left, and for the state reached."""

    def __init__(self, replay: Replay, batch: Replayed, reached: Array) -> None:
        self._replay, self._batch, self._reached = replay, batch, reached
        self._passes: dict[frozenset[int], list[Output]] = defaultdict(list)
        for output in batch.others:
            self._passes[output.network].append(output)

    def choices(self) -> dict[str, Array]:
        tables = {network: self._tables(passes) for network, passes in self._passes.items()}
        matched = self._batch.steps >= 0
        shares = {key: np.isfinite(each[:, matched]).mean() for key, each in tables.items()}
        known = {key: each for key, each in tables.items() if shares[key] > thresholds.FEW_ROWS / 2}
        found = self._of_actions(known) if self._replay.actions > 1 else self._of_critics(known)
        if not known:
            for output in self._batch.others:
                states = self._beside(output, self._replay.read(output).states)
                if states is not None and (states != UNKNOWN).all():
                    best = self._replay.by_row(self._batch.estimates, [output.values.max(axis=1)])
                    name = (
                        "an unscaled state"
                        if np.median(states) == UNSCALED
                        else "another row's state"
                    )
                    found[name] = np.stack([np.nan * best, best])
        return found

    def _beside(self, output: Output, array: Array) -> Array | None:
        """Where a pass read the whole batch, its rows are those of the estimates."""
        estimates = self._batch.estimates
        if len(estimates.outputs) > 1 or len(output.rows) != len(estimates.outputs[0].rows):
            return None
        return self._replay.by_row(estimates, [array])

    def _tables(self, passes: list[Output]) -> Array:
        return np.stack(
            [self._values(passes, states)[0] for states in (self._batch.states, self._reached)]
        )

    def _values(self, passes: list[Output], wanted: Array) -> tuple[Array, Output | None]:
        """`[row, action]` for these states, and the pass that read them all, if one did."""
        for output in reversed(passes):
            states = self._beside(output, self._replay.read(output).states)
            both = None if states is None else (states != UNKNOWN) & (wanted != UNKNOWN)
            if (
                states is not None
                and both is not None
                and both.any()
                and (states == wanted)[both].mean() > thresholds.MOST_ROWS
            ):
                # After an episode's end, the script may hold the next one's first state.
                steps = self._replay.play.steps
                ended = np.array(
                    [index >= 0 and steps[index].terminated for index in self._batch.steps]
                )
                is_known = (states == wanted) | (states == UNKNOWN) & (wanted != UNKNOWN) | ended
                values = self._replay.by_row(self._batch.estimates, [output.values])
                return np.where(is_known[:, None], values, np.nan), output
        lookup = {
            state: values
            for output in passes
            if len(output.rows) == 1 or self._beside(output, output.rows) is None
            for state, values in zip(
                self._replay.read(output).states.tolist(), output.values, strict=True
            )
        }
        missing = lookup[UNKNOWN] = np.full(self._replay.actions, np.nan)
        return np.array([lookup.get(state, missing) for state in wanted.tolist()]), None

    def _of_actions(self, tables: dict[frozenset[int], Array]) -> dict[str, Array]:
        online = tables.get(self._replay.network)
        copies = [each for network, each in tables.items() if network != self._replay.network]
        found = {} if online is None else {"the online network's best action": online.max(axis=2)}
        table = copies[-1] if copies else online
        if table is None:
            return found

        def at(values: Array, actions: Array) -> Array:
            actions = np.broadcast_to(actions, values.shape[:2])
            return np.take_along_axis(values, actions[..., None], axis=2)[..., 0]

        if copies:
            found = {"a target network's best action": table.max(axis=2), **found}
            if online is not None:
                unknown = 0 * online[..., 0]
                found["double Q"] = at(table, online.argmax(axis=2)) + unknown
                found["double Q, chosen by the target network"] = at(online, table.argmax(axis=2))
        if len(copies) > 1:
            found["the smaller of two networks' best actions"] = np.min(
                [each.max(axis=2) for each in copies], axis=0
            )
        if self._replay.takes_indices:
            steps = self._replay.play.steps
            following = (steps[steps[index].following].action for index in self._batch.steps)
            found["the next action taken"] = at(
                table,
                np.array([0 if a is None else int(a[0]) % self._replay.actions for a in following]),
            )
        found |= self._averages(table)
        unknown = 0 * table[..., 0]
        passes = [each for each in self._batch.others if each.network != self._replay.network]
        return found | {
            "the action taken": at(table, self._batch.estimates.actions),
            "the batch's best value": (passes or self._batch.others)[-1].values.max() + unknown,
            "the best action's index": table.argmax(axis=2) + unknown,
            "the worst action": table.min(axis=2),
        }

    def _averages(self, table: Array) -> dict[str, Array]:
        """A sum over the actions, as under a policy in discrete SAC. Its terms are on the tape."""
        estimates, outputs = self._batch.estimates, self._replay.outputs
        shape = len(estimates.outputs[0].rows), self._replay.actions
        for op in ancestors([estimates.target], lambda op: bool(op.layers) and op not in outputs):
            is_average = (
                op.name in ("sum", "mean") and op.parents[0].shape == shape and op.size == shape[0]
            )
            if is_average and op.value is not None and len(estimates.outputs) == 1:
                name = "a policy's average" if op.name == "sum" else "the mean over the actions"
                return {
                    name: self._replay.by_row(estimates, [op.value.ravel()]) + 0 * table[..., 0]
                }
        return {}

    def _of_critics(self, tables: dict[frozenset[int], Array]) -> dict[str, Array]:
        copies = [network for network in tables if network not in self._replay.trained]
        networks, kind = (copies, "target") if copies else (list(tables), "online")
        if not networks:
            return {}
        values = np.array([tables[network][..., 0] for network in networks])
        found = {f"the {kind} critic": values[0]}
        if len(networks) > 1:
            found = {
                f"the smaller of two {kind} critics": values.min(axis=0),
                f"the mean of two {kind} critics": values.mean(axis=0),
                f"the first {kind} critic": values[0],
                f"the second {kind} critic": values[-1],
                "the larger of two critics": values.max(axis=0),
            }
        passes = self._passes[networks[0]]
        output = (
            self._values(passes, self._reached)[1] or self._values(passes, self._batch.states)[1]
        )
        if output is None:
            return found
        if (bonus := self._entropy_bonus(output)) is not None:
            found = {
                name + SOFT * (name not in MISTAKEN_VALUES): each + bonus
                for name, each in found.items()
            } | {name: each for name, each in found.items() if name not in MISTAKEN_VALUES}
        mistake = self._mistaken_action(output)
        return {mistake: next(iter(found.values()))} if mistake else found

    def _entropy_bonus(self, output: Output) -> Array | None:
        """What is added to the critics' value from the actor alone, as SAC's entropy term is."""
        heads = frozenset[int]().union(*self._passes)

        def from_critics(op: Op) -> bool:
            return bool(op.layers) and op.layers <= heads

        for op in ancestors([self._batch.estimates.target], lambda op: not op.layer_call):
            sides = sorted(op.parents, key=from_critics)
            if (
                op.name not in _SUMS
                or len(sides) != 2
                or not sides[0].layers
                or from_critics(sides[0])
            ):
                continue
            total, plain = op.value, sides[1].value
            if (
                total is not None
                and plain is not None
                and from_critics(sides[1])
                and op.size == sides[1].size == len(output.rows)
            ):
                return self._beside(output, total.ravel().astype(float) - plain.ravel())
        return None

    def _mistaken_action(self, output: Output) -> str | None:
        estimates, read = self._batch.estimates, self._replay.read(output)
        taken: Any = self._replay.read(estimates.outputs[0]).actions
        if read.actions is not None and np.array_equal(read.actions, taken):
            return "the action taken"
        own = self._replay.read(estimates.outputs[0]).states
        if (
            read.actor_states is not None
            and np.array_equal(read.actor_states, own)
            and not np.array_equal(read.states, own)
        ):
            return "the action for the state left"
        return None
