"""A run's settings as the arguments of `train` and `tune`. The flags are made from the fields of
`RunConfig` and of the algorithms, whose descriptions are their help."""

import argparse
from collections.abc import Collection
from pathlib import Path
from typing import Any

from pydantic.fields import FieldInfo

from upslope.cli.parsing import add_env_option, add_eval_env_option, add_wrapper
from upslope.config.algorithms import ALGORITHMS, AUTO
from upslope.config.file import read_config
from upslope.config.run import RunConfig
from upslope.storage.folder import is_record_of_a_run, require_trusted_run


def add_settings(parser: argparse.ArgumentParser, without: Collection[str] = ()) -> None:
    """Add the arguments that `config_from` reads, apart from the run's settings in `without`."""
    algorithm = parser.add_argument(
        "algorithm",
        metavar="ALGORITHM",
        help=f"{', '.join(ALGORITHMS)}. Left out, it is geppo or ppo, whichever suits the env.",
    )
    env = parser.add_argument(
        "env", metavar="ENV", help="A Gymnasium id, module:name or file.py:name."
    )
    # Both are optional, since a config file may name them. The usual way to say so is nargs="?",
    # but argparse would then leave ENV empty if a flag came between ALGORITHM and ENV.
    algorithm.required = False
    env.required = False
    parser.add_argument(
        "--config",
        metavar="FILE",
        help="A TOML file of settings, such as a run's settings.toml. It may name the algorithm "
        "and the env. Arguments and flags override it.",
    )
    add_env_option(parser)
    add_eval_env_option(parser)
    add_wrapper(parser, "those in the config file")
    for name, field in RunConfig.model_fields.items():
        # A field without a description, such as `env` or `ranks`, gets no flag of its own name.
        if field.description and name not in without:
            _add_flag(parser, name, field, _spell_default(field))

    group = parser.add_argument_group("algorithm settings")
    for name, field_by_algorithm in _algorithm_fields().items():
        # Every algorithm describes a shared setting in the same words, so any one field will do.
        first_field = next(iter(field_by_algorithm.values()))
        _add_flag(group, name, first_field, _spell_defaults(field_by_algorithm))


def config_from(arguments: argparse.Namespace) -> RunConfig:
    """Build a run's config from any `--config` file, overridden by the other arguments."""
    _take_lone_word_for_env(arguments)
    if arguments.config is None:
        return _with_arguments({}, arguments)
    file = Path(arguments.config).expanduser()
    config = _with_arguments(read_config(file), arguments)
    if is_record_of_a_run(file):
        _require_trust_in_recorded_code(file.parent, config, arguments)
    return config


def _take_lone_word_for_env(arguments: argparse.Namespace) -> None:
    """Move a single word from ALGORITHM to ENV, unless it is the name of an algorithm."""
    if arguments.algorithm is None or arguments.env is not None:
        return
    if arguments.algorithm.strip().casefold() not in (*ALGORITHMS, AUTO):
        arguments.env = arguments.algorithm
        arguments.algorithm = None


def given_arguments(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the arguments that have a value, by name. A setting's flag has none unless given."""
    return {name: value for name, value in vars(arguments).items() if value is not None}


def _with_arguments(from_file: dict[str, Any], arguments: argparse.Namespace) -> RunConfig:
    """Validate a file's settings, each replaced by the argument of its name if that was given."""
    settings = dict(from_file)
    setting_names = RunConfig.model_fields.keys() | _algorithm_fields().keys()
    for name, value in given_arguments(arguments).items():
        if name in setting_names:
            settings[name] = value
    if arguments.hidden is not None:  # As one text, since a word may be `64,64` or `64x64`.
        settings["hidden"] = " ".join(arguments.hidden)
    settings["env_options"] = from_file.get("env_options", {}) | dict(arguments.env_option)
    if arguments.eval_env_option:
        eval_options = from_file.get("eval_env_options", {})
        settings["eval_env_options"] = eval_options | dict(arguments.eval_env_option)
    return RunConfig.from_flat(settings)


def _require_trust_in_recorded_code(
    folder: Path, config: RunConfig, arguments: argparse.Namespace
) -> None:
    """Refuse code that only a run's folder names, unless the user trusts that folder. Code that
    the arguments name is the user's own choice."""
    recorded: dict[str, Any] = {}
    for name in "env", "wrappers", "network", "eval_env", "init":
        if getattr(arguments, name) is None:
            recorded[name] = getattr(config, name)
    require_trusted_run(folder, **recorded)


def _algorithm_fields() -> dict[str, dict[str, FieldInfo]]:
    """Return each setting's field in every algorithm that has it, as in `fields["lr"]["ppo"]`."""
    fields: dict[str, dict[str, FieldInfo]] = {}
    for algorithm_name, settings_class in ALGORITHMS.items():
        for name, field in settings_class.model_fields.items():
            fields.setdefault(name, {})[algorithm_name] = field
    return fields


def _add_flag(
    parser: argparse._ActionsContainer, name: str, field: FieldInfo, default_text: str
) -> None:
    """Add a setting's flag, in the form that suits the type of its default."""
    flag = "--" + name.replace("_", "-")
    help_text = f"{field.description} [{default_text}]"
    if isinstance(field.default, bool):
        parser.add_argument(flag, help=help_text, action=argparse.BooleanOptionalAction)
    elif isinstance(field.default, tuple):
        parser.add_argument(flag, help=help_text, metavar="N", nargs="*")
    elif isinstance(field.default, int):
        parser.add_argument(flag, help=help_text, metavar="N")
    else:
        parser.add_argument(flag, help=help_text, metavar="X")


def _spell_defaults(field_by_algorithm: dict[str, FieldInfo]) -> str:
    """Write a setting's default once if every algorithm has the same, and otherwise for each that
    has the setting, as in "a2c: 16, ppo: 64"."""
    distinct_defaults = set()
    labelled_defaults = []
    for algorithm_name, field in field_by_algorithm.items():
        default = _spell_default(field)
        distinct_defaults.add(default)
        labelled_defaults.append(f"{algorithm_name}: {default}")
    if len(field_by_algorithm) == len(ALGORITHMS) and len(distinct_defaults) == 1:
        return distinct_defaults.pop()
    return ", ".join(labelled_defaults)


def _spell_default(field: FieldInfo) -> str:
    """Write the field's default as it would be typed after its flag."""
    if isinstance(field.default, tuple):
        return " ".join(map(str, field.default))
    return str(field.default).lower()
