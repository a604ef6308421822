"""`ShardedStream`, and how `ExactResume` reads it."""
