"""`upslope tune`."""

import argparse
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from upslope.cli.terminal import Outcome, progress_bar, say
from upslope.cli.train import add_settings, config_from
from upslope.config.env_options import secret_flags
from upslope.config.run import RunConfig, TuneConfig, recordable
from upslope.errors import InputError
from upslope.extras import require_extra
from upslope.files import absolute
from upslope.parallel.processes import cores
from upslope.signals import interruptible
from upslope.storage.folder import REPORT
from upslope.text import command_line, counted, figure
from upslope.tuning.search import default_search, read_search, settings_of, typed

if TYPE_CHECKING:
    from upslope.tuning.study import Study, Trial

SUMMARY = "Search for settings that beat the defaults, and confirm them on fresh seeds."

EVAL_EPISODES = 48


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s ALGORITHM ENV --trials N --steps N --out DIR [options]"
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
    flags = {name: value for name, value in vars(arguments).items() if value is not None}
    limits = TuneConfig(**{name: flags[name] for name in TuneConfig.model_fields if name in flags})
    config = _config(arguments)
    algorithm, out = config.algorithm, Path(arguments.out).expanduser()
    words = arguments.search
    search = read_search(words, algorithm) if words else default_search(algorithm, fixed=flags)
    require_extra("tune", "tune")

    from upslope.tuning.database import read_url
    from upslope.tuning.folder import experiment_of, open_study
    from upslope.tuning.pool import worker_pool
    from upslope.tuning.results import BEST_CONFIG, Results
    from upslope.tuning.trial import Training
    from upslope.tuning.tuner import Tuner

    url = None if arguments.storage is None else read_url(arguments.storage)
    jobs = limits.jobs or max(1, cores() // getattr(algorithm, "workers", 1))
    with interruptible(), ExitStack() as stack:
        resolved, fingerprints = (objective := Training(config)).check()
        defaults = settings_of(resolved.algorithm, [each.name for each in search])
        experiment = experiment_of(config, fingerprints, search)
        study = stack.enter_context(open_study(out, url, experiment, search, defaults, config.seed))
        say(_opening_line(study, out, jobs))
        try:
            with worker_pool(objective, jobs) as pool, _showing_progress(config, study) as show:
                conclusion = Tuner(study, pool, show).tune(limits.trials, limits.confirm)
        except BaseException:
            with suppress(Exception):  # The first error says more.
                Results.of(config, study, None).write(absolute(out))
            say("Every trial that has ended is saved. The same command goes on with the study.")
            raise
        (results := Results.of(config, study, conclusion)).write(absolute(out))

    winner, files = conclusion.winner, {"config": out / BEST_CONFIG, "report": out / REPORT}
    flags_to_train: list[str | Path] = [
        "--config",
        files["config"],
        *secret_flags(config.env_options),
    ]
    lines = [
        f"The winner is trial {winner.number}: {_spelled(winner)}",
        f"{results.headline}: {results.details}",
        *(f"A run after the search failed: {error}" for error in conclusion.errors[:3]),
        f"Report: {files['report']}",
        f"To train: {command_line('upslope', 'train', *flags_to_train)}",
    ]
    paths = {"path": str(out)} | {kind: str(file) for kind, file in files.items()}
    return Outcome(paths | results.as_json(), "\n".join(lines))


def _config(arguments: argparse.Namespace) -> RunConfig:
    config = config_from(arguments)
    if "eval_episodes" not in config.model_fields_set:
        config = config.replace(eval_episodes=EVAL_EPISODES)
    config = config.replace(steps=config.steps)  # Counts as given, so best.toml always has it.
    config = recordable(config, config.env, config.network, config.init)
    if config.env is None:
        raise InputError("Name an env, as in: upslope tune ppo CartPole-v1 --out runs/study")
    return config.replace(ranks=None)


def _opening_line(study: "Study", out: Path, jobs: int) -> str:
    count = len(study.trials())
    verb = "Going on with" if count or study.count_running() else "Starting"
    after = f" after {counted(count, 'trial')}" * bool(count)
    search = " ".join(map(str, study.search))
    return f"{verb} the study {study.name} in {out}{after}, {jobs} at a time, over {search}"


@contextmanager
def _showing_progress(
    config: RunConfig, study: "Study"
) -> Iterator[Callable[[str, int, int], None]]:
    """A line for each trial as it ends, and on a terminal a bar too."""
    goal, told, shown = config.goal, {trial.number for trial in study.trials()}, None

    def on_progress(stage: str, done: int, total: int) -> None:
        nonlocal shown
        if shown == (stage, done):
            return
        shown, trials = (stage, done), study.trials()
        for trial in trials:
            if trial.number not in told:
                told.add(trial.number)
                score = f"{goal.name} {figure(goal.sign * trial.rank[1])}"
                outcome = trial.result.error or f"{score}{', pruned' * trial.result.pruned}"
                say(f"Trial {trial.number}, {_spelled(trial)}: {outcome}")
        scores = [trial.rank[1] for trial in trials if trial.state == "finished"]
        best = f"  best trial {figure(goal.sign * max(scores))}" if scores else ""
        show(done, total, f"{stage} {done}/{total}{best}")

    with progress_bar() as show:
        yield on_progress


def _spelled(trial: "Trial") -> str:
    text = " ".join(f"{name}={typed(value)}" for name, value in trial.settings.items())
    return text + " (the defaults)" * trial.is_default
