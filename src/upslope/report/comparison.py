"""Compares runs: groups those that differ only by seed, and summarizes each group.

A run's `experiment` is all that defines it: its settings, and the fingerprints of its code. A group
is summarized by the interquartile mean over its seeds, with an interval, as in Agarwal and others,
"Deep Reinforcement Learning at the Edge of the Statistical Precipice" (2021).
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, TypedDict

import numpy as np

from upslope.config.algorithms import ALGORITHMS, title_of
from upslope.config.file import ENV_SOURCE, NETWORK_SOURCE
from upslope.config.goal import EVAL
from upslope.portable.wording import counted
from upslope.report.charts import Curve
from upslope.report.learning import final_sampling_gap
from upslope.report.run_data import RunData
from upslope.stats import MIN_SEEDS, interquartile_mean, interquartile_mean_interval
from upslope.text import spelled

_CURVE_POINTS = 200


class Estimate(TypedDict):
    """The interquartile mean of a metric over a group's seeds, as `report --json` prints it."""

    iqm: float | None
    interval: list[float] | None
    """None if there are too few seeds."""


@dataclass(frozen=True)
class Group:
    """Runs that differ only by seed."""

    label: str
    runs: list[RunData]
    """The runs that count: one for each seed, and each with a return."""
    notes: list[str]
    """What a reader should know, such as which runs were left out."""

    def line(self, against: str, series: int, key: str = "return") -> Curve:
        """Return the group's curve of the metric `key`, with its confidence interval as the band.

        `against` is the metric on the x axis, such as `step` or `seconds`, and `series` picks the
        colour. The curve spans only the range of x that all the runs cover, so that every point
        averages the same seeds.
        """
        no_line = Curve(np.empty(0), np.empty(0))
        curves = []
        start = -np.inf
        stop = np.inf
        for run in self.runs:
            x, y = run.metrics.curve(key, against)
            if len(x) == 0:
                return no_line
            curves.append((x, y))
            start = max(start, x[0])
            stop = min(stop, x[-1])
        if not curves or start > stop:
            return no_line

        grid = np.linspace(start, stop, _CURVE_POINTS)
        values = np.array([np.interp(grid, x, y) for x, y in curves])  # [seed, point]
        band = interquartile_mean_interval(values)
        return Curve(grid, interquartile_mean(values), band, self.label, series)

    def last(self, key: str) -> Estimate | None:
        """Summarize the runs' last values of a metric. Returns None unless every run has one."""
        last_values = [run.metrics.last(key) for run in self.runs]
        if not last_values or None in last_values:
            return None
        values = np.array(last_values, float)
        estimate = Estimate(iqm=float(interquartile_mean(values)), interval=None)
        interval = interquartile_mean_interval(values)
        if interval is not None:
            estimate["interval"] = interval.tolist()
        return estimate

    def summary(self) -> dict[str, Any]:
        """Return the group's final scores, as `report --json` prints them."""
        last_return = self.last("return") or Estimate(iqm=None, interval=None)
        env_metrics = {}
        for key in info_keys([self]):
            estimate = self.last(key)
            if estimate is not None:
                env_metrics[key] = estimate
        return {
            "label": self.label,
            "seeds": [run.config.seed for run in self.runs],
            **last_return,
            "evaluation": self.last("eval_return"),
            "metrics": env_metrics,
            "notes": self.notes,
        }


def info_keys(groups: Sequence[Group]) -> list[str]:
    """List the env's own metrics in these groups: each `info/KEY`, then its `eval_info/KEY`."""
    keys = []
    for group in groups:
        for run in group.runs:
            for key in run.metrics.info_keys:
                if key not in keys:
                    keys += [key, EVAL + key]
    return keys


