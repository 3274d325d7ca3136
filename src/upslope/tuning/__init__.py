"""`upslope tune`: a search for better settings. `tuner.py` has its three stages."""
