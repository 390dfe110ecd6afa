"""Archipelago on any function of masks. This package is independent of text and ONNX."""
