"""Compiled envs: two plain functions, turned into machine code that a kernel can call."""
