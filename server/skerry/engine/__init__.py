"""Runs models: a decoder's inputs as one prefix tree, an encoder's as packed batches."""
