"""`upslope resume`."""

import argparse
import os
from contextlib import nullcontext
from pathlib import Path
from typing import Any

from upslope.cli.loading import load_trainer
from upslope.cli.parsing import add_env_option
from upslope.cli.seeds import SEED_WORKER, train_together
from upslope.cli.terminal import Outcome
from upslope.cli.train import train_in
from upslope.ranks import joined
from upslope.signals import interruptible, stop_when_input_closes
from upslope.storage.folder import holds_run, old_folder

SUMMARY = "Go on with a run that stopped, or extend one that has finished."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", help="The run folder, or that of --seeds.")
    parser.add_argument("--steps", metavar="N", help="A new total of env steps. [the run's own]")
    parser.add_argument("--env", help="The env, if it has moved or had no name. [the run's own]")
    add_env_option(parser)
    parser.add_argument(
        "--network", metavar="FILE.py:NAME", help="Your own network, likewise. [the run's own]"
    )


def run(arguments: argparse.Namespace) -> Outcome | None:
    if os.environ.pop(SEED_WORKER, None):
        stop_when_input_closes()
    path = Path(arguments.path).expanduser()
    seeds = [] if holds_run(path) else sorted(filter(holds_run, path.glob("seed-*")))

    def options(recorded: dict[str, Any]) -> dict[str, Any]:
        return recorded | dict(arguments.env_option)

    with joined() as ranks:
        if seeds and ranks.count == 1:
            with interruptible():
                return train_together(path, seeds, _flags(arguments))
        with old_folder(path) if ranks.first else nullcontext() as folder, interruptible():
            load_trainer()
            from upslope.running import prepare_again

            with prepare_again(
                folder, ranks, arguments.steps, arguments.env, options, arguments.network
            ) as prepared:
                return train_in(folder, prepared)


def _flags(arguments: argparse.Namespace) -> list[str]:
    given = {name: vars(arguments)[name] for name in ("steps", "env", "network")}
    flags = [f"--{name}={value}" for name, value in given.items() if value is not None]
    return flags + [f"--env-option={key}={value!r}" for key, value in arguments.env_option]
