"""From checked requests to batches, and from a model's outputs back to each caller."""
