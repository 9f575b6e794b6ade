"""Megatron-Core checkpoints, as Megatron-LM, Megatron-Bridge and verl save them."""
