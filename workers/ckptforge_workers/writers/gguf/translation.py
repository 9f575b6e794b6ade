"""Turns a model that has passed the gate into what a GGUF file holds."""

from dataclasses import replace

from gguf import GGML_QUANT_VERSION, MODEL_ARCH_NAMES, GGUFType, Keys

from ckptforge.recipe.output import Output
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.view import View
from ckptforge_workers.findings import Findings
from ckptforge_workers.writers.gguf.architectures import text_model
from ckptforge_workers.writers.gguf.container import HEADER, Metadata, header
from ckptforge_workers.writers.gguf.mixes import file_type, stored
from ckptforge_workers.writers.gguf.settings import rope_tensors, settings_of
from ckptforge_workers.writers.gguf.tokenizer import tokenizer_of
from ckptforge_workers.writers.gguf.weights import weights_of


def translate(view: View, output: Output, findings: Findings) -> Checkpoint:
    """The file's tensors in their order, with its header for a side file."""
    model = text_model(view)
    arch = MODEL_ARCH_NAMES[model.architecture.arch]
    settings = {key.format(arch=arch): value for key, value in settings_of(model, findings).items()}
    entries = stored(weights_of(view, model, findings) | rope_tensors(model), model, output)
    metadata: Metadata = {
        Keys.General.ARCHITECTURE: arch,
        Keys.General.TYPE: GGUFType.MODEL,
        Keys.General.FILE_TYPE: int(file_type(entries, output)),
        Keys.General.QUANTIZATION_VERSION: GGML_QUANT_VERSION,
        **settings,
        **tokenizer_of(view.checkpoint, model.fields["vocab_size"], findings),
    }
    tensors = {name: entry.data for name, entry in entries.items()}
    return replace(view.checkpoint, tensors=tensors, files={HEADER: header(metadata, entries)})
