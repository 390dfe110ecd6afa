"""Finding and checking model files."""
