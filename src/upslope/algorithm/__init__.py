"""The algorithm, in NumPy. Start at loop.py."""
