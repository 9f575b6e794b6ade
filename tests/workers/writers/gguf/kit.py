"""Tiny models with real tokenizers, and ways to look into a GGUF file."""

import io
import json
from functools import cache
from pydoc_data.topics import topics

import sentencepiece
import torch
from gguf import GGUFReader, dequantize
from tokenizers import Regex, Tokenizer, models, pre_tokenizers, trainers

from ckptforge_workers import convert
from tests.workers.steps.kit import build

ROWS = 448  # more than any tokenizer here has
SIZES = {"vocab_size": ROWS, "hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2}
SIZES |= {"num_attention_heads": 4, "num_key_value_heads": 2, "max_position_embeddings": 512, "eos_token_id": 2}
CORPUS = [
    *topics["types"].splitlines()[:300],
    *["In 2024 we paid 1234567, it's   TRUE/false, don'T camelCase\n\n"] * 40,
]
PROMPT = "The values of the object are numbers, and the type of an object is the set of its values"


def split_by(regex):
    split = pre_tokenizers.Split(Regex(regex), "isolated")
    return pre_tokenizers.Sequence([split, pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)])


@cache
def _trained_bpe():
    """With no splitting, so that merges cross every boundary, and a wrong rule shows."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    alphabet, special = pre_tokenizers.ByteLevel.alphabet(), ["<pad>", "<bos>", "<eos>"]
    trainer = trainers.BpeTrainer(
        vocab_size=430, initial_alphabet=alphabet, special_tokens=special, show_progress=False
    )
    tokenizer.train_from_iterator(CORPUS, trainer)
    return tokenizer.to_str()


def bpe():
    tokenizer = Tokenizer.from_str(_trained_bpe())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    return tokenizer


def sentencepiece_model(**changes):
    options = {"model_type": "bpe", "vocab_size": 430, "byte_fallback": True, "normalization_rule_name": "identity"}
    options |= {"remove_extra_whitespaces": False, "allow_whitespace_only_pieces": True, "minloglevel": 2}
    file = io.BytesIO()
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(CORPUS), model_writer=file, num_threads=1, **options | changes
    )
    return file.getvalue()


def tiny(folder, class_name="LlamaForCausalLM", sizes=SIZES, **config):
    model = build(class_name, sizes, **config)
    model.save_pretrained(folder)
    bpe().save(str(folder / "tokenizer.json"))
    return model


def edit(file, **changes):
    file.write_text(json.dumps((json.loads(file.read_text()) if file.exists() else {}) | changes))


def to_gguf(source, *steps, allow=(), device="cpu", memory_budget=None, name="out", **output):
    path = source.with_name(f"{name}.gguf")
    output = {"uri": str(path), "if_exists": "replace", **output}
    recipe = {"source": str(source), "steps": list(steps), "output": output, "allow": list(allow)}
    return path, convert(recipe, device=device, memory_budget=memory_budget)


def keys(path):
    return {name: field.contents() for name, field in GGUFReader(path).fields.items()}


def stored(path):
    return {tensor.name: tensor for tensor in GGUFReader(path).tensors}


def values(tensor):
    return torch.tensor(dequantize(tensor.data, tensor.tensor_type))
