"""Pipelines: each stage has its own ranks, and the module is a file for each layer."""

from collections.abc import Sequence

from ckptforge.errors import ConversionError
from ckptforge.schemas.messages import listing
from ckptforge_workers.findings import Finding, doubt
from ckptforge_workers.readers.deepspeed.fields import Field, Tensors
from ckptforge_workers.readers.deepspeed.files import TagFiles
from ckptforge_workers.readers.deepspeed.model_states import ModelStates, read_tensors
from ckptforge_workers.readers.samples import same_values
from ckptforge_workers.readers.torch_save.torch_file import TorchFile

_TIED = "tied_modules."


def read_layers(
    files: TagFiles, stages: Sequence[ModelStates], masters: Tensors, skipped: list[str], findings: list[Finding]
) -> Tensors:
    """All stages' tensors in training precision, named as in the PipelineModule."""

    def read(name: str) -> Tensors:
        return read_tensors(Field.root(TorchFile(files.open(name))), skipped)

    names = {str(number): name for (number, _), name in sorted(files.numbered["layer"].items())}
    layers = dict(zip(names, files.folder.read_each(read, list(names.values())), strict=True))
    listed = [name for stage in stages for name in (*stage.trained, *stage.frozen, *sorted(stage.buffers))]
    owners = {name.partition(".")[0] for name in listed}
    if files.universal and not layers:
        finding = f"{files.uri} has no layer files, so any frozen layers are missing from it."
        findings.append(doubt("missing_layers", finding, "incomplete_checkpoint"))
    elif absent := sorted(owner for owner in owners - layers.keys() if owner.isdecimal()):
        raise files.missing((f"layer_{number:0>2}-model_states.pt" for number in absent), "Copy it there.")
    elif not layers:
        raise files.missing(["its layer_NN-model_states.pt files"], "Copy them there.")
    elif gaps := [number for number in map(str, range(len(layers))) if number not in layers]:
        finding = f"{files.uri} has no file for layers {listing(gaps)}."
        finding += " That is right for plain functions; a frozen layer there would be missing."
        findings.append(doubt("missing_layers", finding, "incomplete_checkpoint"))
    unlisted = {number: layer for number, layer in layers.items() if number not in owners}
    tied: Tensors = {}
    for prefix in dict.fromkeys(".".join(name.split(".")[:2]) + "." for name in listed if name.startswith(_TIED)):
        copies = _copies_of(prefix, stages, unlisted, masters)
        for number in copies:
            del layers[number]
            tied = {prefix + name: tensor for name, tensor in unlisted.pop(number).items()} | tied
        if len(copies) > 1 and sum(name.startswith(prefix) for name in tied) > 1:
            finding = f"Stages share only the tied weight of {prefix[:-1]}; its other tensors are the first's."
            findings.append(Finding("tied_module", finding))
    return tied | {f"{number}.{name}": tensor for number, layer in layers.items() for name, tensor in layer.items()}


def _copies_of(prefix: str, stages: Sequence[ModelStates], layers: dict[str, Tensors], masters: Tensors) -> list[str]:
    """The layers that are uses of one tied module. Their files do not say so, and a frozen layer may look the same."""
    trained = {name: shape for stage in stages for name, shape in stage.trained.items() if name.startswith(prefix)}
    shapes = {name.removeprefix(prefix): shape for name, shape in trained.items()}
    alike = [
        number
        for number, layer in layers.items()
        if shapes and all(name in layer and layer[name].shape == shape for name, shape in shapes.items())
    ]
    if not alike:
        return []
    name = max(shapes, key=lambda name: layers[alike[0]][name].numel)
    reference = masters.get(prefix + name)
    copies = [number for number in alike if same_values(reference or layers[alike[0]][name], layers[number][name])]
    if reference is None and copies != alike:
        message = f"Layers {listing(alike)} all look like {prefix[:-1]}, and only the master weights tell which is."
        raise ConversionError("ambiguous_input", f"{message} Leave `weights` out.")
    return copies
