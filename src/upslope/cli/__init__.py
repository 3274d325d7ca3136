"""Argument parsing and printing. A command imports the trainer only once their input is valid."""
