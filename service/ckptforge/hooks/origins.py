"""Where a live model was loaded from. transformers keeps only a name, so the revision is found by the weights."""

import json
import re
import sys
from collections.abc import Iterator, Mapping
from functools import cache
from pathlib import Path
from typing import Any

from ckptforge.errors import ConversionError
from ckptforge.hooks.faults import log
from ckptforge.storage import File, Folder, Storage
from ckptforge.storage.file_names import CONFIG, is_weights
from ckptforge.storage.patience import Patience

Tensors = Mapping[str, Any]
_GIVE_BASE = 'Give the hook source={"base": ...}.'
_HUB_NAME = re.compile(r"\w[\w.-]*(/[\w.-]+)?")
_SMALL_FILES = ["*.json", "*.txt", "*.model", "*.model.v*", "*.jinja", "*.tiktoken", "*.spm", "*.codes", "*.py"]
_BASE_WEIGHTS = re.compile(r"model((-[0-9a-f]+)?-\d+-of-\d+)?\.safetensors")  # a `replace` tags its shards
_DTYPES = {"F32": "float32", "F16": "float16", "BF16": "bfloat16"}
_SAMPLED_VALUES = 256


def named_base(name: str, revision: str | None) -> str:
    """The location that a name stands for, with nothing to check it by."""
    if name and Path(name).exists():
        return str(Path(name).absolute())
    if "/" in name and _HUB_NAME.fullmatch(name):
        return f"hf://{name}@{revision}" if revision else f"hf://{name}"
    message = f"The adapter's base is {name!r}, which is neither a folder nor owner/name on the Hub."
    raise ConversionError("source_not_found", f"{message} {_GIVE_BASE}")


def find_base(name: str, revision: str | None, frozen: Tensors) -> str:
    """The folder or the Hub commit whose weights are the live model's `frozen` ones."""
    location = named_base(name, revision)
    storage = Storage(patience=Patience(short=True))  # training is waiting
    is_local = not location.startswith("hf://")
    snapshots = [] if is_local else _snapshots(name, revision)
    # Without one, the model was loaded through another cache, and only the Hub can say.
    places = list(map(str, snapshots)) or [location]
    try:
        compared = [(folder, dict(_compare(folder, frozen))) for folder in map(storage.folder, places) if folder]
    except ConversionError as error:
        raise ConversionError(error.code, f"The adapter's base cannot be checked. {error} {_GIVE_BASE}") from error
    fitting = [(folder, found) for folder, found in compared if all(found.values())]
    if compared and not fitting:
        tensor = next(tensor for tensor, is_equal in compared[0][1].items() if not is_equal)
        message = f"The frozen {tensor} is not as in {location}: the model was changed, or is another revision."
        raise ConversionError("ambiguous_input", f"{message} Save the model that the adapter is put on. {_GIVE_BASE}")
    if is_local or not fitting:
        return location
    folder, found = max(fitting, key=lambda pair: bool(pair[1]))
    if not snapshots:
        return f"hf://{name}@{next(iter(folder.listing.files.values())).version}"
    if not found and len({_weight_blobs(Path(each.uri)) for each, _ in fitting}) > 1:
        message = f"Several revisions of {name} are in the cache, and the live weights do not tell which was loaded."
        raise ConversionError("ambiguous_input", f"{message} {_GIVE_BASE}")
    return f"hf://{name}@{folder.name}"


def small_files_folder(name: str, *, may_download: bool) -> Path | None:
    """A local folder with the tokenizer, configs and code of the model of that name."""
    if name and Path(name).is_dir():
        return Path(name).absolute()
    if not _HUB_NAME.fullmatch(name):
        return None
    cached = next(iter(_snapshots(name, None)), None)
    return _downloaded(name, cached) if may_download else cached


@cache
def _downloaded(name: str, cached: Path | None) -> Path | None:
    from huggingface_hub import snapshot_download

    revision = cached.name if cached else None
    try:
        return Path(snapshot_download(name, revision=revision, allow_patterns=_SMALL_FILES, ignore_patterns="*/*"))
    except Exception as error:  # of whichever library fetches; its text may quote a signed link
        log.warning("ckptforge: %s is out of reach (%s), so only cached files are used.", name, type(error).__name__)
        return cached


def _snapshots(name: str, revision: str | None) -> list[Path]:
    """The cached revisions that have weights: the one asked for, or else all, the main branch's first."""
    from huggingface_hub import constants, try_to_load_from_cache

    config = try_to_load_from_cache(name, CONFIG, revision=revision)
    asked = [Path(config).parent] if isinstance(config, str) else []
    cached = Path(constants.HF_HUB_CACHE).glob(f"models--{name.replace('/', '--')}/snapshots/*")
    return list(filter(_weight_blobs, dict.fromkeys(asked if revision else [*asked, *sorted(cached)])))


def _weight_blobs(snapshot: Path) -> frozenset[Path]:
    return frozenset(path.resolve() for path in snapshot.iterdir() if is_weights(path.name))


def _compare(folder: Folder, live: Tensors) -> Iterator[tuple[str, bool]]:
    """Whether the first values agree, for one tensor of each kind that is stored under its live name and shape."""
    stored: dict[str, tuple[File | None, int, dict[str, Any]]] = {}
    for name in folder.file_names:
        if _BASE_WEIGHTS.fullmatch(name) and (file := folder.file(name)):
            length = int.from_bytes(file.read(0, 8), "little")
            stored |= {key: (file, 8 + length, entry) for key, entry in json.loads(file.read(8, length)).items()}
    by_kind = {}
    for name, tensor in live.items():
        file, start, entry = stored.get(name) or stored.get(name.partition(".")[2]) or (None, 0, {})
        if file and entry["dtype"] in _DTYPES and entry["shape"] == list(tensor.shape) and tensor.numel():
            by_kind[re.sub(r"\d+", "", name)] = name, tensor, file, start + entry["data_offsets"][0], entry["dtype"]
    for name, tensor, file, offset, dtype in by_kind.values():
        yield name, _starts_alike(tensor, file, offset, dtype)


def _starts_alike(tensor: Any, file: File, offset: int, stored_dtype: str) -> bool:
    torch = sys.modules["torch"]
    values, dtype = tensor.detach().flatten()[:_SAMPLED_VALUES], getattr(torch, _DTYPES[stored_dtype])
    stored = torch.frombuffer(bytearray(file.read(offset, len(values) * dtype.itemsize)), dtype=dtype)
    # Loading may have rounded to 16 bits.
    return bool(values.cpu().float().allclose(stored.float(), rtol=2**-7, atol=1e-7))
