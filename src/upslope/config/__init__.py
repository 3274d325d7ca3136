"""Validated settings, and config files. Nothing here imports NumPy, so `--help` is quick."""
