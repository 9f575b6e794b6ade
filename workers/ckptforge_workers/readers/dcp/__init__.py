"""torch.distributed.checkpoint, which FSDP and tensor parallelism save with."""
