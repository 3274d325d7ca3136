"""`upslope tune`: runs a study, shows its progress, and says what it found."""

import argparse
from collections.abc import Sequence
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from upslope.cli.settings import add_settings, config_from, given_arguments
from upslope.cli.terminal import Outcome, ShowProgress, progress_bar, say
from upslope.config.algorithms import Auto, GePPO
from upslope.config.env_options import secret_flags
from upslope.config.goal import Goal
from upslope.config.run import RunConfig, TuneConfig, recordable
from upslope.errors import InputError
from upslope.extras import require_extra
from upslope.files import absolute
from upslope.parallel.processes import cores
from upslope.portable.wording import counted
from upslope.run.choice import with_chosen_algorithm
from upslope.signals import interruptible
from upslope.storage.folder import REPORT
from upslope.text import command_line, figure
from upslope.tuning.search import Dimension, default_search, read_search, settings_of, spell_value

if TYPE_CHECKING:
    from upslope.tuning.results import Results
    from upslope.tuning.study import Study, Trial

SUMMARY = "Search for settings that beat the defaults, and confirm them on fresh seeds."

EVAL_EPISODES = 48

_ERRORS_SHOWN = 3
"""The most errors to print from the runs after the search. The page and the JSON have all."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [ALGORITHM] ENV --trials N --steps N --out DIR [options]"
    parser.add_argument(
        "--out",
        metavar="DIR",
        required=True,
        help="The study's folder. The same command goes on with a study that was stopped.",
    )
    parser.add_argument(
        "--search",
        nargs="+",
        action="extend",
        metavar="NAME=VALUES",
        help="The settings to vary, each over a range, as in lr=1e-4:1e-2, or over choices, as in "
        "epochs=4,8. [the algorithm's usual ones, apart from those given as flags]",
    )
    for name, field in TuneConfig.model_fields.items():
        default = "the number of cores" if field.default is None else field.default
        parser.add_argument(f"--{name}", metavar="N", help=f"{field.description} [{default}]")
    parser.add_argument(
        "--storage",
        metavar="URL",
        help="A database, such as postgresql://user@host/name, through which equal commands on "
        "several machines share the study. [a file in its folder]",
    )
    parser.add_argument(
        "--metric",
        metavar="KEY",
        help="What to maximize: return, length or info/KEY. With a leading -, minimize. [return]",
    )
    parser.add_argument(
        "--eval-episodes", metavar="N", help=f"Episodes that score each policy. [{EVAL_EPISODES}]"
    )
    add_settings(parser, without=("metric", "stop_at", "eval_every", "eval_episodes"))


def run(arguments: argparse.Namespace) -> Outcome:
    """Check all the input, and then start the study or go on with it."""
    tune_config = _read_tune_config(arguments)
    config = _read_run_config(arguments)
    if isinstance(config.algorithm, Auto):
        config = _with_algorithm_for_env(config)
    search = _choose_search(arguments, config)
    out = Path(arguments.out).expanduser()
    require_extra("tune", "tune")

    from upslope.tuning.database import read_url
    from upslope.tuning.folder import experiment_of, open_study
    from upslope.tuning.trial import TrialTraining

    url = None if arguments.storage is None else read_url(arguments.storage)
    with interruptible():
        resolved_config, fingerprints = TrialTraining(config).check()
        searched_names = [dimension.name for dimension in search]
        defaults = settings_of(resolved_config.algorithm, searched_names)
        experiment = experiment_of(config, fingerprints, search)
        with open_study(out, url, experiment, search, defaults, config.seed) as study:
            results = _finish_study(study, config, tune_config, out)
    return _summarize(results, out)


def _read_tune_config(arguments: argparse.Namespace) -> TuneConfig:
    """Validate those of `--trials`, `--confirm` and `--jobs` that were given."""
    given = {}
    for name, value in given_arguments(arguments).items():
        if name in TuneConfig.model_fields:
            given[name] = value
    return TuneConfig(**given)


def _read_run_config(arguments: argparse.Namespace) -> RunConfig:
    """Return the settings that every trial starts from, as they will be saved."""
    config = config_from(arguments)
    if "eval_episodes" not in config.model_fields_set:
        config = config.replace(eval_episodes=EVAL_EPISODES)
    # This marks `steps` as given by the user. best.toml may leave out the settings that were not
    # given, and it should always record how long the trials trained.
    config = config.replace(steps=config.steps)
    config = recordable(config, config.env, config.network, config.init, config.eval_env)
    if config.env is None:
        raise InputError("Name an env, as in: upslope tune CartPole-v1 --out runs/study")
    return config.replace(ranks=None)


def _with_algorithm_for_env(config: RunConfig) -> RunConfig:
    """Put the algorithm that a run would choose in the place of `auto`, with nothing else set."""
    require_extra("tune", "tune")
    from upslope.tuning.trial import TrialTraining

    with interruptible():
        resolved_config, _ = TrialTraining(config).check()
    return with_chosen_algorithm(config, suits_geppo=isinstance(resolved_config.algorithm, GePPO))


def _choose_search(arguments: argparse.Namespace, config: RunConfig) -> list[Dimension]:
    """Return the user's `--search`, or else the usual one without the settings given as flags."""
    if arguments.search:
        return read_search(arguments.search, config.algorithm)
    return default_search(config.algorithm, fixed=given_arguments(arguments))


