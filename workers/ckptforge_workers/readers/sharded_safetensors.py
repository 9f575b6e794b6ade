"""What torch's HuggingFaceStorageWriter, and so torchtitan and NeMo AutoModel, save before consolidating."""

from dataclasses import replace

from ckptforge.errors import ConversionError
from ckptforge.recipe.runs import step_of
from ckptforge.recipe.source import Source
from ckptforge.schemas.documents import parse_json_object
from ckptforge.schemas.messages import listing
from ckptforge.storage import File, Folder
from ckptforge.storage.file_names import CONFIG, MODEL_FILES, RANK_SAFETENSORS
from ckptforge_workers.checkpoint import Checkpoint, Origin
from ckptforge_workers.description.fitting import view_of
from ckptforge_workers.findings import doubt
from ckptforge_workers.readers.assembly import Assembly, Part
from ckptforge_workers.readers.safetensors_file import read_safetensors
from ckptforge_workers.readers.sniffing import sniff
from ckptforge_workers.readers.state_dicts import refuse_key
from ckptforge_workers.readers.torch_save.torch_pickle import as_shape
from ckptforge_workers.readers.translation import require_every_weight, with_findings
from ckptforge_workers.tensors import dtypes

_SUBFOLDERS = ("model", "sharded")  # of a save's folder: NeMo AutoModel's and torchtitan's
_SIDE_FILES, _UNFINISHED = ".hf_metadata", ".incomplete"  # NeMo AutoModel's
_CORNERS = "DCP_SHARDING_INFO"


def read_sharded_safetensors(folder: Folder, source: Source) -> Checkpoint | None:
    """None for any other folder, and for one that holds the consolidated model too."""
    if not folder.listing.files.keys().isdisjoint(MODEL_FILES):
        return None
    holder = _holder(folder)
    if holder is None:
        return None
    save = (holder.name in _SUBFOLDERS and holder.storage.folder_above(holder.uri)) or holder
    if _UNFINISHED in save.file_names:
        message = f"{save.uri} is marked {_UNFINISHED}: its save has not ended. Wait, or choose an earlier one."
        raise ConversionError("incomplete_checkpoint", message)
    refuse_key(source, holder.uri)
    names = [found for found in map(RANK_SAFETENSORS.fullmatch, sorted(holder.file_names)) if found]
    if len(counts := {found["count"] for found in names}) > 1:
        message = f"{holder.uri} holds the files of several saves: some end in {listing(sorted(counts))}."
        raise ConversionError("corrupt_checkpoint", f"{message} Move those of the earlier ones away.")
    assembly = Assembly(holder.uri)
    assembly.read([file for found in names if (file := holder.file(found[0]))], _parts_in)
    facts = {"ranks": len({found["rank"] for found in names})}
    facts |= {} if (step := step_of(save)) is None else {"step": step}
    described = (each for each in (holder.folder(_SIDE_FILES), holder, save) if each and CONFIG in each.file_names)
    origin = Origin(source, "dcp_safetensors", facts, (next(described, holder),), findings=assembly.findings)
    return Checkpoint(assembly.tensors(), replace(origin, translate=_checked), as_saved=True)


def _holder(folder: Folder) -> Folder | None:
    if any(map(RANK_SAFETENSORS.fullmatch, folder.file_names)):
        return folder
    if any(name.endswith((".safetensors", ".distcp")) for name in folder.file_names):
        return None
    inner = filter(None, map(folder.folder, _SUBFOLDERS))
    return next((each for each in inner if any(map(RANK_SAFETENSORS.fullmatch, each.file_names))), None)


def _parts_in(file: File) -> list[tuple[str, Part]]:
    tensors, metadata = read_safetensors(file) if sniff(file) == "safetensors" else ({}, {})
    if packed := [name for name, tensor in tensors.items() if tensor.dtype is dtypes.float4_pairs]:
        message = f"{listing(packed, 2)} in {file.uri} is in a packed dtype, whose parts cannot be joined."
        raise ConversionError("unsupported_feature", message)
    try:
        corners = parse_json_object(metadata[_CORNERS].encode(), f"The {_CORNERS} of {file.uri}")
        return [(name, Part(as_shape(corners[name]["saved_offsets"]), tensor)) for name, tensor in tensors.items()]
    except (AttributeError, KeyError, TypeError, ValueError) as error:
        message = f"{file.uri} does not say where its parts belong: its header has no valid {_CORNERS}."
        raise ConversionError("corrupt_checkpoint", f"{message} Copy the file as it was saved.") from error


def _checked(checkpoint: Checkpoint) -> Checkpoint:
    """Neither whole shapes nor the number of ranks are saved. Only the config shows that the last ranks are lost."""
    view, source = view_of(checkpoint), checkpoint.origin.source
    if view.model is None:
        assert view.undescribed
        message = f"Nothing shows whether {source.uri} has the files of all ranks, since {view.undescribed.reason}."
        return with_findings(checkpoint, doubt("no_config", f"{message} Count them.", "incomplete_checkpoint"))
    for name in view.misshapen:
        shape, wanted = view.shapes[name], view.model.shapes[name]
        if len(shape) == len(wanted) and all(size <= most for size, most in zip(shape, wanted, strict=True)):
            message = f"The parts of {name} in {source.uri} make {list(shape)}, and the config has {list(wanted)}."
            advice = "The last ranks' files are missing, unless that is another model's config."
            raise ConversionError("incomplete_checkpoint", f"{message} {advice}")
    if not source.trainable_only:
        require_every_weight(view, source.uri)
    return checkpoint
