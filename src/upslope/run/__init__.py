"""Everything around the loop: setting up, callbacks, resuming and parallel runs."""
