"""`upslope train`: trains one run, or with `--seeds`, several side by side."""

import argparse
from contextlib import ExitStack
from pathlib import Path

import upslope
from upslope.cli.seeds import train_seeds
from upslope.cli.settings import add_settings, config_from
from upslope.cli.summary import summarize
from upslope.cli.terminal import Outcome, training_progress
from upslope.config.algorithms import Auto, name_of
from upslope.config.run import RunConfig
from upslope.errors import InputError
from upslope.parallel.ranks import Ranks, process_group, resolve_ranks
from upslope.signals import interruptible
from upslope.storage.folder import fresh_folder

SUMMARY = "Train a policy, and write a run folder."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s [ALGORITHM] ENV [options]"
    parser.add_argument("--out", metavar="DIR", help="The run folder. [a fresh one under runs/]")
    parser.add_argument(
        "--seeds",
        nargs="+",
        metavar="N",
        help="Train a run for each of these seeds, side by side, and compare them.",
    )
    add_settings(parser)


def run(arguments: argparse.Namespace) -> Outcome | None:
    """Train as the arguments say. Under `torchrun`, each of its processes, or *ranks*, runs this,
    and only the first has a folder and an outcome."""
    config = config_from(arguments)
    if config.env is None:
        raise InputError("Name an env, as in: upslope train CartPole-v1")
    if arguments.seeds and arguments.seed is not None:
        raise InputError("Give --seed for one run or --seeds for several, and not both.")

    with process_group() as ranks, ExitStack() as stack:
        if arguments.seeds and ranks.count > 1:
            raise InputError("--seeds starts processes of its own. Run it without torchrun.")
        out = arguments.out
        if out is None and ranks.is_first:
            title = config.env.strip().rpartition(":")[2]
            if not isinstance(config.algorithm, Auto):
                title = f"{name_of(config.algorithm)}-{title}"
            out = stack.enter_context(fresh_folder(Path("runs"), title))
        with interruptible():
            if arguments.seeds:
                return train_seeds(Path(out).expanduser(), config, arguments.seeds)
            return _train_one(out, config, ranks)


def _train_one(out: str | Path | None, config: RunConfig, ranks: Ranks) -> Outcome | None:
    """Train a single run, with its progress shown, and summarize it."""
    # `ranks` is only a record of how many processes an earlier run had, and is no argument of
    # `upslope.train`. Before it is dropped, this call warns if the number is different now.
    resolve_ranks(config, ranks)
    settings = dict(config)
    del settings["ranks"]
    with training_progress(config.steps) as show_row:
        on_update = show_row if ranks.is_first else None
        finished_run = upslope.train(**settings, out=out, on_update=on_update)
    return summarize(finished_run)
