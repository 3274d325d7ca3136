"""Saves and restores the state of a user's envs, without pickles, for an exact resume."""
