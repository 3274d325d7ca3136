"""What the subcommands' parsers share. Values stay text here; the settings classes read them."""

import argparse
import math
import os
import re
from collections.abc import Callable
from itertools import takewhile
from pathlib import Path
from typing import Any, NoReturn

from upslope.cli.terminal import say
from upslope.config.env_options import AMBIGUOUS_WORDS, literal
from upslope.config.validation import has_thousands_comma, has_thousands_dot, our_name
from upslope.errors import InputError, did_you_mean


class Parser(argparse.ArgumentParser):
    """Refuses with one line, and not with the usage of thirty flags."""

    def __init__(self, **options: Any) -> None:
        super().__init__(allow_abbrev=False, **options)
        # Before Python 3.14, argparse takes -1e-3 for a flag and reports a missing value.
        self._negative_number_matcher = re.compile(r"-\.?\d")

    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}. See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        args = args and _with_joined_metric(args)
        ours = list(takewhile(lambda word: word != "--", args or ()))
        for word in ours:
            flag = word.partition("=")[0]
            known = self._option_string_actions
            if flag.startswith("--") and flag not in known and self._subparsers is None:
                advice = our_name(flag, as_flag=True) if "--lr" in known else ""
                advice = advice or did_you_mean(flag, known, cutoff=0.7)
                advice = advice or f" See `{self.prog} --help`."
                advice += f" {self.epilog}" if self.epilog else ""
                raise InputError(f"There is no flag {flag}.{advice}")
        if self.get_default("arguments") is None:
            return super().parse_known_args(args, namespace)
        # Words for a script. Argparse cannot take them once a flag has followed the script's name.
        namespace, rest = super().parse_known_args(ours, namespace)
        flags = [word for word in rest if re.match("-[a-zA-Z]", word)]
        if flags:
            raise InputError(f"There is no flag {flags[0]}. {self.epilog}")
        namespace.arguments = [*namespace.arguments, *rest, *args[len(ours) + 1 :]]
        return namespace, []


def _with_joined_metric(words: list[str]) -> list[str]:
    """Argparse would take the value in `--metric -length` for a flag."""
    joined: list[str] = []
    for word in words:
        if joined[-1:] == ["--metric"] and re.match("-[^-]", word) and "--" not in joined:
            joined[-1] += f"={word}"
        else:
            joined.append(word)
    return joined


def add_policy(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("path", metavar="DIR_OR_POLICY", help="A run folder or a policy file.")
    parser.add_argument(
        "--network", metavar="FILE.py:NAME", help="Your own network, if the policy has one."
    )


def output_file(*suffixes: str) -> Callable[[str], Path]:
    """An argparse type that checks the file's suffix, so that a typo cannot overwrite a policy."""

    def read(text: str) -> Path:
        path = Path(text).expanduser()
        if os.path.isdir(path):  # noqa: PTH112  It never raises.
            raise argparse.ArgumentTypeError(f"{path} is a folder: name a {suffixes[0]} file")
        if (path.suffix or os.path.lexists(path)) and path.suffix.lower() not in suffixes:
            raise argparse.ArgumentTypeError(f"{path} is no {suffixes[0]} file: name one")
        return path

    return read


def positive(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} should be a number above 0")


def add_env_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--env-option",
        action="append",
        default=[],
        type=_key_and_value,
        metavar="KEY=VALUE",
        help="A keyword argument for the env; repeatable. "
        "VALUE is a Python literal, true, false or else text.",
    )


def add_wrapper(parser: argparse.ArgumentParser, default: str) -> None:
    parser.add_argument(
        "--wrapper",
        action=_AddWrapper,
        dest="wrappers",
        metavar="NAME",
        help="A class or function that wraps the env, as module:name or file.py:name; repeatable, "
        f"with the innermost first. `none` is no wrapper. [{default}]",
    )


class _AddWrapper(argparse.Action):
    """The list is None without the flag, and empty with `--wrapper none`."""

    def __call__(self, parser: Any, namespace: Any, name: Any, flag: Any = None) -> None:
        names = [] if name.strip().casefold() == "none" else [name]
        namespace.wrappers = [*(namespace.wrappers or ()), *names]


def _key_and_value(text: str) -> tuple[str, Any]:
    key, equals, value = (part.strip() for part in text.partition("="))
    if not key or not equals:
        raise argparse.ArgumentTypeError(f"{text!r} should be KEY=VALUE, such as g=9.81")
    if meant := AMBIGUOUS_WORDS.get(value.lower() if value != "None" else ""):
        raise argparse.ArgumentTypeError(
            f"in {text}, {value} could be {meant} or text. Write {key}={meant}, or for the text, "
            f"put it in quotes: \"{key}='{value}'\""
        )
    if re.fullmatch(r"[-+]?\d{1,3}(,\d{3})+", value) and has_thousands_comma(value):
        raise argparse.ArgumentTypeError(
            f"{text} could be one number or several. Write it with no comma, or in brackets"
        )
    try:
        read = literal({"true": "True", "false": "False"}.get(value.lower(), value))
    except ValueError:
        read = value
    if re.fullmatch(r"-?\d+,\d+", value) or has_thousands_dot(value):
        say(f"warning: {text} is read as {read!r}. A dot marks decimals, and a comma parts values.")
    return key, read
