"""Finds envs by name, makes copies of them, and steps those behind one interface."""
