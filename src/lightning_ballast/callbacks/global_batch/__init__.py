"""`GlobalBatch`: the same step for any split of a batch among ranks and micro-batches."""
