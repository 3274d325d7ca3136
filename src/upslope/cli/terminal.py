"""Messages, which may quote a user's text."""

import re
import sys

_COLOURS = re.compile(r"\x1b\[[0-9;]*m")
_CONTROLS = re.compile(r"[\x00-\x09\x0b-\x1f\x7f-\x9f\ud800-\udfff]")


def printable(text: str) -> str:
    """Drop colours, and spell out other control characters, which a terminal would obey."""
    return _CONTROLS.sub(lambda match: ascii(match[0])[1:-1], _COLOURS.sub("", text))


def say(text: str) -> None:
    print(printable(text), file=sys.stderr)
