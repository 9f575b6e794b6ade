"""What has to follow the merged tensors for the model to load: its config and its tokenizer."""

import re
from collections.abc import Callable, Collection
from dataclasses import replace
from functools import partial

from ckptforge.errors import ConversionError
from ckptforge.storage import File
from ckptforge.text import listing
from ckptforge_workers.checkpoint import CONFIG, Checkpoint, SideFile
from ckptforge_workers.naming.adapter_config import ADAPTER_CONFIG, AdapterConfig
from ckptforge_workers.naming.side_files import TOKENIZER_FILE
from ckptforge_workers.steps.lora.base import Base
from ckptforge_workers.steps.vocabulary import config_sections, per_token_rows, resized_tokens

TASK_HEAD = re.compile(r"(score|classifier|pre_classifier|classification_head|qa_outputs)\.")
_LABEL_LAYER = re.compile(r"(score|classifier|(classifier|classification_head)\.out_proj)\.weight")
_TOKEN_HEAD = re.compile(r"(language_model\.)?(lm_head|embed_out|cls|vocab_(transform|layer_norm|projector))\.")
_CLASS_BY_TASK = {
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "CAUSAL_LM": "ForCausalLM",
    "FEATURE_EXTRACTION": "Model",
}
_TOKENIZER_CONFIG = "tokenizer_config.json"
_CLASS_ENDING = re.compile(r"(For[A-Z]\w+|LMHeadModel|DoubleHeadsModel|Model)$")


def adapted_class(config: AdapterConfig, base: Base) -> str | None:
    """The class of the model that the adapter was trained on, as far as anything says."""
    classes = base.config.get("architectures")
    own = classes[0] if isinstance(classes, list) and classes and isinstance(classes[0], str) else None
    if isinstance(recorded := config.auto_mapping.get("base_model_class"), str):
        return recorded
    if config.task_type not in _CLASS_BY_TASK or (config.task_type == "FEATURE_EXTRACTION" and own):
        return own
    return _CLASS_ENDING.sub("", own or "") + _CLASS_BY_TASK[config.task_type]


def untied(checkpoint: Checkpoint) -> Checkpoint:
    config = checkpoint.json(CONFIG)
    if config is None:
        return checkpoint
    for section in config_sections(config):
        if section is config or "tie_word_embeddings" in section:
            section["tie_word_embeddings"] = False
    return checkpoint.with_json(CONFIG, config)


def with_head_biases(checkpoint: Checkpoint, base: Base, edited: Collection[str]) -> Checkpoint:
    """The setting that ties the head also makes its two biases one. The decoder's is the one that the model adds."""
    inner, outer, tensors = base.decoder_bias, base.head_bias, dict(checkpoint.tensors)
    tied = checkpoint.config_ties_head
    if not base.has_two_biases or (tied == base.checkpoint.config_ties_head and {inner, outer}.isdisjoint(edited)):
        return checkpoint
    bias = tensors[inner if inner in edited or (outer not in edited and inner in tensors) else outer]
    if tied or tensors[outer].shape != bias.shape:
        tensors[outer] = bias
    tensors[inner] = bias
    if inner not in base.checkpoint.tensors and (tied or base.head not in tensors):
        del tensors[inner]
    return checkpoint.with_tensors(tensors)


def with_task_head(
    checkpoint: Checkpoint, base: Base, adapter: AdapterConfig, replaced: Collection[str], warn: Callable[[str], None]
) -> Checkpoint:
    """The number of labels is nowhere but in the head's shape."""
    config, heads = checkpoint.json(CONFIG), [name for name in replaced if TASK_HEAD.match(name)]
    if config is None or not heads:
        return checkpoint
    for name in filter(_LABEL_LAYER.fullmatch, heads):
        labels, named = checkpoint.tensors[name].shape[:1], config.get("id2label")
        if labels and not (isinstance(named, dict) and len(named) == labels[0]):
            config["id2label"] = {str(number): f"LABEL_{number}" for number in range(labels[0])}
            config["label2id"] = {label: int(number) for number, label in config["id2label"].items()}
            config.pop("num_labels", None)
    wanted = adapted_class(adapter, base) or ""
    if re.search(r".(For\w+Classification|ForQuestionAnswering)$", wanted):
        config["architectures"] = [wanted]
        kept = {
            name: item for name, item in checkpoint.tensors.items() if name in replaced or not _TOKEN_HEAD.match(name)
        }
        checkpoint = checkpoint.with_tensors(kept)
    elif any(name not in base.tensors for name in heads):
        warn(f"The adapter brings {listing(heads)}, and nothing names its class. Set `architectures` with set_config.")
    return checkpoint.with_json(CONFIG, config)


def with_vocabulary(checkpoint: Checkpoint, base: Base) -> Checkpoint:
    before, after = per_token_rows(base.tensors), per_token_rows(checkpoint.tensors)
    resized = [name for name, rows in after.items() if before.get(name, rows) != rows]
    if not resized:
        return checkpoint
    old, new = before[resized[0]], after[resized[0]]
    behind = [name for name, rows in after.items() if before.get(name) == old and rows != new]
    # BART's constant is no part of its head, so PEFT never saves it. transformers fills it up with zeros.
    for name in [name for name in behind if name.endswith("final_logits_bias")]:
        checkpoint = checkpoint.with_changed([name], partial(resized_tokens, name, size=new, init="zeros"))
        behind.remove(name)
    if behind:
        message = f"The adapter takes {resized[0]} from {old} to {new} rows, and has no such {listing(behind)}."
        raise ConversionError("shape_mismatch", f"{message} Put resize_vocab with size {new} before this step.")
    config = checkpoint.json(CONFIG)
    if config is None:
        return checkpoint
    sections = config_sections(config)
    for section in sections:
        if section is sections[0] or "vocab_size" in section:
            section["vocab_size"] = new
    return checkpoint.with_json(CONFIG, config)


def with_tokenizer(checkpoint: Checkpoint, holder: Checkpoint, warn: Callable[[str], None]) -> Checkpoint:
    """The model was trained with the tokenizer and chat template that were saved beside its adapter."""
    if not holder.origin.beside(ADAPTER_CONFIG):  # a lone file, whose neighbours could be anything
        return checkpoint
    own = checkpoint.files
    theirs = {name: file for name, file in holder.files.items() if TOKENIZER_FILE.search(name)}
    different = {name: file for name, file in theirs.items() if name not in own or not _same_file(own[name], file)}
    # Loaders prefer these files to what tokenizer_config.json says, so the base's would hide the adapter's.
    inline = "chat_template" in (holder.json(_TOKENIZER_CONFIG) or {})
    hides = {"chat_template.jinja": inline, "special_tokens_map.json": _TOKENIZER_CONFIG in different}
    stale = [name for name in own if hides.get(name) and name not in theirs]
    if overridden := sorted([*(name for name in different if name in own), *stale]):
        warn(f"The adapter's tokenizer differs from the base's, and is used in its place: {listing(overridden)}.")
    return replace(checkpoint, files={name: file for name, file in own.items() if name not in stale} | different)


def _same_file(one: SideFile, other: SideFile) -> bool:
    sizes = {file.size if isinstance(file, File) else len(file) for file in (one, other)}
    return len(sizes) == 1 and len({file.read_all() if isinstance(file, File) else file for file in (one, other)}) == 1
