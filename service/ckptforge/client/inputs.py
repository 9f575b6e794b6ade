"""Which of a folder's files a conversion may open, as far as names tell. No other is held or staged."""

import os
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ckptforge.schemas.documents import parse_json_object
from ckptforge.storage import custom_code
from ckptforge.storage.file_names import (
    ACCELERATE_FOLDER,
    ADAPTER_CONFIG,
    COMPANION_FOLDER,
    CONFIG,
    SENTENCE_MODULE,
    SENTENCE_MODULES,
    describes_model,
    is_input,
    is_weights,
)


def checkpoint_files(folder: Path) -> list[Path]:
    """For a folder that is one save."""
    inner = [path for path in folder.iterdir() if path.is_dir() and _holds_weights(path)]
    weights = [file for path in inner for file in _files_under(path) if is_input(file.name)]
    own = [path for path in folder.iterdir() if is_input(path.name) and path.is_file()]
    companions = adapter_companions(folder) if (folder / ADAPTER_CONFIG).exists() else []
    return sorted({*own, *weights, *companions, *side_files(folder)})


def adapter_companions(folder: Path) -> list[Path]:
    """What may have been trained along with the adapter in `folder`, and the configs of adapters with other names."""
    weights = [path for path in folder.iterdir() if is_weights(path.name)]
    found = [*weights, *folder.glob(f"*/{ADAPTER_CONFIG}")]
    inner = [*_inner_files(folder, SENTENCE_MODULE.fullmatch), *_inner_files(folder, COMPANION_FOLDER.search)]
    return [path for path in found if path.is_file()] + inner


def side_files(folder: Path) -> list[Path]:
    """For any folder: what describes a model that is saved in it."""
    found = [path for path in folder.iterdir() if describes_model(path.name) and path.is_file()]
    found += folder.glob("additional_chat_templates/*.jinja")
    if (folder / SENTENCE_MODULES).exists():
        found += _inner_files(folder, SENTENCE_MODULE.fullmatch)
    configs = [path.read_bytes() for path in found if path.name.endswith(CONFIG)]
    return found + [folder / name for name in code_files(configs, folder)]


def code_files(configs: Iterable[bytes], folder: Path) -> dict[str, bytes]:
    """The code in `folder` that these configs need."""
    present = {path.name: path for path in folder.glob("*.py") if path.is_file()}
    with_code = (parse_json_object(text, f"A config in {folder}") for text in configs if b"auto_map" in text)
    names = [name for config in with_code for name in custom_code.named_files(config)]
    return custom_code.with_imports(names, lambda name: present[name].read_bytes() if name in present else None)


def _inner_files(folder: Path, is_wanted: Callable[[str], object]) -> list[Path]:
    inner = (path for path in folder.iterdir() if is_wanted(path.name) and path.is_dir())
    return [file for path in inner for file in path.iterdir() if is_input(file.name) and file.is_file()]


def _holds_weights(inner: Path) -> bool:
    """FSDP's shards, a DeepSpeed tag, or an adapter that has a name."""
    return inner.name == ACCELERATE_FOLDER or any(inner.glob("*_states.pt")) or (inner / ADAPTER_CONFIG).exists()


def _files_under(folder: Path, above: frozenset[str] = frozenset()) -> Iterator[Path]:
    if (real := os.path.realpath(folder)) in above:
        return
    for path in folder.iterdir():
        if path.is_dir():
            yield from _files_under(path, above | {real})
        elif path.is_file():
            yield path
