"""Runs first in each Python process that a test starts, and makes it start and end sooner.

The garbage collector takes two fifths of a short process that uses torch. It goes through torch's
objects again and again while they are imported, and once more at exit.
"""

import atexit
import gc

gc.set_threshold(100_000)
atexit.register(gc.freeze)
