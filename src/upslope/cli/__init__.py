"""Argument parsing and printing. Commands import torch only once their input is valid."""
