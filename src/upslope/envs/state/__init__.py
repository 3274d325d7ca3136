"""Saves and restores the state of a user's envs, without pickles, for an exact resume.

A resume first makes fresh envs, as the run did when it began. So a checkpoint only has to hold what
has changed since then. `saver.py` is the way in, and goes through these steps:

1. While the envs are fresh, `discovery.py` gives each object that they hold a name, such as
   `0.env.state`, which finds the same object in the next fresh envs. `objects.py` keeps the names.
2. At a save, `attributes.py` finds what has changed, by the checksums of `marks.py`.
   `serialization.py` writes those values as JSON and arrays.
3. Some state cannot be read, such as a simulator's. `replay.py` then keeps the actions of the
   episode in progress, and a resume plays them again.
4. A resume names whatever may still differ: see `constants.py` and `caches.py`. `fingerprint.py`
   tells whether the env's code has been edited.

Stored runs hold the objects' names, checksums and fingerprints. A change to how any of those is
made must leave them the same, which `tests/storage/test_stored.py` checks.
"""
