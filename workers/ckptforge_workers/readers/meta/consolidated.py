"""The row of `READERS` for Meta's consolidated.NN.pth: one file for each rank of tensor parallelism."""

import math
import re
from collections.abc import Iterator, Mapping
from functools import partial

from ckptforge.errors import ConversionError
from ckptforge.recipe.source import Source
from ckptforge.schemas.messages import listing
from ckptforge.storage import File, Folder
from ckptforge.storage.file_names import CONSOLIDATED, META_PARAMS, MODEL_FILES
from ckptforge_workers.checkpoint import Checkpoint, Json, Origin
from ckptforge_workers.description.sections import as_count
from ckptforge_workers.findings import Finding, doubt
from ckptforge_workers.readers.assembly import Assembly, Part
from ckptforge_workers.readers.decoders import Decoder
from ckptforge_workers.readers.meta.layout import EMBEDDING, as_transformers, decoder_for, has_meta_names
from ckptforge_workers.readers.state_dicts import bind_tensors, refuse_key
from ckptforge_workers.readers.torch_save.torch_file import TorchFile
from ckptforge_workers.readers.translation import with_copies_tied, with_findings
from ckptforge_workers.tensors import LazyTensor

Tensors = Mapping[str, LazyTensor]
_REPEATED = re.compile(r"(.*_)?norm\.weight|(.*\.)?rope\.freqs")
_BY_ROWS = re.compile(r"output\.weight|layers\.\d+\.(attention\.w[qkv]|feed_forward\.w[13])\.weight")
_BY_COLUMNS = re.compile(r"layers\.\d+\.(attention\.wo|feed_forward\.w2)\.weight")
_KEYS_OR_VALUES = re.compile(r".*\.w[kv]\.weight")
_UNSAID = {"rope_theta": 10_000.0, "use_scaled_rope": False}  # as in the releases before each field
_QUERIES = "layers.0.attention.wq.weight"


def read_consolidated(folder: Folder, source: Source) -> Checkpoint | None:
    """None for any other folder, and for one that holds the model for transformers too."""
    numbers = [int(found["rank"]) for found in map(CONSOLIDATED.fullmatch, folder.file_names) if found]
    if not numbers or not folder.listing.files.keys().isdisjoint(MODEL_FILES):
        return None
    files = _files(folder, max(numbers) + 1)
    ranks = folder.read_each(_tensors_in, files)
    if not has_meta_names(ranks[0]):
        if len(files) == 1:
            return None
        message = f"The files in {folder.uri} do not have the names of Meta's Llama, so their cuts are unknown."
        raise ConversionError("unsupported_feature", f"{message} Join them with the tool that saved them.")
    refuse_key(source, folder.uri)
    params = file.read_json() if (file := folder.file(META_PARAMS)) else {}
    cuts = _Cuts(ranks[0], len(files), params, folder)
    assembly = Assembly(folder.uri)
    for rank, (file, tensors) in enumerate(zip(files, ranks, strict=True)):
        if {name: item.shape for name, item in tensors.items()} != {name: it.shape for name, it in ranks[0].items()}:
            message = f"{file.uri} has other tensors or shapes than {files[0].name}. They are not from one model."
            raise ConversionError("corrupt_checkpoint", message)
        assembly.add(file, ((name, cuts.part(name, tensor, rank)) for name, tensor in tensors.items()))
    translate = partial(_translated, params, assembly, len(files))
    origin = Origin(source, "meta", {"TP": len(files)}, findings=assembly.findings, translate=translate)
    return Checkpoint(assembly.tensors(), origin)


def _files(folder: Folder, count: int) -> list[File]:
    files = {name: folder.file(name) for name in (f"consolidated.{rank:02}.pth" for rank in range(count))}
    if missing := [name for name, file in files.items() if file is None]:
        raise ConversionError("incomplete_checkpoint", f"{folder.uri} lacks {listing(missing)}. Copy every part there.")
    return list(filter(None, files.values()))


def _tensors_in(file: File) -> Tensors:
    saved = TorchFile(file)
    return bind_tensors(saved, saved.root)[0] if isinstance(saved.root, dict) and has_meta_names(saved.root) else {}


