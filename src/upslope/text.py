"""Text for messages and pages: safe to print, with counts, numbers and shell commands."""

import re
import shlex
import sys
from os import PathLike
from typing import Any

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Drop colours, and spell out other control characters, which a terminal would obey."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], _COLOURS.sub("", text))


def counted(count: float, noun: str, plural: str | None = None) -> str:
    """As in "1 run" and "1,200 runs"."""
    number = f"{round(count):,}" if count == round(count) else f"{count:g}"
    return f"{number} {noun if count == 1 else plural or noun + 's'}"


def command_line(*words: str | PathLike[str]) -> str:
    """Quoted for this system's shell."""
    texts = [
        f"./{word}" if isinstance(word, PathLike) and str(word).startswith("-") else str(word)
        for word in words
    ]
    if sys.platform != "win32":
        return shlex.join(texts)
    # Double quotes are the only kind that both cmd.exe and PowerShell understand.
    return " ".join(text if re.fullmatch(r"[\w.:/\\-]+", text) else f'"{text}"' for text in texts)


def figure(value: float | None) -> str:
    """To about four digits."""
    if value is None:
        return "none"
    return f"{value:,.0f}" if 1000 <= abs(value) < 1e12 else f"{value + 0.0:.4g}"


def duration(seconds: float | None) -> str:
    for size, unit in (3600, "h"), (60, "min"):
        if seconds is not None and seconds >= 2 * size:
            return f"{seconds / size:,.1f} {unit}"
    return f"{seconds or 0:.1f} s"


def spelled(value: Any) -> str:
    return str(value).lower() if isinstance(value, bool) else str(value)
