"""`LayerFreezer`, and `layerwise_groups` for its optimizer."""