def grouped(runs: Sequence[RunData]) -> dict[str, list[Group]]:
    """Sort runs into groups, and the groups by env, since returns from two envs share no scale.

    A run that has not begun is in no group, because its settings are not resolved yet.
    """
    begun_runs = [run for run in runs if run.begun]
    ignored = _settings_to_ignore(begun_runs)
    ambiguous_names = _ambiguous_env_names(runs)

    runs_by_env: dict[str, list[RunData]] = {}
    for run in begun_runs:
        env = run.config.env or run.env
        was_python_object = run.config.env is None
        if was_python_object and env in ambiguous_names:
            env += f", {run.status.spaces}"
        runs_by_env.setdefault(env, []).append(run)

    groups_by_env = {}
    for env, env_runs in runs_by_env.items():
        groups_by_env[env] = _groups_on_one_env(env_runs, ignored)
    return groups_by_env


def _settings_to_ignore(runs: list[RunData]) -> list[str]:
    """List the settings in which the runs of one group may differ.

    By default, each run chooses its `env_workers` by timing the env, so the seeds of one experiment
    may differ in it by chance. It is therefore ignored, unless two runs differ in nothing else, not
    even in their seed. In that case the user is evidently comparing numbers of workers.
    """
    experiments = _by_experiment(runs, ignored=[])
    experiments_apart_from_workers = _by_experiment(runs, ignored=["env_workers"])
    some_differ_only_in_workers = len(experiments) > len(experiments_apart_from_workers)
    if some_differ_only_in_workers:
        return ["seed"]
    return ["seed", "env_workers"]


def _ambiguous_env_names(runs: Sequence[RunData]) -> set[str]:
    """Return the display names that stand for more than one env among these runs.

    An env that was passed as a Python object has no id in the settings, only a display name, and
    different envs can share one, as `lambda: Maze()` and `lambda: Chess()` do. Each run also
    records its observation and action spaces as text. If runs of one name have different spaces,
    their envs must be different.
    """
    space_texts_by_name: dict[str, set[str | None]] = {}
    for run in runs:
        was_python_object = run.config.env is None
        if was_python_object:
            space_texts_by_name.setdefault(run.env, set()).add(run.status.spaces)

    ambiguous_names = set()
    for name, space_texts in space_texts_by_name.items():
        if len(space_texts) > 1:
            ambiguous_names.add(name)
    return ambiguous_names


def _by_experiment(runs: list[RunData], ignored: Sequence[str]) -> list[list[RunData]]:
    """Gather the runs that are the same in all but the ignored settings."""
    runs_by_experiment: dict[str, list[RunData]] = {}
    for run in runs:
        settings = dict(run.experiment)
        for name in ignored:
            settings.pop(name, None)
        settings_text = repr(sorted(settings.items()))  # As text, since a list cannot be hashed.
        runs_by_experiment.setdefault(settings_text, []).append(run)
    return list(runs_by_experiment.values())


def _groups_on_one_env(runs: list[RunData], ignored: Sequence[str]) -> list[Group]:
    """Group one env's runs, and label each group by what sets it apart from the others."""
    experiments = _by_experiment(runs, ignored)
    one_run_of_each = [experiment_runs[0] for experiment_runs in experiments]
    groups = []
    for label, experiment_runs in zip(_labels(one_run_of_each, ignored), experiments, strict=True):
        group = _group(label, experiment_runs)
        group.notes.extend(_notes_on_code(experiment_runs[0], one_run_of_each))
        groups.append(group)
    return groups


def _labels(runs: list[RunData], ignored: Sequence[str]) -> list[str]:
    """Label each run by its algorithm and the settings that differ, as in `PPO lr=0.001`."""
    all_settings: dict[str, Any] = {}
    for run in runs:
        all_settings |= run.experiment
    shown_names = []
    for name in all_settings:
        if name != "algorithm" and name not in ignored and _tells_apart(name, runs):
            shown_names.append(name)

    labels = []
    for run in runs:
        words = [title_of(run.config.algorithm)]
        for name in shown_names:
            short_name = name.removeprefix("env_options.")
            if name in run.experiment:
                words.append(f"{short_name}={spelled(run.experiment[name])}")
            elif not _is_algorithm_setting(name):
                words.append(f"{short_name}=unset")
        labels.append(" ".join(words))
    return labels


