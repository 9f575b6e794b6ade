"""Tiny real models, and adapters that real PEFT trains on them."""

import json
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

from ckptforge_workers import convert

FIXTURES = Path(__file__).with_name("fixtures")
QV = ["q_proj", "v_proj"]
EXPERTS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
SIZES = {"hidden_size": 32, "intermediate_size": 40, "num_hidden_layers": 2, "num_attention_heads": 4}
TOKENS = {"vocab_size": 96, "pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
TEXT = {**SIZES, **TOKENS, "num_key_value_heads": 2, "head_dim": 8}
VISION = {**SIZES, "image_size": 8, "patch_size": 4}
PROMPT = {"input_ids": torch.arange(3, 90)[None]}


def causal(model_type, **changes):
    return hf.AutoModelForCausalLM.from_config(hf.AutoConfig.for_model(model_type, **{**TEXT, **changes}))


def llama(**changes):
    return causal("llama", **changes)


def gpt2(**changes):
    return hf.GPT2LMHeadModel(hf.GPT2Config(n_embd=32, n_layer=2, n_head=4, n_positions=96, **TOKENS, **changes))


def llava(**changes):
    towers = {"text_config": hf.LlamaConfig(**TEXT, **changes), "vision_config": hf.CLIPVisionConfig(**VISION)}
    config = hf.LlavaConfig(**towers, image_token_index=95, vision_feature_layer=-1, **changes)
    return hf.LlavaForConditionalGeneration(config)


def image():
    return {"pixel_values": torch.linspace(-1, 1, 192).view(1, 3, 8, 8)}


def image_and_prompt():
    return {"input_ids": torch.tensor([[1, 95, 95, 95, 95, 5, 6, 7]]), **image()}


@torch.no_grad()
def jitter(parameters):
    for parameter in parameters:
        parameter.add_(torch.randn_like(parameter) * 0.05)


def train(model, targets=QV, **options):
    """Move every trainable value, as training would."""
    config = peft.LoraConfig(**{"r": 4, "lora_alpha": 12, "target_modules": targets, **options})
    wrapped = peft.get_peft_model(model, config)
    jitter(parameter for parameter in wrapped.parameters() if parameter.requires_grad)
    return wrapped.eval()


@torch.no_grad()
def logits(model, inputs=PROMPT):
    result = model.eval()(**inputs)
    return result if torch.is_tensor(result) else result[0]


def assert_same_logits(got, want):
    torch.testing.assert_close(got, want, rtol=0, atol=1e-4 * want.abs().max().item())


def load_strictly(model_class, folder):
    model, report = model_class.from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def edit_json(file, **values):
    file.write_text(json.dumps({**json.loads(file.read_text()), **values}))


@dataclass
class Run:
    """A saved base, and an adapter for it."""

    folder: Path
    wrapped: peft.PeftModel

    @classmethod
    def of(cls, folder, model, targets=QV, *, load=None, vocab=None, saving=None, **options):
        jitter(model.parameters())
        model.save_pretrained(folder / "base")
        model = (load or type(model).from_pretrained)(folder / "base")
        if vocab:
            model.resize_token_embeddings(vocab, mean_resizing=False)
        wrapped = train(model, targets, **options)
        wrapped.save_pretrained(folder / "adapter", **(saving or {}))
        return cls(folder, wrapped)

    def __post_init__(self):
        self.base, self.adapter, self.output = (self.folder / name for name in ("base", "adapter", "merged"))

    def step(self, op="merge_lora", **fields):
        return {"op": op, "adapter": self.adapter, **fields}

    def convert(self, *steps, source=None, allow=(), **output):
        output = {"uri": self.output, "if_exists": "replace", **output}
        steps = list(steps or [self.step()])
        return convert({"source": source or self.base, "steps": steps, "output": output, "allow": allow})

    def check(self, *steps, inputs=PROMPT, source=None, allow=()):
        """Merge, load the result, and compare it with the unmerged model."""
        manifest = self.convert(*steps, source=source, allow=allow)
        merged = load_strictly(type(self.wrapped.get_base_model()), self.output)
        assert_same_logits(logits(merged, inputs), logits(self.wrapped, inputs))
        return manifest

    @property
    def config(self):
        return json.loads((self.output / "config.json").read_text())

    def edit_tensors(self, change):
        file = self.adapter / "adapter_model.safetensors"
        tensors = {name: tensor.clone() for name, tensor in load_file(file).items()}
        change(tensors)
        save_file(tensors, file)

    def edit_config(self, **values):
        edit_json(self.adapter / "adapter_config.json", **values)

    def save_state_dict(self, prefix=""):
        """A training checkpoint: the wrapped model's tensors, with both configs beside them."""
        folder = self.folder / "run"
        self.wrapped.peft_config["default"].save_pretrained(folder)
        self.wrapped.get_base_model().config.save_pretrained(folder)
        torch.save({prefix + name: item for name, item in self.wrapped.state_dict().items()}, folder / "model.pt")
        return folder
