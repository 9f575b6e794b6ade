"""Tiny real training runs, and a way to take the service away."""

import os
from pathlib import Path

import httpx
import torch
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer
from tokenizers.models import WordLevel
from tokenizers.pre_tokenizers import Whitespace
from transformers import (
    AutoModelForCausalLM,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
    Trainer,
    TrainerCallback,
    TrainingArguments,
)
from typer.testing import CliRunner

from ckptforge import Client
from ckptforge.hooks.holding import holds_in
from ckptforge.hooks.submitter import submitter_for
from ckptforge.storage.copies import HELD
from ckptforge_workers.cli.app import app


def llama():
    torch.manual_seed(0)
    sizes = {"hidden_size": 16, "intermediate_size": 21, "num_hidden_layers": 1, "num_attention_heads": 2}
    return LlamaForCausalLM(LlamaConfig(vocab_size=37, max_position_embeddings=16, use_cache=False, **sizes))


def tokenizer(*added):
    words = Tokenizer(WordLevel({f"w{number}": number for number in range(37)}, unk_token="w0"))
    words.pre_tokenizer = Whitespace()
    made = PreTrainedTokenizerFast(tokenizer_object=words, bos_token="w1", eos_token="w2", pad_token="w3")
    made.add_tokens(list(added))
    return made


def saved_base(folder, model=None):
    (model or llama()).save_pretrained(folder)
    tokenizer().save_pretrained(folder)
    return folder


def rows():
    return [{"input_ids": ids, "labels": ids} for ids in torch.randint(37, (32, 8))]


def _age_earlier_saves(run_folder):
    """The Trainer rotates by step, not by time, saves that are under a second apart. Real runs never are."""
    for save in run_folder.glob("checkpoint-*"):
        earlier = save.stat().st_mtime - 10
        os.utime(save, (earlier, earlier))


def make_trainer(model, folder, callbacks, **changes):
    _age_earlier_saves(folder / "run")
    quiet = {"report_to": [], "disable_tqdm": True, "dataloader_pin_memory": False, "use_cpu": True}
    saving = {"max_steps": 3, "save_steps": 1, "save_total_limit": 1}
    learning = {"per_device_train_batch_size": 2, "learning_rate": 0.01, "optim": "adamw_torch"}
    arguments = TrainingArguments(str(folder / "run"), **quiet | saving | learning | changes)
    return Trainer(model, arguments, train_dataset=rows(), eval_dataset=rows()[:2], callbacks=callbacks)


def record(folder, step, tensors):
    save_file({name: tensor.detach().clone() for name, tensor in tensors.items()}, folder / f"live-{step}.safetensors")


def recorded(folder, step):
    return load_file(folder / f"live-{step}.safetensors")


class Recorder(TrainerCallback):
    """Keeps the running model's weights at each save, to compare the outputs with."""

    def __init__(self, folder, weights=lambda model: model.state_dict()):
        self.folder, self.weights = folder, weights

    def on_save(self, args, state, control, model, **_):
        tensors = self.weights(model)
        if os.environ.get("RANK", "0") == "0":
            record(self.folder, state.global_step, tensors)


def loaded(output):
    model, report = AutoModelForCausalLM.from_pretrained(output, output_loading_info=True)
    assert not any(report.values()), report
    return model.state_dict()


def held_steps(run_folder):
    return [hold.ticket.step for hold in holds_in(Path(run_folder, HELD))]


def steps_of(callback):
    return [(job.metadata["step"], job.status) for job in callback.jobs]


def flush(service, folder, status=0):
    result = CliRunner().invoke(app, ["jobs", "flush", str(folder), "--url", service.url], catch_exceptions=False)
    assert result.exit_code == status, result.output
    return result.output


class Switch(httpx.HTTPTransport):
    """The way to a real service, which a test can cut."""

    def __init__(self, service, up):
        super().__init__()
        self.up = up
        self.client = Client(service.url, transport=self, retry_seconds=0)

    def reconnect(self, run_folder):
        """Returns once this process's hooks have settled what they hold there."""
        self.up = True
        submitter_for(run_folder / HELD, self.client, 0).drain(120, results=True)

    def handle_request(self, request):
        if not self.up:
            raise httpx.ConnectError("Connection refused")
        return super().handle_request(request)
