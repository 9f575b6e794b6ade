"""The side files that belong to a model's tokenizer, which training may have changed."""

import re

TOKENIZER_FILE = re.compile(
    r"^(tokenizer|special_tokens_map|added_tokens|vocab|merges|tekken)|chat_template|\.(model(\.v\w+)?|tiktoken|spm)$"
)
