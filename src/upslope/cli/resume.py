"""`upslope resume`."""

import argparse
import json
import os
from pathlib import Path
from typing import Any

import upslope
from upslope.cli.parsing import add_env_option, add_wrapper
from upslope.cli.seeds import SEED_WORKER, train_together
from upslope.cli.terminal import Outcome, showing_progress
from upslope.cli.train import summary
from upslope.config.env_options import restored
from upslope.parallel.ranks import process_group
from upslope.signals import interruptible, stop_when_input_closes
from upslope.storage.folder import REPORT, holds_run, read_run_config, require_own_page

SUMMARY = "Continue a run that stopped, or extend one that has finished."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", help="A run folder, or one that --seeds wrote.")
    parser.add_argument("--steps", metavar="N", help="A new total of env steps. [the run's own]")
    parser.add_argument("--env", help="The env, if it has moved or had no name. [the run's own]")
    add_env_option(parser)
    add_wrapper(parser, "the run's own")
    parser.add_argument(
        "--network",
        metavar="FILE.py:NAME",
        help="Your network, if it has moved or had no name. [the run's own]",
    )


def run(arguments: argparse.Namespace) -> Outcome | None:
    options = dict(arguments.env_option)
    if from_parent := os.environ.pop(SEED_WORKER, None):
        options |= restored(json.loads(from_parent))
        stop_when_input_closes()
    path = Path(arguments.path).expanduser()
    seeds = [] if holds_run(path) else sorted(filter(holds_run, path.glob("seed-*")))
    with process_group() as ranks, interruptible():
        if seeds and ranks.count == 1:
            require_own_page(path / REPORT)
            return train_together(path, seeds, _flags(arguments), options)
        found: Any = ranks.first and read_run_config(path)
        config = ranks.gather(found)[0]  # The other ranks may not see the folder.
        steps = None if arguments.steps is None else config.replace(steps=arguments.steps).steps
        with showing_progress(steps or config.steps) as show:
            run = upslope.resume(
                path,
                steps=steps,
                env=arguments.env,
                network=arguments.network,
                env_options=config.env_options | options,
                wrappers=arguments.wrappers,
                on_update=show if ranks.first else None,
            )
        return summary(run)


def _flags(arguments: argparse.Namespace) -> list[str]:
    given = {name: vars(arguments)[name] for name in ("steps", "env", "network")}
    flags = [f"--{name}={value}" for name, value in given.items() if value is not None]
    if arguments.wrappers is not None:
        flags += [f"--wrapper={name}" for name in arguments.wrappers or ["none"]]
    return flags
