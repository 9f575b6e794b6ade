"""A step is a function from checkpoint to checkpoint."""
