"""The model that an adapter is applied to, and where in it the adapter's names point."""

import re
from collections.abc import Iterable
from functools import cached_property

from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.heads import EMBEDDING_NAME, HEAD_NAME
from ckptforge_workers.naming import Spelling, match_names
from ckptforge_workers.naming.families import model_types
from ckptforge_workers.naming.matching import Matches
from ckptforge_workers.steps.vocabulary import config_sections
from ckptforge_workers.tensors import LazyTensor

_HEADS = {
    "bert ernie megatron-bert big_bird deberta deberta-v2": "cls.predictions.decoder.weight",
    "albert": "predictions.decoder.weight",
    "roberta xlm-roberta camembert longformer mpnet data2vec-text esm": "lm_head.decoder.weight",
    "distilbert": "vocab_projector.weight",
    "electra": "generator_lm_head.weight",
    "modernbert": "decoder.weight",
    "whisper": "proj_out.weight",
    "xlnet": "lm_loss.weight",
    "biogpt": "output_projection.weight",
}
HEAD_BY_TYPE = {model_type: head for types, head in _HEADS.items() for model_type in types.split()}
# Encoder-decoders in which tie_word_embeddings decides nothing but the ties. In T5 it also scales the logits.
UNTIED_BY_CONFIG = frozenset(("bart", "mbart", "m2m_100", "pegasus", "whisper"))
_OTHER_TOWER = re.compile(r"vision|visual|audio|image")


class Base:
    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint, self.config = checkpoint, checkpoint.config
        self.types = set(model_types(self.config))
        self.tied = self._tied_names()
        # A tied head that was left out of the files is here too: an adapter may name it.
        self.tensors: dict[str, LazyTensor] = dict(checkpoint.tensors)
        for name in self.tied:
            self.tensors.setdefault(name, checkpoint.tensors[self.tied[0]])
        # The heads of BERT and its kin hold their decoder's bias under a second name, and store only that one.
        self.decoder_bias, self.head_bias = (self.head.replace(end, "bias") for end in ("weight", "decoder.weight"))
        if self.has_two_biases:
            self.tensors.setdefault(self.decoder_bias, checkpoint.tensors[self.head_bias])

    @property
    def has_two_biases(self) -> bool:
        return self.head.endswith(".decoder.weight") and self.head_bias in self.checkpoint.tensors

    def match(self, names: Iterable[str]) -> Matches:
        return match_names(dict.fromkeys(names), self.tensors, self.config)

    @cached_property
    def embedding(self) -> str | None:
        rows = {name: tensor.shape[0] for name, tensor in self.checkpoint.tensors.items() if tensor.ndim == 2}
        if names := list(filter(EMBEDDING_NAME.search, rows)):
            return min(names, key=lambda name: bool(_OTHER_TOWER.search(name)))
        # Under a rarer name, it is the one table besides the head that has a row for each token.
        names = [name for name in rows if rows[name] == self.config.get("vocab_size") and not HEAD_NAME.search(name)]
        return names[0] if len(names) == 1 else None

    @cached_property
    def head(self) -> str:
        """Its name, whether or not it is stored."""
        usual = next((HEAD_BY_TYPE[kind] for kind in self.types if kind in HEAD_BY_TYPE), "lm_head.weight")
        stored = (name for name in self.checkpoint.tensors if name == usual or HEAD_NAME.search(name))
        spelling, embedding = Spelling(self.config), self.embedding or ""
        return next(stored, spelling.on_disk(usual) if spelling.on_disk(embedding) == embedding else usual)

    def _tied_names(self) -> list[str]:
        """The embedding and then every name that a loaded model shares it under; none if it is not shared."""
        if self.embedding is None:
            return []
        tensors = self.checkpoint.tensors
        table, head = tensors[self.embedding], tensors.get(self.head)
        names = [self.embedding, *(name for name, tensor in tensors.items() if tensor is table)]
        # Many configs that leave the tie unsaid mean false, so a head that is stored apart needs more than a default.
        stated = any(section.get("tie_word_embeddings") is True for section in config_sections(dict(self.config)))
        if self.checkpoint.config_ties_head and (head is None or (stated and head.shape == table.shape)):
            names.append(self.head)
            if self.embedding.endswith("shared.weight") and self.types & UNTIED_BY_CONFIG:
                names += (self.embedding.replace("shared", f"{half}.embed_tokens") for half in ("encoder", "decoder"))
        names = list(dict.fromkeys(names))
        return names if len(names) > 1 else []
