"""verl's FSDP runs, in which each rank saves its share of the state dict with torch.save."""
