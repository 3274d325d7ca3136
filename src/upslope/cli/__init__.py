"""Argument parsing and printing. A command imports the trainer only once its input is valid.

Each subcommand is a module with a `SUMMARY`, `add_arguments(parser)` and `run(arguments)`.
"""
