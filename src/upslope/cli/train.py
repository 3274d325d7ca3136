"""`upslope train`."""

import argparse
from collections.abc import Collection
from contextlib import ExitStack
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

import upslope
from upslope.cli.parsing import add_env_option, add_wrapper
from upslope.cli.seeds import train_seeds
from upslope.cli.terminal import Outcome, showing_progress
from upslope.config.algorithms import ALGORITHMS, name_of
from upslope.config.env_options import secret_flags
from upslope.config.file import read_config
from upslope.config.run import RunConfig, recordable, wrapper_flags
from upslope.errors import InputError
from upslope.files import absolute
from upslope.parallel.ranks import process_group, resolve_ranks
from upslope.signals import interruptible
from upslope.storage.folder import (
    BEST,
    REPORT,
    fresh_folder,
    is_record_of_a_run,
    require_own_page,
    require_trusted_run,
)
from upslope.text import command_line, counted

SUMMARY = "Train a policy, and write a run folder."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s ALGORITHM ENV [options]"
    parser.add_argument("--out", metavar="DIR", help="The run folder. [a fresh one under runs/]")
    parser.add_argument(
        "--seeds",
        nargs="+",
        metavar="N",
        help="Train a run for each of these seeds, side by side, and compare them.",
    )
    add_settings(parser)


def add_settings(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    """The arguments that `config_from` reads."""
    # argparse would leave a second optional positional empty once a flag came between the two.
    for name, text in [
        ("algorithm", f"{', '.join(ALGORITHMS)}."),
        ("env", "A Gymnasium id, module:name or file.py:name."),
    ]:
        parser.add_argument(name, metavar=name.upper(), help=text).required = False
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="A TOML file of settings, such as a run's settings.toml. It may name the algorithm "
        "and the env. Arguments and flags override it.",
    )
    add_env_option(parser)
    add_wrapper(parser, "those in the config file")
    for name, field in RunConfig.model_fields.items():
        if field.description and name not in without:
            _add_flag(parser, name, field, _spelled(field.default))
    group = parser.add_argument_group("algorithm settings")
    for name, fields in _algorithm_fields().items():
        _add_flag(group, name, next(iter(fields.values())), _defaults(fields))


def run(arguments: argparse.Namespace) -> Outcome | None:
    config = config_from(arguments)
    if config.env is None:
        raise InputError("Name an env, as in: upslope train ppo CartPole-v1")
    if arguments.seeds and arguments.seed is not None:
        raise InputError("Give --seed for one run or --seeds for several, and not both.")
    title = f"{name_of(config.algorithm)}-{config.env.strip().rpartition(':')[2]}"
    with process_group() as ranks, ExitStack() as stack:
        if arguments.seeds and ranks.count > 1:
            raise InputError("--seeds starts processes of its own. Run it without torchrun.")
        out = arguments.out
        if out is None and ranks.first:
            out = stack.enter_context(fresh_folder(Path("runs"), title))
        stack.enter_context(interruptible())
        if arguments.seeds:
            require_own_page(Path(out).expanduser() / REPORT)
            request = recordable(config, config.env, config.network, config.init)
            return train_seeds(Path(out).expanduser(), request, arguments.seeds)
        resolve_ranks(config, ranks)  # It warns if a config file is from another number of ranks.
        settings = {name: value for name, value in config if name != "ranks"}
        with showing_progress(config.steps) as show:
            run = upslope.train(**settings, out=out, on_update=show if ranks.first else None)
        return summary(run)


def summary(run: "upslope.Run") -> Outcome | None:
    """Under `torchrun`, only the first rank has a folder, and the others print nothing."""
    from upslope.report.learning import NO_VERDICT, check_command, final_sampling_gap, learning_of
    from upslope.report.run_data import read_run_data

    if run.path is None:
        return None
    record, last = read_run_data(absolute(run.path)), run.metrics[-1] if run.metrics else {}
    config, learning = record.config, learning_of(record)
    verdict = f"{learning.headline}: {learning.details}" if learning else NO_VERDICT
    if learning and learning.needs_check:
        verdict += f" To find out why: {check_command(config)}"
    if gap := final_sampling_gap(record):
        verdict = f"{gap}\n{verdict}"
    command: list[str | Path] = ["upslope", "eval", run.path]
    if config.has_goal:  # A policy file alone imports nothing, so its code has to be named.
        command = ["upslope", "eval", run.path / BEST, *wrapper_flags(config.wrappers)]
        if config.env is not None and ":" in config.env:
            command += ["--env", config.env]
    if config.network is not None:
        command += ["--network", config.network]
    command += secret_flags(config.env_options)
    took = f" in {last['seconds']:.1f} s" if "seconds" in last else ""
    return Outcome(
        {
            "path": str(run.path),
            "backend": config.backend,
            **last,
            "learning": learning and learning.as_json(),
        },
        f"Trained for {counted(last.get('step', config.steps), 'step')}{took}. "
        f"Report: {run.path / REPORT}\nTo score it: {command_line(*command)}\n{verdict}",
    )


def config_from(arguments: argparse.Namespace) -> RunConfig:
    file = None if arguments.config is None else Path(arguments.config).expanduser()
    flat = {} if file is None else read_config(file)
    names = {*RunConfig.model_fields, *_algorithm_fields()}
    flat |= {k: value for k, value in vars(arguments).items() if k in names and value is not None}
    if arguments.hidden is not None:
        flat["hidden"] = " ".join(arguments.hidden)
    flat["env_options"] = flat.get("env_options", {}) | dict(arguments.env_option)
    if "algorithm" not in flat:
        raise InputError("Name an algorithm and an env, as in: upslope train ppo CartPole-v1")
    config = RunConfig.from_flat(flat)
    if file is not None and is_record_of_a_run(file):
        require_trusted_run(
            file.parent,
            config.env if arguments.env is None else None,
            config.wrappers if arguments.wrappers is None else (),
            config.network if arguments.network is None else None,
        )
    return config


def _algorithm_fields() -> dict[str, dict[str, FieldInfo]]:
    """For each setting, its field in each algorithm that has it."""
    fields: dict[str, dict[str, FieldInfo]] = {}
    for title, kind in ALGORITHMS.items():
        for name, field in kind.model_fields.items():
            fields.setdefault(name, {})[title] = field
    return fields


def _add_flag(parser: argparse._ActionsContainer, name: str, field: FieldInfo, note: str) -> None:
    form: dict[str, Any] = {"metavar": "N" if isinstance(field.default, int) else "X"}
    if isinstance(field.default, bool):
        form = {"action": argparse.BooleanOptionalAction}
    elif isinstance(field.default, tuple):
        form = {"nargs": "*", "metavar": "N"}
    parser.add_argument(f"--{name.replace('_', '-')}", help=f"{field.description} [{note}]", **form)


def _defaults(fields: dict[str, FieldInfo]) -> str:
    values = {title: _spelled(field.default) for title, field in fields.items()}
    if len(values) == len(ALGORITHMS) and len(set(values.values())) == 1:
        return values.popitem()[1]
    return ", ".join(f"{title}: {value}" for title, value in values.items())


def _spelled(value: object) -> str:
    return " ".join(map(str, value)) if isinstance(value, tuple) else str(value).lower()
