"""Scores a policy or a baseline on whole episodes."""