def _tells_apart(name: str, runs: list[RunData]) -> bool:
    """Say whether the runs differ in a setting, in a way that their algorithms do not explain.

    Two kinds of difference are not worth a place in a label. One is a setting that some algorithm
    lacks, as A2C lacks PPO's `clip`. The other is a setting that each run has left at its own
    algorithm's default, as with a `horizon` of 16 in A2C and of 64 in PPO.
    """
    is_algorithm_setting = _is_algorithm_setting(name)
    distinct_values = set()
    are_all_defaults = is_algorithm_setting
    for run in runs:
        if is_algorithm_setting and name not in run.experiment:
            continue
        distinct_values.add(repr(run.experiment.get(name)))
        are_all_defaults = are_all_defaults and _has_default(run, name)
    return len(distinct_values) > 1 and not are_all_defaults


def _is_algorithm_setting(name: str) -> bool:
    return any(name in algorithm.model_fields for algorithm in ALGORITHMS.values())


def _has_default(run: RunData, name: str) -> bool:
    """Say whether one of the algorithm's settings has that algorithm's default in this run."""
    default = type(run.config.algorithm).model_fields[name].default
    return bool(run.experiment[name] == default)


def _group(label: str, runs: list[RunData]) -> Group:
    """Make a group of the longest run of each seed, with notes on whatever weakens its summary."""
    runs_by_seed: dict[int, RunData] = {}
    notes = []
    by_seed_longest_first = sorted(runs, key=lambda run: (run.config.seed, -len(run.metrics)))
    for run in by_seed_longest_first:
        seed = run.config.seed
        if run.metrics.last("return") is None:
            notes.append(f"{run.path} is left out: no episode has ended in it.")
            continue
        if seed in runs_by_seed:
            longer_run = runs_by_seed[seed]
            notes.append(f"{run.path} is left out: it has the same seed as {longer_run.path}.")
            continue
        runs_by_seed[seed] = run
        if run.ending != "finished":
            notes.append(
                f"{run.path} is {run.ending} at step {run.metrics.last('step'):,.0f}. "
                "The curve ends with the shortest run."
            )

    counted_runs = list(runs_by_seed.values())
    gap_note = _note_on_sampling_gaps(label, counted_runs)
    if gap_note is not None:
        notes.append(gap_note)
    if len(counted_runs) < MIN_SEEDS:
        notes.append(
            f"Too few seeds for an interval: {label} has {len(counted_runs)}, and it takes "
            f"{MIN_SEEDS}."
        )
    return Group(label, counted_runs, notes)


def _note_on_sampling_gaps(label: str, runs: list[RunData]) -> str | None:
    """Write one note for all the runs whose evaluation scored far from their training."""
    runs_with_gap = [run for run in runs if final_sampling_gap(run)]
    if not runs_with_gap:
        return None
    first_run = runs_with_gap[0]
    place = f"In {first_run.path}"
    if len(runs_with_gap) > 1:
        place += f", and likewise in {counted(len(runs_with_gap) - 1, 'other run')} of {label}"
    return f"{place}: {final_sampling_gap(first_run)}"


def _notes_on_code(run: RunData, compared_runs: list[RunData]) -> list[str]:
    """Write a note for the env, and one for the network, if its code differs between the runs.

    The label of `run` then includes a fingerprint, which is a hash of the code, and the note says
    what that stands for.
    """
    env_versions = set()
    network_versions = set()
    for compared in compared_runs:
        env_versions.add(compared.experiment.get(ENV_SOURCE))
        if compared.config.network:
            network_versions.add(compared.experiment.get(NETWORK_SOURCE))

    notes = []
    if len(env_versions) > 1 and ENV_SOURCE in run.experiment:
        notes.append(_code_differs(run, "env", ENV_SOURCE))
    if len(network_versions) > 1 and NETWORK_SOURCE in run.experiment:
        notes.append(_code_differs(run, "network", NETWORK_SOURCE))
    return notes


def _code_differs(run: RunData, role: str, fingerprint_name: str) -> str:
    return (
        f"The {role}'s code differs between runs. {fingerprint_name}="
        f"{run.experiment[fingerprint_name]} is the code that {run.path} was trained with."
    )
