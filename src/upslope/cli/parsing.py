"""What the subcommands' parsers share. Settings stay text here, for `upslope.config` to read."""

import argparse
import math
import os
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, NoReturn

from upslope.cli.terminal import say
from upslope.config.env_options import AMBIGUOUS_WORDS, literal
from upslope.config.foreign_names import advise_on_foreign_name
from upslope.config.validation import has_thousands_comma, has_thousands_dot
from upslope.errors import InputError, did_you_mean


class Parser(argparse.ArgumentParser):
    """A parser that refuses with one line, and not with the usage of thirty flags."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        # Before Python 3.14, argparse takes -1e-3 for a flag and reports a missing value.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Parse as argparse does, but refuse an unknown flag with advice on what was meant.

        `upslope doctor` also takes the arguments of the user's script, as in `upslope doctor
        train.py --seconds 5 -- --lr 0.1`. Those are collected in the namespace's `arguments`.
        """
        if args is None:
            return super().parse_known_args(args, namespace)
        words = _join_metric_to_its_value(list(args))
        before_dashes, after_dashes = _split_at_dashes(words)
        # The top-level parser does not know the subcommands' flags, so it leaves the check to them.
        is_subcommand = self._subparsers is None
        if is_subcommand:
            self._refuse_unknown_flags(before_dashes)
        takes_script_arguments = self.get_default("arguments") is not None
        if not takes_script_arguments:
            return super().parse_known_args(words, namespace)

        # Once a flag has followed the script's name, argparse assigns no more words to `arguments`.
        # It returns them as left over, so they are added here.
        namespace, left_over = super().parse_known_args(before_dashes, namespace)
        for word in left_over:
            if re.match("-[a-zA-Z]", word):
                raise InputError(f"There is no flag {word}. {self.epilog}")
        namespace.arguments = namespace.arguments + left_over + after_dashes
        return namespace, []

    def _refuse_unknown_flags(self, words: list[str]) -> None:
        """Raise `InputError` for the first `--flag` that this parser does not have."""
        for word in words:
            flag = word.partition("=")[0]
            if flag.startswith("--") and flag not in self._option_string_actions:
                message = f"There is no flag {flag}.{self._advise_on(flag)}"
                if self.epilog:
                    message += f" {self.epilog}"
                raise InputError(message)

    def _advise_on(self, unknown_flag: str) -> str:
        """Return a sentence, with a leading space, that helps to find the flag that was meant."""
        known_flags = self._option_string_actions
        takes_settings = "--lr" in known_flags  # As `train` and `tune` do.
        if takes_settings and (advice := advise_on_foreign_name(unknown_flag, as_flag=True)):
            return advice
        if advice := did_you_mean(unknown_flag, known_flags, cutoff=0.7):
            return advice
        return f" See `{self.prog} --help`."


def _split_at_dashes(words: list[str]) -> tuple[list[str], list[str]]:
    """Return the words before the first `--`, and those after it."""
    if "--" not in words:
        return words, []
    index = words.index("--")
    return words[:index], words[index + 1 :]


def _join_metric_to_its_value(words: list[str]) -> list[str]:
    """Turn `--metric -length` into `--metric=-length`. Argparse would take the value for a flag."""
    joined: list[str] = []
    for word in words:
        follows_metric = bool(joined) and joined[-1] == "--metric"
        starts_with_one_dash = re.match("-[^-]", word)
        is_for_a_script = "--" in joined
        if follows_metric and starts_with_one_dash and not is_for_a_script:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def add_policy(parser: argparse.ArgumentParser) -> None:
    """Add the arguments that name a saved policy: `path` and `--network`."""
    parser.add_argument("path", metavar="DIR_OR_POLICY", help="A run folder or a policy file.")
    parser.add_argument(
        "--network", metavar="FILE.py:NAME", help="Your own network, if the policy has one."
    )


def add_env_option(parser: argparse.ArgumentParser) -> None:
    """Add `--env-option`."""
    _add_option_flag(
        parser,
        "--env-option",
        "A keyword argument for the env; repeatable. "
        "VALUE is a Python literal, true, false or else text.",
    )


def add_eval_env_option(parser: argparse.ArgumentParser) -> None:
    """Add `--eval-env-option`."""
    _add_option_flag(
        parser,
        "--eval-env-option",
        "A keyword argument for the env that evaluations play; repeatable. With any, that env "
        "gets none of the training's.",
    )


