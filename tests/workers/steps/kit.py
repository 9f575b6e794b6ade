"""Tiny real models, and short ways to run steps on them."""

import json
from itertools import count

import torch
import transformers

from ckptforge_workers import convert
from tests.support.checks import read_model, refused

IDS = torch.arange(3, 15)[None]
ENCODER = {
    "vocab_size": 50,
    "hidden_size": 16,
    "intermediate_size": 24,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
}
DECODER = {**ENCODER, "num_key_value_heads": 2, "head_dim": 4, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
SEQ2SEQ = {
    **{f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")},
    "vocab_size": 50,
    "d_model": 16,
    "max_position_embeddings": 20,
}
QKV = ["q_proj", "k_proj", "v_proj"]
GATE_UP = ["gate_proj", "up_proj"]
_numbers = count()


def build(class_name, sizes=DECODER, seed=0, **config):
    """Every value is random, so that neither a norm of ones nor a bias of zeros can hide a mistake."""
    model_class = getattr(transformers, class_name)
    torch.manual_seed(seed)
    model = model_class(model_class.config_class(**{**sizes, **config})).eval().requires_grad_(False)
    for parameter in model.parameters():
        parameter.add_(0.2 * torch.randn_like(parameter))
    return model


def saved(model, folder):
    model.save_pretrained(folder)
    return folder


def pickled(model, folder):
    """As a training script saves it: every name of a tie is in the file."""
    model.config.save_pretrained(folder)
    torch.save(model.state_dict(), folder / "pytorch_model.bin")
    return folder


def reloaded(model_class, folder):
    model, report = model_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_same_logits(got, want):
    torch.testing.assert_close(got(IDS)[0], want(IDS)[0], rtol=1e-4, atol=1e-4)


class Run:
    """A conversion into a new folder beside the source."""

    def __init__(self, source, *steps, output=None, allow=(), **options):
        self.folder = source.parent / f"output-{next(_numbers)}"
        recipe = {"source": source, "steps": list(steps), "output": {"uri": self.folder, **(output or {})}}
        self.manifest = convert({**recipe, "allow": allow}, **{"device": "cpu", **options})
        self.warnings = " ".join(self.manifest.warnings)

    @property
    def tensors(self):
        return read_model(self.folder)

    @property
    def config(self):
        return json.loads((self.folder / "config.json").read_text())


def reshaping_chain(other):
    """Steps of every kind that suit a Llama of `DECODER`'s head counts."""
    return [
        {"op": "average", "others": [other], "weights": [3, 1]},
        {"op": "fuse", "parts": QKV, "into": "qkv_proj"},
        {"op": "resize_vocab", "multiple_of": 64},
        {"op": "fold_norm"},
        {"op": "split", "fused": "qkv_proj", "parts": QKV},
        {"op": "split_frozen", "tensors": ["lm_head.weight"], "at": 7},
        {"op": "graft", "donor": other, "match": "down_proj"},
        {"op": "unsplit_frozen"},
        {"op": "cast", "dtype": "float16", "match": "o_proj"},
    ]


def allowed(code, error, words, source, *steps, **options):
    """The run, which must be refused until the recipe allows it, and then warn."""
    with refused(error, words, f"allow: [{code}]"):
        Run(source, *steps, **options)
    run = Run(source, *steps, allow=[code], **options)
    assert any(warning.startswith(f"{code}: ") and words in warning for warning in run.manifest.warnings)
    return run
