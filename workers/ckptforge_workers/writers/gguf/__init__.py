"""One file with a text model's weights, settings and tokenizer, as llama.cpp loads it."""

from ckptforge_workers.writers.gguf.container import gguf_weights
from ckptforge_workers.writers.gguf.translation import translate

__all__ = ["gguf_weights", "translate"]
