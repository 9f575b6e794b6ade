"""What names usually mean, for models that transformers cannot describe: custom code, or no config."""

import re
from collections.abc import Mapping
from typing import Any

from ckptforge_workers.description.fields import text_sections
from ckptforge_workers.naming import is_adapter_tensor
from ckptforge_workers.tensors import LazyTensor

TIE_FLAG = "tie_word_embeddings"
HEAD_NAME = re.compile(r"(^|\.)(lm_head|lm_head\.decoder|predictions\.decoder|embed_out)\.weight$")
EMBEDDING_NAME = re.compile(r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|shared|tok_embeddings)\.weight$")
_HEAD_BIAS = re.compile(r"(^|\.)(lm_head|lm_head\.decoder|predictions|predictions\.decoder)\.bias$")


def only(pattern: re.Pattern[str], tensors: Mapping[str, LazyTensor]) -> str | None:
    """The one matrix that is named so."""
    names = [name for name, item in tensors.items() if item.ndim == 2 and pattern.search(name)]
    names = [name for name in names if not is_adapter_tensor(name)]
    return names[0] if len({tensors[name] for name in names}) == 1 else None


def is_per_token(name: str) -> bool:
    return any(pattern.search(name) for pattern in (EMBEDDING_NAME, HEAD_NAME, _HEAD_BIAS))


def may_tie(config: Mapping[str, Any]) -> bool:
    """Older configs leave the setting out where it is true."""
    said = (section[TIE_FLAG] for section in text_sections(config)[::-1] if TIE_FLAG in section)
    return bool(config) and next(said, True) is True


def token_rows(tensors: Mapping[str, LazyTensor]) -> dict[str, int]:
    return {name: tensor.shape[0] for name, tensor in tensors.items() if tensor.ndim and is_per_token(name)}
