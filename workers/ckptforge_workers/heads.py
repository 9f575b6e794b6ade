"""The names of output heads and of the embeddings that loaders tie them to."""

import re

HEAD = re.compile(
    r"(^|\.)(lm_head|lm_head\.decoder|predictions\.decoder|vocab_projector|embed_out|proj_out|generator_lm_head)\.weight$"
)
EMBEDDING = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|shared|tok_embeddings|embeddings)\.weight$")
