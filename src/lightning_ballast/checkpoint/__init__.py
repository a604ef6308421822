"""Callback state as it is stored: tensors and plain containers, independent of engine and world size."""
