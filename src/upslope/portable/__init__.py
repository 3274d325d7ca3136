"""One model of a user's env and code, for the trainer, `check` and the doctor.

The doctor copies this package into the Python that runs the user's script. So it keeps to
Python 3.8, needs only NumPy, and imports nothing else from Upslope. Its imports are relative,
because the copy has another name.
"""
