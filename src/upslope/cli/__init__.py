"""Argument parsing and printing. A command imports the trainer only once its input is valid."""
