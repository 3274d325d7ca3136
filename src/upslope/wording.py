"""Pieces of messages: counts with their nouns, and commands that can be pasted into a shell."""

import re
import shlex
import sys
from os import PathLike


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
