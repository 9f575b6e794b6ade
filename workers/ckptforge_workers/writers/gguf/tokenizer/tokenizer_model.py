"""Reads tokenizer.model, SentencePiece's own file."""

from gguf import Keys, TokenType

from ckptforge_workers.writers.gguf.architectures import unsupported
from ckptforge_workers.writers.gguf.container import Metadata
from ckptforge_workers.writers.gguf.tokenizer.vocabulary import SPACE, Vocabulary


def from_tokenizer_model(data: bytes) -> Vocabulary:
    from google.protobuf.message import DecodeError
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    try:
        model = ModelProto.FromString(data)
    except DecodeError as error:
        raise unsupported("tokenizer.model is no SentencePiece model", "Put tokenizer.json beside it.") from error
    trainer, normalizer = model.trainer_spec, model.normalizer_spec
    faults = {
        f"the type {trainer.ModelType.Name(trainer.model_type)}": trainer.model_type != trainer.BPE,
        "no byte_fallback": not trainer.byte_fallback,
        "treat_whitespace_as_suffix": trainer.treat_whitespace_as_suffix,
        f"the normalizer {normalizer.name}": normalizer.precompiled_charsmap,
        "remove_extra_whitespaces": normalizer.remove_extra_whitespaces,
    }
    if found := [fault for fault, is_there in faults.items() if is_there]:
        raise unsupported(f"a SentencePiece model with {', '.join(found)} is not handled")
    pieces = dict(enumerate(model.pieces))
    # GGUF took its types' numbers from SentencePiece.
    types = {number: TokenType(piece.type) for number, piece in pieces.items() if piece.type != TokenType.NORMAL}
    texts = {number: piece.piece for number, piece in pieces.items()}
    # llama.cpp looks for these in a text before it replaces the spaces.
    texts |= {n: texts[n].replace(SPACE, " ") for n, kind in types.items() if kind == TokenType.USER_DEFINED}
    rules: Metadata = {Keys.Tokenizer.MODEL: "llama", Keys.Tokenizer.PRE: "default"}
    rules[Keys.Tokenizer.ADD_PREFIX] = normalizer.add_dummy_prefix
    roles = {role: getattr(trainer, f"{role}_id") for role in ("bos", "eos", "unk", "pad")}
    scores = {number: piece.score for number, piece in pieces.items()}
    return Vocabulary(texts, rules, types, scores, roles={role: n for role, n in roles.items() if n in pieces})