def _add_option_flag(parser: argparse.ArgumentParser, flag: str, help_text: str) -> None:
    """Add a repeatable flag that gives a list of `(key, value)` pairs."""
    parser.add_argument(
        flag,
        action="append",
        default=[],
        type=_read_env_option,
        metavar="KEY=VALUE",
        help=help_text,
    )


def add_wrapper(parser: argparse.ArgumentParser, default: str) -> None:
    """Add `--wrapper`, which gives the list `wrappers`. That is None without the flag, and empty
    with `--wrapper none`. `default` says in the help what happens without the flag."""
    parser.add_argument(
        "--wrapper",
        action=_AppendWrapper,
        dest="wrappers",
        metavar="NAME",
        help="A class or function that wraps the env, as module:name or file.py:name; repeatable, "
        f"with the innermost first. `none` is no wrapper. [{default}]",
    )


class _AppendWrapper(argparse.Action):
    """Appends a name to `wrappers`. `none` adds nothing, but still makes that a list."""

    def __call__(self, parser: Any, namespace: Any, name: Any, flag: Any = None) -> None:
        if namespace.wrappers is None:
            namespace.wrappers = []
        if name.strip().casefold() != "none":
            namespace.wrappers.append(name)


def output_file(*suffixes: str) -> Callable[[str], Path]:
    """Return an argparse type for a file to write, which has to have one of these suffixes, so
    that a typo cannot overwrite a policy. A new file may also have no suffix."""

    def read(text: str) -> Path:
        path = Path(text).expanduser()
        if os.path.isdir(path):  # noqa: PTH112  It never raises.
            raise argparse.ArgumentTypeError(f"{path} is a folder: name a {suffixes[0]} file")
        is_new_and_bare = not path.suffix and not os.path.lexists(path)
        if path.suffix.lower() not in suffixes and not is_new_and_bare:
            raise argparse.ArgumentTypeError(f"{path} is no {suffixes[0]} file: name one")
        return path

    return read


def positive_number(text: str) -> float:
    """Read a finite number above 0, as an argparse type."""
    refusal = argparse.ArgumentTypeError(f"{text!r} should be a number above 0")
    try:
        number = float(text)
    except ValueError:
        raise refusal from None
    if not 0 < number < math.inf:
        raise refusal
    return number


def positive_count(text: str) -> int:
    """Read a whole number above 0, such as `20` or `1e3`, as an argparse type."""
    if has_thousands_dot(text) or not positive_number(text).is_integer():
        raise argparse.ArgumentTypeError(f"{text!r} should be a whole number, with no dot")
    return int(float(text))


def _read_env_option(text: str) -> tuple[str, Any]:
    """Read `KEY=VALUE`. A value that could be meant in two ways is refused, or earns a warning."""
    key, equals, value_text = text.partition("=")
    key = key.strip()
    value_text = value_text.strip()
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} should be KEY=VALUE, such as g=9.81")

    _refuse_ambiguous_value(text, key, value_text)
    value = _read_option_value(value_text)
    may_have_a_decimal_comma = re.fullmatch(r"-?\d+,\d+", value_text)
    if may_have_a_decimal_comma or has_thousands_dot(value_text):
        say(
            f"warning: {text} is read as {value!r}. A dot marks decimals, and a comma parts values."
        )
    return key, value


def _refuse_ambiguous_value(text: str, key: str, value_text: str) -> None:
    """Refuse a value such as `off`, which may be False or text, or `1,000`, which may be one number
    or two. `text` is the whole `KEY=VALUE`, for the message."""
    meant = AMBIGUOUS_WORDS.get(value_text.lower())
    is_python_none = value_text == "None"  # Unlike `none`, this is a literal.
    if meant is not None and not is_python_none:
        raise argparse.ArgumentTypeError(
            f"in {text}, {value_text} could be {meant} or text. Write {key}={meant}, or for the "
            f"text, put it in quotes: \"{key}='{value_text}'\""
        )
    is_in_groups_of_three = re.fullmatch(r"[-+]?\d{1,3}(,\d{3})+", value_text)
    if is_in_groups_of_three and has_thousands_comma(value_text):
        raise argparse.ArgumentTypeError(
            f"{text} could be one number or several. Write it with no comma, or in brackets"
        )


def _read_option_value(text: str) -> Any:
    """Read `true` or `false` in any letter case, or a Python literal. Anything else is text."""
    if text.lower() in ("true", "false"):
        return text.lower() == "true"
    try:
        return literal(text)
    except ValueError:
        return text
