"""Text for messages and pages: safe to print, with counts, numbers and shell commands."""

import re
import shlex
import sys
from os import PathLike

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
"""All control characters but the newline, and the lone surrogates, which cannot be encoded."""
_NEEDS_NO_QUOTES_ON_WINDOWS = re.compile(r"[\w.:/\\-]+")

_MINUTE = 60
_HOUR = 3600


def printable(text: str) -> str:
    """Drop colours, and spell out other control characters, which a terminal would obey."""
    return _CONTROLS.sub(_escaped, _COLOURS.sub("", text))


def _escaped(match: re.Match[str]) -> str:
    return ascii(match[0]).strip("'")


def command_line(*words: str | PathLike[str]) -> str:
    """Join words into a command, quoted for this system's shell."""
    arguments = []
    for word in words:
        argument = str(word)
        if isinstance(word, PathLike) and argument.startswith("-"):
            argument = f"./{argument}"  # Or the path would be read as an option.
        arguments.append(_quoted(argument))
    return " ".join(arguments)


def _quoted(argument: str) -> str:
    if sys.platform != "win32":
        return shlex.quote(argument)
    if _NEEDS_NO_QUOTES_ON_WINDOWS.fullmatch(argument):
        return argument
    # Double quotes are the only kind that both cmd.exe and PowerShell understand.
    return f'"{argument}"'


def figure(value: float | None) -> str:
    """Write a number to about four digits, as in "0.1235" and "12,346"."""
    if value is None:
        return "none"
    if 1000 <= abs(value) < 1e12:
        return f"{value:,.0f}"
    return f"{value + 0.0:.4g}"  # Adding zero turns −0 into 0.


def duration(seconds: float | None) -> str:
    """Write a time in the largest unit of which it has at least two, as in "90.0 s" or "2.5 h"."""
    seconds = seconds or 0
    if seconds >= 2 * _HOUR:
        return f"{seconds / _HOUR:,.1f} h"
    if seconds >= 2 * _MINUTE:
        return f"{seconds / _MINUTE:,.1f} min"
    return f"{seconds:.1f} s"


def spelled(value: object) -> str:
    """Write a setting's value as a config file spells it, with `true` and `false` in lower case."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value)
