"""Creates model directories: the export from a checkpoint, and the low-precision copy of an exported model."""
