"""Compiled envs: two plain functions, turned into machine code that a kernel can call.

env.py           `upslope.compiled`, and the Gymnasium env that calls the machine code
definition.py    what the user gave, and the signature of the machine code
registry.py      compiles each env once in a process, by these steps:
  freezing.py      copy the functions with all that they read, and refuse `hazards.py`
  compiler.py      compile them, with the lines of `glue.py` and with `extensions.py`
  trial.py         play at random, while `cross_check.py` repeats each call in plain Python
operations.py    finds the line at which the two differ
messages.py      turns Numba's errors into one sentence
tasks.py         Upslope's own compiled envs
"""
