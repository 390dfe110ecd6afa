"""A model in this process: it combines text, method and engine to serve requests."""
