"""Saves a run as it trains, and reads it back so that it can go on as if it had never stopped."""
