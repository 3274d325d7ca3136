"""`upslope check`, which runs the env rules and a short training in a process of their own."""
