"""The names of output heads and of the embeddings that loaders tie them to."""

import re

from ckptforge_workers.checkpoint import Checkpoint

HEAD_NAME = re.compile(
    r"(^|\.)(lm_head|lm_head\.decoder|predictions\.decoder|vocab_projector|embed_out|proj_out|generator_lm_head)\.weight$"
)
EMBEDDING_NAME = re.compile(
    r"(^|\.)(embed_tokens|wte|word_embeddings|embed_in|shared|tok_embeddings|embeddings)\.weight$"
)

# Model types for which transformers ties the head when the config does not say. Llama and its kin default to not.
TIED_BY_DEFAULT = frozenset(
    """albert bart bert big_bird blenderbot bloom camembert cohere cohere2 deberta deberta-v2 distilbert electra falcon
    gemma gemma2 gemma3 gemma3_text gpt2 gpt_bigcode gpt_neo longformer m2m_100 mamba marian mbart mpnet mpt opt
    paligemma pegasus roberta starcoder2 t5 whisper xglm xlm-roberta""".split()  # noqa: SIM905
)
# Model types whose head it never ties, whatever the config says.
NEVER_TIED = frozenset(
    """audioflamingo3 bailing_hybrid cpmant emu3 kimi_linear mllama molmo2 moshi nemotron_h qwen2_audio rembert voxtral
    xlstm""".split()  # noqa: SIM905
)


def loaders_tie_head(checkpoint: Checkpoint) -> bool:
    model_type = str(checkpoint.config.get("model_type", ""))
    stated = "tie_word_embeddings" in checkpoint.config
    if not checkpoint.config_ties_head or model_type in NEVER_TIED:
        return False
    return stated or not model_type or model_type in TIED_BY_DEFAULT


def heads_that_loaders_tie(checkpoint: Checkpoint) -> set[str]:
    """The tied names that a loader is sure to make again. A wrong guess would leave the model a random head."""
    if not loaders_tie_head(checkpoint):
        return set()
    groups = [
        list(filter(HEAD_NAME.search, names)) for names in checkpoint.ties() if any(map(EMBEDDING_NAME.search, names))
    ]
    return {heads[0] for heads in groups if len(heads) == 1}
