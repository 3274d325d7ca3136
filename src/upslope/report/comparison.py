"""Compares runs: groups those that differ only by seed, and summarizes each group.

The statistics follow Agarwal and others, "Deep Reinforcement Learning at the Edge of the
Statistical Precipice" (2021).
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from upslope.config.algorithms import ALGORITHMS
from upslope.config.file import ENV_SOURCE, NETWORK_SOURCE
from upslope.config.goal import EVAL
from upslope.report.charts import Line
from upslope.report.learning import final_sampling_gap
from upslope.report.run_data import RunData
from upslope.stats import MIN_SEEDS, interquartile_mean, interquartile_mean_interval
from upslope.text import counted, spelled

_GRID = 200
_OWN = {name for kind in ALGORITHMS.values() for name in kind.model_fields}


@dataclass(frozen=True)
class Group:
    label: str
    runs: list[RunData]
    """Those that count: one for each seed, and each with a return."""
    notes: list[str]

    def line(self, against: str, series: int, key: str = "return") -> Line:
        """Over the stretch that all the runs cover, so that every point has the same seeds."""
        curves = [run.metrics.curve(key, against) for run in self.runs]
        start = max((x[0] if len(x) else np.inf for x, _ in curves), default=np.inf)
        stop = min((x[-1] for x, _ in curves if len(x)), default=0)
        if start > stop:
            return Line(np.empty(0), np.empty(0))
        grid = np.linspace(start, stop, _GRID)
        returns = np.array([np.interp(grid, *curve) for curve in curves])
        return Line(
            grid,
            interquartile_mean(returns),
            interquartile_mean_interval(returns),
            self.label,
            series,
        )

    def last(self, key: str) -> dict[str, Any] | None:
        """Of each run's last value. None unless every run has one."""
        finals = [run.metrics.last(key) for run in self.runs]
        if not finals or None in finals:
            return None
        ends = interquartile_mean_interval(values := np.array(finals, float))
        iqm = float(interquartile_mean(values))
        return {"iqm": iqm, "interval": None if ends is None else ends.tolist()}

    def summary(self) -> dict[str, Any]:
        return {
            "label": self.label,
            "seeds": [run.config.seed for run in self.runs],
            **(self.last("return") or {"iqm": None, "interval": None}),
            "evaluation": self.last("eval_return"),
            "metrics": {key: last for key in info_keys([self]) if (last := self.last(key))},
            "notes": self.notes,
        }


def info_keys(groups: Sequence[Group]) -> list[str]:
    """Each `info/KEY` of their runs, followed by its `eval_info/KEY`."""
    names = (name for group in groups for run in group.runs for name in run.metrics.info_keys)
    return [key for name in dict.fromkeys(names) for key in (name, EVAL + name)]


def grouped(records: Sequence[RunData]) -> dict[str, list[Group]]:
    """By env, since returns from two envs share no scale. A run that has not begun is in no group:
    its settings are not resolved yet."""
    envs: dict[str, dict[str, list[RunData]]] = {}
    unnamed = {(run.env, run.status.spaces) for run in records if run.config.env is None}
    namesakes = Counter(name for name, _ in unnamed)
    begun = [run for run in records if run.begun]
    # `env_workers` depends on a timing, so it splits groups only where nothing else differs.
    repeated = _kinds(begun, ()) > _kinds(begun, ("env_workers",))
    ignored = ("seed",) if repeated else ("seed", "env_workers")
    for record in begun:
        env = record.config.env or record.env
        if record.config.env is None and namesakes[env] > 1:
            env += f", {record.status.spaces}"
        envs.setdefault(env, {}).setdefault(_key(record, ignored), []).append(record)
    return {env: _groups(list(sets.values()), ignored) for env, sets in envs.items()}


def _groups(sets: list[list[RunData]], ignored: Sequence[str]) -> list[Group]:
    firsts = [runs[0] for runs in sets]
    groups = list(map(_group, _labels(firsts, ignored), sets))
    for key, role in (ENV_SOURCE, "env"), (NETWORK_SOURCE, "network"):
        codes = {run.experiment.get(key) for run in firsts if run.config.network or role == "env"}
        if len(codes) > 1:
            for group, run in zip(groups, firsts, strict=True):
                if key in run.experiment:
                    group.notes.append(
                        f"The {role}'s code differs between runs. {key}={run.experiment[key]} is "
                        f"the code that {run.path} was trained with."
                    )
    return groups


def _key(record: RunData, ignored: Sequence[str]) -> str:
    return repr(sorted(item for item in record.experiment.items() if item[0] not in ignored))


def _kinds(records: list[RunData], ignored: Sequence[str]) -> int:
    return len({_key(record, ignored) for record in records})


def _labels(records: list[RunData], ignored: Sequence[str]) -> list[str]:
    """The algorithm, and the settings that differ. Where each algorithm has its own default, that
    goes without saying."""
    labels = [[record.experiment["algorithm"].upper()] for record in records]
    for name in dict.fromkeys(name for record in records for name in record.experiment):
        values = {
            index: record.experiment.get(name)
            for index, record in enumerate(records)
            if name in record.experiment or name not in _OWN
        }
        usual = name in _OWN and all(
            value == type(records[index].config.algorithm).model_fields[name].default
            for index, value in values.items()
        )
        differs = len({*map(repr, values.values())}) > 1
        if differs and not usual and name not in ("algorithm", *ignored):
            for index, value in values.items():
                shown = spelled(value) if name in records[index].experiment else "unset"
                labels[index].append(f"{name.removeprefix('env_options.')}={shown}")
    return list(map(" ".join, labels))


def _group(label: str, records: list[RunData]) -> Group:
    runs: dict[int, RunData] = {}
    notes = []
    for record in sorted(records, key=lambda run: (run.config.seed, -len(run.metrics))):
        if record.metrics.last("return") is None:
            notes.append(f"{record.path} is left out: no episode has ended in it.")
        elif (first := runs.setdefault(record.config.seed, record)) is not record:
            notes.append(f"{record.path} is left out: it has the same seed as {first.path}.")
        elif record.ending != "finished":
            notes.append(
                f"{record.path} is {record.ending} at step {record.metrics.last('step'):,.0f}. "
                "The curve ends with the shortest run."
            )
    if gaps := {run.path: gap for run in runs.values() if (gap := final_sampling_gap(run))}:
        path, gap = next(iter(gaps.items()))
        others = f", and likewise in {counted(len(gaps) - 1, 'other run')} of {label}"
        notes.append(f"In {path}{others * (len(gaps) > 1)}: {gap}")
    if len(runs) < MIN_SEEDS:
        notes.append(
            f"Too few seeds for an interval: {label} has {len(runs)}, and it takes {MIN_SEEDS}."
        )
    return Group(label, list(runs.values()), notes)
