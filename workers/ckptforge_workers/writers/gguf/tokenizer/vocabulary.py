"""What is read from a tokenizer's own file, whichever kind that is."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from gguf import TokenType
from pydantic import BaseModel

from ckptforge.errors import ConversionError
from ckptforge_workers.writers.gguf.container import Metadata

SPACE = "▁"  # as SentencePiece writes it


class AddedToken(BaseModel):
    content: str
    special: bool = False
    lstrip: bool = False
    rstrip: bool = False
    single_word: bool = False


@dataclass
class Vocabulary:
    texts: dict[int, str]
    rules: Metadata  # how a text is split
    types: dict[int, TokenType] = field(default_factory=dict)  # of the tokens that are not normal
    scores: dict[int, float] | None = None  # SentencePiece joins the pair whose token scores highest
    added: dict[int, AddedToken] = field(default_factory=dict)
    roles: dict[str, int] = field(default_factory=dict)  # the ids of bos, eos, unk and pad, where the file has them
    adds: dict[str, int] | None = None  # the bos and eos that go around every text; None where the file does not say


@contextmanager
def reading(what: str) -> Iterator[None]:
    """Tokenizer files are too large to be validated ahead of their use."""
    try:
        yield
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        fault = " ".join(f"{type(error).__name__}: {error}".split())[:200]
        raise ConversionError("corrupt_checkpoint", f"{what} is not as transformers saves it ({fault}).") from error
