"""Collect, estimate, update; and evaluation."""