def _finish_study(
    study: "Study", config: RunConfig, tune_config: TuneConfig, out: Path
) -> "Results":
    """Run what is left of the study, and write its results. If it is cut short, its page is still
    written, with the trials so far."""
    from upslope.tuning.results import Results
    from upslope.tuning.scheduler import Scheduler
    from upslope.tuning.trial import TrialTraining
    from upslope.tuning.tuner import Tuner

    cores_per_run = getattr(config.algorithm, "workers", 1)  # Only A3C has several.
    jobs = tune_config.jobs or max(1, cores() // cores_per_run)
    say(_opening_line(study, out, jobs))
    try:
        with closing(Scheduler(TrialTraining(config), jobs)) as scheduler, progress_bar() as show:
            printer = _ProgressPrinter(study, config.goal, show)
            tuner = Tuner(study, scheduler, printer.update)
            conclusion = tuner.tune(tune_config.trials, tune_config.confirm)
    except BaseException:
        with suppress(Exception):  # A failure to write the page must not hide the first error.
            Results.of(config, study, conclusion=None).write(absolute(out))
        say("Every trial that has ended is saved. The same command goes on with the study.")
        raise
    results = Results.of(config, study, conclusion)
    results.write(absolute(out))
    return results


def _opening_line(study: "Study", out: Path, jobs: int) -> str:
    """Say which study starts or goes on, with how many jobs at a time, and what it searches."""
    ended_count = len(study.trials())
    verb = "Going on with" if ended_count or study.count_running() else "Starting"
    line = f"{verb} the study {study.name} in {out}"
    if ended_count:
        line += f" after {counted(ended_count, 'trial')}"
    search = " ".join(map(str, study.search))
    return f"{line}, {jobs} at a time, over {search}"


def _summarize(results: "Results", out: Path) -> Outcome:
    """Name a finished study's winner, give the verdict on it, and say how to train with it."""
    from upslope.tuning.results import BEST_CONFIG

    assert results.conclusion is not None
    winner = results.conclusion.winner
    config_file = out / BEST_CONFIG
    report = out / REPORT
    secrets = secret_flags(results.config.env_options)
    secrets += secret_flags(results.config.eval_env_options or {}, "--eval-env-option")

    lines = [
        f"The winner is trial {winner.number}: {_spell_settings(winner)}",
        f"{results.headline}: {results.details}",
    ]
    for error in results.conclusion.errors[:_ERRORS_SHOWN]:
        lines.append(f"A run after the search failed: {error}")
    lines.append(f"Report: {report}")
    lines.append(f"To train: {command_line('upslope', 'train', '--config', config_file, *secrets)}")
    paths = {"path": str(out), "config": str(config_file), "report": str(report)}
    return Outcome(paths | results.as_json(), "\n".join(lines))


class _ProgressPrinter:
    """Prints a line for each trial as it ends, and keeps the progress bar up to date."""

    def __init__(self, study: "Study", goal: Goal, show: ShowProgress) -> None:
        self._study = study
        self._goal = goal
        self._show = show
        self._announced = {trial.number for trial in study.trials()}
        self._last_shown: tuple[str, int] | None = None

    def update(self, stage: str, done: int, total: int) -> None:
        """Show that `done` of a stage's `total` runs have ended, unless that is shown already."""
        if self._last_shown == (stage, done):
            return
        self._last_shown = (stage, done)
        trials = self._study.trials()
        self._announce_new(trials)

        text = f"{stage} {done}/{total}"
        scores = [trial.rank.score for trial in trials if trial.state == "finished"]
        if scores:
            best_value = self._goal.sign * max(scores)  # A metric to minimize has negated scores.
            text += f"  best trial {figure(best_value)}"
        self._show(done, total, text)

    def _announce_new(self, trials: Sequence["Trial"]) -> None:
        """Print a line for each of these trials that has not had one."""
        for trial in trials:
            if trial.number not in self._announced:
                self._announced.add(trial.number)
                say(f"Trial {trial.number}, {_spell_settings(trial)}: {self._describe(trial)}")

    def _describe(self, trial: "Trial") -> str:
        """Give the trial's error, or else its value of the metric and whether it was pruned."""
        if trial.result.error:
            return trial.result.error
        text = f"{self._goal.name} {figure(self._goal.sign * trial.rank.score)}"
        if trial.result.pruned:
            text += ", pruned"
        return text


def _spell_settings(trial: "Trial") -> str:
    """Write a trial's settings, as in "epochs=4 lr=0.001"."""
    words = []
    for name, value in trial.settings.items():
        words.append(f"{name}={spell_value(value)}")
    if trial.is_default:
        words.append("(the defaults)")
    return " ".join(words)
