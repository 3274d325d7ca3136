"""The env rules. Each is an experiment on an env that nothing else uses.

`upslope check` runs them on a new env, and the doctor on a forked copy of a script's env, in the
script's own Python. So this package imports only `portable/` from Upslope, keeps to Python 3.8, and
needs only NumPy.

Every experiment replays an episode from its reset with one thing changed. `subject.py` plays the
episodes, `survey.py` holds those that the rules share, and `rules/` has one file for each rule.
"""
