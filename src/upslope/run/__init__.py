"""Everything around the loop: setting up, callbacks, checkpoints, resuming and parallel runs."""
