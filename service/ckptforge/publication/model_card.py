"""The README of a model on the Hub. It names no location but public repositories, and quotes nobody's prose."""

import re
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, TypeVar

import yaml

from ckptforge.errors import ConversionError
from ckptforge.recipe import Recipe
from ckptforge.recipe.documents import parse_document
from ckptforge.schemas.manifest import Manifest
from ckptforge.schemas.messages import format_size
from ckptforge.storage import File, Storage, locations
from ckptforge.storage.file_names import ADAPTER_CONFIG, CONFIG, MODEL_CARD
from ckptforge.storage.hub import HubStore, parts_of

T = TypeVar("T")
_FRONT_MATTER = re.compile(r"\A\s*---[ \t]*\r?\n(.*?)\r?\n---", re.DOTALL)
_REPOSITORY = re.compile(r"\w[\w.-]*/\w[\w.-]*")
_WORD = r"\w[\w.+-]{0,99}"
# What is true of a model that is made from the base, each with the form that its values must have.
_INHERITED = {
    "license": _WORD,
    "license_name": _WORD,
    "license_link": r"https://[!-~]{1,500}|LICENSE[\w.-]*",
    "language": _WORD,
    "pipeline_tag": _WORD,
}


@dataclass(frozen=True)
class Heritage:
    base: str | None = None  # a public repository
    metadata: dict[str, Any] = field(default_factory=dict)
    classes: list[Any] = field(default_factory=list)  # of the model whose card gave the task


def find_heritage(recipe: Recipe, storage: Storage) -> Heritage:
    """From the cards beside the source and its `base`, and that of the Hub model which they name. Each is optional."""
    places = [source.uri for source in (recipe.source, recipe.source.base) if source]
    cards = [_metadata(storage, place) for place in places]
    named: list[Any] = [parts_of(place)[0] for place in reversed(places) if locations.scheme(place) == "hf"]
    named += [_beside(storage, places[0], ADAPTER_CONFIG, lambda file: file.read_json().get("base_model_name_or_path"))]
    named += [name for card in cards for name in _as_list(card.get("base_model"))[:1]]
    base = next((name for name in named if _is_public_model(storage, name)), None)
    if base:
        places.append(f"hf://{base}")
        cards.append(_metadata(storage, places[-1]))
    licensed = next((card for card in cards if _is_plain(card, "license")), {})
    metadata = {}
    for key in _INHERITED:
        for card in [licensed] if key.startswith("license") else cards:
            if key not in metadata and _is_plain(card, key):
                metadata[key] = card[key]
    tasked = next((place for place, card in zip(places, cards, strict=True) if _is_plain(card, "pipeline_tag")), None)
    classes = _beside(storage, tasked, CONFIG, lambda file: file.read_json().get("architectures")) if tasked else None
    return Heritage(base, metadata, _as_list(classes))


def model_card(manifest: Manifest, uri: str, heritage: Heritage) -> str:
    repository, branch, _ = parts_of(uri)
    output, model_class = manifest.recipe["output"], manifest.check and manifest.check.model_class
    library = {"peft": "peft", "gguf": "gguf"}.get(output["format"]) or (model_class and "transformers")
    scheme = manifest.quantization.scheme if manifest.quantization else output["quantization"]
    relation = "adapter" if library == "peft" else "quantized" if scheme else None
    metadata = {
        **heritage.metadata,
        "library_name": library,
        "base_model": heritage.base if heritage.base != repository else None,
        "base_model_relation": relation if heritage.base not in (None, repository) else None,
        "tags": ["ckptforge"],
    }
    if model_class and heritage.classes and model_class not in heritage.classes:
        del metadata["pipeline_tag"]  # `pipeline` would load a classifier as its base's class, with a new head
    step = manifest.training and manifest.training.step
    facts = {
        "Base": heritage.base and f"[{heritage.base}](https://huggingface.co/{heritage.base})",
        "Class": model_class and f"`{model_class}`",
        "Parameters": f"{manifest.model.parameters:,}",
        "Weights": f"{scheme or ', '.join(manifest.model.bytes_by_dtype)}, {format_size(manifest.stats.bytes_written)}",
        "Training step": f"{step:,}" if isinstance(step, int) else None,
        "Changes": ", ".join(f"`{report.op}`" for report in manifest.steps),
    }
    lines = [
        f"---\n{yaml.safe_dump({key: value for key, value in metadata.items() if value}, sort_keys=False)}---\n",
        f"# {repository.partition('/')[2]}\n",
        f"Converted from a {manifest.source_format} checkpoint by ckptforge {manifest.tool_version}.",
        "`ckptforge.json` has the recipe and each file's SHA-256.\n",
        "| | |\n|---|---|",
        *(f"| {name} | {value} |" for name, value in facts.items() if value),
    ]
    if library == "transformers":
        arguments = repr(repository) + (f", revision={branch!r}" if branch != "main" else "")
        code = f"from transformers import {model_class}\n\nmodel = {model_class}.from_pretrained({arguments})"
        lines.append(f"\n```python\n{code}\n```")
    return "\n".join(lines) + "\n"


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [] if value is None else [value]


def _is_plain(card: dict[str, Any], key: str) -> bool:
    values = _as_list(card.get(key))
    return bool(values) and all(isinstance(value, str) and re.fullmatch(_INHERITED[key], value) for value in values)


def _is_public_model(storage: Storage, name: Any) -> bool:
    """A trainer records its base as it was given, and a relative path looks like a repository's name."""
    if isinstance(name, str) and _REPOSITORY.fullmatch(name):
        store = storage.store(f"hf://{name}")
        assert isinstance(store, HubStore)
        with suppress(ConversionError):
            return store.is_public(f"hf://{name}")
    return False


def _metadata(storage: Storage, folder: str) -> dict[str, Any]:
    def parse(file: File) -> Any:
        found = _FRONT_MATTER.match(file.read(0, min(file.size, 2**18)).decode("utf-8-sig", "replace"))
        return parse_document(found[1]) if found else None

    document = _beside(storage, folder, MODEL_CARD, parse)
    return document if isinstance(document, dict) else {}


def _beside(storage: Storage, folder: str, name: str, parse: Callable[[File], T]) -> T | None:
    """Within the job's roots, but not one of its sources."""
    uri = locations.join(folder, name)
    with suppress(ConversionError):
        storage.require_readable(uri)
        store = storage.store(uri)
        entry = store.stat(uri)
        return parse(File(entry, store, Storage())) if entry else None
    return None
