"""The formats that can be written, by their names in a recipe."""

from collections.abc import Callable, Mapping
from typing import NamedTuple

from ckptforge import limits
from ckptforge.recipe.output import Output
from ckptforge.storage.file_names import single_file_of
from ckptforge_workers.checkpoint import Checkpoint
from ckptforge_workers.description.view import View
from ckptforge_workers.findings import Findings
from ckptforge_workers.streaming.files import OutputFile
from ckptforge_workers.tensors import LazyTensor
from ckptforge_workers.writers.peft_adapter import adapter_weights, only_adapter
from ckptforge_workers.writers.safetensors_files import safetensors_file, safetensors_weights
from ckptforge_workers.writers.side_files import side_files
from ckptforge_workers.writers.torch_file import torch_file, torch_weights


class Format(NamedTuple):
    in_folder: Callable[[Checkpoint, Output, str | None], list[OutputFile]]  # also given the tag for new shards' names
    as_file: Callable[[str, Mapping[str, LazyTensor]], OutputFile] | None = None
    part: Callable[[Checkpoint, Output, Findings], Checkpoint] | None = None  # where it holds no whole model
    stores_ties: bool = True
    # Where one file holds all that a loader needs, in terms of its own. Such a file passes the gate, as a folder does.
    translate: Callable[[View, Output, Findings], Checkpoint] | None = None


def _gguf_weights(checkpoint: Checkpoint, output: Output, tag: str | None) -> list[OutputFile]:
    from ckptforge_workers.writers.gguf import gguf_weights  # its libraries are slow to load

    return gguf_weights(checkpoint, output, tag)


def _in_gguf_terms(view: View, output: Output, findings: Findings) -> Checkpoint:
    from ckptforge_workers.writers.gguf import translate

    return translate(view, output, findings)


WRITERS = {
    "safetensors": Format(safetensors_weights, safetensors_file, stores_ties=False),
    "torch": Format(torch_weights, torch_file),
    "peft": Format(adapter_weights, part=only_adapter),
    "gguf": Format(_gguf_weights, stores_ties=False, translate=_in_gguf_terms),
}


def lay_out(checkpoint: Checkpoint, output: Output, tag: str | None, findings: Findings) -> list[OutputFile]:
    writer = WRITERS[output.format]
    if writer.as_file and (name := single_file_of(output.uri)):
        files = [writer.as_file(name, checkpoint.tensors)]
    else:
        files = writer.in_folder(checkpoint, output, tag)
        files += [] if writer.translate else side_files(checkpoint, output.copy_code, findings)
    limits.require_within(sum(file.size for file in files), limits.OUTPUT_BYTES, "The output's size in bytes")
    return files
