"""`upslope resume`: continues one run, or all the runs that `--seeds` began."""

import argparse
from pathlib import Path

from upslope.cli.parsing import add_env_option, add_eval_env_option, add_wrapper
from upslope.cli.resuming import ResumeFlags, resume_with_progress
from upslope.cli.seeds import resume_seeds, seed_folder_names
from upslope.cli.summary import summarize
from upslope.cli.terminal import Outcome
from upslope.parallel.ranks import process_group
from upslope.signals import interruptible

SUMMARY = "Continue a run that stopped, or extend one that has finished."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR", help="A run folder, or one that --seeds wrote.")
    parser.add_argument("--steps", metavar="N", help="A new total of env steps. [the run's own]")
    parser.add_argument("--env", help="The env, if it has moved or had no name. [the run's own]")
    add_env_option(parser)
    parser.add_argument(
        "--eval-env", help="The evaluation env, if it has moved or had no name. [the run's own]"
    )
    add_eval_env_option(parser)
    add_wrapper(parser, "the run's own")
    parser.add_argument(
        "--network",
        metavar="FILE.py:NAME",
        help="Your network, if it has moved or had no name. [the run's own]",
    )


def run(arguments: argparse.Namespace) -> Outcome | None:
    """Resume what the folder holds. Under `torchrun`, only the first process has an outcome."""
    path = Path(arguments.path).expanduser()
    overrides = ResumeFlags(
        steps=arguments.steps,
        env=arguments.env,
        network=arguments.network,
        wrappers=arguments.wrappers,
        env_options=dict(arguments.env_option),
        eval_env=arguments.eval_env,
        eval_env_options=dict(arguments.eval_env_option),
    )
    seed_names = seed_folder_names(path)
    with process_group() as ranks, interruptible():
        if seed_names and ranks.count == 1:
            return resume_seeds(path, seed_names, overrides)
        return summarize(resume_with_progress(path, overrides, ranks))
