"""`LayerFreezer`."""
