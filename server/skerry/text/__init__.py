"""Tokenization, chat templates, feature splitting and masking."""
