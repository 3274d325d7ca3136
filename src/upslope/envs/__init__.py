"""Finding envs by name, and stepping many of them under one contract."""
