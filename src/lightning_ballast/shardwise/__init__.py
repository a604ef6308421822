"""Norms, averages, swaps and transfers, each written once, on shards."""
