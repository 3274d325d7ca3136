"""`upslope check`: runs the env rules on an env, or on the env of a run."""

import argparse
import sys
from pathlib import Path

import upslope
from upslope.cli.doctor import outcome_of
from upslope.cli.parsing import add_env_option, add_wrapper, positive_number
from upslope.cli.terminal import Outcome, say
from upslope.config.run import UNNAMED, RunConfig
from upslope.errors import InputError
from upslope.portable.wording import counted
from upslope.storage.folder import holds_run, read_run_config, require_trusted_run

SUMMARY = "Experiment on an env, and name what keeps an agent from learning it."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "env", metavar="ENV", help="A Gymnasium id, module:name, file.py:name, or a run folder."
    )
    add_env_option(parser)
    add_wrapper(parser, "none, or the run's own")
    parser.add_argument(
        "--seconds", type=positive_number, default=30, metavar="N", help="The time limit. [30]"
    )
    parser.add_argument("--no-train", action="store_true", help="Leave out the short training.")


def run(arguments: argparse.Namespace) -> Outcome:
    """Check the env. A run folder stands for the run's env, with its options and its wrappers."""
    env = arguments.env
    options = dict(arguments.env_option)
    wrappers = arguments.wrappers
    folder = Path(env).expanduser()
    if holds_run(folder):
        config = _read_usable_config(folder, needs_wrappers=wrappers is None)
        env = config.env
        options = config.env_options | options
        if wrappers is None:
            wrappers = list(config.wrappers)

    if sys.stderr.isatty():
        say(f"Checking {env} for up to {counted(arguments.seconds, 'second')}...")
    report = upslope.check(
        env,
        env_options=options,
        wrappers=wrappers or [],
        seconds=arguments.seconds,
        train=not arguments.no_train,
    )
    return outcome_of(report)


def _read_usable_config(folder: Path, needs_wrappers: bool) -> RunConfig:
    """Return the config of the run in the folder, if its env can be made from that config.

    Raises `InputError` if the env was a Python object and so has no name, or if making it would
    import code that the user has not trusted. With `needs_wrappers`, the same goes for the run's
    wrappers.
    """
    config = read_run_config(folder)
    wrappers = config.wrappers if needs_wrappers else ()
    if config.env is None or UNNAMED in wrappers:
        raise InputError(
            f"The env of {folder}, or a wrapper of it, was a Python object. Name them, as in: "
            "upslope check file.py:MyEnv --wrapper file.py:MyWrapper"
        )
    require_trusted_run(folder, config.env, wrappers)
    return config
