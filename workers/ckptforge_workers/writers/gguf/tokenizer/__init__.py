"""A checkpoint's tokenizer and chat template, as llama.cpp's keys."""

from ckptforge_workers.writers.gguf.tokenizer.assembly import tokenizer_of

__all__ = ["tokenizer_of"]