class _Cuts:
    """Nothing in the files says along which axis a tensor is cut, nor how many files there are."""

    def __init__(self, first: Tensors, count: int, params: Json, folder: Folder) -> None:
        self._count, self._where = count, folder.uri
        width = first["layers.0.attention_norm.weight"].numel
        self._embedding_axis = 0 if first[EMBEDDING].shape[1:] == (width,) else 1  # Llama 3 by rows, Llama 2 by columns
        heads = as_count(params.get("n_heads")) or 1
        groups = as_count(params.get("n_kv_heads")) or heads
        rows = heads * size if (size := as_count(params.get("head_dim"))) else width
        rows_here = first[_QUERIES].numel // max(1, width) if _QUERIES in first else 0
        if "n_heads" in params and rows_here and rows % rows_here == 0:
            _files(folder, min(100, rows // rows_here))
        # With more ranks than heads for keys and values, as in one release of Llama 3.1 405B, neighbours repeat one.
        self._repeats = count // groups if "n_heads" in params and count % groups == 0 else 1

    def part(self, name: str, tensor: LazyTensor, rank: int) -> Part:
        corner = [0] * tensor.ndim
        if self._count > 1 and not _REPEATED.fullmatch(name):
            axis = self._axis(name, tensor)
            corner[axis] = tensor.shape[axis] * (rank // self._repeats if _KEYS_OR_VALUES.fullmatch(name) else rank)
        return Part(tuple(corner), tensor)

    def _axis(self, name: str, tensor: LazyTensor) -> int:
        if tensor.ndim == 2 and name == EMBEDDING:
            return self._embedding_axis
        if tensor.ndim == 2 and (_BY_ROWS.fullmatch(name) or _BY_COLUMNS.fullmatch(name)):
            return 0 if _BY_ROWS.fullmatch(name) else 1
        message = f"{name} in {self._where} is not a tensor of Llama 1 to 3, so its cut is unknown."
        raise ConversionError("unsupported_feature", f"{message} Use the model's own converter.")


def _translated(params: Json, assembly: Assembly, count: int, checkpoint: Checkpoint) -> Checkpoint:
    decoder, where = decoder_for(checkpoint), checkpoint.origin.source.uri
    _require_same_sizes(params, decoder, where)
    queries = checkpoint.tensors.get(_QUERIES)
    if queries and queries.shape[1:] == (decoder.width,) and queries.shape[0] < decoder.heads * decoder.head_size:
        message = f"{where} has {queries.shape[0]} rows of {_QUERIES}, too few for the config's {decoder.heads} heads."
        advice = f"consolidated.{count:02}.pth is missing, unless that is another model's config."
        raise ConversionError("incomplete_checkpoint", f"{message} {advice}")
    is_tied = "output.weight" in checkpoint.tensors and assembly.have_equal_checksums(EMBEDDING, "output.weight")
    result = with_copies_tied(as_transformers(checkpoint), lambda _one, _other: is_tied)
    return with_findings(result, *_doubts(params, decoder, where))


def _require_same_sizes(params: Json, decoder: Decoder, where: str) -> None:
    """Wrong numbers of heads can fit every shape."""
    stated = {"n_kv_heads": params.get("n_heads"), **{name: value for name, value in params.items() if value}}
    sizes = {"n_heads": decoder.heads, "n_kv_heads": decoder.groups, "dim": decoder.width, "n_layers": decoder.layers}
    for name, wanted in sizes.items():
        if as_count(stated.get(name)) not in (None, wanted):
            message = f"{META_PARAMS} in {where} means {name} {stated[name]}, and the config {wanted}."
            raise ConversionError("shape_mismatch", f"{message} Give the config of this model.")


def _doubts(params: Json, decoder: Decoder, where: str) -> Iterator[Finding]:
    """No shape shows these."""
    rope = decoder.fields.get("rope_parameters") or {}
    settings = {
        "rope_theta": rope.get("rope_theta"),
        "norm_eps": decoder.fields.get("rms_norm_eps"),
        "use_scaled_rope": rope.get("rope_type") == "llama3",
    }
    for name, wanted in settings.items():
        value = params.get(name, _UNSAID.get(name)) if params else None
        if isinstance(value, int | float) and isinstance(wanted, int | float) and not _is_close(value, wanted):
            message = f"{META_PARAMS} in {where} means {name} {value}, and the config {wanted}."
            yield doubt("other_config", f"{message} Give the config of this model.")


def _is_close(one: float, other: float) -> bool:
    return abs(one) < 2**62 and math.isclose(one, other, rel_tol=1e-6)
