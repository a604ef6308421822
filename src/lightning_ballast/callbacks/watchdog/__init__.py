"""`Watchdog`: notices that a run has stopped making progress, says where, and ends it."""
