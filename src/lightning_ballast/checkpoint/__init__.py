"""Writes and reads checkpoints. Ballast's state is tensors and plain containers, whatever the engine and world size."""
