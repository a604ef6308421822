"""`NonFiniteGuard` and `SpikeRollback`."""
