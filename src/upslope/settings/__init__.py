"""What a user can set, validated. Nothing here imports NumPy or torch."""
