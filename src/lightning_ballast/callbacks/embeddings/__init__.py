"""`EmbeddingCache`."""
