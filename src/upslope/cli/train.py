"""`upslope train`."""

import argparse
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from pydantic.fields import FieldInfo

from upslope.cli.loading import load_trainer
from upslope.cli.parsing import add_env_option
from upslope.cli.seeds import train_seeds
from upslope.cli.terminal import Outcome, say
from upslope.config.algorithms import ALGORITHMS, name_of
from upslope.config.file import read_config
from upslope.config.run import RunConfig, with_names
from upslope.errors import InputError
from upslope.ranks import joined
from upslope.signals import interruptible
from upslope.storage.folder import BEST, REPORT, RunFolder, fresh_folder, new_folder
from upslope.text import command_line, counted

if TYPE_CHECKING:
    from upslope.running import Prepared

SUMMARY = "Train a policy, and write a run folder."


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s ALGORITHM ENV [options]"
    # argparse would leave a second optional positional empty once a flag came between the two.
    for name, text in [
        ("algorithm", f"{', '.join(ALGORITHMS)}."),
        ("env", "A Gymnasium id, module:name or file.py:name."),
    ]:
        parser.add_argument(name, metavar=name.upper(), help=text).required = False
    parser.add_argument("--out", metavar="DIR", help="The run folder. [a fresh one under runs/]")
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="A TOML file of settings, such as a run's settings.toml. It may name the algorithm "
        "and the env. Arguments and flags override it.",
    )
    add_env_option(parser)
    parser.add_argument(
        "--seeds",
        nargs="+",
        metavar="N",
        help="Train a run for each of these seeds, side by side, and compare them.",
    )
    for name, field in RunConfig.model_fields.items():
        if field.description:
            _add_flag(parser, name, field, _spelled(field.default))
    group = parser.add_argument_group("algorithm settings")
    for name, fields in _algorithm_fields().items():
        _add_flag(group, name, next(iter(fields.values())), _defaults(fields))


def run(arguments: argparse.Namespace) -> Outcome | None:
    config = _config(arguments)
    if config.env is None:
        raise InputError("Name an env, as in: upslope train ppo CartPole-v1")
    if arguments.seeds and arguments.seed is not None:
        raise InputError("Give --seed for one run or --seeds for several, and not both.")
    title = f"{name_of(config.algorithm)}-{config.env.strip().rpartition(':')[2]}"
    request = with_names(config, config.env, config.network, config.init)
    with joined() as ranks, ExitStack() as stack:
        if arguments.seeds and ranks.count > 1:
            raise InputError("--seeds starts processes of its own. Run it without torchrun.")
        folder = None
        if ranks.first:
            out = arguments.out
            if out is None:
                out = stack.enter_context(fresh_folder(Path("runs"), title))
            if arguments.seeds:
                with interruptible():
                    return train_seeds(Path(out).expanduser(), request, arguments.seeds)
            folder = stack.enter_context(new_folder(Path(out).expanduser(), request))
        with interruptible():
            load_trainer()
            from upslope.running import prepare

            with prepare(config, config.env, config.network, config.init, ranks) as prepared:
                return train_in(folder, prepared)


def train_in(folder: RunFolder | None, prepared: "Prepared") -> Outcome | None:
    """Only the first rank has a folder, and the others have nothing to say."""
    from upslope.cli.terminal import showing_progress
    from upslope.running import execute

    config, state = prepared.config, prepared.state
    if folder is None:
        execute(prepared, None, None)
        return None
    if state.step == 0:
        say(
            f"Training {name_of(config.algorithm).upper()} on {prepared.envs.label} with the "
            f"{config.backend} learner{_helpers(config)}, into {folder.name}"
        )
    elif state.step < config.steps:
        say(f"Resuming {folder.name} from step {state.step:,} of {config.steps:,}")
    else:
        say(f"{folder.name} has finished. To extend it, give a new total with --steps.")
    with showing_progress(config.steps) as show:
        rows = execute(prepared, folder, show).metrics
    command: list[str | Path] = ["upslope", "eval", folder.name]
    if config.network is not None:
        command += ["--network", config.network]
    if state.best is not None:
        measure = "evaluation" if config.eval_every else "recent return"
        say(
            f"The best {measure} was {state.best.score:,.4g}, at step {state.best.step:,}. "
            f"That policy is {folder.name / BEST}."
        )
    return Outcome(
        {"path": str(folder.name), "backend": config.backend, **(rows[-1] if rows else {})},
        f"Trained for {counted(state.step, 'step')} in {state.seconds:.1f} s. "
        f"Report: {folder.name / REPORT}\n"
        f"To score it: {command_line(*command)}",
    )


def _helpers(config: RunConfig) -> str:
    counts = {"rank": config.ranks or 0, "env worker": int(config.algorithm.env_workers)}
    place = "" if config.device == "cpu" else f" on {config.device}"
    return place + "".join(f", {counted(count, name)}" for name, count in counts.items() if count)


def _config(arguments: argparse.Namespace) -> RunConfig:
    flat = {} if arguments.config is None else read_config(Path(arguments.config).expanduser())
    names = {*RunConfig.model_fields, *_algorithm_fields()}
    flat |= {k: value for k, value in vars(arguments).items() if k in names and value is not None}
    if arguments.hidden is not None:
        flat["hidden"] = " ".join(arguments.hidden)
    flat["env_options"] = flat.get("env_options", {}) | dict(arguments.env_option)
    if "algorithm" not in flat:
        raise InputError("Name an algorithm and an env, as in: upslope train ppo CartPole-v1")
    return RunConfig.from_flat(flat)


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
