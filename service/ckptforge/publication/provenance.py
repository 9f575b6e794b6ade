"""A manifest travels with its model, so it says what was read and not where the submitter keeps it."""

import re
from collections.abc import Iterator
from typing import Any

from ckptforge.schemas.documents import with_texts
from ckptforge.schemas.manifest import Manifest
from ckptforge.storage import copies, locations

_LOCATION_KEYS = ("uri", "adapter_config", "checkpoint", "adapter", "base_model")


def without_private_paths(manifest: Manifest, *, buckets_too: bool = False) -> Manifest:
    """Each local path and temporary copy is cut down to its last name, also where a warning or a step quotes it."""

    def is_private(location: str) -> bool:
        return _is_private(location) or (buckets_too and location.startswith("s3://"))

    document = manifest.model_dump(mode="json")
    named = set(filter(is_private, _locations([document["recipe"], document["lineage"], document["training"]])))
    beside = {
        file.uri
        for file in manifest.sources
        if is_private(file.uri) and not any(locations.is_within(file.uri, place) for place in named)
    }
    private = named | beside
    private |= {above for place in private if (above := locations.parent(place)) and is_private(above)}
    if not private:
        return manifest
    longest_first = "|".join(map(re.escape, sorted(private, key=len, reverse=True)))
    pattern = re.compile(rf"(?<![\w/.:-])({longest_first})(?![\w-])")
    return Manifest.model_validate(
        with_texts(document, lambda text: pattern.sub(lambda found: locations.name(found[1].rstrip("/")), text))
    )


def _is_private(location: str) -> bool:
    return (location.startswith("/") and location != "/") or ("://" in location and copies.is_in_copy(location))


def _locations(value: Any) -> Iterator[str]:
    if isinstance(value, dict):
        yield from (value[key] for key in _LOCATION_KEYS if isinstance(value.get(key), str))
        value = list(value.values())
    if isinstance(value, list):
        for item in value:
            yield from _locations(item)
