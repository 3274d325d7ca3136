"""Measure the time that is spent inside chosen functions."""

import time
from collections import Counter
from contextlib import ExitStack, contextmanager
from unittest.mock import patch


@contextmanager
def timing(parts):
    """Time some functions while the block runs, and yield a counter of seconds by title.

    `parts` gives each title's functions as pairs of an owner and a name, as in
    `{"Update": [(loop, "_optimize")]}`. A call within another of the same title counts once.
    """
    seconds = Counter(dict.fromkeys(parts, 0))
    running_titles = set()

    def timed(title, function):
        def call(*arguments, **keywords):
            if title in running_titles:
                return function(*arguments, **keywords)
            running_titles.add(title)
            started = time.perf_counter()
            result = function(*arguments, **keywords)
            seconds[title] += time.perf_counter() - started
            running_titles.remove(title)
            return result

        return call

    with ExitStack() as patches:
        for title, functions in parts.items():
            for owner, name in functions:
                replacement = timed(title, getattr(owner, name))
                patches.enter_context(patch.object(owner, name, replacement))
        yield seconds
