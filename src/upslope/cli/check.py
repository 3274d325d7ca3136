"""`upslope check`."""

import argparse
import sys
from pathlib import Path
from typing import Any

import upslope
from upslope.cli.doctor import outcome_of
from upslope.cli.parsing import add_env_option, add_wrapper, positive
from upslope.cli.terminal import Outcome, say
from upslope.config.run import UNNAMED
from upslope.errors import InputError
from upslope.storage.folder import holds_run, read_run_config, require_trusted_run
from upslope.text import counted

SUMMARY = "Experiment on an env, and name what keeps an agent from learning it."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "env", metavar="ENV", help="A Gymnasium id, module:name, file.py:name, or a run folder."
    )
    add_env_option(parser)
    add_wrapper(parser, "none, or the run's own")
    parser.add_argument(
        "--seconds", type=positive, default=30, metavar="N", help="The time limit. [30]"
    )
    parser.add_argument("--no-train", action="store_true", help="Leave out the short training.")


def run(arguments: argparse.Namespace) -> Outcome:
    env, options, wrappers = arguments.env, dict[str, Any](), list[str]()
    if holds_run(folder := Path(env).expanduser()):
        env, options, wrappers = _recorded(folder, arguments.wrappers)
    if sys.stderr.isatty():
        say(f"Checking {env} for up to {counted(arguments.seconds, 'second')}...")
    report = upslope.check(
        env,
        env_options=options | dict(arguments.env_option),
        wrappers=wrappers if arguments.wrappers is None else arguments.wrappers,
        seconds=arguments.seconds,
        train=not arguments.no_train,
    )
    return outcome_of(report)


def _recorded(folder: Path, given: list[str] | None) -> tuple[str, dict[str, Any], list[str]]:
    config = read_run_config(folder)
    if config.env is None or (given is None and UNNAMED in config.wrappers):
        raise InputError(
            f"The env of {folder}, or a wrapper of it, was a Python object. Name them, as in: "
            "upslope check file.py:MyEnv --wrapper file.py:MyWrapper"
        )
    require_trusted_run(folder, config.env, config.wrappers if given is None else ())
    return config.env, config.env_options, list(config.wrappers)
