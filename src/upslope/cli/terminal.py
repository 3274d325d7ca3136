"""Messages, which may quote a user's text."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from upslope.wording import printable


def say(text: str) -> None:
    with suppress(OSError):  # A log on a full disk, or a closed pipe, is no reason to stop a run.
        print(printable(text), file=sys.stderr)


@contextmanager
def saying_the_log() -> Iterator[None]:
    logger, handler = logging.getLogger("upslope"), _Sayer()
    logger.addHandler(handler)
    propagate, logger.propagate = logger.propagate, False
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.propagate = propagate


class _Sayer(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        say(record.getMessage())
